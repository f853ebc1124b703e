"""How much of a text's decoding time each of its tokens stands for.

In an easy stretch the next step would deliver many tokens anyway, so drafting deeper there saves less
than its tokens suggest. The twin knows the text ahead, and can pay a step for the steps that it saves.
"""

from weakref import WeakKeyDictionary

import numpy as np

from specrl.engine.costs import Floats
from specrl.envs.replay import Replay

DEPTH, FLOOR = 4, 0.21  # the rest of a text is taken to verify this deep, down to this survival

_known: WeakKeyDictionary[Replay, Floats] = WeakKeyDictionary()


def steps_saved(replay: Replay, source: int) -> Floats:
    """[positions, max depth + 1]: by the first, second, ... token delivered from each position.

    `source` is the row of `replay.drafts` that will draft the rest: 0 for the model, 1 for lookup.
    """
    if replay not in _known:
        length, width = len(replay.drafts), replay.drafts.shape[-1]
        survival = replay.drafts[:, source, : min(DEPTH, width - 1)]
        survival = survival * (survival >= FLOOR)
        reached = np.pad(survival, ((0, 0), (1, 1)), constant_values=((0, 0), (1, 0)))
        chances = -np.diff(reached)  # of delivering 1, 2, ... tokens
        to_go = np.zeros(2 * length + chances.shape[1])  # texts wrap around
        for at in reversed(range(2 * length)):
            to_go[at] = 1 + chances[at % length] @ to_go[at + 1 : at + 1 + chances.shape[1]]
        saved = -np.diff(to_go)[:length]
        _known[replay] = saved[(np.arange(length)[:, None] + np.arange(width)) % length]
    return _known[replay]
