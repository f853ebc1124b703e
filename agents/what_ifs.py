"""The second half of the warm start: learning from every choice that could have been made.

PPO sees the outcome of one choice for each decision, and the good choices differ by a few
hundredths of a token. The twin can resolve all of a sequence's choices against the same hits, so
the gradient of the expected reward needs no sampling over actions at all.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from specrl.engine.control.actions import Actions
from specrl.engine.control.policy import Policy
from specrl.engine.costs import Ints
from specrl.envs.worlds import TwinWorld

SEQUENCES_PER_STEP = 3  # or one in 24, so that very large batches are studied too
WANDER = 0.03  # of sequences take a random depth and source, so that unusual states are seen too


class WhatIfs(NamedTuple):
    rows: NDArray[np.float32]  # [samples, all features]
    gains: NDArray[np.float32]  # [samples, variants]: the batch's reward, less that of the policy's choice


def variants(actions: Actions) -> Ints:
    """[variants, parts]; -1 keeps the policy's own choice.

    Depth and source vary together, since at depth 0 neither alone would show what lookup offers.
    """
    if actions.depth_only:
        return np.arange(actions.sizes[0])[:, None]
    depths, sources, floors, worths = map(range, actions.sizes)
    return np.array(
        [(depth, source, -1, -1) for depth in depths for source in sources]
        + [(-1, -1, floor, -1) for floor in floors]
        + [(-1, -1, -1, worth) for worth in worths]
    )


def collect(worlds: list[TwinWorld], policy: Policy, samples: int, rng: np.random.Generator) -> WhatIfs:
    """Follow `policy`, trying every variant for a few sequences of each step."""
    changes = variants(policy.actions)
    rows, gains, count = [], [], 0
    while count < samples:
        for world in worlds:
            seen = world.observe()
            choices = policy.choose(seen)
            for index in (rng.random(len(seen)) < WANDER).nonzero()[0]:
                choices[index, :2] = rng.integers(policy.actions.sizes[:2])
            picked = rng.permutation(len(seen))[: max(SEQUENCES_PER_STEP, len(seen) // 24)]
            stacked = np.tile(choices, (1 + len(picked) * len(changes), 1, 1))
            for block, index in zip(np.split(stacked[1:], len(picked)), picked, strict=True):
                block[:, index] = np.where(changes < 0, choices[index], changes)
            _, values = world.step_first_of(stacked, luck=not world.engine.traits.sees_logits)
            rows.append(seen[picked])
            gains.append((values[1:] - values[0]).reshape(len(picked), -1))
            count += len(picked)
    return WhatIfs(np.concatenate(rows), np.concatenate(gains).astype(np.float32))


def expected_gain(probabilities: list[Tensor], gains: Tensor) -> Tensor:
    """For each sample, given each part's distribution over its choices."""
    if len(probabilities) > 1:
        depth, source, *rest = probabilities
        probabilities = [(depth[:, :, None] * source[:, None]).flatten(1), *rest]
    return (torch.cat(probabilities, 1) * gains).sum(1)
