"""Prices as actions, the features that go with them, and the simulator's hidden costs."""

from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from stable_baselines3.common.env_checker import check_env as check_env_for_sb3

import specrl.envs  # noqa: F401 (registers the envs)
from specrl import InputError, SamplingParams, baseline
from specrl.agents import pretrain
from specrl.engine.core.settings import RANGES
from specrl.engine.policy.auto import auto
from specrl.engine.policy.price_features import BATCH_FEATURES
from specrl.envs.simulator.drift import Drift

H100 = {"hardware": "h100:8b:0.5b", "max_batch_size": 8, "actions": "prices"}
ARRIVALS = {"arrivals": "poisson", "rate": 8, "lengths": (1500, 40), "num_requests": 40}
TARGETS = {"slo_ttft": 0.5, "slo_tpot": [0.008, 0.03]}


def twin(**options):
    return gymnasium.make("specrl/Twin-v1", **H100 | options).unwrapped


def prices(env, weights=(), thresholds=(), **constants):
    action = np.zeros(env.action_space.shape, np.float32)
    for name, entry in constants.items():
        action[list(RANGES).index(name)] = entry
    for first, entries in ((len(RANGES), weights), (len(RANGES) + env.episode.slots, thresholds)):
        action[first : first + len(entries)] = entries
    return action


def play(env, act, drift=Drift()):  # noqa: B008 (frozen)
    """Each step's info, with the features that followed it."""
    observation, steps = env.reset(seed=0, options={"drift": drift})[0], []
    while not (steps and steps[-1]["is_last"]):
        observation, *_, info = env.step(act(observation) if callable(act) else act)
        steps.append(
            info | dict(zip(BATCH_FEATURES, observation["batch"], strict=True)) | {"size": info["batch_size"]}
        )
    return steps


def total(steps, key):
    return np.sum([step[key] for step in steps], axis=0)


def test_both_envs_of_prices_pass_both_checkers(tiny_target):
    models = {"target": tiny_target, "draft": tiny_target, "device": "cpu", "max_batch_size": 8}
    live = gymnasium.make(
        "specrl/Live-v1",
        actions="prices",
        prompts=["a b"],
        params=SamplingParams(12),
        profile_seconds=0,
        **models,
    ).unwrapped
    for env in (live, twin(randomise=True, **ARRIVALS, **TARGETS)):
        check_env(env, skip_render_check=True)
        check_env_for_sb3(env)
        assert env.action_space == gymnasium.spaces.Box(-1, 1, (len(RANGES) + 16,))
    steps = play(live, prices(live))
    latencies = [
        (ttft, tpot) for step in steps for ttft, tpot in zip(step["ttft"], step["tpot"], strict=True)
    ]
    assert len(latencies) == total(steps, "finished") > 0 and np.min(latencies) > 0


@pytest.mark.parametrize("name", ["planner", "auto"])
def test_zeros_are_the_planner_and_the_networks_action_is_auto(name):
    env = twin(**ARRIVALS, **TARGETS)
    by_action = play(env, auto().act if name == "auto" else prices(env))
    by_plan = play(env, baseline(name, env))
    assert np.array_equal([s["depths"] for s in by_action], [s["depths"] for s in by_plan])
    assert (
        total(by_action, "busy_seconds") == total(by_plan, "busy_seconds") and total(by_plan, "depths").any()
    )


def test_a_sequences_prices_move_its_own_depth():
    env = twin(concurrency=8, lengths=(100, 300), num_requests=8)
    usual = total(play(env, prices(env))[:60], "depths")
    priced = total(play(env, prices(env, weights=[-1, 1], thresholds=[0, 0, 1]))[:60], "depths")
    assert priced[0] < 0.7 * usual[0] and priced[1] > usual[1] and priced[2] < 0.7 * usual[2]


def test_the_batchs_prices_move_the_drafts_and_the_prefill_budget():
    env = twin(concurrency=8)
    dear, usual = (total(play(env, prices(env, draft_price=x)), "draft_seconds") for x in (1, 0))
    assert dear < usual / 2
    env = twin(**ARRIVALS)
    slow, fast = (
        sum(map(sum, (s["ttft"] for s in play(env, prices(env, untargeted_budget=x))))) for x in (-0.5, 1)
    )
    assert fast < slow / 2


