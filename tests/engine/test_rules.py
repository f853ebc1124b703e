"""What `planner`, `chunked` and `best-rule` decide, where the right answer is known."""

from dataclasses import replace

import numpy as np
import pytest

from specrl.engine.core.observation import EngineTraits, Priors
from specrl.engine.core.sequences import LOOKUP, MAIN
from specrl.engine.core.settings import Setting
from specrl.engine.costs.hardware import on_hardware
from specrl.engine.costs.model import Costs, roofline
from specrl.engine.policy.actions import BATCH_PARTS, Actions
from specrl.engine.policy.agent import Agent
from specrl.engine.policy.names import parse_rule
from specrl.engine.policy.rules import OFF, PLANNER, Rule
from specrl.envs.simulator.drift import Drift
from specrl.envs.simulator.engine import Simulator
from specrl.envs.simulator.machine import Machine, replay_request
from specrl.envs.simulator.recordings import bundled_recordings
from specrl.envs.workload.requests import resized
from tests.synthetic import KNEE, lifelike, recording

GPU = Costs(*(roofline(size, 2 * size, 1e5, 2.7e12, 6e14) for size in (27e9, 0.5e9)))


def request(prompt=8, answer=400, hit_rate=0.8, **targets):
    return replace(resized(replay_request(recording(hit_rate)), prompt, answer), **targets)


def running(requests, costs=KNEE, drift=None, **settings):
    simulator = Simulator(Machine(Priors(costs), 300, **settings), drift)
    for each in requests:
        simulator.submit(each)
    simulator.fill()
    return simulator


def mean_drafted(simulator, steps=40):
    return np.mean([simulator.advance(PLANNER).drafted for _ in range(steps)][steps // 2 :])


def test_the_planner_drafts_less_as_the_batch_grows_and_nothing_past_the_knee():
    alone, busy, full = (mean_drafted(running([request()] * size, GPU)) for size in (1, 64, 300))
    assert alone > busy > 1 and full == 0


def test_the_planner_finds_out_that_the_drafter_has_slowed():
    assert mean_drafted(running([request()], drift=Drift(draft=12))) == 0 < mean_drafted(running([request()]))


@pytest.mark.parametrize(
    "rule", [PLANNER, Rule({1: Setting(3, catch_up_limit=0.5)})], ids=["planner", "best-rule"]
)
def test_a_long_prompt_is_not_read_into_the_drafter_for_a_short_answer(rule):
    plan = rule.decide(running([request(3000, 20), request(30, 200)]).observe())
    assert plan.drafters.tolist() == [LOOKUP, MAIN]


def test_the_planner_keeps_depths_equal_where_a_ragged_step_costs_more():
    texts = [resized(replay_request(made), None, 400) for made in lifelike()]
    for charge, is_ragged in ((0, True), (0.5, False)):
        simulator = running(texts, GPU, traits=EngineTraits(ragged_charge=charge))
        used = np.array([simulator.advance(PLANNER).used for _ in range(20)])
        assert used.mean() > 2 and np.ptp(used, axis=1).any() == is_ragged


def test_the_planner_holds_prompts_back_for_a_tight_request_unless_a_first_token_is_at_stake():
    def budget(tpot, ttft):
        simulator = running([request(slo_tpot=tpot)], GPU)
        simulator.advance(OFF)
        simulator.submit(request(800, slo_ttft=ttft))
        return simulator.advance(PLANNER).prefill.tokens

    assert budget(0.021, 10) < GPU.target.knee_tokens < budget(1, 10) == budget(0.021, 0.08)


def test_chunked_fills_a_fixed_budget_first_come_first_served():
    simulator, rule = running([]), parse_rule("chunked:20:2").complete()
    simulator.submit(request(45, slo_ttft=100))
    simulator.submit(request(100, slo_ttft=2))
    records = [simulator.advance(rule) for _ in range(5)]
    assert [record.prefill.tokens + len(record.used) + record.used.sum() for record in records] == [20] * 5
    assert records[3].observation.ids.tolist() == [0] and records[3].used.tolist() == [2]


def test_an_agent_may_ask_for_more_rounds_than_the_engine_has():
    action = Actions(8).sizes(1) - 1
    action[BATCH_PARTS.index("rounds")] = 7
    simulator = running([request()], max_depth=2)
    assert simulator.advance(Agent(lambda _: action, Actions(8), 1)).drafted.tolist() == [2]


def test_a_jobs_longest_answer_gets_the_deepest_drafts():
    recorded = on_hardware(bundled_recordings(), "h100:8b:eagle3")
    text, depths = replay_request(recorded.recordings[0]), {}
    for in_job in (False, True):
        simulator = Simulator(Machine.of(recorded, 200, 8))
        for length in [4000] + [200] * 199:
            simulator.submit(replace(resized(text, None, length), in_job=in_job))
        simulator.fill()
        records = [simulator.advance(PLANNER) for _ in range(20)]
        depths[in_job] = np.mean(
            [r.used[r.observation.tokens_left.argmax()] / (r.used.mean() + 0.1) for r in records]
        )
    assert depths[True] > 2 * depths[False]
