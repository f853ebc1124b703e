import pytest

from specrl.agents.comparison import Evaluation, compare
from specrl.agents.loads import Load
from specrl.engine.control.rules import OFF, Rule, Setting
from specrl.envs.twin import Twin, Weather
from tests.synthetic import ABOUT, machine_and_requests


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
