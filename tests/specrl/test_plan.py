"""`specrl plan`: its rows hold in the simulator, its command serves the best, and bad input gets a remedy."""

import json
import math
import shlex
from dataclasses import replace

import pytest

from specrl.engine.costs.hardware import on_deployment, read_hardware
from specrl.engine.policy.rules import OFF
from specrl.envs.simulator.engine import Simulator
from specrl.envs.simulator.machine import Machine, replay_request
from specrl.envs.simulator.recordings import bundled_recordings
from specrl.envs.workload.loads import Feed
from specrl.planning.answer import Row, frontier
from specrl.planning.command import serve_command
from specrl.planning.latency import TimedEpisode
from specrl.planning.question import read_question
from specrl.planning.search import plan
from tests.cli import specrl

SMALL = {"lengths": "512:32", "slo_ttft": 0.5, "slo_tpot": 0.03, "tensor_parallel": "1", "drafters": "none"}
TARGETS = ("--slo-ttft", 0.5, "--slo-tpot", 0.03)
ROW = Row("h100", 8, 4, 2, "none", "off", 10, None, 15, 0.95, 0.1, 0.2, 0.01, 0.02, None, None)
CONFIG = {
    "model_type": "llama",
    "hidden_size": 1536,
    "intermediate_size": 4096,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "vocab_size": 32000,
}


def small_plan(model="8b", gpus="h100", **flags):
    return plan(read_question(model, gpus, **SMALL | flags))


def row_of(answer, controller):
    return next(row for row in answer.rows if row.controller == controller)


def test_rows_are_ranked_by_cost_and_their_figures_agree(tmp_path):
    result = specrl(
        *("plan", "--model", "8b", "--gpus", "h100,h200", "--rate", 150, "--lengths", "512:32", *TARGETS),
        *("--tensor-parallel", 1, "--drafters", "eagle3", "--acceptance", 0.8, "--price", "h100=2,h200=9"),
        *("--json", "--html", tmp_path / "plan.html"),
    )
    (answer,) = result.lines()
    rows = answer["rows"]
    assert len(rows) == 8 and rows[0]["gpu"] == "h100" and rows[0]["confirmed"] and "Simulating" in result.err
    assert [row["cost_per_hour"] for row in rows] == sorted(row["cost_per_hour"] for row in rows)
    for row in rows:
        assert row["gpus"] == row["replicas"] * row["tensor_parallel"]
        assert 0 <= row["replicas"] - math.ceil(150 / row["capacity"]) <= 1 and row["share_met"] >= 0.9
        assert 0 < row["ttft_median"] <= row["ttft_p99"] and 0 < row["tpot_median"] <= row["tpot_p99"]
        hourly = row["gpus"] * {"h100": 2, "h200": 9}[row["gpu"]]
        assert row["cost_per_million_tokens"] == pytest.approx(hourly / (150 * 32 * 3600 / 1e6))
    on_h100 = {(r["drafter"], r["controller"].partition(":")[0]): r for r in rows if r["gpu"] == "h100"}
    off, fixed, auto = on_h100["none", "off"], on_h100["eagle3", "fixed"], on_h100["eagle3", "auto"]
    assert auto["speculation_saves"] == pytest.approx(1 - off["capacity"] / fixed["capacity"])
    assert auto["controller_saves"] == pytest.approx(1 - fixed["capacity"] / auto["capacity"])
    assert off["speculation_saves"] is off["controller_saves"] is fixed["controller_saves"] is None
    assert "probability 0.8" in " ".join(answer["assumptions"])
    assert answer["error"] == read_hardware("h100:8b").error
    page = (tmp_path / "plan.html").read_text()
    assert "<svg" in page and "vllm serve" in page and "<script" not in page


def test_the_latencies_are_those_of_the_stepwise_simulator_and_one_replica_fewer_falls_behind():
    question = read_question("8b", "h100", rate=200, **SMALL)
    row, scenario = row_of(plan(question), "off"), question.scenario
    deployment = read_hardware("h100:8b:none")
    recorded = on_deployment(
        bundled_recordings(), deployment, scenario.mean_context, has_engine_scheduling=True
    )
    machine, texts = (
        Machine.of(recorded, 1024, 8),
        scenario.at_lengths([replay_request(recorded.recordings[0])]),
    )
    crowded = scenario.open_load(texts, 200 / (row.replicas - 1), 6000)
    assert TimedEpisode(machine).latency(OFF, crowded).share_met < 0.9

    load, engine, finished = scenario.open_load(texts, 200 / row.replicas, 41), Simulator(machine), []
    feed = Feed(engine, load)
    while not feed.is_done:
        feed.prepare()
        feed.notice(
            record := engine.step(seen := engine.observe(), OFF.decide(seen) if len(seen) else OFF.idle_plan)
        )
        finished += record.finished
    latency = TimedEpisode(machine).latency(OFF, load)
    assert latency.ttft_median == pytest.approx(sorted(done.ttft for done in finished)[20])
    assert latency.tpot_median == pytest.approx(sorted(done.tpot for done in finished)[20])


def test_the_best_fixed_depth_follows_the_acceptance():
    def depth(acceptance):
        flags = {"lengths": "32:64", "slo_tpot": 0.008, "drafters": "eagle3", "engine": "sglang"}
        answer = small_plan(rate=5, acceptance=acceptance, **flags)
        assert answer.command is None and all(row.controller != "auto" for row in answer.rows)
        return next(int(row.controller[6:]) for row in answer.rows if row.drafter == "eagle3")

    assert depth(0.4) < depth(0.95)


