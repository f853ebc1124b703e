"""The compiled episode takes the steps of the step-by-step simulator, which is held to the live engine."""

import copy
import pickle
from dataclasses import astuple, replace

import numpy as np
import pytest

from specrl.engine.core.observation import EngineTraits
from specrl.engine.core.plan import Plan
from specrl.engine.core.settings import Setting
from specrl.engine.costs.model import Costs, PassCost
from specrl.engine.errors import InputError
from specrl.engine.policy.actions import Actions
from specrl.engine.policy.rules import PLANNER, Rule
from specrl.engine.recording.recordings import RecordingSet
from specrl.envs.env import StepEnv
from specrl.envs.episode import EngineEpisode
from specrl.envs.simulator.drift import Drift
from specrl.envs.simulator.engine import Simulator
from specrl.envs.simulator.episode import SimulatedEpisode
from specrl.envs.simulator.machine import Machine, replay_request
from specrl.envs.workload.loads import Load
from specrl.envs.workload.requests import Targets, resized
from specrl.envs.workload.scenario import Scenario
from specrl.evaluation.runs import run_alone
from tests.synthetic import lifelike

# Uneven figures, so that no decision sits on a tie which rounding would settle.
COSTS = Costs(
    PassCost((1, 3, 13, 40), (0.101, 0.103, 0.127, 0.41), 3e-4, 1.1e-5, 2e-6, 0.011, 1e9),
    PassCost((1, 9, 40), (0.0083, 0.011, 0.037), 1e-4, 2e-6, 3e-7, 0.0007, 8e7),
)
VLLM = EngineTraits(sees_logits=False, drafts_ahead=True, feedback_delay=1)
MACHINES = {
    "builtin": {},
    "small cache": {"cache_tokens": 300},
    "ragged charge": {"traits": EngineTraits(ragged_charge=0.14)},
    "vllm": {"traits": replace(VLLM, ragged_charge=0.14)},
    "blocks": {"draft": replace(COSTS.draft, block=4, rereads=True)},
    "lookup alone": {"draft": None},
    "vllm with lookup": {"traits": VLLM, "draft": None},
}


def machine_and_loads(draft=COSTS.draft, **changes):
    recorded, rng = RecordingSet(lifelike(), Costs(COSTS.target, draft)), np.random.default_rng(0)
    texts, targets = [replay_request(r) for r in recorded.recordings], Targets((1.3, 4.1), (0.11, 0.33))
    arriving = [
        replace(
            targets.assign(
                resized(texts[i % len(texts)], int(rng.integers(1, 150)), int(rng.integers(1, 60))), rng
            ),
            arrival=time,
            ends_after=25 if i % 3 else None,
        )
        for i, time in enumerate(rng.exponential(1.2, 24).cumsum())
    ]
    arriving[5] = replace(arriving[5], slo_ttft=np.inf, slo_tpot=np.inf)
    return replace(Machine.of(recorded, 6, 5), **changes), [Load(arriving, 6), Load(texts, 4, 350)]


@pytest.mark.parametrize("kind", MACHINES)
def test_any_action_gives_the_same_observation_and_info(kind):
    (machine, loads), drift, rng = (
        machine_and_loads(**MACHINES[kind]),
        Drift(1.1, 0.9),
        np.random.default_rng(1),
    )
    reference, fast = EngineEpisode(Simulator(machine, drift), Actions(5)), SimulatedEpisode(machine)
    sizes, lost = reference.actions.sizes(6), 0
    for load in loads:
        np.testing.assert_equal(fast.start(load, drift, 0), reference.start(load, drift, 0))
        while not reference.is_done:
            action = np.where(rng.random(len(sizes)) < 0.15, rng.integers(sizes), sizes - 1)
            expected, got = (
                {**arrays, **info} for arrays, info in (reference.step(action), fast.step(action))
            )
            for name, value in expected.items():
                np.testing.assert_allclose(got[name], value, atol=1e-6, err_msg=name)
            lost += got["lost"]
        assert fast.is_done
    assert 0 < lost < 24 and (reference.engine.preemptions > 0) == (kind == "small cache")