def test_info_gives_each_finished_requests_latencies():
    env = twin(**ARRIVALS, **TARGETS)
    steps = play(env, prices(env))
    for key, expected in zip(("ttft", "tpot"), env.episode.latencies(), strict=True):
        assert sorted(x for step in steps for x in step[key]) == pytest.approx(sorted(expected))


def test_a_wrong_action_is_refused():
    env = twin()
    env.reset(seed=0)
    for action, cause in (([0.0], "38 numbers"), (prices(env, streak=np.nan), "Entry 1 .* NaN")):
        with pytest.raises(InputError, match=cause):
            env.step(action)


def test_the_features_measure_the_traffic():
    def settled(**changes):
        env = twin(**ARRIVALS | TARGETS | changes)
        return play(env, prices(env))[-2]

    usual = settled()
    assert usual["answer_length"] == pytest.approx(np.log(40) - 4.5) and usual["has_targets"] == 1
    assert settled(lengths=(3000, 40))["prompt_length"] - usual["prompt_length"] == pytest.approx(
        np.log(2) / 1.5, abs=1e-4
    )
    assert settled(rate=4)["prefill_load"] + 1 == pytest.approx((usual["prefill_load"] + 1) / 2, rel=0.1)
    assert settled(slo_tpot=0.03)["tight_tpot"] > usual["tight_tpot"] + 1
    assert settled(arrivals="bursty")["burstiness"] > usual["burstiness"] + 0.5


def test_every_feature_varies_in_training():
    draws = (pretrain.draw_deployment(0.45, auto(), np.random.default_rng(seed)) for seed in range(24))
    spreads = np.concatenate([draw.first.features for draw in draws]).std(0)
    assert [name for name, spread in zip(BATCH_FEATURES, spreads, strict=True) if spread < 0.05] == []


@pytest.mark.parametrize(
    ("drift", "feature", "sign"),
    [
        (Drift(ragged=0.3), "ragged_drift", 1),
        (Drift(late=0.9), "draft_drift", -1),
        (Drift(graph_tokens=8), "verify_drift", 1),
        (Drift(experts=1.0), "verify_drift", 1),
    ],
)
def test_a_hidden_cost_shows_in_the_features_and_not_in_the_profile(drift, feature, sign):
    env = twin(concurrency=8)
    usual, hidden = (play(env, prices(env), each) for each in (Drift(), drift))
    assert sign * (hidden[-1][feature] - usual[-1][feature]) > 0.5
    assert total(hidden, "step_seconds") > total(usual, "step_seconds")
    assert env.episode.observe().priors is env.episode.priors


def test_late_drafting_time_moves_to_the_next_step_and_none_is_lost():
    env = twin(concurrency=2, max_steps=20)
    usual, late = (play(env, baseline("fixed:3", env), each) for each in (Drift(), Drift(late=0.5)))
    assert late[5]["verify_seconds"] == pytest.approx(
        usual[5]["verify_seconds"] + usual[4]["draft_seconds"] / 2
    )
    assert late[5]["draft_seconds"] == pytest.approx(usual[5]["draft_seconds"] / 2)
    env = twin(concurrency=8)  # some steps are followed by one that only reads prompts
    usual, late = (play(env, baseline("fixed:3", env), each) for each in (Drift(), Drift(late=0.9)))
    unpaid = 0.9 * usual[-1]["draft_seconds"]
    assert total(late, "step_seconds") + unpaid == pytest.approx(total(usual, "step_seconds"))


def test_a_drafter_is_stale_only_after_a_spell_at_depth_0():
    env = twin(concurrency=1, num_requests=1, lengths=(50, 60))
    drafts = baseline("fixed:3", env)

    def accepted(spell, drift):
        def act(observation):
            plan = drafts(observation)
            return replace(plan, depths=plan.depths * (env.episode.observe().generated >= spell))

        return total(play(env, act, drift), "accepted")[0]

    assert accepted(0, Drift(stale=1.0)) == accepted(0, Drift()) > 0
    assert accepted(20, Drift(stale=1.0)) == 0 < accepted(20, Drift())
