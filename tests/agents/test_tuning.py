import numpy as np
import pytest

from specrl.agents.comparison import Evaluation, compare
from specrl.agents.loads import Load, loads_for
from specrl.agents.scenario import Scenario
from specrl.agents.tuning import Tuner
from specrl.engine.control.rules import OFF, RULE_NAMES, Rule, RuleSpec, Setting, parse_rule
from specrl.engine.requests import Request, SamplingParams
from specrl.envs.twin import Twin
from specrl.envs.workloads import resized
from tests.synthetic import machine_and_requests
from tests.tiny import Scripted, open_tiny


@pytest.fixture(scope="module")
def tuner():
    machine, requests = machine_and_requests()
    return Tuner(machine, loads_for("throughput", requests, (1, 4, 16), 200))


def test_the_table_is_the_best_depth_at_each_load(tuner):
    table = tuner.tune(RuleSpec("table"))
    for size, load in tuner.loads.items():
        scores = [tuner.score(Rule({1: Setting(depth)}), load) for depth in range(9)]
        assert table.setting(size).depth == np.argmax(scores)
    assert [table.setting(size).depth for size in (4, 16)] == [1, 0]


def test_no_rule_loses_to_one_that_it_contains(tuner):
    score = {name: tuner.overall(tuner.tune(RuleSpec(name))) for name in RULE_NAMES}
    assert score["oracle"] > score["best-rule"] >= max(score["dspark"], score["table"], score["lookup"])
    assert score["table"] >= score["disable-above"] > score["fixed"] > score["off"]


def test_only_parameters_left_out_are_tuned(tuner):
    assert {s.min_confidence for s in tuner.tune(parse_rule("confidence:0.45")).settings.values()} == {0.45}
    assert sorted(tuner.tune(parse_rule("disable-above:2")).settings) == [1, 3]
    assert tuner.tune(parse_rule("fixed:7")).settings == {1: Setting(7)}


def test_refining_under_arrivals_mends_a_bad_rule(tuner):
    load, bad = Load(tuner.loads[4].requests[:8], 4), Rule({1: Setting(0), 4: Setting(8)})
    refined = tuner.refine(RuleSpec("table"), bad, load)
    assert tuner.score(refined, load) > 1.3 * tuner.score(bad, load)


def test_the_verdict_says_plainly_when_a_rule_wins(tuner):
    controllers = {"deep": Rule({1: Setting(8)}), "off": OFF}
    comparison = compare(Twin(tuner.machine), controllers, "batch 16", [tuner.loads[16]])
    evaluation = Evaluation([comparison], controllers, {})
    low, high = evaluation.rows[0]["speedup_interval"]
    assert low < evaluation.rows[0]["speedup"] < high < 1
    assert evaluation.verdict().startswith("Simulated: deep loses to its strongest rival, off")


def test_a_controller_whose_text_differs_is_reported(tiny_target, tiny_draft, monkeypatch):
    engine = open_tiny(tiny_target, tiny_draft)
    honest = engine.target.model.forward

    def depths(cheat):
        def choose(observation):
            monkeypatch.setattr(engine.target.model, "forward", (lambda *x: -honest(*x)) if cheat else honest)
            return [4] * len(observation)

        return Scripted(choose)

    load = Load([Request([1, 2, 3], SamplingParams(30))], 1, 30)
    comparison = compare(engine, {"off": OFF, "honest": depths(False), "cheat": depths(True)}, "", [load])
    assert [comparison.differing_texts(name, "off") for name in ("honest", "cheat")] == [0, 1]


def test_makespan_rules_are_tuned_on_answers_as_long_as_those_scored():
    requests = [resized(request, None, 40) for request in machine_and_requests()[1]]
    tuned_on = loads_for("makespan", requests, [8], 600)[8]
    ((scored_on,),) = Scenario([8], objective="makespan").loads(requests, simulated=True).values()
    longest = [max(request.params.max_tokens for request in load.requests) for load in (tuned_on, scored_on)]
    assert longest == pytest.approx([38, 38], abs=2)
