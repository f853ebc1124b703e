"""The compiled twin takes the same steps as the one in Python, which is held to the live engine."""

from dataclasses import astuple, replace
from pathlib import Path

import numpy as np
import pytest

from specrl.engine.core.observation import EngineTraits
from specrl.engine.core.settings import Setting
from specrl.engine.costs.model import Costs, PassCost
from specrl.engine.policy.actions import Actions
from specrl.engine.policy.rules import AUTO, Rule
from specrl.engine.recording.recordings import RecordingSet
from specrl.envs.episode import EngineEpisode
from specrl.envs.simulator import episode as compiled
from specrl.envs.simulator.engine import OracleSetting, Simulator
from specrl.envs.simulator.episode import CompiledWorld, SimulatedEpisode
from specrl.envs.simulator.machine import Machine, replay_request
from specrl.envs.simulator.step import Drift
from specrl.envs.workload.loads import Load
from specrl.envs.workload.requests import Targets, resized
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


def both(machine):
    worlds = EngineEpisode(Simulator(machine), Actions(5)), SimulatedEpisode(machine)
    assert isinstance(worlds[1], CompiledWorld)
    return worlds


@pytest.mark.parametrize("kind", MACHINES)
def test_any_action_gives_the_same_observation_and_tally(kind):
    machine, loads = machine_and_loads(**MACHINES[kind])
    (reference, fast), rng = both(machine), np.random.default_rng(1)
    sizes, lost = reference.actions.sizes(6), 0
    for load in loads:
        reference.start(load, Drift(), 0), fast.start(load, Drift(), 0)
        while not reference.is_done:
            action = np.where(rng.random(len(sizes)) < 0.15, rng.integers(sizes), sizes - 1)
            expected, tally = reference.step(action), fast.step(action)
            assert tally == pytest.approx(expected) and (fast.by_slot == reference.by_slot).all()
            np.testing.assert_allclose(fast.luck, reference.luck, atol=1e-9)
            for name, array in reference.arrays().items():
                np.testing.assert_allclose(fast.arrays()[name], array, atol=1e-4, err_msg=name)
            lost += tally.lost
        assert fast.is_done
    assert 0 < lost < 24 and (reference.engine.preemptions > 0) == (kind == "small cache")


class InPython:
    """Any other controller gets an Observation from the compiled twin, and gives it a Plan."""

    priors = None

    def __init__(self, rule):
        self.decide, self.idle_plan = rule.decide, rule.idle_plan


@pytest.mark.parametrize(
    "rule",
    [
        AUTO,
        Rule({1: Setting(5, 0.3, True, 3, 4, catch_up_limit=0.03), 3: Setting(2, min_confidence=0.5)}),
        Rule({1: Setting(4, ema_lead=0)}),
        Rule({1: Setting(2, step_tokens=23)}),
        Rule({1: OracleSetting(4, lookup_depth=5)}),
    ],
    ids=["auto", "best-rule", "ema", "chunked", "oracle"],
)
def test_every_rule_gives_the_same_totals(rule):
    machine, loads = machine_and_loads()
    reference, fast = both(machine)
    for load in loads:
        assert astuple(fast.play(rule, load)) == pytest.approx(astuple(reference.play(rule, load)))
    held = loads[1]
    assert fast.play(InPython(rule), held).tokens == fast.play(rule, held).tokens


def test_under_drift_its_scaled_profile_stands_in_for_the_fitted_costs():
    machine, (_, held) = machine_and_loads()
    load, drift = replace(held, tokens=2500), Drift(1.3, 2.0, 0.05)
    reference, fast = (world.play(AUTO, load, drift).tokens_per_second for world in both(machine))
    assert (
        fast == pytest.approx(reference, rel=0.03)
        and fast < 0.8 * SimulatedEpisode(machine).play(AUTO, load).tokens_per_second
    )


def test_without_a_compiler_the_twin_in_python_serves(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("CC", str(Path(tmp_path, "no-compiler")))
    monkeypatch.setattr(compiled, "library", compiled.library.__wrapped__)
    assert isinstance(SimulatedEpisode(machine_and_loads()[0]), EngineEpisode) and "far slower" in caplog.text
