"""The v1 envs, and agents and controllers on either side of them."""

import re
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from stable_baselines3 import PPO
from stable_baselines3.common.env_checker import check_env as check_env_for_sb3
from stable_baselines3.common.env_util import make_vec_env

import specrl.envs  # noqa: F401 (registers the envs)
from specrl import LLM, InputError, SamplingParams, baseline, evaluate
from specrl.engine.policy.actions import BATCH_PARTS
from specrl.engine.policy.features import BATCH_FEATURES, SEQUENCE_FEATURES
from tests.synthetic import easy_and_hard

GOODPUT = {"arrivals": "poisson", "rate": 0.5, "slo_ttft": 1.0, "slo_tpot": [0.07, 0.3], "num_requests": 40}


def simulator(**options):
    return gymnasium.make("specrl/Twin-v1", recordings=easy_and_hard(), **{"max_batch_size": 4} | options)


@pytest.fixture
def live_settings(tiny_target):
    models = {"target": tiny_target, "draft": tiny_target, "device": "cpu", "max_batch_size": 4}
    return models | {"prompts": ["a b", "cc"], "params": SamplingParams(12), "profile_seconds": 0}


def episode(env, act, seed=0):
    observation, steps, is_over = env.reset(seed=seed)[0], [], False
    while not is_over:
        observation, reward, terminated, truncated, info = env.step(act(observation))
        steps.append(info | {"reward": reward, "terminated": terminated})
        is_over = terminated or truncated
    return {key: np.array([step[key] for step in steps]) for key in steps[0].keys() - {"ttft", "tpot"}}


def with_depths(env, depths):
    action = env.action_space.nvec - 1
    action[len(BATCH_PARTS) :][: len(depths)] = depths
    return action


def test_both_envs_pass_both_checkers_and_share_their_spaces(live_settings):
    envs = [
        gymnasium.make("specrl/Live-v1", **live_settings),
        simulator(),
        simulator(randomise=True, **GOODPUT),
    ]
    for env in envs:
        check_env(env.unwrapped, skip_render_check=True)
        check_env_for_sb3(env.unwrapped)
    assert (
        envs[0].observation_space == envs[1].observation_space
        and envs[0].action_space == envs[1].action_space
    )


def test_both_libraries_vector_envs_step_batches_of_different_sizes(live_settings):
    for name, settings in (
        ("Live", live_settings),
        ("Twin", {"recordings": easy_and_hard(), "max_batch_size": 4}),
    ):
        envs = gymnasium.make_vec(f"specrl/{name}-v1", 3, "sync", max_steps=5, **settings)
        envs.reset(seed=0)
        infos = [envs.step(envs.action_space.sample())[4] for _ in range(20)]
        assert any(len(set(info["batch_size"]) - {0}) > 1 for info in infos if info)
        assert {info["depths"].shape for info in infos if info} == {(3, 4)}
    envs = make_vec_env(lambda: simulator(max_steps=5), 2)
    assert len(PPO("MultiInputPolicy", envs, n_steps=16, batch_size=32).learn(32).ep_info_buffer) == 6


def test_the_last_choice_of_every_part_is_the_planner():
    env = simulator(**GOODPUT)
    by_action, by_rule = (
        episode(env, lambda _: env.action_space.nvec - 1),
        episode(env, baseline("planner", env)),
    )
    assert (by_action["depths"] == by_rule["depths"]).all() and by_rule["depths"].any()


def test_each_sequence_gets_the_depth_that_it_is_given_within_the_rounds(live_settings):
    for env in (simulator(concurrency=3), gymnasium.make("specrl/Live-v1", concurrency=3, **live_settings)):
        action = with_depths(env, [5, 0, 2, 8])
        env.reset(seed=0)
        assert env.step(action)[4]["depths"].tolist() == [5, 0, 2, 0]
        action[BATCH_PARTS.index("rounds")], action[-4:] = 1, 0
        assert env.step(action)[4]["depths"].tolist() == [1, 0, 1, 0]


def test_the_observation_shows_batch_size_acceptance_and_latency():
    env = simulator(concurrency=3)
    env.reset(seed=1)
    for _ in range(8):
        observation, _, _, _, info = env.step(with_depths(env, [4] * 4))
    batch, history = (
        dict(zip(BATCH_FEATURES, observation["batch"], strict=True)),
        env.unwrapped.episode.observe().history,
    )
    assert observation["mask"].tolist() == [1, 1, 1, 0] and batch["batch_size"] == pytest.approx(
        np.log2(3) / 2 - 1
    )
    assert np.expm1(4 * batch["verify_latency"] + 4) == pytest.approx(1e3 * info["verify_seconds"], rel=1e-4)
    shown = observation["sequences"].reshape(4, -1)[:3, SEQUENCE_FEATURES.index("model_rate")]
    assert np.corrcoef(shown, history["hits"][:, 0] / history["trials"][:, 0])[0, 1] > 0.95


