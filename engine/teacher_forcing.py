"""Makes recordings: generate plainly, then ask the draft model about every position."""

import time
from collections.abc import Callable, Sequence

from specrl.engine.control.rules import OFF
from specrl.engine.drafters import ModelDrafter
from specrl.engine.interface import PREFILL_CHUNK, Engine
from specrl.engine.models.runner import Segment
from specrl.engine.recordings import AFTER_MISS, Recording
from specrl.engine.requests import Request
from specrl.engine.sampling import Rows
from specrl.engine.scheduler import Scheduler
from specrl.engine.sequence import LiveSequence

GENERATING_SHARE = 0.85  # of the time; the rest is for the draft model to read the unfinished texts
MIN_TOKENS = 8  # of a text cut short by the clock


def record_requests(
    engine: Engine,
    scheduler: Scheduler,
    drafter: ModelDrafter | None,
    requests: Sequence[Request],
    seconds: float,
    on_progress: Callable[[dict[int, Recording]], None],
) -> dict[int, Recording]:
    deadline = time.perf_counter() + GENERATING_SHARE * seconds
    # Just past the knee: a wider batch is no faster, and more of it would be cut short.
    width = min(engine.max_batch_size, max(4, 2 * engine.priors.costs.target.knee_tokens))
    upcoming = list(enumerate(requests))[::-1]
    running: dict[int, tuple[int, LiveSequence, list[float]]] = {}
    recordings: dict[int, Recording] = {}

    def collect(request_ids: list[int]) -> None:
        for request_id in request_ids:
            engine.abort(request_id)
            index, sequence, confidences = running.pop(request_id)
            start = sequence.sampling.prompt_length
            recording = Recording.of_text(
                sequence.tokens[:start], sequence.tokens[start:], sequence.state.temperature
            )
            recording.target_confidence[:] = confidences
            if drafter:
                _add_draft_hits(drafter, sequence, recording)
            recordings[index] = recording
        on_progress(recordings)

    def long_enough() -> list[int]:
        return [request_id for request_id, (_, _, seen) in running.items() if len(seen) >= MIN_TOKENS]

    try:
        while (upcoming or running) and not (
            time.perf_counter() > deadline and (recordings or long_enough())
        ):
            while upcoming and len(running) < width:
                index, request = upcoming.pop()
                request_id = engine.submit(request)
                running[request_id] = index, scheduler.waiting[request_id], []
            if record := engine.advance(OFF):
                for state in record.observation.sequences:
                    running[int(state.id)][2].append(state.target_confidence)
                if record.finished:
                    collect([int(done.state.id) for done in record.finished])
        collect(long_enough())
    finally:
        engine.reset()
    return dict(sorted(recordings.items()))


def _add_draft_hits(drafter: ModelDrafter, sequence: LiveSequence, recording: Recording) -> None:
    """Positions past the draft model's context stay unknown."""
    tokens, table, first = sequence.tokens, sequence.draft_pages, sequence.sampling.prompt_length
    end = min(len(tokens), drafter.runner.model.shape.max_length - AFTER_MISS)
    try:
        if end <= first or table.reserve(end + AFTER_MISS) < end + AFTER_MISS:
            return
        drafter.catch_up(sequence, first - 1)
        picks: list[int] = []
        for start in range(first, end, PREFILL_CHUNK):
            size = min(PREFILL_CHUNK, end - start)
            picked, confidence = drafter.guess(
                drafter.to_device(tokens[start - 1 : start - 1 + size]),
                [Segment(start - 1, size, table.pages, size)],
                [Rows(sequence.sampling, start, size, tokens)],
            )
            picks += picked.tolist()
            recording.confidence[start - first : start - first + size] = confidence.tolist()
        recording.hits[: end - first] = [
            pick == token for pick, token in zip(picks, tokens[first:], strict=False)
        ]
        _follow_misses(drafter, sequence, recording, picks)
    finally:
        table.keep(0)


def _follow_misses(
    drafter: ModelDrafter, sequence: LiveSequence, recording: Recording, picks: list[int]
) -> None:
    """Lets the drafter run on from each wrong pick, as it does live.

    From the last miss to the first, so that each run overwrites only cache that is no longer needed.
    A run stops once the draft is so unlikely that any floor or trim would have cut it.
    """
    first, pages = sequence.sampling.prompt_length, sequence.draft_pages.pages
    for offset in (recording.hits == 0).nonzero()[0][::-1].tolist():
        text = [*sequence.tokens[: first + offset], picks[offset]]
        likelihood = float(recording.confidence[offset])
        for step in range(AFTER_MISS):
            if likelihood < 0.02:
                break
            token, confidence = drafter.guess(
                drafter.to_device(text[-1:]),
                [Segment(len(text) - 1, 1, pages, 1)],
                [Rows(sequence.sampling, len(text), 1, text)],
            )
            text.append(int(token))
            recording.after_miss[offset, step] = float(confidence)
            likelihood *= float(confidence)
