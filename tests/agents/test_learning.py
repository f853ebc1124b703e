"""PPO learns through the env, and what it learned is what gets exported."""

from dataclasses import replace

import numpy as np
import pytest

from specrl.agents.ppo import Learner, Settings, one_thread
from specrl.agents.task import Task
from specrl.engine.core.settings import Constants
from specrl.engine.policy.actions import BATCH_PARTS, Actions
from specrl.engine.policy.features import BATCH_FEATURES, SEQUENCE_FEATURES
from specrl.engine.policy.rules import Rule
from specrl.envs.env import StepEnv
from specrl.envs.simulator.episode import SimulatedEpisode
from specrl.envs.workload.requests import Targets, resized
from specrl.envs.workload.scenario import Scenario
from tests.synthetic import machine_and_requests


def trained(task, constants, updates, **changes):
    actions = Actions(8, constants)
    envs = [StepEnv(SimulatedEpisode(task.machine, actions), task.texts, task.scenario) for _ in range(32)]
    learner = Learner(envs, replace(Settings(rollout_steps=16, learning_rate=5e-3), **changes), seed=0)
    with one_thread():
        for update in range(updates):
            learner.update(update / updates)
    return learner


def at_concurrency(*sizes):
    machine, requests = machine_and_requests(max(sizes))
    return Task(machine, requests, Scenario(sizes, max_batch_size=max(sizes)), 2000)


def test_before_any_update_the_network_is_the_rule():
    task, constants = at_concurrency(1, 4), Constants(token_weight=0.5)
    assert task.scores(trained(task, constants, 0).network) == task.scores(Rule.by_cost(constants))


def test_ppo_learns_to_draft_when_alone_and_not_under_load():
    task, timid = at_concurrency(1, 16), Constants(token_weight=0.01)  # this rule never drafts
    network = trained(task, timid, 25, hold=2, discount=0.5).network
    alone, crowded = np.divide(task.scores(network), task.scores(Rule.by_cost(timid)))
    assert alone > 1.3 and crowded > 0.98


def test_ppo_learns_a_prefill_budget_that_spares_running_requests():
    machine, requests = machine_and_requests(8)
    scenario = Scenario(
        pattern="poisson", rates=[0.2], objective="goodput", targets=Targets(tpot=(0.12,)), max_batch_size=8
    )
    task = Task(machine, [resized(r, 160, 16) for r in requests], replace(scenario, num_requests=200), 0)
    greedy = Constants(least_knees=30, most_knees=30)  # this rule reads a whole prompt at once
    network = trained(task, greedy, 20, hold=4, discount=0.8).network
    assert task.scores(network)[0] > task.scores(Rule.by_cost(greedy))[0] + 0.05


@pytest.mark.parametrize("slots", [1, 5])
def test_the_compiled_forward_pass_makes_the_trained_networks_decisions(slots):
    learner, rng, parts = (
        trained(at_concurrency(2), Constants(), 1, rule_share=None),
        np.random.default_rng(0),
        len(BATCH_PARTS),
    )
    chosen = set()
    for _ in range(20):
        batch, own = rng.normal(size=len(BATCH_FEATURES)), rng.normal(size=(slots, len(SEQUENCE_FEATURES)))
        rows = np.hstack([np.tile(batch, (slots, 1)), own]).astype(np.float32)
        expected, _ = learner.ppo.predict(rows, deterministic=True)
        action = learner.network.act(
            {"batch": np.float32(batch), "mask": np.ones(slots), "sequences": np.float32(own.ravel())}
        )
        assert (action[:parts] == expected[:, :parts]).all()
        assert (expected[:, parts:] == action[parts:].reshape(2, slots).T).all()
        chosen.add(tuple(action))
    assert len(chosen) > 3