@pytest.mark.parametrize(
    ("options", "measure"),
    [
        ({"concurrency": 2}, lambda steps: steps["tokens"].sum() / steps["step_seconds"].sum()),
        ({"concurrency": 4, "objective": "makespan"}, lambda steps: -steps["busy_seconds"].sum()),
    ],
)
def test_the_return_orders_controllers_as_the_objective_does(options, measure):
    env = simulator(**options)
    played = [episode(env, baseline(name, env)) for name in ("off", "fixed:1", "fixed:8", "table")]
    returns, measures = [steps["reward"].sum() for steps in played], list(map(measure, played))
    assert len(set(measures)) > 2 and np.argsort(returns).tolist() == np.argsort(measures).tolist()


def test_the_return_for_goodput_is_minus_the_requests_that_missed():
    env, missed = simulator(**GOODPUT), []
    for name in ("off", "planner"):
        steps = episode(env, baseline(name, env))
        missed.append(40 - env.unwrapped.episode._run.totals[0].met)
        assert (
            steps["reward"].sum() == -missed[-1] and steps["terminated"][-1] and steps["finished"].sum() == 40
        )
    assert missed[0] > missed[1] > 0
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(env.action_space.sample())


def test_a_held_load_and_a_step_limit_truncate():
    for env, length in ((simulator(concurrency=1, num_requests=1), 96), (simulator(max_steps=7), 7)):
        ends = episode(env, baseline("off", env))["terminated"]
        assert len(ends) == length and not ends.any()


def test_a_trace_runs_on_named_hardware_with_its_lengths_hidden(tmp_path):
    trace = tmp_path / "trace.csv"
    trace.write_text(
        "time_s,prompt_tokens,output_tokens\n" + "".join(f"{i},500,{10 + i}\n" for i in range(9))
    )
    for hide_lengths, shown in ((False, 10), (True, 32)):
        env = simulator(hardware="h100:27b", arrivals=trace, rate=3, hide_lengths=hide_lengths)
        env.reset(seed=0)
        assert env.unwrapped.episode.observe().tokens_left.tolist() == [shown]
        steps = episode(env, baseline("off", env))
        assert steps["tokens"].sum() == sum(range(10, 19)) and 0.02 < steps["step_seconds"].max() < 0.026


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"concurrency": 9}, "max-batch-size"),
        ({"arrivals": "poisson"}, "rate"),
        ({"objective": "goodput"}, "latency targets"),
        ({"hardware": "abacus"}, "h100:27b"),
        ({"ragged_charge": -1}, "0.14"),
    ],
)
def test_bad_settings_are_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        simulator(**options)


def test_a_wrong_action_or_a_model_of_other_spaces_is_refused(tiny_target):
    env = simulator().unwrapped
    env.reset(seed=0)
    with pytest.raises(InputError, match="from 0 to 9"):
        env.step(with_depths(env, [10]))
    with pytest.raises(InputError, match="14 whole numbers"):
        env.step([1, 2])
    with pytest.raises(InputError, match="Twin-v1"):
        LLM(PPO("MlpPolicy", "CartPole-v1"), target=tiny_target)
    with pytest.raises(InputError, match="max_batch_size=4"):
        LLM(PPO("MultiInputPolicy", env), target=tiny_target, max_batch_size=8)


def test_a_function_is_scored_like_the_rule_that_it_imitates(tmp_path):
    easy_and_hard(10).save(tmp_path / "recordings.safetensors")
    action = with_depths(simulator(), [2] * 4)
    report = evaluate([lambda _: action, "fixed:2"], simulate=True, recordings=tmp_path, max_batch_size=4)
    assert [row["speedup"] for row in report["rows"]] == pytest.approx([1] * 4)


def test_the_snippets_in_the_docs_train_serve_and_compare_an_agent(tiny_target, tiny_draft, tmp_path):
    easy_and_hard(10).save(tmp_path / "recordings.safetensors")
    page, names = (Path(__file__).parents[2] / "docs" / "python.md").read_text(), {}
    page = page.replace("HuggingFaceTB/SmolLM2-360M-Instruct", tiny_target).replace(
        "runs/first", str(tmp_path)
    )
    page = page.replace("HuggingFaceTB/SmolLM2-135M-Instruct", tiny_draft)
    for snippet in re.findall(r"```python\n(.*?)```", page, re.S)[1:]:
        exec(snippet, names)
    plain = LLM(target=tiny_target, draft=tiny_draft).generate("Why is the sky blue?")
    assert names["agent"].num_timesteps >= 256 and names["completions"] == plain
    assert {row["controller"] for row in names["report"]["rows"]} == {"A2C", "depth_three", "auto"}
    assert names["total"] > 0


def test_randomised_prompts_still_fit_the_cache():
    env, contexts = simulator(randomise=True, kv_cache_tokens=128, concurrency=1), set()
    for seed in range(60):
        env.reset(seed=seed)
        contexts.add(env.unwrapped.episode.observe().context.item())
    assert max(contexts) == 128 - 96 and 8 in contexts
