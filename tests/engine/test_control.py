"""Rules, the trim, acceptance history and the guard."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from specrl.engine.core.calibration import Calibration
from specrl.engine.core.monitor import Monitor
from specrl.engine.core.observation import DraftEstimate, Priors
from specrl.engine.core.plan import trim
from specrl.engine.core.sequences import MAIN
from specrl.engine.core.settings import Setting
from specrl.engine.costs.curve import Prefill
from specrl.engine.costs.model import Costs, PassCost
from specrl.engine.errors import InputError
from specrl.engine.policy.guard import RETRY_AFTER_STEPS, Guard
from specrl.engine.policy.rules import Rule, parse_rule
from specrl.engine.recording.recorder import Explorer
from specrl.envs.simulator.engine import Simulator
from specrl.envs.simulator.machine import Machine, replay_request
from specrl.envs.simulator.step import Drift
from tests.synthetic import KNEE, recording


def observe(size, costs=KNEE, drafts=()):
    """After each sequence has had these (used, accepted) drafts."""
    monitor = Monitor(Priors(costs), 8)
    rows = np.array([monitor.ledger.add(index, 10 + 50 * index, 100, 0.0) for index in range(size)])
    for draft in drafts:
        monitor.ledger.add_drafts(rows, *(np.full(size, value) for value in (MAIN, *draft)))
    return monitor.observe(rows, DraftEstimate(*np.zeros((3, 2, size), int)), 0.0)


@pytest.mark.parametrize("seed", range(20))
def test_the_trim_is_as_good_as_trying_everything(seed):
    rng = np.random.default_rng(seed)
    stairs = Costs(PassCost((1, 4, 5, 8, 9, 16), (1, 1, 1.5, 1.5, 2.4, 2.4), per_pair=2e-4), None)
    seen = observe(3, stairs)
    survival = rng.choice([0.3, 0.6, 0.9], (3, 4)).cumprod(1)  # with many ties
    drafted, worths = rng.integers(5, size=3), rng.choice([0.5, 1, 2], 3)
    prompts = Prefill(seed % 4)

    def surplus(kept):
        expected = sum(
            worth * row[:count].sum() for worth, row, count in zip(worths, survival, kept, strict=True)
        )
        return expected - seen.rate * stairs.verify_seconds(seen.context, np.array(kept), prompts)

    best = max(map(surplus, itertools.product(*(range(count + 1) for count in drafted))))
    kept = trim(survival, drafted, worths, seen, prompts.tokens)
    assert (kept <= drafted).all() and surplus(kept) == pytest.approx(best)


def test_a_whole_draft_is_no_miss_and_tokens_after_a_miss_are_no_trials():
    for drafts, expected in (([(3, 3)], (3, 3, 1)), ([(3, 3), (8, 1)], (4, 5, 0))):
        history = observe(1, drafts=drafts).acceptance
        assert (history.hits[0, MAIN], history.trials[0, MAIN], history.last_was_whole[0, MAIN]) == expected


@pytest.mark.parametrize(
    ("text", "depths"),
    [
        ("off", [0, 0, 0]),
        ("fixed:3", [3, 3, 3]),
        ("disable-above:4:2", [2, 2, 0]),
        ("table:1=5,4=1", [5, 1, 1]),
    ],
)
def test_written_rules(text, depths):
    rule = parse_rule(text).complete()
    assert [rule.decide(observe(size)).depths[0] for size in (1, 4, 5)] == depths


def test_ema_follows_the_batchs_acceptance():
    for accepted, depth in ((6, 7), (0, 1)):
        seen = observe(2, drafts=[(8, 4)] * 30 + [(8, accepted)] * 30)
        assert Setting(8, ema_lead=1).plan(seen).depths.tolist() == [depth, depth]


@pytest.mark.parametrize(
    "text", ["fixed:x", "fixed:-1", "fixed:9", "off:1", "confidence:nan", "table:3", "fixed:"]
)
def test_a_badly_written_rule_is_refused(text):
    with pytest.raises(InputError, match=text):
        parse_rule(text, max_depth=8)


def test_calibration_is_fitted_for_each_temperature():
    calibration = Calibration.fit([recording(0.9, 2000), replace(recording(0.4, 2000), temperature=1.0)])
    assert [calibration.at(t).model_chance(0.45) for t in (0.1, 0.8)] == pytest.approx([0.9, 0.4], abs=0.03)


@pytest.mark.parametrize(("hit_rate", "falls_back"), [(0.0, True), (0.9, False)])
def test_the_guard_blames_a_slow_policy_and_not_a_slow_machine(hit_rate, falls_back):
    twin, guard = Simulator(Machine(Priors(KNEE)), Drift(3, 3, jitter=0.1)), Guard(Rule({1: Setting(7)}))
    twin.submit(replay_request(recording(hit_rate, length=20_000)))
    reasons = []
    for _ in range(RETRY_AFTER_STEPS + 250):
        guard.notice(twin.advance(guard))
        reasons.append(guard.reason)
    assert set(reasons) == ({None, "slow"} if falls_back else {None})
    assert reasons[-1] is None  # it is tried again


@pytest.mark.parametrize(("depth", "falls_back"), [(0, False), (7, True)])
def test_exploring_is_not_charged_to_the_controller(depth, falls_back):
    twin, guard = (
        Simulator(Machine(Priors(KNEE))),
        Guard(Explorer(Rule({1: Setting(depth)}), share=0.3, seed=0)),
    )
    twin.submit(replay_request(recording(0.0, length=20_000)))
    records = []
    for _ in range(600):
        records.append(twin.advance(guard))
        guard.notice(records[-1])
    assert any(record.used.any() for record in records) and bool(guard.fallbacks) == falls_back
