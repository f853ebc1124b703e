"""PPO beats the planner, and what it learned is what gets exported."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from specrl.agents import deployments, pretrain
from specrl.agents.episodes import SimulatedSource
from specrl.agents.gains import Gain
from specrl.agents.live import LiveSource
from specrl.agents.ppo import Learner, Settings, one_thread
from specrl.agents.task import Task
from specrl.engine.core.settings import Constants
from specrl.engine.costs.hardware import on_hardware
from specrl.engine.policy.auto import auto, load_network
from specrl.engine.policy.network import Network, forward
from specrl.engine.policy.price_features import BATCH_WIDTH
from specrl.engine.policy.rules import PLANNER, Rule
from specrl.envs.reward import UserReward
from specrl.envs.simulator.drift import Drift
from specrl.envs.simulator.engine import Simulator
from specrl.envs.simulator.episode import SimulatedEpisode
from specrl.envs.simulator.machine import Machine, replay_request
from specrl.envs.simulator.recordings import BUNDLED, bundled_recordings
from specrl.envs.workload.requests import Targets, resized
from specrl.envs.workload.scenario import Scenario

QUICK = Settings(groups=1, group_size=12, learning_rate=0.05)


@pytest.fixture(scope="module")
def h100():
    recorded = on_hardware(bundled_recordings(), "h100:8b:0.5b")
    return Machine.of(recorded, 32, 8), [replay_request(each) for each in recorded.recordings]


def trained(source, updates, settings=QUICK):
    learner = Learner(source, Network.untrained(), settings, seed=0)
    with one_thread():
        for update in range(updates):
            learner.update(update / updates)
    return learner


def under_targets(machine, texts, seed=0):
    targets = Targets((0.6,), (0.008, 0.03))
    scenario = Scenario(pattern="poisson", objective="goodput", targets=targets, num_requests=150, seed=seed)
    return Task(machine, [resized(text, 2000, 40) for text in texts], scenario, 0, 0.9)


def test_before_any_update_the_network_is_the_planner(h100):
    task = under_targets(*h100).at_rates([3.0], 60)
    assert task.scores(trained(SimulatedSource(task), 0).network) == task.scores(PLANNER)


def test_tuned_constants_become_a_network_that_runs_as_they_do(h100):
    constants = Constants(token_weight=1.5, most_knees=20, least_knees=0.1, length_penalty=0.5)
    task, network = (
        under_targets(*h100).at_rates([5.0], 60),
        auto().with_constants(constants, has_targets=True),
    )
    assert task.scores(network) == pytest.approx(task.scores(Rule.by_cost(constants)), rel=1e-4)
    assert task.scores(network) != pytest.approx(task.scores(PLANNER), rel=1e-4)


def test_ppo_beats_the_planners_capacity_on_other_arrivals(h100):
    network = trained(SimulatedSource(under_targets(*h100), drifting_share=0), 25).network
    unseen = [under_targets(*h100, seed) for seed in range(1, 5)]
    gain = Gain.of(*(np.log([task.search(each)[0] for task in unseen]) for each in (network, PLANNER)))
    assert gain.is_clear and gain.mean > np.log(1.05)


def test_live_ppo_learns_a_cost_that_the_planner_is_not_told_of_and_wins_its_trial(h100):
    machine, texts = h100
    engine, scenario = Simulator(machine, Drift(ragged=0.4, jitter=0.03)), Scenario([8])
    source = LiveSource(engine, texts[:30], scenario, seconds=40)
    network = trained(source, 20, source.settings).network
    pairs = iter(range(4))
    gain = replace(source, prompts=texts[30:]).trial(
        network, PLANNER, 0, lambda: next(pairs, None) is not None
    )
    assert gain.episodes == 7 and gain.low > np.log(1.05)


def test_ppo_serves_a_reward_that_the_planner_does_not_know(h100):
    machine, texts = h100
    scenario = Scenario(pattern="poisson", rates=[6.0], num_requests=25)
    task = Task(machine, [resized(text, 2000, 16) for text in texts], scenario, 0)
    reward = UserReward("waiting", lambda info: -sum(info["ttft"]))
    source = SimulatedSource(task, reward, drifting_share=0)
    network = trained(source, 8, replace(QUICK, schedules_prompts=True, threads=1)).network

    def mean_ttft(controller):
        (episode := SimulatedEpisode(machine)).play(controller, task.arriving(6.0, seed=99))
        return episode.latencies()[0].mean()

    assert mean_ttft(network) < 0.85 * mean_ttft(PLANNER)


def test_the_compiled_network_gives_the_trained_ones_outputs(h100):
    learner = Learner(SimulatedSource(under_targets(*h100)), auto(), QUICK, seed=0)
    features = np.random.default_rng(0).normal(size=(20, BATCH_WIDTH)).astype(np.float32)
    with torch.no_grad():
        expected = learner._policy(torch.tensor(features), deterministic=True)[0].numpy()
    compiled = [forward(learner.network.arrays.layers, row) for row in features]
    assert expected.std() > 0.1 and np.allclose(compiled, expected, atol=1e-4)


def test_a_return_is_the_gain_over_the_baseline_in_the_same_episode(h100):
    machine, texts = h100
    source = SimulatedSource(Task(machine, texts, Scenario([2]), 300), drifting_share=0)
    silent = replace(QUICK, group_size=2, noise_without_targets=1e-9)
    plain = Network.untrained().with_constants(Constants(token_weight=0.3, draft_price=12), has_targets=False)
    assert Learner(source, auto(), silent, 0, auto()).update(0) == 0
    assert Learner(source, auto(), silent, 0, plain).update(0) > 0.2


def test_the_shipped_network_beats_the_planner_on_deployments_and_texts_that_it_never_saw():
    gains = []
    for index in range(8):
        rng = np.random.default_rng([2**41, index])
        texts = deployments.random_texts(BUNDLED / "held-out.safetensors", rng)
        machine, _ = deployments.random_machine(texts, rng)
        task = deployments.goodput_task(machine, texts, deployments.random_trace(rng), rng)
        gains.append(task.search(auto())[0] / task.search(PLANNER)[0])
    assert np.median(gains) > 1.05


def test_the_script_that_makes_auto_repeats_exactly(tmp_path, monkeypatch):
    monkeypatch.setattr(pretrain, "SETTINGS", replace(pretrain.SETTINGS, groups=2, group_size=4))
    for name in "ab":
        pretrain.pretrain(tmp_path / name, updates=2)
    assert all(
        (array == load_network(tmp_path / "b").weights[name]).all()
        for name, array in load_network(tmp_path / "a").weights.items()
    )
    weights = load_network(tmp_path / "a").weights
    assert weights["base.output.bias"].any() or weights["targeted.output.bias"].any()
