"""The v0 envs stay as they were released."""

from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from stable_baselines3.common.env_checker import check_env as check_env_for_sb3
from stable_baselines3.common.vec_env import DummyVecEnv

import specrl.envs  # noqa: F401 (registers the envs)
from specrl import SamplingParams
from specrl.engine.control.observation import Priors
from specrl.engine.control.rules import OFF
from specrl.engine.control.version1 import BATCH_FEATURES, SEQUENCE_FEATURES
from specrl.envs.twin import Drift, Machine, Twin, replay_request
from specrl.envs.version0 import prices
from specrl.envs.workloads import resized
from tests.synthetic import KNEE, easy_and_hard, recording


def twin(**options):
    return gymnasium.make(
        "specrl/Twin-v0", recordings=easy_and_hard(), **{"max_batch_size": 4} | options
    ).unwrapped


@pytest.fixture
def live(tiny_target):
    def make(max_tokens=12, **options):
        settings = {"target": tiny_target, "draft": tiny_target, "device": "cpu", "max_batch_size": 4}
        params = SamplingParams(max_tokens)
        made = gymnasium.make(
            "specrl/Live-v0", prompts=["a b", "cc"], params=params, profile_seconds=0, **settings | options
        )
        return made.unwrapped

    return make


def test_both_envs_pass_both_checkers_and_share_their_spaces(live):
    envs = [live(), twin(), twin(depth_only=False)]
    for env in envs:
        check_env(env, skip_render_check=True)
        check_env_for_sb3(env)
    assert (envs[0].observation_space, envs[0].action_space) == (
        envs[1].observation_space,
        envs[1].action_space,
    )


def test_the_observation_shows_batch_size_acceptance_and_latency():
    def after_steps(drift):
        env = twin(max_batch_size=16)
        env.engine.set_drift(drift)
        env.reset(seed=1)
        for _ in range(8):
            observation, *_ = env.step(np.full(16, 4))
        return (
            observation,
            dict(zip(BATCH_FEATURES, observation["batch"], strict=True)),
            env.engine.observe(),
        )

    observation, batch, seen = after_steps(Drift())
    size = int(observation["mask"].sum())
    assert size == len(seen) > 1 and batch["batch_size"] == pytest.approx(np.log2(size) / 2 - 1)
    shown = observation["sequences"].reshape(16, -1)[:size, SEQUENCE_FEATURES.index("model_rate")]
    true = seen.acceptance.hits[:, 0] / np.maximum(seen.acceptance.trials[:, 0], 1)
    assert np.corrcoef(shown, true)[0, 1] > 0.95
    _, slowed, _ = after_steps(Drift(target=2))
    assert (
        slowed["verify_latency"] > batch["verify_latency"]
        and slowed["verify_drift"] > batch["verify_drift"] + 0.25
    )


def test_reward_is_tokens_less_priced_time():
    env = twin()
    env.reset(seed=0)
    rate = env.engine.observe().rate
    _, reward, _, _, info = env.step(np.full(4, 3))
    assert reward == pytest.approx(info["delivered"].sum() - rate * info["step_seconds"])


def test_load_varies_within_and_between_episodes():
    env, episodes = twin(max_batch_size=16, max_steps=10**6), []
    for seed in range(6):
        env.reset(seed=seed)
        episodes.append([env.step(np.full(16, 4))[4]["batch_size"] for _ in range(400)])
    assert len({sizes[0] for sizes in episodes}) > 2 and all(len(set(sizes)) > 1 for sizes in episodes)
    assert np.min(episodes) == 1 and np.max(episodes) >= 14


def test_info_counts_only_delivered_tokens(live):
    env = live(max_tokens=3, num_requests=5)
    env.reset(seed=0)
    total, terminated = 0, False
    while not terminated:
        _, _, terminated, _, info = env.step(np.full(4, 8))
        total += info["delivered"].sum()
    assert total == 15


@pytest.mark.parametrize(("choice", "depth"), [(0, 2), (3, 5)])
def test_an_action_counts_depths_from_min_depth(live, choice, depth):
    env = live(min_depth=2, max_depth=5)
    env.reset(seed=0)
    assert set(env.step(np.full(4, choice))[4]["depths"]) == {depth}


def test_empty_slots_and_last_tokens_get_no_draft(live):
    env = live(max_tokens=1, num_requests=1)
    env.reset(seed=0)
    assert env.step(np.full(4, 8))[4]["depths"].tolist() == [0]
    env.reset(seed=0)
    with pytest.raises(ValueError, match="outside"):
        env.step(np.full(4, 9))


def test_a_step_limit_truncates_and_a_drained_workload_terminates():
    def last_info(**options):
        envs = DummyVecEnv([lambda: twin(**options)])
        envs.reset()
        for steps in range(1, 1000):
            _, _, (done,), (info,) = envs.step(np.full((1, 4), 4))
            if done:
                return steps, info

    steps, info = last_info(max_steps=10)
    assert steps == 10 and info["TimeLimit.truncated"] and info["terminal_observation"]["mask"].any()
    _, info = last_info(num_requests=2)
    assert not info["TimeLimit.truncated"] and not info["terminal_observation"]["mask"].any()


def test_objectives_value_the_sequences_at_stake():
    engine = Twin(Machine(Priors(KNEE)))
    for length, target in ((20, 0.08), (100, 1.0), (20, 0.001)):
        engine.submit(replace(resized(replay_request(recording(0.5)), None, length), slo_tpot=target))
    engine.fill()
    engine.advance(OFF)
    pressed, safe, lost = prices(engine.observe(), "goodput")[0]
    assert pressed > 5 * max(safe, lost)
    short, longest, _ = prices(engine.observe(), "makespan")[0]
    assert longest > 5 * short
