"""Makes recordings: generate plainly, then ask the main drafter about every position."""

import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from specrl.engine.control.rules import OFF
from specrl.engine.interface import Engine
from specrl.engine.recordings import Recording
from specrl.engine.requests import Request

GENERATING_SHARE = 0.85  # of the time; the rest is for the drafter to read the unfinished texts
MIN_TOKENS = 8  # of a text cut short by the clock


@dataclass
class _Answer:
    index: int
    request: Request
    tokens: list[int] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)


def record_requests(
    engine: Engine,
    trace: Callable[[Request, list[int], Recording], None],
    requests: Sequence[Request],
    seconds: float,
    on_progress: Callable[[dict[int, Recording]], None],
) -> dict[int, Recording]:
    """`trace` adds the drafter's hits to the recording of a seeded request and its answer."""
    deadline = time.perf_counter() + GENERATING_SHARE * seconds
    # Just past the knee: a wider batch is no faster, and more of it would be cut short.
    width = min(engine.max_batch_size, max(4, 2 * engine.priors.costs.target.knee_tokens))
    upcoming = list(enumerate(requests))[::-1]
    running: dict[int, _Answer] = {}
    recordings: dict[int, Recording] = {}

    def collect(request_ids: list[int]) -> None:
        for request_id in request_ids:
            engine.abort(request_id)
            answer = running.pop(request_id)
            request = answer.request
            recording = Recording.of_text(request.prompt_ids, answer.tokens, request.params.temperature)
            recording.max_tokens = request.params.max_tokens
            recording.target_confidence[:] = answer.confidences
            trace(request, answer.tokens, recording)
            recordings[answer.index] = recording
        on_progress(recordings)

    def long_enough() -> list[int]:
        return [request_id for request_id, answer in running.items() if len(answer.tokens) >= MIN_TOKENS]

    try:
        while (upcoming or running) and not (
            time.perf_counter() > deadline and (recordings or long_enough())
        ):
            while upcoming and len(running) < width:
                index, request = upcoming.pop()
                if request.params.seed is None:  # the drafter must meet the same noise afterwards
                    request = replace(request, params=replace(request.params, seed=secrets.randbits(63)))
                running[engine.submit(request)] = _Answer(index, request)
            record = engine.advance(OFF)
            assert record.target_confidence is not None
            for output, confidence in zip(record.outputs, record.target_confidence.tolist(), strict=True):
                running[output.id].tokens += output.token_ids
                running[output.id].confidences.append(confidence)
            if record.finished:
                collect([done.id for done in record.finished])
        collect(long_enough())
    finally:
        engine.reset()
    return dict(sorted(recordings.items()))
