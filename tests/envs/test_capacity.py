from types import SimpleNamespace

import numpy as np
import pytest

from specrl.agents.task import Task
from specrl.engine.policy.rules import OFF, PLANNER
from specrl.envs.simulator.drift import Drift
from specrl.envs.simulator.engine import Simulator
from specrl.envs.simulator.episode import SimulatedEpisode
from specrl.envs.workload.capacity import TUNING
from specrl.envs.workload.loads import Load
from specrl.envs.workload.requests import Targets, resized
from specrl.envs.workload.scenario import Scenario
from specrl.envs.workload.steady import SteadyLoad
from specrl.evaluation.comparison import compare_capacities
from specrl.evaluation.runs import run_alone
from tests.synthetic import machine_and_requests

LOOSE, ONLY_TPOT = Targets((20.0,), (1.0,)), Targets(tpot=(1.0,))


def task_of(targets, num_requests=200, **load):
    machine, requests = machine_and_requests(8)
    scenario = Scenario(
        **load or {"pattern": "poisson"},
        num_requests=num_requests,
        objective="goodput",
        targets=targets,
        max_batch_size=8,
    )
    return Task(machine, [resized(request, 30, 12) for request in requests], scenario, 600, 0.9)


def most_cleared(task):
    """Requests a second under plain decoding, when the queue is never empty."""
    load = Load(list(task.texts) * 50, task.machine.max_batch_size)
    return len(load.requests) / SimulatedEpisode(task.machine).play(OFF, load).wall_seconds


@pytest.mark.parametrize(
    ("controller", "targets"), [(PLANNER, LOOSE), (OFF, ONLY_TPOT)], ids=["planner", "off"]
)
def test_capacity_does_not_depend_on_the_number_of_requests(controller, targets):
    short, long = (task_of(targets, count).capacity(controller) for count in (1000, 10000))
    assert short == pytest.approx(long, rel=0.03)


def test_with_no_target_for_the_first_token_capacity_is_what_the_machine_clears():
    task = task_of(ONLY_TPOT)
    assert 0.96 < task.capacity(OFF) / most_cleared(task) < 1.005


def test_a_rule_that_meets_its_targets_by_starving_requests_fails_and_scores_less_in_tuning():
    task = task_of(Targets((3.0,), (1.0,)), 120)
    capacity, steady = task.search(PLANNER)
    kept_up, overloaded = (task.trial(PLANNER, steady, share * capacity) for share in (1.0, 1.25))
    assert kept_up.excess_growth == 0 and kept_up.score >= 0.9
    assert overloaded.excess_growth > 0.02 and overloaded.score < 0.9 * overloaded.share_met


def test_a_run_grows_until_its_batch_has_settled():
    task = task_of(ONLY_TPOT, 4)
    capacity, steady = task.search(OFF, TUNING)
    assert steady.warm_up >= TUNING.warm_up_batches * task.trial(OFF, steady, capacity).batch_size > 4
    assert capacity == pytest.approx(most_cleared(task), rel=0.1)


def test_a_trace_is_repeated_with_its_own_gaps_at_exactly_the_stated_rate():
    rows = [
        SimpleNamespace(time=time, prompt_tokens=5 + time, output_tokens=4, slo_ttft=None, slo_tpot=None)
        for time in (0, 1, 2, 12)
    ]
    steady = SteadyLoad.of(task_of(LOOSE, trace=rows).arriving(1.0), scored=7, warm_up=2)
    assert [len(request.prompt_ids) for request in steady.load.requests] == [7, 17] + [5, 6, 7, 17] * 2
    assert np.diff(steady.arrivals) == pytest.approx([2.5] + [1, 0.25, 0.25, 2.5] * 2)


def test_a_search_through_the_engine_interface_also_stops_at_what_the_machine_clears():
    task = task_of(ONLY_TPOT, 24)
    found = compare_capacities(Simulator(task.machine), {"off": OFF}, task.arriving(1.0), 0.9)
    assert 0.8 < found.capacities["off"] / most_cleared(task) < 1.05
    assert found.row("off", "off")["requests"] < 50


def test_the_compiled_episode_and_an_engine_give_the_same_trial():
    task = task_of(Targets((2.0,), (0.3,)))
    steady, rate = SteadyLoad.of(task.arriving(1.0), 200, 50), 1.1 * most_cleared(task)
    load = steady.at(rate)
    stepped = run_alone(Simulator(task.machine), OFF, load).outcomes(load)
    compiled = SimulatedEpisode(task.machine).outcomes(OFF, load, Drift())
    assert steady.trial(stepped, rate) == pytest.approx(steady.trial(compiled, rate))
    assert steady.trial(compiled, rate).excess_growth > 0.05
