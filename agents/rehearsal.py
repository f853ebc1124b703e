"""Learning in the twin: imitate the best rule, study what-ifs, then run PPO."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from stable_baselines3.common.logger import Logger
from torch import Tensor

from specrl.agents.learner import Learner
from specrl.agents.what_ifs import WhatIfs, collect, expected_gain
from specrl.engine.control.actions import Actions
from specrl.engine.control.features import FEATURE_SETS, FEATURES
from specrl.engine.control.plan import Controller
from specrl.engine.control.policy import Policy
from specrl.engine.requests import Request
from specrl.envs.slots import SlotEnv
from specrl.envs.twin import Machine
from specrl.envs.workloads import Targets
from specrl.envs.worlds import twin_worlds

STUDY_SHARE = 0.6
ROLLOUT_STEPS = 64
REMEMBERED_ROUNDS = 12  # older what-ifs assume neighbours that chose otherwise


class Rehearsal:
    """`blank` gives the features, actions, objective and metadata of the policies that come out."""

    def __init__(
        self,
        machine: Machine,
        requests: Sequence[Request],
        blank: Policy,
        rule: Controller,
        seed: int,
        targets: Targets | None = None,
        logger: Logger | None = None,
        round_samples: int = 4000,
    ) -> None:
        self._blank = blank
        self._worlds = twin_worlds(machine, requests, blank, rule, seed, targets)
        self._columns = [FEATURES.index(name) for name in blank.feature_names]
        self._rng = np.random.default_rng(seed)
        self._round_samples = round_samples
        self._studied: deque[WhatIfs] = deque(maxlen=REMEMBERED_ROUNDS)
        self.what_ifs = 0  # decisions studied
        self.env = SlotEnv(self._worlds, blank.actions, blank.feature_names)
        self.learner = Learner(self.env, ROLLOUT_STEPS, seed, logger)

    def imitate(self, decisions: int) -> None:
        """Learn to choose as the rule does, leaving other choices likely enough to be found."""
        rows, choices, count = [], [], 0
        while count < decisions:
            for world in self._worlds:
                rows.append(world.observe())
                choices.append(world.reference_choices())
                world.engine.step(world.seen, world.plan(choices[-1]))
                count += len(choices[-1])
        wanted = torch.from_numpy(np.concatenate(choices)).long()

        def loss(logits: Sequence[Tensor], batch: Tensor) -> Tensor:
            parts = (
                F.cross_entropy(part, wanted[batch, i], label_smoothing=0.5) for i, part in enumerate(logits)
            )
            return torch.stack(list(parts)).sum()

        self.learner.fit(np.concatenate(rows)[:, self._columns], loss, min(count // 8, 600), 4e-3)

    def study(self, progress: float) -> None:
        """One round of what-ifs, `progress` of the way from 0 to 1."""
        self._studied.append(collect(self._worlds, self.policy(), self._round_samples, self._rng))
        self.what_ifs += len(self._studied[-1].rows)
        rows, gains = (np.concatenate(parts) for parts in zip(*self._studied, strict=True))
        table, left = torch.from_numpy(gains), 1 - min(progress, 1)

        def loss(logits: Sequence[Tensor], batch: Tensor) -> Tensor:
            logs = [part.log_softmax(1) for part in logits]
            entropy = -torch.cat([log.exp() * log for log in logs], 1).sum(1)
            return -(
                expected_gain([log.exp() for log in logs], table[batch]) + (0.004 + 0.016 * left) * entropy
            ).mean()

        self.learner.fit(rows[:, self._columns], loss, self._round_samples // 40, 3e-4 + 2e-3 * left)

    @property
    def decisions(self) -> int:
        return self.what_ifs + self.env.decisions

    def advance(self, progress: float) -> None:
        """The next round of the whole schedule: what-ifs, then PPO."""
        if progress < STUDY_SHARE:
            self.study(progress / STUDY_SHARE)
            return
        if not self.env.decisions:
            for world in self._worlds:  # credit against the policy as it stands leaves PPO the least noise
                world.reference = self.policy()
        self.improve((progress - STUDY_SHARE) / (1 - STUDY_SHARE))

    def improve(self, progress: float, learning_rate: float = 2e-4) -> None:
        """One PPO update, `progress` of the way from 0 to 1. Steps and exploration both fade."""
        left = 1 - min(progress, 1)
        self.learner.update(learning_rate * (0.1 + 0.9 * left), entropy_bonus=0.002 + 0.01 * left)

    def policy(self) -> Policy:
        return replace(self._blank, layers=self.learner.layers())


def blank_policy(machine: Machine, objective: str, feature_names: Sequence[str] | None = None) -> Policy:
    """A policy of the right shape for this engine, which never drafts."""
    sees_logits = machine.traits.sees_logits
    names = tuple(feature_names or FEATURE_SETS["full" if sees_logits else "history"])
    actions = Actions(machine.max_depth, depth_only=not sees_logits)
    outputs = sum(actions.sizes)
    layer = np.zeros((outputs, len(names)), np.float32), np.zeros(outputs, np.float32)
    return Policy([layer], names, actions, machine.priors, objective)
