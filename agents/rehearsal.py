"""Learning in the twin: imitate the best rule, then let PPO improve on it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from stable_baselines3.common.logger import Logger

from specrl.agents.learner import Learner
from specrl.agents.measure import draft_table_of
from specrl.engine.control.actions import Actions
from specrl.engine.control.features import FEATURE_SETS, FEATURES
from specrl.engine.control.plan import Controller
from specrl.engine.control.policy import Policy
from specrl.engine.requests import Request
from specrl.envs.slots import SlotEnv
from specrl.envs.twin import Machine
from specrl.envs.workloads import Targets
from specrl.envs.worlds import twin_worlds

ROLLOUT_STEPS = 64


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
    ) -> None:
        self._blank = blank
        self._worlds = twin_worlds(
            machine, requests, blank.actions, rule, seed, blank.objective, targets, draft_table_of(blank)
        )
        self.env = SlotEnv(self._worlds, blank.actions, blank.feature_names)
        self.learner = Learner(self.env, ROLLOUT_STEPS, seed, logger)

    def imitate(self, decisions: int) -> None:
        observations, choices, count = [], [], 0
        while count < decisions:
            for world in self._worlds:
                observations.append(world.observe())
                choices.append(world.reference_choices())
                world.engine.step(self._blank.actions.to_plan(choices[-1]))
                count += len(choices[-1])
        columns = [FEATURES.index(name) for name in self._blank.feature_names]
        self.learner.imitate(np.concatenate(observations)[:, columns], np.concatenate(choices))

    def improve(self, progress: float) -> None:
        """One PPO update, `progress` of the way from 0 to 1. Steps and exploration both fade."""
        left = 1 - min(progress, 1)
        self.learner.update(learning_rate=1e-4 + 1.4e-3 * left, entropy_bonus=0.002 + 0.02 * left)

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
