"""Every request's state, as rows of one array, so that a step takes the same operations at any load."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from specrl.engine.core.acceptance import band_of
from specrl.engine.costs.model import Floats, Ints

# An engine has two drafters: whichever --draft names, and lookup beside it. Arrays are indexed so.
MAIN, LOOKUP = 0, 1
DRAFTER_NAMES = ("model", "lookup")  # in policies' features and in metrics
NUM_DRAFTERS = len(DRAFTER_NAMES)
NO_ID = -1  # of a free row
States = NDArray[np.void]


class Acceptance(NamedTuple):
    """Each sequence's history with each drafter, [N, drafters]. Tokens after a miss were never tried."""

    recent_hits: Floats
    recent_trials: Floats
    hits: Floats
    trials: Floats
    last_accepted: Floats
    last_was_whole: Floats  # 1 if censored: the draft might have gone on hitting
    mean_accepted: Floats


_NO_HISTORY = (0, 0, 0, 0, 0, 0, 2)
HISTORY_KEPT = np.array([0.7, 0.7, 1, 1, 0, 0, 0.8])  # of each field of Acceptance, at each draft

STATE = np.dtype(
    [
        ("id", np.int64),
        ("context", np.int64),  # prompt and output so far
        ("tokens_left", np.int64),
        ("generated", np.int64),
        ("unread", np.int64),  # tokens, other than the last, that the target has yet to prefill
        ("arrival", float),
        ("temperature", float),
        ("band", np.int64),  # the temperature's, in the calibration
        ("slo_ttft", float),
        ("slo_tpot", float),
        ("first_token_at", float),
        ("deadline", float),  # for the last token; -inf once a target is missed for good
        ("target_confidence", float),
        ("draft_confidence", float),
        ("history", float, (NUM_DRAFTERS, len(Acceptance._fields))),
    ]
)


def new_state(
    request_id: int,
    prompt_tokens: int,
    max_tokens: int,
    arrival: float,
    temperature: float = 0.0,
    slo_ttft: float = math.inf,
    slo_tpot: float = math.inf,
) -> tuple[Any, ...]:
    lengths = (prompt_tokens, max_tokens, 0, prompt_tokens - 1)
    given = (arrival, temperature, band_of(temperature), slo_ttft, slo_tpot)
    return request_id, *lengths, *given, math.inf, math.inf, 0.5, 0.5, _NO_HISTORY


def with_row(column: NDArray[Any], row: int) -> NDArray[Any]:
    """An array that an engine keeps beside the ledger, grown if need be to hold this row."""
    if row < len(column):
        return column
    return np.concatenate([column, np.zeros((row + 16, *column.shape[1:]), column.dtype)])


class SequenceTable:
    """Rows are reused. `states` is replaced when it grows."""

    def __init__(self) -> None:
        self.states: States = np.zeros(0, STATE)
        self.row_of: dict[int, int] = {}  # by request id
        self._free: list[int] = []

    def __getitem__(self, field: str) -> NDArray[Any]:
        return self.states[field]

    def add(self, request_id: int, *facts: Any) -> int:
        """The arguments are those of `new_state`."""
        if not self._free:
            size = len(self.states)
            self.states = with_row(self.states, size)
            self._free = list(reversed(range(size, len(self.states))))
        row = self.row_of[request_id] = self._free.pop()
        self.states[row] = new_state(request_id, *facts)
        return row

    def remove(self, request_id: int) -> None:
        row = self.row_of.pop(request_id)
        self["id"][row] = NO_ID
        self._free.append(row)

    def deliver(self, rows: Ints, tokens: Ints, now: float) -> None:
        generated = self["generated"][rows]
        if np.count_nonzero(generated) < len(rows):
            self._start_clocks(rows[(generated == 0) & (tokens > 0)], now)
        self["generated"][rows] = generated + tokens
        self["context"][rows] += tokens
        self["tokens_left"][rows] -= tokens

    def _start_clocks(self, rows: Ints, now: float) -> None:
        states = self.states.take(rows)
        later_tokens = np.maximum(states["tokens_left"] - 1, 1e-9)  # never 0 times no target
        is_late = now - states["arrival"] > states["slo_ttft"]
        self["first_token_at"][rows] = now
        self["deadline"][rows] = np.where(is_late, -math.inf, now + states["slo_tpot"] * later_tokens)

    def add_drafts(self, rows: Ints, drafters: Ints, used: Ints, accepted: Ints) -> None:
        """Verified drafts, none of them empty."""
        trials, history = np.minimum(used, accepted + 1), self["history"]
        news = np.array([accepted, trials, accepted, trials, accepted, accepted == used, 0.2 * accepted])
        history[rows, drafters] = history[rows, drafters] * HISTORY_KEPT + news.T
