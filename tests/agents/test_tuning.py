from dataclasses import replace
from itertools import pairwise
from statistics import geometric_mean
from types import SimpleNamespace

import numpy as np
import pytest

from specrl.agents.checkpoint import Checkpoint, RunFolder
from specrl.agents.preparation import tuning_task
from specrl.agents.run import Recipe, TrainingRun
from specrl.agents.selection import Selection
from specrl.agents.task import Task
from specrl.agents.tuning import Tuner
from specrl.engine.core.settings import Setting
from specrl.engine.policy.file import Policy
from specrl.engine.policy.names import RULE_NAMES, RuleSpec, parse_rule
from specrl.engine.policy.rules import OFF, PLANNER, Rule
from specrl.envs.workload.requests import Targets, resized
from specrl.envs.workload.scenario import Row, Scenario, resampled
from tests.synthetic import machine_and_requests


@pytest.fixture(scope="module")
def tuner():
    return Tuner(Task(*machine_and_requests(), Scenario((1, 4, 16)), 600))


@pytest.fixture(scope="module")
def arrivals():
    machine, requests = machine_and_requests(8)
    scenario = Scenario(
        pattern="poisson", objective="goodput", targets=Targets((5.0,), (0.12, 0.3)), max_batch_size=8
    )
    return Task(machine, [resized(r, 20 + 9 * i, 24) for i, r in enumerate(requests)], scenario, 1600, 0.9)


def test_the_table_is_the_best_depth_at_each_load(tuner):
    table = tuner.tune(RuleSpec("table"))
    best = np.argmax([tuner.task.scores(Rule({1: Setting(depth)})) for depth in range(9)], axis=0)
    assert [table.setting(size).depth for size in (1, 4, 16)] == best.tolist() and best[1:].tolist() == [1, 0]


def test_no_rule_loses_to_one_that_it_contains(tuner):
    score = {name: geometric_mean(tuner.task.scores(tuner.tune(RuleSpec(name)))) for name in RULE_NAMES}
    assert score["oracle"] > score["best-rule"] >= max(score["dspark"], score["table"], score["lookup"])
    assert score["table"] >= score["disable-above"] > score["fixed"] > score["off"]
    assert score["slack"] >= score["planner"] > 0.95 * score["best-rule"]


def test_only_parameters_left_out_are_tuned(tuner):
    assert {s.min_confidence for s in tuner.tune(parse_rule("confidence:0.45")).settings.values()} == {0.45}
    assert sorted(tuner.tune(parse_rule("disable-above:2")).settings) == [1, 3]
    assert tuner.tune(parse_rule("fixed:7")).settings == {1: Setting(7)}
    assert tuner.tune(parse_rule("chunked:77")).setting(1).step_tokens == 77


def test_refining_under_arrivals_mends_a_bad_rule(arrivals):
    task, bad = arrivals.at_rates([0.3]), Rule({1: Setting(0), 2: Setting(8)})
    assert task.scores(Tuner(task).refine(RuleSpec("table"), bad))[0] > 1.1 * task.scores(bad)[0]


def test_tuned_slack_has_more_capacity_than_tuned_chunked(arrivals):
    chunked, slack = (Tuner(arrivals).tune(RuleSpec(name)) for name in ("chunked", "slack"))
    tuned = arrivals.capacity(chunked)
    assert arrivals.capacity(slack) > max(tuned, arrivals.capacity(PLANNER))
    assert tuned > arrivals.capacity(parse_rule("chunked:2048:3").complete())


def test_rules_are_tuned_on_rows_that_are_not_scored(arrivals):
    rows = [
        SimpleNamespace(time=i, prompt_tokens=i + 1, output_tokens=4, slo_ttft=1, slo_tpot=1)
        for i in range(300)
    ]
    scenario = replace(arrivals.scenario, pattern=None, trace=rows, num_requests=100)
    task = tuning_task(arrivals.machine, arrivals.texts, arrivals.texts, scenario, 100)
    assert min(len(request.prompt_ids) for request in task.arriving(1.0).requests) == 101


def test_makespan_rules_are_tuned_on_answers_as_long_as_those_scored():
    machine, requests = machine_and_requests()
    requests, scenario = [resized(r, None, 40) for r in requests], Scenario([8], objective="makespan")
    (tuned_on,), ((scored_on,),) = (
        Task(machine, requests, scenario, 600).loads,
        scenario.loads(requests, True).values(),
    )
    longest = [max(request.params.max_tokens for request in load.requests) for load in (tuned_on, scored_on)]
    assert longest == pytest.approx([38, 38], abs=2)


def select(task, folder, **rules):
    run = TrainingRun(Recipe(), RunFolder(folder), Checkpoint({}), print)
    (selection := Selection(run)).simulate(task, 4)
    for name, rule in rules.items():
        selection.consider(name, Policy(rule, task.machine.priors))
    return run.state.chosen, Policy.load(run.folder.policy)


def test_the_export_decodes_plainly_where_it_lost(tuner, tmp_path):
    task, deep = tuner.task, Rule({1: Setting(3)})
    chosen, policy = select(task, tmp_path, deep=deep, worse=Rule({1: Setting(8)}))
    assert chosen == "deep" and task.scores(deep)[-1] < 0.7 * task.scores(OFF)[-1]
    assert task.scores(policy) == pytest.approx([task.scores(deep)[0], *task.scores(OFF)[1:]])


def test_a_clearly_better_candidate_takes_the_file_and_an_equal_one_does_not(tuner, tmp_path):
    assert select(tuner.task, tmp_path, off=OFF, planner=PLANNER, again=PLANNER)[0] == "planner"


def test_a_resampled_trace_has_runs_of_the_traces_rows_and_differs_by_seed():
    trace = [Row(float(index**2), index, 1) for index in range(100)]
    first, second = (resampled(trace, np.random.default_rng(seed)) for seed in (0, 1))
    assert len(first) == 100 and first != second
    later = [(a, b) for a, b in pairwise(first) if b.prompt_tokens == a.prompt_tokens + 1]
    assert len(later) > 80 and all(
        b.time - a.time == pytest.approx(2 * b.prompt_tokens - 1) for a, b in later
    )


@pytest.mark.parametrize("tpot", [(0.001, 0.3), (0.001,)])
def test_targets_out_of_reach_are_named_and_training_still_gets_a_load(arrivals, caplog, tpot):
    task = replace(arrivals, scenario=replace(arrivals.scenario, targets=Targets(tpot=tpot))).within_reach()
    rate = task.capacity(PLANNER) if task.attainment else task.scenario.rates[0]
    assert "Even with no load" in caplog.text and 0.5 < rate / arrivals.capacity(PLANNER) < 4
