"""PPO learns, and what it learned is what gets exported."""

from dataclasses import replace

import numpy as np
import pytest

from specrl.agents.learner import Learner
from specrl.agents.rehearsal import Rehearsal, blank_policy
from specrl.engine.control.actions import Actions
from specrl.engine.control.features import FEATURES
from specrl.engine.control.rules import OFF, Rule, Setting
from specrl.envs.slots import SlotEnv
from specrl.envs.twin import Twin, Weather, replay_request
from specrl.envs.worlds import twin_worlds
from tests.synthetic import machine_and_requests, recording


def mean_depth(machine, policy, hit_rate, batch_size, weather=None):
    """Once each sequence has a history."""
    twin = Twin(machine, weather)
    for seed in range(batch_size):
        twin.submit(replay_request(recording(hit_rate, length=400, seed=100 + seed)))
    twin.fill()
    return np.mean([twin.advance(policy).used for _ in range(40)][10:])


@pytest.fixture(scope="module")
def learned():
    """From random weights, with no rule to imitate and no floor or trim to lean on."""
    machine, requests = machine_and_requests(16)
    blank = blank_policy(machine, "throughput")
    blank = replace(
        blank, actions=Actions(depth_only=True), layers=[(blank.layers[0][0][:9], np.zeros(9, np.float32))]
    )
    rehearsal = Rehearsal(machine, requests, blank, Rule({1: Setting(2), 5: Setting(0)}), seed=0)
    for update in range(40):
        rehearsal.improve(update / 40, learning_rate=3e-3)
    return machine, rehearsal


def test_ppo_goes_deep_when_easy_shallow_when_hard_and_to_zero_under_load(learned):
    machine, rehearsal = learned
    policy = rehearsal.policy()
    # The optimum is 7 for the easy text (the knee), 1 or 2 for the hard one, and 0 past the knee.
    assert mean_depth(machine, policy, 0.95, 1) >= 5.5
    assert 0.5 <= mean_depth(machine, policy, 0.3, 1) <= 3
    assert max(mean_depth(machine, policy, rate, 16) for rate in (0.3, 0.95)) <= 0.05


def test_a_slowed_drafter_shortens_the_drafts(learned):
    machine, rehearsal = learned
    policy = rehearsal.policy()
    assert mean_depth(machine, policy, 0.6, 1, Weather(draft=2)) < mean_depth(
        machine, policy, 0.6, 1, Weather(target=2)
    )


def test_the_numpy_runtime_makes_the_trained_networks_decisions():
    machine, requests = machine_and_requests(8)
    rehearsal = Rehearsal(machine, requests, blank_policy(machine, "throughput"), OFF, seed=1)
    rehearsal.improve(0)
    rows = rehearsal.learner.ppo.rollout_buffer.observations
    rows = rows[rows.any(1)]
    expected, _ = rehearsal.learner.ppo.predict(rows, deterministic=True)
    assert len(np.unique(expected, axis=0)) > 3
    assert (rehearsal.policy().choose(rows) == expected).all()


@pytest.mark.parametrize("steps", [1, 65])
def test_fault_17_tiny_rollouts_leave_the_weights_finite(steps):
    machine, requests = machine_and_requests(1)
    env = SlotEnv(
        twin_worlds(machine, requests, blank_policy(machine, "throughput"), OFF, seed=0)[:1],
        Actions(),
        FEATURES,
    )
    assert np.isfinite(env.reset()).all()  # no draft yet: 0 of 0 accepted
    learner = Learner(env, steps, seed=0)
    before = learner.layers()[0][0]
    learner.update(1e-3, 0.01)
    env.deadline = 0  # the next rollout holds a single decision
    learner.update(1e-3, 0.01)
    assert all(np.isfinite(array).all() for array in learner.state().values())
    assert (learner.layers()[0][0] != before).any()
