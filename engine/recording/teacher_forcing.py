"""Makes recordings: generate plainly, and ask the main drafter about every position."""

import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from specrl.engine.core.arrays import Floats, Ints
from specrl.engine.interface import Engine
from specrl.engine.policy.rules import OFF
from specrl.engine.recording.recordings import WHOLE_DRAFT, Recording
from specrl.engine.requests import Request

GENERATING_SHARE = 0.85  # of the time; the rest is for the drafter to read the unfinished texts
MIN_TOKENS = 8  # of a text cut short by the clock


class Draft(NamedTuple):
    tokens: Ints
    signals: Floats


@dataclass
class _Answer:
    index: int
    request: Request
    tokens: list[int] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)
    forced: list[bool] = field(default_factory=list)
    drafts: dict[int, Draft] = field(default_factory=dict)  # by the position at which each starts


def _add_drafts(recording: Recording, answer: _Answer) -> None:
    runs, signals = np.zeros(len(recording), np.int8), np.zeros((len(recording), WHOLE_DRAFT), np.float32)
    for position, draft in answer.drafts.items():
        if truth := answer.tokens[position : position + len(draft.tokens)]:
            runs[position] = (draft.tokens[: len(truth)] == truth).cumprod().sum()
            signals[position, : len(draft.signals)] = draft.signals.clip(max=1)
    recording.draft_run, recording.draft_signals = runs, signals
    recording.hits[:], recording.confidence[:] = runs > 0, signals[:, 0]


def record_requests(
    engine: Engine,
    peek: Callable[[], dict[int, Draft]],
    trace: Callable[[Request, list[int], Recording], None],
    requests: Sequence[Request],
    seconds: float,
    on_progress: Callable[[dict[int, Recording]], None],
) -> dict[int, Recording]:
    """Either `peek` gives the drafts before each step, or `trace` adds the hits along a finished answer."""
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
            if answer.drafts:
                _add_drafts(recording, answer)
            trace(request, answer.tokens, recording)
            recording.mark_forced(answer.forced)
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
            for request_id, draft in peek().items():
                running[request_id].drafts[len(running[request_id].tokens)] = draft
            record = engine.advance(OFF)
            columns = record.target_confidence.tolist(), record.observation.forced.tolist()
            for output, confidence, forced in zip(record.outputs, *columns, strict=True):
                running[output.id].forced.append(forced > 0)
                running[output.id].tokens += output.token_ids
                running[output.id].confidences.append(confidence)
            if record.finished:
                collect([done.id for done in record.finished])
        collect(long_enough())
    finally:
        engine.reset()
    return dict(sorted(recordings.items()))
