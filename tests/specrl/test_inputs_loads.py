"""Traces and their flags, as evaluation, training and the envs take them."""

from dataclasses import replace

import gymnasium
import openpyxl
import pytest
from typer.testing import CliRunner

import specrl
from specrl.agents.preparation import tuning_task
from specrl.cli.main import application
from specrl.engine.errors import InputError
from specrl.engine.requests import Request
from specrl.envs.simulator.machine import Machine, replay_request
from specrl.envs.simulator.recordings import bundled_recordings
from specrl.envs.workload.scenario import Scenario
from specrl.inputs.arrivals import Arrival
from specrl.scenarios import scenario_for, sheets_for

ROWS = [(100 * index, 200 + index, 10) for index in range(40)]
FLAGS = {"time_column": "at", "input_column": "in", "output_column": "out", "time_unit": "ms", "sheet": "B"}


@pytest.fixture
def joined(tmp_path):
    """As four servers' logs, one after another, in a workbook's second sheet."""
    book = openpyxl.Workbook()
    for name, rows in (("A", ROWS[:1]), ("B", [row for server in range(4) for row in ROWS[server::4]])):
        sheet = book.create_sheet(name)
        for row in (("at", "in", "out"), *rows):
            sheet.append(row)
    book.save(tmp_path / "joined.xlsx")
    return tmp_path / "joined.xlsx"


def test_evaluation_scores_a_traces_earliest_rows(tmp_path, joined):
    ordered = tmp_path / "ordered.csv"
    ordered.write_text(
        "time_ms,prompt_tokens,output_tokens\n" + "".join(f"{t},{p},{o}\n" for t, p, o in ROWS)
    )
    load = {"simulate": True, "hardware": "h100:27b", "num_requests": 10}
    expected = specrl.evaluate(["off"], arrivals=ordered, **load)["rows"]
    assert specrl.evaluate(["off"], arrivals=joined, **load, **FLAGS)["rows"] == expected


def test_the_envs_take_a_traces_flags(joined):
    env = gymnasium.make(
        "specrl.envs:specrl/Twin-v1", recordings=bundled_recordings(), arrivals=joined, **FLAGS
    )
    assert env.unwrapped.scenario.trace == [Arrival(time / 1000, *lengths) for time, *lengths in ROWS]


def test_training_takes_a_traces_flags_and_says_that_it_has_no_verdict(tmp_path, joined):
    recorded = bundled_recordings()
    replace(recorded, recordings=recorded.recordings[:3]).save(tmp_path / "few.safetensors")
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in FLAGS.items()]
    flags += [
        f"--arrivals={joined}",
        f"--recordings={tmp_path / 'few.safetensors'}",
        f"--out={tmp_path / 'run'}",
    ]
    flags += ["--simulate", "--objective=throughput", "--max-batch-size=2", "--decisions=64", "--minutes=0.1"]
    said = CliRunner().invoke(application(), ["train", *flags], catch_exceptions=False).stdout
    assert "training reached no verdict" in said and "best candidate" not in said


@pytest.mark.parametrize("name", FLAGS)
def test_a_traces_flag_needs_a_trace(name):
    with pytest.raises(InputError, match=f"--{name.replace('_', '-')} describes a trace"):
        scenario_for("poisson", **{name: FLAGS[name]})


def test_sheets_go_to_the_workbooks():
    assert sheets_for("A", "p.jsonl", "t.xlsx") == (None, "A")
    assert sheets_for("A", "p.xlsx", "poisson") == ("A", None)
    assert sheets_for("A", "p.xlsx", "t.xlsx") == ("A", "A")
    assert sheets_for(["A", "B"], "p.xlsx", "t.xlsx") == ("A", "B")
    with pytest.raises(InputError, match="--sheet needs a workbook"):
        sheets_for(["A", "B"], "p.xlsx", None)


@pytest.mark.parametrize("name", ["Twin-v1", "Live-v1"])
def test_the_envs_take_only_no_render_mode(name):
    settings = {"id": f"specrl.envs:specrl/{name}", "recordings": bundled_recordings()}
    with pytest.raises(InputError, match="render_mode cannot be 'human'"):
        gymnasium.make(**settings, render_mode="human")
    if name.startswith("Twin"):
        assert gymnasium.make(**settings, render_mode=None).render_mode is None


def test_rules_are_not_tuned_on_the_scored_arrivals_of_a_short_trace():
    recorded, trace = bundled_recordings(), [Arrival(index**2, index + 1, 4) for index in range(30)]
    texts = [replay_request(recording) for recording in recorded.recordings]
    rows = tuning_task(Machine.of(recorded, 4, 8), texts, texts, Scenario(trace=trace), 30).scenario.trace
    times, lengths = [row.time for row in rows], [row.prompt_tokens for row in rows]
    assert times == sorted(times) != [row.time for row in trace] and times[-1] == trace[-1].time
    assert lengths != sorted(lengths) == list(range(1, 31))


def test_only_requests_that_outgrow_the_context_are_cut_and_that_is_told(caplog):
    trace = [Arrival(0, 10, 90), Arrival(1, 200, 20)]
    requests = Scenario(trace=trace).within(100).as_traced([Request([1, 2])], trace)
    assert [(len(each.prompt_ids), each.params.max_tokens) for each in requests] == [(10, 90), (80, 20)]
    assert "1 of the trace's 2 requests outgrow" in caplog.text