def test_users_who_think_send_less_and_need_fewer_gpus():
    busy, slow = (row_of(small_plan(users=1000, think_time=seconds), "off") for seconds in (0, 20))
    assert slow.gpus < busy.gpus
    for row, seconds in ((busy, 0), (slow, 20)):
        response = row.ttft_median + 31 * row.tpot_median
        assert row.rate * (seconds + response) == pytest.approx(1000, rel=0.2)


def test_a_trace_brings_its_own_rate_and_lengths(tmp_path):
    lines = (f"{index / 10},{100 + index % 7 * 50},{10 + index % 3 * 10}" for index in range(300))
    (trace := tmp_path / "trace.csv").write_text("timestamp,input_length,output_length\n" + "\n".join(lines))
    answer = small_plan(arrivals=trace, lengths=None, price="3.6")
    assert answer.rows[0].rate == pytest.approx(10, rel=0.01) and "--max-model-len 430" in answer.command
    assert answer.rows[0].cost_per_million_tokens == pytest.approx(5, rel=0.01)


def test_what_cannot_work_is_listed_with_the_reason_and_the_remedy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "<b>model").mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    flags = ("--rate", 1, "--lengths", "64:16", "--drafters", "none", "--gpus", "h100")
    result = specrl("plan", "--model", folder, "--slo-tpot", 1e-5, *flags)
    assert "8 GPUs do not divide its 12 attention heads" in result.out and "Even when idle, 0%" in result.out
    assert "Raise --slo-ttft or --slo-tpot" in result.out and "vllm serve" not in result.out
    assert "&lt;b&gt;model" in (tmp_path / "plan.html").read_text()

    (answer,) = specrl("plan", "--model", "900b", *TARGETS, *flags, "--json").lines()
    assert not answer["rows"] and "@fp8" in answer["verdict"] and (tmp_path / "plan-2.html").exists()
    assert all("The weights need 1,800 GB" in each["reason"] for each in answer["rejected"])
    assert "longest request needs" in small_plan(rate=1, lengths="1900000:8").rejected[0].reason


def test_the_command_has_the_precision_the_split_the_drafter_and_the_scheduler(tmp_path):
    def words(model, **changes):
        command, notes = serve_command(read_question(model, "h100", rate=1, **SMALL), replace(ROW, **changes))
        return shlex.split(command), " ".join(notes)

    def speculation(**changes):
        command, _ = words("70b", **changes)
        return json.loads(command[command.index("--speculative-config") + 1])

    command, notes = words("70b@fp8@kv8", drafter="eagle3", controller="auto")
    assert " ".join(command).startswith(
        "SPECRL_SLO_TTFT=0.5 SPECRL_SLO_TPOT=0.03 vllm serve YOUR_MODEL --quantization fp8 "
        "--kv-cache-dtype fp8 --tensor-parallel-size 4"
    )
    assert (
        "--scheduler-cls specrl.vllm.Scheduler --worker-cls specrl.vllm.Worker" in " ".join(command)
        and "YOUR_EAGLE3_HEAD" in notes
    )
    assert speculation(drafter="mtp", controller="fixed:3") == {"method": "mtp", "num_speculative_tokens": 3}
    lookup = speculation(drafter="ngram", controller="lookup:4:3")
    assert (lookup["prompt_lookup_min"], lookup["num_speculative_tokens"]) == (3, 4)

    (folder := tmp_path / "my model; $HOME").mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    command, _ = words(str(folder))
    assert command[:3] == ["vllm", "serve", str(folder)] and "--scheduler-cls" not in command
    assert "4-bit" in words(f"{folder}@4bit")[1]


def test_the_frontier_keeps_only_rows_that_buy_lower_latency():
    rows = [replace(ROW, gpus=gpus, tpot_median=tpot) for gpus, tpot in ((8, 1), (2, 5), (4, 4), (2, 3))]
    assert [(row.gpus, row.tpot_median) for row in frontier(rows)] == [(2, 3), (8, 1)]


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        ("", "Give a load"),
        ("--rate 1 --users 2", "Choose one"),
        ("--rate nan", "--rate must be above 0"),
        ("--rate 1 --think-time 3", "goes with --users"),
        ("--users 1 --think-time -1", "0 or more"),
        ("--rate 1 --gpus h100,tpu", "a100, h100"),
        ("--rate 1 --price h100=2", "each of --gpus"),
        ("--rate 1 --price free", "dollars for a GPU-hour"),
        ("--rate 1 --drafters medusa", "eagle3"),
        ("--rate 1 --drafters ngram --acceptance 0.8", "leave it out"),
        ("--rate 1 --tensor-parallel 3", "1, 2, 4, 8"),
        ("--rate 1 --attainment 90", "at most 1"),
        ("--rate 1 --engine builtin", "vllm, sglang"),
        ("--rate 1 --lengths 1024", "1024:256"),
        ("--rate 1 --time-unit ms", "describes a trace"),
        ("--rate 1 --model 70b@fp7", "--model cannot be"),
        ("--rate 1 --model ./missing.json", "missing.json"),
        ("--rate 1 --html .", "is a folder"),
    ],
)
def test_bad_input_gets_the_remedy(flags, remedy):
    result = specrl("plan", "--model", "8b", *TARGETS, *flags.split())
    assert result.code == 2 and remedy in result.err and not result.out


def test_a_plan_needs_targets():
    assert "Give --slo-ttft" in specrl("plan", "--model", "8b", "--rate", 1).err
