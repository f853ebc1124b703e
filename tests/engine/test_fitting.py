"""Costs and acceptance follow measured steps; a profile survives slow spells."""

from dataclasses import astuple, replace

import numpy as np
import pytest
import scipy.optimize

from specrl.engine.core.acceptance import survival
from specrl.engine.core.observation import Priors
from specrl.engine.core.sequences import MAIN
from specrl.engine.core.settings import Setting
from specrl.engine.costs import profiling
from specrl.engine.costs.fit import isotonic_regression
from specrl.engine.costs.model import PassCost
from specrl.engine.policy.rules import Rule
from specrl.envs.simulator.drift import Drift
from specrl.envs.simulator.engine import Simulator
from specrl.envs.simulator.machine import Machine, replay_request
from tests.synthetic import KNEE, recording
from tests.tiny import open_tiny

SIZES = np.array([2, 4, 6, 8, 10])


def started(hit_rate=0.7):
    simulator = Simulator(Machine(Priors(KNEE)), Drift(jitter=0.05))
    for seed in range(2):
        simulator.submit(replay_request(recording(hit_rate, 20_000, seed, prompt_tokens=1)))
    simulator.fill()
    return simulator


def set_drift(simulator, target, draft=1):
    simulator.arrays.state["drift"] = astuple(Drift(target, draft, 0.05))


def play(simulator, steps):
    for step in range(steps):
        simulator.advance(Rule({1: Setting(step % 5)}))


@pytest.mark.parametrize(("target", "draft"), [(2, 2), (0.5, 1), (1, 2)])
def test_costs_follow_a_twofold_drift_within_50_steps(target, draft):
    simulator = started()
    play(simulator, 100)
    set_drift(simulator, target, draft)
    play(simulator, 50)
    assert simulator.costs.target.curve(SIZES) == pytest.approx(target * KNEE.target.curve(SIZES), rel=0.1)
    assert simulator.costs.draft.curve(2) == pytest.approx(draft * KNEE.draft.curve(2), rel=0.1)
    assert simulator.priors.costs == KNEE


def test_a_bent_profile_is_mended_within_50_steps():
    simulator = started()
    simulator.adopt(Priors(replace(KNEE, target=PassCost((1, 8, 16, 64), (0.19, 0.19, 0.2, 0.8)))))
    play(simulator, 50)
    assert simulator.costs.target.curve(SIZES) == pytest.approx(KNEE.target.curve(SIZES), rel=0.1)


def test_stalls_are_shrugged_off_and_the_fit_stays_sound():
    simulator, errors = started(), []
    for step in range(3000):
        set_drift(simulator, target=30 if step % 17 == 3 else 1)
        simulator.advance(Rule({1: Setting(step % 5)}))
        errors.append(abs(simulator.costs.target.curve(SIZES) / KNEE.target.curve(SIZES) - 1).mean())
    assert max(errors[50:]) < 0.1


@pytest.mark.parametrize("seed", range(10))
def test_the_isotonic_regression_is_scipys(seed):
    rng = np.random.default_rng(seed)
    values, visits, rising = rng.normal(size=30) + np.arange(30) / 8, rng.exponential(5, 30), np.empty(30)
    isotonic_regression(values, visits, rising)
    assert rising == pytest.approx(scipy.optimize.isotonic_regression(values, weights=visits + 0.01).x)


def test_the_acceptance_model_follows_what_is_accepted_and_one_bad_step_barely_moves_it():
    def chance(simulator):
        return survival(simulator.observe().arrays.acceptance, np.array([0]), MAIN, np.array([[0.45]])).item()

    simulator = started(hit_rate=0.9)
    prior = chance(simulator)
    play(simulator, 400)
    fitted = chance(simulator)
    assert prior < 0.55 and fitted == pytest.approx(0.9, abs=0.05)
    for seed in range(30):
        simulator.submit(replay_request(recording(0.0, 2, seed, prompt_tokens=1)))
    simulator.fill()
    simulator.advance(Rule({1: Setting(8)}))
    play(simulator, 20)
    assert fitted != chance(simulator) == pytest.approx(fitted, abs=0.05)


@pytest.fixture
def profile_on_a_clock(tiny_target, tiny_draft, monkeypatch):
    """Every pass takes 10 ms and 1 ms a token; in the spell, three times that."""
    engine, clock = open_tiny(tiny_target, tiny_draft, max_batch_size=4), [0.0]
    monkeypatch.setattr(profiling.time, "perf_counter", lambda: clock[0])

    def profile(seconds, spell=(0, 0)):
        def time(_, shape):
            taken = (0.01 + 0.001 * shape.sequences * shape.tokens) * (
                3 if spell[0] <= clock[0] < spell[1] else 1
            )
            clock[0] += taken
            return taken

        clock[0] = 0.0
        monkeypatch.setattr(profiling.PassTimer, "_time", time)
        return engine.profile(seconds)

    return profile


@pytest.mark.parametrize("spell", [(0, 0.4), (0, 3), (1, 4.5), (3.9, 100)])
def test_one_slow_spell_cannot_bend_a_profile(profile_on_a_clock, spell):
    costs, sizes = profile_on_a_clock(5, spell), np.array([1, 2, 4, 8])
    for cost in (costs.target, costs.draft):
        assert cost.curve(sizes) == pytest.approx(0.01 + 0.001 * sizes)
    assert not costs.is_thin


def test_a_thin_profile_says_so(profile_on_a_clock, caplog):
    caplog.set_level("INFO", "specrl")
    assert profile_on_a_clock(0.01).is_thin and "thin" in caplog.text
