"""Rules, the trim, acceptance history and the guard."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from specrl.engine.core.calibration import Calibration
from specrl.engine.core.monitor import NO_ROWS, Monitor
from specrl.engine.core.observation import Priors
from specrl.engine.core.plan import IDLE, Plan
from specrl.engine.core.record import StepRecord, count_work
from specrl.engine.core.sequences import MAIN
from specrl.engine.core.settings import Setting
from specrl.engine.core.trim import trim
from specrl.engine.costs.model import Costs, PassCost
from specrl.engine.errors import InputError
from specrl.engine.policy.file import Policy
from specrl.engine.policy.guard import PROBE_EVERY, RETRY_AFTER_STEPS, Guard
from specrl.engine.policy.names import parse_rule
from specrl.engine.policy.rules import PLANNER, Rule
from specrl.engine.recording.recorder import Explorer
from specrl.envs.simulator.drift import Drift
from specrl.envs.simulator.engine import Simulator
from specrl.envs.simulator.machine import Machine, replay_request
from specrl.envs.workload.requests import resized
from tests.synthetic import KNEE, recording
from tests.tiny import Scripted


def observe(size, costs=KNEE, drafts=()):
    """After each sequence has had these (used, accepted) drafts."""
    monitor = Monitor(Priors(costs), 8)
    rows = np.array([monitor.table.add(index, 10 + 50 * index, 1000, 0.0) for index in range(size)])
    for used, accepted in drafts:
        record = StepRecord(monitor.observe(rows, NO_ROWS, 0.0), IDLE)
        record.used, record.accepted, record.delivered, record.pass_seconds = (
            used,
            accepted,
            accepted + 1,
            0.1,
        )
        count_work(record.observation.arrays, record.arrays)
        monitor.settle(record, 0.0)
    return monitor.observe(rows, NO_ROWS, 0.0)


@pytest.mark.parametrize(
    "seconds", [(1, 1, 1.5, 1.5, 2.4, 2.4), (1, 1.3, 1.4, 1.9, 2.1, 3.9)], ids=["stairs", "slopes"]
)
@pytest.mark.parametrize("seed", range(20))
def test_the_trim_is_as_good_as_trying_everything(seed, seconds):
    rng, target = np.random.default_rng(seed), PassCost((1, 4, 5, 8, 9, 16), seconds, per_pair=2e-4)
    seen, prompt_tokens = observe(3, Costs(target, None)), seed % 4
    survival = rng.choice([0.3, 0.6, 0.9], (3, 4)).cumprod(1)  # with many ties
    drafted, weights = rng.integers(5, size=3), rng.choice([0.5, 1, 2], 3)

    def surplus(kept):
        expected = sum(
            weight * row[:count].sum() for weight, row, count in zip(weights, survival, kept, strict=True)
        )
        seconds = target.curve(3 + prompt_tokens + sum(kept)) + target.per_pair * (seen.context @ kept)
        return expected - seen.arrays.batch[0].rate * seconds

    record = StepRecord(seen, replace(Plan.of_depths(drafted), weights=weights))
    record.drafted, record.arrays.sequences["survival"][:, :4] = drafted, survival
    record.arrays.batch["prefill"]["tokens"] = prompt_tokens
    trim(seen.arrays, record.plan.arrays, record.arrays)
    best = max(map(surplus, itertools.product(*(range(count + 1) for count in drafted))))
    assert (record.used <= drafted).all() and surplus(record.used) == pytest.approx(best)


def test_a_whole_draft_is_no_miss_and_tokens_after_a_miss_are_no_trials():
    for drafts, expected in (([(3, 3)], (3, 3, 1)), ([(3, 3), (8, 1)], (4, 5, 0))):
        history = observe(1, drafts=drafts).history[0, MAIN]
        assert (history.hits, history.trials, history.last_was_whole) == expected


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
        assert Rule({1: Setting(8, uses_ema=True, ema_lead=1)}).decide(seen).depths.tolist() == [depth, depth]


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
    simulator, guard = Simulator(Machine(Priors(KNEE)), Drift(3, 3, jitter=0.1)), Guard(Rule({1: Setting(7)}))
    simulator.submit(replay_request(recording(hit_rate, length=20_000)))
    reasons = []
    for _ in range(RETRY_AFTER_STEPS + 250):
        guard.notice(simulator.advance(guard))
        reasons.append(guard.reason)
    assert set(reasons) == ({None, "slow"} if falls_back else {None})
    assert reasons[-1] is None  # it is tried again


@pytest.mark.parametrize(("depth", "falls_back"), [(0, False), (7, True)])
def test_exploring_is_not_charged_to_the_controller(depth, falls_back):
    simulator, guard = (
        Simulator(Machine(Priors(KNEE))),
        Guard(Explorer(Rule({1: Setting(depth)}), share=0.3, seed=0)),
    )
    simulator.submit(replay_request(recording(0.0, length=20_000)))
    records = []
    for _ in range(600):
        records.append(simulator.advance(guard))
        guard.notice(records[-1])
    assert any(record.used.any() for record in records) and bool(guard.fallbacks) == falls_back


def with_a_queue(hit_rate):
    simulator, request = Simulator(Machine(Priors(KNEE))), replay_request(recording(hit_rate, length=20_000))
    simulator.submit(replace(request, slo_tpot=1))
    simulator.fill()
    simulator.submit(replace(resized(request, 10**6), slo_ttft=10**6))
    return simulator


def test_a_batch_size_that_decodes_plainly_keeps_its_prefill_budget_and_order():
    seen = with_a_queue(0.9).observe()
    drafting, plain = (
        Policy(PLANNER, Priors(KNEE), is_plain={1: is_plain}).decide(seen) for is_plain in (False, True)
    )
    assert drafting.depths.any() and not plain.depths.any()
    assert (
        (plain.prefill_budget, plain.length_penalty)
        == (drafting.prefill_budget, drafting.length_penalty)
        != (None, 0)
    )


def test_the_guards_probes_and_fallbacks_stop_only_the_drafts():
    simulator = with_a_queue(0.0)
    guard = Guard(Policy(Rule({1: Setting(7, step_tokens=11)}), Priors(KNEE)))
    plans = []
    for _ in range(400):
        guard.notice(record := simulator.advance(guard))
        plans.append(record.plan)
    assert guard.reason == "slow" and not plans[-1].depths.any() and not plans[PROBE_EVERY - 1].depths.any()
    assert {(plan.prefill_budget, plan.length_penalty) for plan in plans} == {(3, None)}

    seen = simulator.observe()
    plan, planners = Guard(Scripted(lambda seen: 1 / 0)).decide(seen), PLANNER.decide(seen)
    assert not plan.depths.any() and (plan.prefill_budget, plan.length_penalty) == (
        planners.prefill_budget,
        5,
    )