class InPython:
    """Any controller but a rule gets an Observation from the episode, and gives it a Plan."""

    priors = None

    def __init__(self, rule):
        self.decide, self.idle_plan = rule.decide, rule.idle_plan


@pytest.mark.parametrize("drift", [Drift(), Drift(1.3, 2.0, 0.05)], ids=["true profile", "drift"])
@pytest.mark.parametrize(
    "rule",
    [
        PLANNER,
        Rule({1: Setting(5, 0.3, True, 3, 4, catch_up_limit=0.03), 3: Setting(2, min_confidence=0.5)}),
        Rule({1: Setting(4, uses_ema=True)}),
        Rule({1: Setting(2, step_tokens=23)}),
        Rule({1: Setting(4, lookup_depth=5, is_oracle=True)}),
    ],
    ids=["planner", "best-rule", "ema", "chunked", "oracle"],
)
def test_every_rule_gives_the_same_totals(rule, drift):
    machine, loads = machine_and_loads()
    for load in loads:
        totals = astuple(SimulatedEpisode(machine).play(rule, load, drift))
        assert totals == pytest.approx(
            tuple(vars(run_alone(Simulator(machine, drift), rule, load)).values())[: len(totals)]
        )
        assert astuple(SimulatedEpisode(machine).play(InPython(rule), load, drift)) == totals


def test_an_episode_fits_each_models_costs_to_a_drift():
    machine, (_, load) = machine_and_loads()
    episode = SimulatedEpisode(machine)
    episode.play(Rule({1: Setting(3)}), replace(load, tokens=2500), Drift(1.3, 2.0, 0.05))
    fitted = Costs.unpack(episode.observe().arrays.costs)
    context, depths = np.full(4, 50), np.full(4, 3)
    assert fitted.verify_seconds(context, depths) == pytest.approx(
        1.3 * COSTS.verify_seconds(context, depths), rel=0.05
    )
    assert fitted.drafting_seconds(context, depths) == pytest.approx(
        2 * COSTS.drafting_seconds(context, depths), rel=0.1
    )


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))], ids=["copy", "pickle"]
)
def test_a_copy_of_an_env_goes_on_by_itself_as_the_original_would(clone):
    machine, (_, load) = machine_and_loads()
    env = StepEnv(SimulatedEpisode(machine), load.requests, Scenario([4], max_batch_size=6), randomise=True)
    action = env.action_space.nvec - 1

    def go_on(env):
        return [env.step(action) for _ in range(20)], env.reset(), env.step(action)

    env.reset(seed=3)
    env.step(action)
    np.testing.assert_equal(go_on(clone(env)), go_on(env))


def test_a_plan_that_is_edited_between_steps_runs_as_it_now_is():
    machine, (_, load) = machine_and_loads()
    env, plan = (
        StepEnv(SimulatedEpisode(machine), load.requests, Scenario([2], max_batch_size=6)),
        Plan.of_depths([1, 1]),
    )
    env.reset(seed=0)
    env.step(plan)
    plan.depths[:] = 3
    assert env.step(plan)[4]["depths"][:2].tolist() == [3, 3]


def test_a_negative_run_is_refused_in_a_file_and_is_a_miss_in_memory(tmp_path):
    recorded = RecordingSet(lifelike(), COSTS)
    recorded.recordings[0].lookup_run[:] = -1
    load = Load([replay_request(recorded.recordings[0])], 1, 30)
    assert (
        SimulatedEpisode(Machine.of(recorded, 1, 4))
        .play(Rule({1: Setting(lookup_from=1, lookup_depth=4)}), load)
        .tokens
        == 30
    )
    recorded.save(tmp_path / "recordings.safetensors")
    with pytest.raises(InputError, match="negative"):
        RecordingSet.load(tmp_path)
