"""How much of a text's decoding time each of its tokens stands for.

In an easy stretch the next step would deliver many tokens anyway, so drafting deeper there saves less
than its tokens suggest. The twin knows the text ahead, and can pay a step for the steps that it saves.
"""

from itertools import islice
from weakref import WeakKeyDictionary

import numpy as np

from specrl.engine.control.chances import Chances, band_of
from specrl.engine.control.ledger import LOOKUP, MAIN, with_row
from specrl.engine.control.observation import Priors
from specrl.engine.costs import Floats, Ints
from specrl.engine.recordings import Recording
from specrl.envs.replay import Replay, Shelf, replay_of

DEPTH, FLOOR = 4, 0.21  # the rest of a text is taken to verify this deep, down to this survival

_known: WeakKeyDictionary[Recording, tuple[Floats, Floats]] = WeakKeyDictionary()  # signals, savings


def steps_saved(replay: Replay, drafter: int, calibrated: Chances, temperature: float) -> Floats:
    """[positions, max depth + 1]: by the first, second, ... token delivered from each position.

    `drafter` is the one that will draft the rest.
    """
    length, _, depth = replay.signals.shape
    bands = np.full(length, band_of(temperature))
    survival = calibrated.survival(bands, drafter, replay.signals[:, drafter, :DEPTH])
    survival = survival * (survival >= FLOOR)
    reached = np.pad(survival, ((0, 0), (1, 1)), constant_values=((0, 0), (1, 0)))
    chances = -np.diff(reached)  # of delivering 1, 2, ... tokens
    to_go = np.zeros(2 * length + chances.shape[1])  # texts wrap around
    for at in reversed(range(2 * length)):
        to_go[at] = 1 + chances[at % length] @ to_go[at + 1 : at + 1 + chances.shape[1]]
    saved: Floats = -np.diff(to_go)[(np.arange(length)[:, None] + np.arange(depth + 1)) % length]
    return saved


class Savings:
    """`steps_saved` for every place on a twin's shelf."""

    def __init__(self, shelf: Shelf, priors: Priors) -> None:
        self._shelf, self._priors, self._seen = shelf, priors, 0
        self._table = np.zeros((0, shelf.depth + 1))

    def at(self, places: Ints) -> Floats:
        for recording, start in islice(self._shelf.starts.items(), self._seen, None):
            self._table = with_row(self._table, start + len(recording))
            self._table[start : start + len(recording)] = self._of(recording)
        self._seen = len(self._shelf.starts)
        return self._table[places]

    def _of(self, recording: Recording) -> Floats:
        priors, temperature = self._priors, recording.temperature
        replay = replay_of(recording, priors.calibration.at(temperature), self._shelf.depth)
        if recording not in _known or _known[recording][0] is not replay.signals:
            drafter = MAIN if priors.costs.draft else LOOKUP
            _known[recording] = replay.signals, steps_saved(replay, drafter, priors.chances, temperature)
        return _known[recording][1]
