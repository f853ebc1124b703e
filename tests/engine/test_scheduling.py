"""Whose prompt is read, and how much of it in a step."""

from dataclasses import replace

import numpy as np
import pytest

from specrl.engine.builtin.running import RunningSequences
from specrl.engine.core.observation import SLOWDOWN, Priors
from specrl.engine.core.scheduler import PATIENCE_SECONDS
from specrl.engine.core.settings import Setting
from specrl.engine.costs.model import Costs, roofline
from specrl.engine.policy.rules import OFF, Rule
from specrl.engine.requests import Request, SamplingParams
from specrl.envs.simulator.engine import Simulator
from specrl.envs.simulator.machine import Machine, replay_request
from specrl.envs.workload.requests import resized
from tests.synthetic import KNEE, recording
from tests.tiny import Scripted, open_tiny

TEXT = replay_request(recording(1.0))
PER_TOKEN = KNEE.target.per_prompt_token


def request(prompt_tokens, output_tokens=1, **fields):
    return replace(resized(TEXT, prompt_tokens, output_tokens), **fields)


def budgeted(budget, setting=OFF.setting(1)):  # noqa: B008
    return Scripted(lambda seen: replace(Rule({1: setting}).decide(seen), prefill_budget=budget))


def finishing_order(engine, controller=OFF):
    order = []
    while engine.num_requests:
        order += [done.id for done in engine.advance(controller).finished]
    return order


@pytest.fixture
def simulator():
    return Simulator(Machine(Priors(KNEE)))


def test_no_budget_makes_a_pass_larger_than_the_engine_has_room_for(simulator):
    simulator.max_prefill_tokens = 100
    simulator.submit(request(2, 40))
    simulator.fill()
    simulator.submit(request(900))
    assert simulator.advance(budgeted(500)).prefill.tokens == 100


def test_a_prompt_rides_in_the_verify_pass_under_the_plans_budget(tiny_target):
    engine = open_tiny(tiny_target, "ngram")
    short = engine.submit(Request([1, 2], SamplingParams(40)))
    engine.fill()
    engine.submit(Request([n % 251 for n in range(101)]))
    passes = engine.target.passes
    records = [engine.advance(budgeted(budget)) for budget in (30, 0, 7, 500)]
    assert [record.prefill.tokens for record in records] == [30, 0, 7, 63]
    assert all([output.id for output in record.outputs] == [short] for record in records)
    assert engine.target.passes - passes == 4 and len(engine.advance(OFF).outputs) == 2


def test_the_default_budget_is_the_knee_and_more_while_nobody_decodes():
    costs = Costs(roofline(27e9, 54e9, 0, 2.7e12, 6e14), None)
    simulator, knee = Simulator(Machine(Priors(costs))), costs.target.knee_tokens
    simulator.submit(request(2, 100))
    simulator.submit(request(20_000))
    assert [simulator.advance(OFF).prefill.tokens for _ in range(2)] == [4 * knee, knee] and knee > 200


def test_the_trim_leaves_out_drafts_whose_room_a_prompt_took(simulator):
    simulator.submit(request(1, 1000))
    simulator.fill()
    simulator.submit(request(5000))
    steps = [simulator.advance(budgeted(budget, Setting(7, trim=True))) for budget in (0, 5, 7)]
    assert steps[0].used[0] == 7 and all(step.used[0] < 5 for step in steps[1:])


def test_decode_time_leaves_out_what_the_prompt_added_to_the_pass(simulator):
    simulator.submit(request(1, 1000))
    simulator.fill()
    simulator.submit(request(5000))
    record = simulator.advance(budgeted(31))
    assert (record.decode_seconds, record.seconds) == pytest.approx((0.1, 0.4))


def test_prompts_go_by_deadline_with_the_hopeless_last(simulator):
    for target in (90.0, 30.0, 0.5, 60.0):  # reading each takes 2.5 s
        simulator.submit(request(200, slo_ttft=target))
    assert simulator.observe().arrays.waiting["is_hopeless"].tolist() == [False, False, True, False]
    assert finishing_order(simulator) == [1, 3, 0, 2]


def test_a_short_request_gets_past_a_long_one_that_is_being_read(simulator):
    simulator.submit(request(3000))
    simulator.advance(OFF)
    simulator.submit(request(3))
    (done,) = simulator.advance(OFF).finished + simulator.advance(OFF).finished
    assert done.id == 1 and done.ttft < 0.05 * 3000 * PER_TOKEN


@pytest.mark.parametrize(
    ("victim", "others", "due"),
    [({}, {}, SLOWDOWN * 500 * PER_TOKEN), ({"slo_ttft": 0.1}, {"slo_ttft": 50.0}, PATIENCE_SECONDS)],
    ids=["long", "hopeless"],
)
def test_endless_short_requests_starve_nobody(simulator, victim, others, due):
    simulator.submit(request(500, **victim))
    while not any(done.id == 0 for done in simulator.advance(OFF).finished):
        while len(simulator.scheduler.waiting) < 12:
            simulator.submit(request(30, **others))
        assert simulator.now() < due + 2 * 500 * PER_TOKEN
    assert simulator.now() > due / 2


def test_a_prompt_with_no_room_lets_short_ones_past_and_is_never_kept_out(tiny_target):
    engine, rng = open_tiny(tiny_target, "ngram", kv_cache_tokens=1024), np.random.default_rng(0)

    def submit(prompt_tokens, output_tokens, **fields):
        prompt = rng.integers(256, size=prompt_tokens).tolist()
        return engine.submit(Request(prompt, SamplingParams(output_tokens), **fields))

    first = submit(150, 40, arrival=-2e6)
    engine.fill()
    blocked, finished = submit(900, 1, arrival=-1e6), []  # ahead of all that follow
    while blocked not in finished:
        while engine.num_requests < 30:
            submit(10, int(rng.integers(2, 20)))
        finished += [done.id for done in engine.advance(budgeted(1000)).finished]
        assert len(finished) < 100
    assert 3 <= finished.index(first) >= finished.index(blocked) - 4


def test_a_full_cache_is_asked_for_room_once_a_step_however_long_the_queue(tiny_target, monkeypatch):
    engine, asked = open_tiny(tiny_target, "ngram", kv_cache_tokens=512), []
    for index in range(200):
        engine.submit(Request([index] * 17, SamplingParams(8)))
    engine.fill()
    monkeypatch.setattr(
        RunningSequences, "admit", lambda *x, admit=RunningSequences.admit: asked.append(1) or admit(*x)
    )
    record = engine.advance(OFF)
    assert 0.5 < record.observation.kv_use < 0.9 and len(asked) == 1
