"""PPO learns through the env, and what it learned is what gets exported."""

from dataclasses import replace

import numpy as np
import pytest

from specrl.agents.course import Course
from specrl.agents.ppo import Learner, Settings, one_thread
from specrl.engine.control.actions import BATCH_PARTS, Actions
from specrl.engine.control.features import BATCH_FEATURES, SEQUENCE_FEATURES
from specrl.engine.control.slack import Constants, SlackRule
from specrl.envs.compiled.world import twin_world
from specrl.envs.env import StepEnv
from specrl.envs.scenario import Scenario
from specrl.envs.workloads import Targets, resized
from tests.synthetic import machine_and_requests


def trained(course, constants, updates, **changes):
    actions = Actions(8, constants)
    envs = [StepEnv(twin_world(course.machine, actions), course.texts, course.scenario) for _ in range(32)]
    learner = Learner(envs, replace(Settings(rollout_steps=16, learning_rate=5e-3), **changes), seed=0)
    with one_thread():
        for update in range(updates):
            learner.update(update / updates)
    return learner


def held(*sizes):
    machine, requests = machine_and_requests(max(sizes))
    return Course(machine, requests, Scenario(sizes, max_batch_size=max(sizes)), 2000)


def test_before_any_update_the_network_is_the_rule():
    course, constants = held(1, 4), Constants(token_worth=0.5)
    assert course.scores(trained(course, constants, 0).network) == course.scores(SlackRule(constants))


def test_ppo_learns_to_draft_when_alone_and_not_under_load():
    course, timid = held(1, 16), Constants(token_worth=0.01)  # this rule never drafts
    network = trained(course, timid, 25, hold=2, discount=0.5).network
    alone, crowded = np.divide(course.scores(network), course.scores(SlackRule(timid)))
    assert alone > 1.3 and crowded > 0.98


def test_ppo_learns_a_prefill_budget_that_spares_running_requests():
    machine, requests = machine_and_requests(8)
    scenario = Scenario(
        pattern="poisson", rates=[0.2], objective="goodput", targets=Targets(tpot=(0.12,)), max_batch_size=8
    )
    course = Course(machine, [resized(r, 160, 16) for r in requests], replace(scenario, num_requests=200), 0)
    greedy = Constants(least_knees=30, most_knees=30)  # this rule reads a whole prompt at once
    network = trained(course, greedy, 20, hold=4, discount=0.8).network
    assert course.scores(network)[0] > course.scores(SlackRule(greedy))[0] + 0.05


@pytest.mark.parametrize("slots", [1, 5])
def test_the_numpy_runtime_makes_the_trained_networks_decisions(slots):
    learner, rng, parts = (
        trained(held(2), Constants(), 1, rule_share=None),
        np.random.default_rng(0),
        len(BATCH_PARTS),
    )
    chosen = set()
    for _ in range(20):
        batch, own = rng.normal(size=len(BATCH_FEATURES)), rng.normal(size=(slots, len(SEQUENCE_FEATURES)))
        rows = np.hstack([np.tile(batch, (slots, 1)), own]).astype(np.float32)
        expected, _ = learner.ppo.predict(rows, deterministic=True)
        action = learner.network.act({"batch": batch, "mask": np.ones(slots), "sequences": own.ravel()})
        assert (action[:parts] == expected[:, :parts]).all()
        assert (expected[:, parts:] == action[parts:].reshape(2, slots).T).all()
        chosen.add(tuple(action))
    assert len(chosen) > 3
