import re
from dataclasses import replace

import pytest

from specrl.engine.core.settings import Setting
from specrl.engine.models import clock
from specrl.engine.policy.file import Policy
from specrl.engine.policy.rules import OFF, Rule
from specrl.engine.requests import Request, SamplingParams
from specrl.envs.simulator.engine import Simulator
from specrl.envs.simulator.episode import SimulatedEpisode
from specrl.envs.simulator.machine import replay_request
from specrl.envs.workload.capacity import SIMULATED, CapacitySearch
from specrl.envs.workload.loads import Load
from specrl.envs.workload.requests import Targets, resized
from specrl.envs.workload.scenario import Scenario
from specrl.envs.workload.steady import Trial
from specrl.evaluation.comparison import compare, compare_capacities
from specrl.evaluation.final_check import plain_where_it_lost
from specrl.evaluation.runs import run_alone
from specrl.evaluation.verdict import Evaluation
from specrl.reports.evaluation import evaluation_page
from tests.synthetic import ABOUT, machine_and_requests, recording
from tests.tiny import Scripted, open_tiny


@pytest.mark.parametrize(("slowdown", "is_unfair"), [(1.0, False), (2.0, True)])
def test_without_turns_there_is_no_verdict_when_a_neighbour_slows_one_controllers_runs(slowdown, is_unfair):
    machine, requests = machine_and_requests(1)
    simulator, controllers = Simulator(machine), {"fixed": Rule({1: Setting(2)}), "off": OFF}

    def on_run(label):
        simulator.arrays.state["drift"]["target"] = slowdown if label.endswith("off") else 1.0

    comparison = compare(simulator, controllers, "batch 1", [Load(requests, 1, 200)], on_run=on_run)
    evaluation = Evaluation([comparison], controllers, ABOUT)
    assert evaluation.deploy == (None if is_unfair else "fixed")
    assert ("speed differed by 100%" if is_unfair else "fixed beats") in evaluation.verdict()


@pytest.mark.parametrize("has_fixed_concurrency", [True, False])
def test_in_turns_equal_work_measures_equal_though_the_machine_slows(
    tiny_target, monkeypatch, has_fixed_concurrency
):
    engine, now, passes = open_tiny(tiny_target, "ngram", max_batch_size=4), [0.0], [0]
    forward = engine.target.model.forward

    def slowing(*arguments):
        passes[0] += 1
        now[0] += 1 + passes[0] / 50
        return forward(*arguments)

    monkeypatch.setattr(engine.target.model, "forward", slowing)
    monkeypatch.setattr(clock, "time", type("Time", (), {"perf_counter": lambda: now[0]}))
    requests = [
        Request([1, 2, 3 + i], SamplingParams(120, ignore_eos=True), arrival=5.0 * i) for i in range(2)
    ]
    load = (
        Load([replace(r, arrival=None) for r in requests], 2, 240)
        if has_fixed_concurrency
        else Load(requests, 2)
    )
    comparison = compare(engine, {"first": OFF, "second": OFF}, "", [load])
    row = comparison.row("first", "second")
    assert row["speedup"] == pytest.approx(1, abs=0.03) and row["differing_texts"] == 0
    assert sum(runs[0].busy_seconds for runs in comparison.runs.values()) == pytest.approx(now[0], rel=0.02)


def evaluation_of(controllers, requests, loads):
    machine = machine_and_requests(16)[0]
    comparisons = [
        compare(Simulator(machine), controllers, f"batch {n}", [Load(requests, n, 600)]) for n in loads
    ]
    return Evaluation(comparisons, controllers, ABOUT)


def test_the_verdict_names_every_loss_and_deploys_the_best_that_has_none():
    controllers = {"ours": Rule({1: Setting(1)}), "table": Rule({1: Setting(3), 3: Setting()}), "off": OFF}
    evaluation = evaluation_of(controllers, machine_and_requests()[1], (1, 4, 8, 16))
    ours, table = evaluation.verdict().split("Deploy table.")
    assert re.findall(r"batch (\d+) \(0", ours.partition("slower than plain")[2].partition("trails")[0]) == [
        "8",
        "16",
    ]
    assert "trails ours at batch 4" in table and "slower than plain" not in table
    assert evaluation.to_json()["deploy"] == "table" and "its strongest rival" in table


@pytest.mark.parametrize(("texts", "is_plain"), [(24, {1: False, 4: False, 8: True, 16: True}), (1, {})])
def test_a_loss_in_the_final_check_turns_drafting_off_unless_the_evidence_is_thin(texts, is_plain):
    machine, requests = machine_and_requests()
    policy = Policy(Rule({1: Setting(1)}), machine.priors)
    check = evaluation_of({"policy": policy, "off": OFF}, requests[:texts], (1, 8))
    assert plain_where_it_lost(policy, check, "policy", (1, 4, 8, 16)).is_plain == is_plain


