"""The sequence table: every request's state, as one row of a structured array."""

import math
from typing import Annotated, Any

from numpy.typing import NDArray

from specrl.engine.core.arrays import Array, Ints, with_row, zeros
from specrl.engine.core.compiler import compiled, subroutine

# An engine has two drafters: whichever --draft names, and n-gram lookup beside it. Arrays are indexed so.
MAIN, LOOKUP = 0, 1
DRAFTER_NAMES = ("model", "lookup")  # in policies' features and in metrics
NUM_DRAFTERS = len(DRAFTER_NAMES)
NO_ID = -1  # of a free row
NUM_BANDS = 21  # temperatures to the nearest tenth; the last band takes all from 2 up


class History:
    """A sequence's acceptance with one drafter. Tokens after a miss were never tried, and are no trials."""

    recent_hits: float
    recent_trials: float
    hits: float
    trials: float
    last_accepted: float
    last_was_whole: float  # 1 if censored: the draft might have gone on hitting
    mean_accepted: float


class SequenceState:
    id: int
    row: int
    context: int  # prompt and output so far
    tokens_left: int
    generated: int
    unread: int  # tokens, other than the last, that the target has yet to prefill
    arrival: float
    temperature: float
    band: int  # of the temperature, in the acceptance model
    slo_ttft: float
    slo_tpot: float
    in_job: bool
    first_token_at: float
    deadline: float  # for the last token; -inf once a target is missed for good
    target_confidence: float
    draft_confidence: float
    history: Annotated[Array[History], NUM_DRAFTERS]
    is_counted: bool  # in the statistics of the traffic
    # Under asynchronous scheduling: the last verified draft, which the history does not have yet.
    late_drafter: int
    late_used: int
    late_accepted: int
    # The scheduler's.
    is_admitted: bool
    was_considered: bool  # for a chunk of this step
    goes_last: bool
    rank: float
    chunk_tokens: int
    # The draft estimate: what the drafters know before they draft. An engine writes it into each observation.
    main_room: int  # how deep each drafter can go
    lookup_room: int
    draft_lag: int  # tokens, other than the last, that the main drafter must read first
    forced: int  # next tokens that its grammar leaves no choice in
    lookup_match: int  # the length of the text that lookup has found again, those included
    foreseen: Annotated[Ints, NUM_DRAFTERS]  # tokens that would be accepted; only the simulator knows


@compiled
def start_sequence(
    table: Array[SequenceState],
    row: int,
    request_id: int,
    prompt_tokens: int,
    max_tokens: int,
    arrival: float,
    temperature: float,
    slo_ttft: float,
    slo_tpot: float,
) -> None:
    """In a row of zeros."""
    sequence = table[row]
    sequence.id, sequence.row, sequence.arrival = request_id, row, arrival
    sequence.context, sequence.unread, sequence.tokens_left = prompt_tokens, prompt_tokens - 1, max_tokens
    sequence.temperature = temperature
    sequence.band = max(0, round(min(10 * temperature, NUM_BANDS - 1)))
    sequence.slo_ttft, sequence.slo_tpot = slo_ttft, slo_tpot
    sequence.first_token_at = sequence.deadline = math.inf
    sequence.target_confidence = sequence.draft_confidence = 0.5
    for drafter in range(NUM_DRAFTERS):
        sequence.history[drafter].mean_accepted = 2


@subroutine
def deliver(sequence: SequenceState, tokens: int, now: float) -> None:
    if tokens and not sequence.generated:
        later_tokens = max(sequence.tokens_left - 1, 1e-9)  # not 0, which times an infinite target is NaN
        is_late = now - sequence.arrival > sequence.slo_ttft
        sequence.first_token_at = now
        sequence.deadline = -math.inf if is_late else now + sequence.slo_tpot * later_tokens
    sequence.generated += tokens
    sequence.context += tokens
    sequence.tokens_left -= tokens


@subroutine
def add_to_history(history: History, used: int, accepted: int) -> None:
    """A verified draft of `used` tokens, at least one."""
    trials = min(used, accepted + 1)
    history.recent_hits = 0.7 * history.recent_hits + accepted
    history.recent_trials = 0.7 * history.recent_trials + trials
    history.hits += accepted
    history.trials += trials
    history.last_accepted, history.last_was_whole = accepted, accepted == used
    history.mean_accepted = 0.8 * history.mean_accepted + 0.2 * accepted


@compiled
def latencies(table: Array[SequenceState], row: int, now: float) -> tuple[float, float, bool]:
    """Of a sequence that ends now: its TTFT, its TPOT, and whether both met their targets."""
    sequence = table[row]
    ttft = sequence.first_token_at - sequence.arrival
    tpot = (now - sequence.first_token_at) / max(sequence.generated - 1, 1)
    return ttft, tpot, ttft <= sequence.slo_ttft and tpot <= sequence.slo_tpot


class SequenceTable:
    """Rows are reused. `states` is replaced when it grows."""

    def __init__(self) -> None:
        self.states = zeros(SequenceState, 0)
        self.row_of: dict[int, int] = {}  # by request id
        self._free: list[int] = []

    def __getitem__(self, field: str) -> NDArray[Any]:
        return self.states[field]

    def add(
        self,
        request_id: int,
        prompt_tokens: int,
        max_tokens: int,
        arrival: float,
        temperature: float = 0.0,
        targets: tuple[float, float] = (math.inf, math.inf),
    ) -> int:
        """Returns its row. `targets` are for the TTFT and the TPOT, in seconds."""
        if not self._free:
            size = len(self.states)
            self.states = with_row(self.states, size)
            self._free = list(reversed(range(size, len(self.states))))
        row = self.row_of[request_id] = self._free.pop()
        self.states[row : row + 1].view("u1")[:] = 0
        start_sequence(
            self.states, row, request_id, prompt_tokens, max_tokens, arrival, temperature, *targets
        )
        return row

    def remove(self, request_id: int) -> None:
        row = self.row_of.pop(request_id)
        self["id"][row] = NO_ID
        self._free.append(row)
