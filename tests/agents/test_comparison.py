import re

import pytest

from specrl.agents.comparison import Evaluation, compare
from specrl.agents.loads import Load
from specrl.engine.control.rules import OFF, Rule, Setting
from specrl.envs.twin import Twin, Weather, replay_request
from tests.synthetic import ABOUT, machine_and_requests, recording


@pytest.mark.parametrize(("slowdown", "warns"), [(1.0, False), (2.0, True)])
def test_the_verdict_warns_when_a_neighbour_slows_one_controllers_runs(slowdown, warns):
    machine, requests = machine_and_requests(1)
    twin, controllers = Twin(machine), {"fixed": Rule({1: Setting(2)}), "off": OFF}

    def on_run(label):
        twin.change_weather(Weather(target=slowdown if label.endswith("off") else 1.0))

    comparison = compare(twin, controllers, "batch 1", [Load(requests, 1, 200)], on_run=on_run)
    verdict = Evaluation([comparison], controllers, ABOUT).verdict()
    assert "fixed beats" in verdict
    assert ("speed differed by 100%" in verdict) == warns


def verdict_on(controller, requests, loads):
    machine, controllers = machine_and_requests(16)[0], {"ours": controller, "off": OFF}
    comparisons = [compare(Twin(machine), controllers, f"batch {n}", [Load(requests, n, 600)]) for n in loads]
    return Evaluation(comparisons, controllers, ABOUT).verdict()


def test_the_verdict_names_every_load_that_loses_to_plain_decoding():
    verdict = verdict_on(Rule({1: Setting(1)}), machine_and_requests()[1], (1, 2, 4, 8, 16))
    assert re.findall(r"batch (\d+) \(0", verdict.partition("slower than plain")[2]) == ["8", "16"]


def test_replaying_one_short_text_gives_no_verdict():
    verdict = verdict_on(Rule({1: Setting(2)}), [replay_request(recording(0.9, length=53))], (1, 2))
    assert "No verdict" in verdict and "53 different tokens" in verdict and "beats" not in verdict