def test_replaying_one_short_text_gives_no_verdict():
    texts = [replay_request(recording(0.9, length=53))]
    evaluation = evaluation_of({"ours": Rule({1: Setting(2)}), "off": OFF}, texts, (1, 2))
    assert evaluation.deploy is None and "No verdict" in evaluation.verdict()
    assert "53 different tokens" in evaluation.verdict() and "beats" not in evaluation.verdict()


def test_a_controller_whose_text_differs_is_reported(tiny_target, tiny_draft, monkeypatch):
    engine = open_tiny(tiny_target, tiny_draft)
    honest = engine.target.model.forward

    def depths(depth, cheat):
        def choose(observation):
            monkeypatch.setattr(engine.target.model, "forward", (lambda *x: -honest(*x)) if cheat else honest)
            return [depth] * len(observation)

        return Scripted(choose)

    load = Load([Request([1], SamplingParams(30))], 1, 30)
    controllers = {"off": depths(0, False), "honest": depths(4, False), "cheat": depths(4, True)}
    comparison = compare(engine, controllers, "", [load])
    assert [comparison.differing_texts(name, "off") for name in ("honest", "cheat")] == [0, 1]


@pytest.mark.parametrize(("truth", "found"), [(7.3, 7.3), (0.11, 0.11), (1e-9, 0), (1e9, float("inf"))])
def test_the_search_finds_the_highest_rate_that_passes(truth, found):
    search = CapacitySearch(Load([Request([1])], 1), 1.0, 0.9, replace(SIMULATED, fewest_scored=0))
    while not search.is_done:
        search.report(Trial(0.9 if search.rate <= truth else 0.89))
    assert found / 1.01 <= search.capacity <= found


def test_capacity_is_a_rate_that_the_simulator_itself_passes():
    machine, requests = machine_and_requests(8)
    scenario = Scenario(pattern="poisson", targets=Targets((1.0,), (0.13,)), max_batch_size=8)
    load = scenario.open_load([resized(r, 30, 6) for r in requests], 1.0, 40)
    found = compare_capacities(Simulator(machine), {"off": OFF}, load, 0.8, SimulatedEpisode(machine))
    row = found.row("off", "off")
    longer = load.redraw(1500)
    slower, faster = (
        run_alone(Simulator(machine), OFF, replace(longer, speed=share * row["capacity"])).share_met
        for share in (0.8, 1.25)
    )
    assert min(row["share_met"], slower) >= 0.8 > faster
    assert row["goodput"] == pytest.approx(row["share_met"] * row["capacity"])
    assert row["end_to_end_tokens_per_second"] == pytest.approx(6 * row["capacity"])


def test_controllers_that_fill_their_shared_cache_finish_and_give_no_verdict(tiny_target):
    engine = open_tiny(tiny_target, "ngram", max_batch_size=4, kv_cache_tokens=256)
    requests = [Request([first] * 60, SamplingParams(70, ignore_eos=True)) for first in range(1, 4)]
    controllers = {"first": OFF, "second": OFF, "off": OFF}
    evaluation = Evaluation([compare(engine, controllers, "", [Load(requests, 2)])], controllers, ABOUT)
    assert [(row["requests"], row["differing_texts"]) for row in evaluation.rows] == [(3, 0)] * 3
    assert evaluation.deploy is None and "raise --kv-cache-tokens" in evaluation.verdict()


def test_live_capacities_are_searched_in_turns_and_give_no_verdict_where_no_rate_passes(tiny_target):
    engine, controllers = open_tiny(tiny_target, "ngram"), {"first": OFF, "off": OFF}
    requests = [Request([1, 2, i], SamplingParams(2), arrival=1.0 * i, slo_ttft=1e-9) for i in range(3)]
    found = compare_capacities(engine, controllers, Load(requests, 2), 0.9)
    evaluation = Evaluation([found], controllers, ABOUT, "goodput")
    assert [(row["capacity"], row["share_met"]) for row in evaluation.rows] == [(0, 0)] * 2
    assert "no controller meets these targets" in evaluation.verdict()


def test_batch_jobs_show_their_time_and_rates_that_leave_out_the_gaps_between_them():
    machine, requests = machine_and_requests(4)
    scenario, controllers = Scenario([4], objective="makespan", num_requests=12), {"off": OFF}
    ((label, rounds),) = scenario.loads(requests, simulated=True).items()
    comparison = compare(Simulator(machine), controllers, label, rounds)
    evaluation = Evaluation([comparison], controllers, ABOUT, "makespan")
    (row,), (run,) = evaluation.to_json()["rows"], comparison.runs["off"]
    jobs = [Load([replace(r, arrival=0.0) for r in rounds[0].requests[i : i + 8]], 4) for i in (0, 8, 16)]
    seconds = sum(run_alone(Simulator(machine), OFF, job).wall_seconds for job in jobs)
    assert row["job_seconds"] == pytest.approx(seconds / 3)
    assert row["end_to_end_tokens_per_second"] == pytest.approx(run.tokens / seconds)
    assert row["goodput"] == pytest.approx(24 / seconds)
    assert f"1.00 ({seconds / 3:.1f} s)" in evaluation_page([evaluation])
