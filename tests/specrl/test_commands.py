"""train, generate and eval, as a user runs them."""

import json
import re
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from specrl import LLM, Policy, SamplingParams, evaluate
from specrl.agents.checkpoint import RunFolder
from specrl.agents.selection import Selection
from specrl.engine.policy.auto import auto
from specrl.engine.policy.names import RULE_NAMES
from specrl.engine.policy.network import Network
from specrl.engine.policy.version1 import DepthActions
from specrl.engine.recording.recordings import RecordingSet
from tests.cli import specrl
from tests.serving import pinned_policy
from tests.synthetic import ABOUT, KNEE, easy_and_hard, machine_and_requests, recording

SAMPLES = Path(__file__).parents[1] / "samples" / "v1"
SMALL = ("--max-batch-size", 4, "--max-depth", 4, "--max-tokens", 24)


@pytest.fixture(scope="module")
def pair(tiny_target, tiny_draft):
    return "--target", tiny_target, "--draft", tiny_draft, "--device", "cpu"


@pytest.fixture(scope="module")
def trained(pair, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    result = specrl("train", *pair, *SMALL, "--minutes", 0.12, "--out", folder)
    assert result.code == 0, result.err
    return folder, result


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("traffic")
    easy_and_hard(12).save(folder / "recordings-1.safetensors")
    return folder


def network_of(folder):
    return RunFolder(folder).load_checkpoint().network


def simulate_training(recordings, out, *more):
    flags = ("--max-batch-size", 2, "--max-depth", 3, "--minutes", 0.1, "--decisions", 1000)
    result = specrl("train", "--simulate", "--recordings", recordings, *flags, "--out", out, *more)
    assert result.code == 0, result.err
    return Policy.load(out / "policy.safetensors")


def test_training_runs_every_stage_and_writes_its_files(trained):
    folder, result = trained
    summary = json.loads((folder / "summary.json").read_text())
    assert RunFolder(folder).load_checkpoint().finished_stages == [
        "profile",
        "record",
        "tune",
        "rehearse",
        "live",
    ]
    assert summary["twin_decisions"] > 0 and summary["live_updates"] > 0
    assert isinstance(Policy.load(folder / "policy.safetensors").controller, Network)
    assert [line.split(":")[0] for line in result.out.splitlines()[:5] if "eploy" not in line] == [
        "Exported",
        "Tuning",
        "Offline PPO",
        "Live PPO",
    ]
    gains = summary["gains"]
    assert [gains[stage]["simulated"] for stage in ("tuning", "offline", "live")] == [True, True, False]
    assert summary["chosen"].startswith("live") <= gains["live"]["is_clear"]
    for check, loads in (("twin_check", {1, 2, 4}), ("live_check", {1, 4})):
        rows = summary[check]["rows"]
        assert {row["concurrency"] for row in rows} == loads
        assert {row["controller"] for row in rows} >= {"policy", "off", "fixed", "table", "best-rule"}
        assert {row["simulated"] for row in rows} == {check == "twin_check"}
    assert "Replayed (simulated)" in result.out and "Every controller produced the same text" in result.out
    assert "Training live" in result.err and "<svg" in (folder / "report.html").read_text()


def test_tensorboard_has_what_the_docs_say(trained):
    tags = EventAccumulator(str(trained[0] / "tensorboard")).Reload().Tags()["scalars"]
    wanted = [
        "twin/reward",
        "live/reward",
        "live/step_latency_ms",
        "live/wasted_flops_share",
        "train/approx_kl",
    ]
    wanted += [
        "twin_tokens_per_second/policy",
        "twin_tokens_per_second/best-rule",
        "twin_acceptance_by_position/1",
    ]
    assert set(tags) >= {*wanted, "live_tokens_per_second_at_batch_1/off"}
    plugins = EventAccumulator(str(trained[0] / "tensorboard")).Reload().PluginTagToContent("hparams")
    assert b"twin/learning_rate" in b"".join(plugins.values())
    # Which batch sizes a timed training meets depends on the machine's speed.
    sizes = {tag.split("/")[1] for tag in tags if tag.startswith("twin_depth_by_batch_size/")}
    assert sizes and sizes <= {"1", "2", "4"}
    runs = [
        EventAccumulator(str(run)).Reload() for run in (trained[0] / "tensorboard").glob("compared_twin*")
    ]
    assert len(runs) > 5 and {tag for run in runs for tag in run.Tags()["scalars"]} == {
        "compared/twin_tokens_per_second"
    }


def test_live_only_training_learns_with_no_simulator_and_is_judged_live(pair, trained, tmp_path):
    flags = ("--live-only", "--from", trained[0] / "policy.safetensors", "--minutes", 0.06)
    result = specrl("train", *pair, *SMALL, *flags, "--out", tmp_path)
    assert result.code == 0, result.err
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["twin_decisions"] == 0 and not (tmp_path / "recordings.safetensors").exists()
    assert summary["live_decisions"] > 0 and network_of(tmp_path).keys() == auto().weights.keys()
    live = summary["gains"]["live"]
    assert live["over"] == "--from" and (summary["chosen"] != "--from") == live["is_clear"]


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_an_older_run_resumes_and_its_policy_is_a_candidate_despite_an_interrupt(
    tmp_path, monkeypatch, version
):
    folder = RunFolder(shutil.copytree(SAMPLES.with_name(version), tmp_path / "run"))
    consider = Selection.consider

    def interrupted(*arguments):
        consider(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patched:
        patched.setattr(Selection, "consider", interrupted)
        assert specrl("train", "--resume", "--out", folder.path).code == 130
    result = specrl("train", "--resume", "--out", folder.path)
    assert result.code == 0, result.err
    labels = [candidate["label"] for candidate in folder.load_checkpoint().candidates]
    assert {"the earlier policy", "auto"} < set(labels) and labels[-1].startswith("offline PPO")


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_training_from_a_policy_of_either_version(tmp_path, version):
    start = SAMPLES.with_name(version) / "policy.safetensors"
    flags = ("--from", start, "--max-depth", Policy.load(start).max_depth, "--decisions", 1)
    simulate_training(start.parent, tmp_path, *flags)
    assert "--from" in [candidate["label"] for candidate in RunFolder(tmp_path).load_checkpoint().candidates]


def test_a_trace_gives_only_lengths_to_training_for_throughput(recordings, tmp_path):
    trace = tmp_path / "trace.csv"
    trace.write_text(
        "time_s,prompt_tokens,output_tokens\n" + "".join(f"{i},{30 + i},12\n" for i in range(40))
    )
    flags = ("--arrivals", trace, "--objective", "throughput", "--ragged-charge", 0)
    assert simulate_training(recordings, tmp_path / "run", *flags).objective == "throughput"
    assert RunFolder(tmp_path / "run").load_checkpoint().options["flags"]["ragged_charge"] == 0


def test_training_on_a_trace_and_finding_each_controllers_capacity(recordings, tmp_path):
    trace, rng = tmp_path / "trace.csv", np.random.default_rng(0)
    rows = zip(
        rng.exponential(1, 120).cumsum(), rng.integers(20, 900, 120), rng.integers(8, 40, 120), strict=True
    )
    trace.write_text(
        "time_s,prompt_tokens,output_tokens\n" + "".join("{},{},{}\n".format(*row) for row in rows)
    )
    load = ("--hardware", "h100:27b", "--arrivals", trace, "--slo-ttft", 0.5, "--slo-tpot", "0.0195,0.06")
    load += ("--hide-lengths", "--ragged-charge", 0.14, "--kv-cache-tokens", 4000, "--max-batch-size", 8)
    policy = simulate_training(recordings, tmp_path / "run", *load)
    labels = [candidate["label"] for candidate in RunFolder(tmp_path / "run").load_checkpoint().candidates]
    assert policy.objective == "goodput" and {"auto", "tuned constants", policy.summary["chosen"]} <= set(
        labels
    )
    controllers = [
        flag for name in (tmp_path / "run", "chunked:2048:1", "off") for flag in ("--controller", name)
    ]
    flags = (
        "--simulate",
        "--capacity",
        "--attainment",
        0.7,
        "--num-requests",
        40,
        "--html",
        tmp_path / "page.html",
    )
    (report,) = specrl("eval", *controllers, *load, *flags, "--max-depth", 3, "--json").lines()
    trained, chunked, off = report["rows"]
    assert (
        min(trained["capacity"], chunked["capacity"]) > off["capacity"] == 0 and trained["share_met"] >= 0.7
    )
    assert "requests a second" in (tmp_path / "page.html").read_text()


def test_lookup_alone_trains_for_goodput(tiny_target, tmp_path):
    flags = (
        "--draft",
        "ngram",
        "--objective",
        "goodput",
        "--max-batch-size",
        2,
        "--max-depth",
        2,
        "--minutes",
        0.03,
    )
    result = specrl("train", "--target", tiny_target, *flags, "--out", tmp_path)
    assert result.code == 0 and "met their targets" in result.out
    assert Policy.load(tmp_path / "policy.safetensors").objective == "goodput"
    live = json.loads((tmp_path / "summary.json").read_text())["live_check"]
    assert live["objective"] == "goodput" and "requests/s" in live["rows"][0]["load"]  # so the policy ran


def test_the_seed_decides_the_weights(recordings, tmp_path):
    for index, seed in enumerate((3, 3, 4)):
        simulate_training(recordings, tmp_path / str(index), "--seed", seed)
    first, again, other = (network_of(tmp_path / name)["base.output.bias"] for name in "012")
    assert (first == again).all() and (first != other).any()


def test_training_with_nothing_held_out_gives_no_verdict(tmp_path):
    easy_and_hard(1).save(tmp_path / "recordings.safetensors")
    simulate_training(tmp_path, tmp_path / "run", "--max-batch-size", 1, "--decisions", 1)
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    assert "No verdict: no text was held out" in summary["twin_check"]["verdict"]


def test_a_run_on_too_few_texts_changes_nothing_and_says_so_wherever_it_is_used(tiny_target, tmp_path):
    useless = [recording(0.0, seed=seed) for seed in range(3)]
    RecordingSet(useless, KNEE, dict(ABOUT)).save(tmp_path / "recordings.safetensors")
    policy = simulate_training(tmp_path, run := tmp_path / "run", "--decisions", 1)
    assert policy.summary["chosen"] == "auto" and not any(policy.is_plain.values())
    uses = [
        ("export", run, "--to", "vllm"),
        ("eval", "--simulate", "--controller", run, "--concurrency", 1),
        ("generate", "--controller", run, "--target", tiny_target, "--draft", "ngram", "--prompt", "hi"),
    ]
    for words in uses:
        result = specrl(*words)
        assert result.code == 0 and "reached no verdict" in result.err and "of 1 texts" in result.err


def test_an_answer_that_is_cut_at_its_limit_is_told(tiny_target):
    flags = ("generate", "--target", tiny_target, "--draft", "ngram", "--prompt", "hi", "--max-tokens", 40)
    cut = specrl(*flags)
    assert "cut short" in cut.err and "--max-tokens (40)" in cut.err
    assert "cut short" not in specrl(*flags, "--stop", cut.out[:2]).err


def test_training_for_makespan_on_other_hardware(recordings, tmp_path):
    policy = simulate_training(recordings, tmp_path, "--objective", "makespan", "--hardware", "h100:27b")
    assert policy.objective == "makespan" and policy.priors.costs.target.knee_tokens > 100


def test_an_interrupted_run_resumes(recordings, tmp_path):
    flags = [
        "--simulate",
        "--recordings",
        recordings,
        "--max-batch-size",
        "1",
        "--max-depth",
        "2",
        "--out",
        tmp_path,
    ]
    command = [
        sys.executable,
        "-m",
        "specrl",
        "train",
        *flags,
        "--minutes",
        "0.1",
        "--decisions",
        "100000000",
    ]
    # A child inherits an ignored SIGINT, as in a background job, and Python then leaves it ignored.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=heed) as process:
        next(line for line in process.stderr if "Pre-training" in line)
        time.sleep(1)
        process.send_signal(signal.SIGINT)
        rest = process.stderr.read()
    assert process.returncode == 130 and "--resume" in rest and "Traceback" not in rest
    folder = RunFolder(tmp_path)
    stopped = folder.load_checkpoint()
    assert stopped.network and "tune" in stopped.finished_stages and Policy.load(folder.policy)

    assert "--max-depth" in specrl("train", "--resume", "--out", tmp_path, "--max-depth", 3).err
    result = specrl("train", "--resume", "--out", tmp_path, "--decisions", stopped.twin_decisions + 1)
    assert result.code == 0 and "Tuning" not in result.err
    assert folder.load_checkpoint().twin_decisions > stopped.twin_decisions


def test_a_finished_run_resumes_from_anywhere_and_trains_for_its_extra_minutes(
    tiny_target, tmp_path, monkeypatch
):
    monkeypatch.chdir(Path(tiny_target).parent)
    flags = ("--target", Path(tiny_target).name, "--draft", "ngram", *SMALL, "--out", tmp_path)
    assert specrl("train", *flags, "--max-batch-size", 1, "--minutes", 0.02).code == 0
    before = RunFolder(tmp_path).load_checkpoint()
    monkeypatch.chdir(tmp_path)
    result = specrl("train", "--resume", "--out", ".", "--minutes", before.spent_seconds / 60 + 0.03)
    after = RunFolder(tmp_path).load_checkpoint()
    assert result.code == 0 and "Recording" not in result.err, result.err
    assert (after.twin_decisions > before.twin_decisions) != before.chosen.startswith("live")
    assert after.live_decisions > before.live_decisions


def test_two_trainings_cannot_share_a_folder(recordings, tmp_path):
    with RunFolder(tmp_path).locked():
        result = specrl("train", "--simulate", "--recordings", recordings, "--out", tmp_path)
    assert result.code == 2 and "Another training" in result.err


def test_a_policy_generates_plain_decodings_text_with_the_models_it_names(pair, trained, tmp_path):
    prompts = tmp_path / "prompts.jsonl"
    records = [{"prompt": "one"}, {"prompt": "x" * 5000}, {"turns": ["three", "more"]}]
    prompts.write_text("".join(json.dumps(record) + "\n" for record in records))
    flags = ("--prompts", prompts, "--json", "--max-tokens", 20, "--temperature", 1, "--seed", 7)
    plain = specrl("generate", *pair, *flags)
    steered = specrl("generate", "--controller", trained[0] / "policy.safetensors", *flags)
    assert steered.out == plain.out and plain.code == 2 and "trained with" not in steered.err
    first, too_long, last = plain.lines()
    assert set(first) == {"text", "token_ids", "finish_reason"} and len(last["token_ids"]) == 20
    assert "too long" in too_long["error"]


def test_a_policy_warns_on_another_pair(trained):
    result = specrl(
        "generate", "--controller", trained[0], "--draft", "ngram", "--prompt", "hi", "--max-tokens", 4
    )
    assert result.code == 0 and "draft is ngram, but the policy was trained with" in result.err


def test_the_python_snippet_in_the_docs(trained):
    page = (Path(__file__).parents[2] / "docs" / "python.md").read_text()
    names = {}
    exec(re.findall(r"```python\n(.*?)```", page, re.S)[0].replace("runs/first", str(trained[0])), names)
    settings = {key: names["llm"].engine.describe()[key] for key in ("target", "draft")}
    tuned_here = LLM("dspark", max_batch_size=2, max_depth=2, **settings)
    assert tuned_here.generate(names["prompts"], SamplingParams(max_tokens=64)) == names["completions"]
    assert tuned_here.generate([" ", "fine"], SamplingParams(2))[0].error.startswith("The prompt is empty")


def test_eval_scores_every_rule_offline_and_marks_it(recordings, tmp_path):
    controllers = [flag for name in RULE_NAMES for flag in ("--controller", name)]
    flags = ("--simulate", "--recordings", recordings, "--concurrency", "4,16", "--max-depth", 2)
    (report,) = specrl("eval", *controllers, *flags, "--json", "--html", tmp_path / "report.html").lines()
    rows = {(row["controller"], row["concurrency"]): row for row in report["rows"]}
    assert set(rows) == {(name, size) for name in RULE_NAMES for size in (4, 16)}
    assert all(row["simulated"] and row["goodput"] > 0 for row in rows.values())
    assert rows["off", 4]["tokens_per_second"] == pytest.approx(40) and rows["table", 4]["speedup"] > 1.2
    assert report["rules"]["table"] == "from batch 4: depth=1; from batch 16: depth=0"
    assert rows["table", 4]["depth_by_drafter"] == {"model": pytest.approx(1, abs=0.02), "lookup": 0}
    page = (tmp_path / "report.html").read_text()
    assert "(simulated)" in page and "table: 95% interval" in page and "table: model" in page


def test_eval_runs_live_at_fixed_concurrency_and_under_arrivals(trained, tmp_path):
    policy, trace = str(trained[0] / "policy.safetensors"), tmp_path / "trace.csv"
    rows = [f"2023-11-16 18:15:4{second}.0000000,{160 * (second + 1)},40" for second in range(6)]
    trace.write_text("\r\n".join(["TIMESTAMP,ContextTokens,GeneratedTokens", *rows]))
    common = {"params": SamplingParams(8, temperature=1), "rounds": 1, "max_batch_size": 4}
    fixed = evaluate([policy, "fixed:2", "off"], concurrency=[2], num_requests=2, **common)
    traced = evaluate(
        [policy, "off"], arrivals=trace, time_scale=0.01, input_scale=1 / 16, output_scale=0.25, **common
    )
    bursty = evaluate(
        ["fixed:1"],
        arrivals="bursty",
        rate=[200],
        num_requests=5,
        slo_ttft=[1e-9],
        recordings=trained[0],
        **common,
    )
    assert all(row["differing_texts"] == 0 and not row["simulated"] for row in fixed["rows"] + traced["rows"])
    assert [row["requests"] for row in traced["rows"]] == [6, 6] and traced["rows"][0]["ttft_p99"] > 0
    assert (bursty["rows"][0]["requests"], bursty["rows"][0]["goodput"]) == (5, 0)


@pytest.mark.parametrize(("choice", "depth"), [(0, 2), (3, 5)])
def test_evaluation_uses_the_depth_meant(recordings, tmp_path, choice, depth):
    path = tmp_path / "<b>policy.safetensors"
    pinned_policy(machine_and_requests()[0].priors, {}, choice, DepthActions(5, 2, depth_only=True)).save(
        path
    )
    report = evaluate(
        [str(path)], simulate=True, recordings=recordings, concurrency=[1], html=tmp_path / "page.html"
    )
    assert report["rows"][0]["mean_depth"] == depth
    page = (tmp_path / "page.html").read_text()
    assert "&lt;b&gt;policy" in page and "<b>" not in page


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("train --out {used}", "already in use"),
        ("train --out {tmp}/new --target {tmp}/nowhere", "no such folder"),
        ("train --out {tmp}/new --prompts {tmp}/empty.jsonl", "empty"),
        ("train --out {tmp}/new --minutes 0", "--minutes"),
        ("train --out {tmp}/new --objective fame", "--objective"),
        ("train --out {tmp}/new --simulate --live-only", "--live-only"),
        ("train --out {tmp}/new --simulate --min-p 0.1", "--min-p"),
        ("train --out {tmp}/new --simulate --prompt-field text", "--prompt-field"),
        ("train --out {tmp}/new --acceptance 0", "--simulate"),
        ("train --out {tmp}/new --from {tmp}/empty.jsonl", "damaged"),
        ("train --out {tmp}/new --resume", "no run to resume"),
        ("generate", "--prompt"),
        ("generate --prompt hi --controller fastest", "neither a policy file nor a rule"),
        ("generate --prompt hi --controller {tmp}/empty.jsonl", "damaged"),
        ("generate --prompt hi --controller oracle", "only in the simulator"),
        ("generate --prompt hi --top-p 0", "top_p"),
        ("generate --prompt hi --max-depth 99", "--max-depth"),
        ("eval", "--controller"),
        ("eval --controller off --concurrency 1,x", "--concurrency"),
        ("eval --controller off --concurrency 64", "--max-batch-size"),
        ("eval --controller off --arrivals poisson", "--rate"),
        ("eval --controller oracle", "--simulate"),
        ("eval --controller off --simulate --min-p 0.1", "--min-p"),
        ("eval --controller off --simulate --acceptance 80", "from 0 to 1"),
        ("eval --controller off --acceptance 0", "--simulate"),
        ("generate --prompt hi --min-p 2", "min_p"),
        ("eval --controller off --simulate --recordings {used} --objective goodput", "latency targets"),
        ("eval --controller off --simulate --recordings {used} --input-scale 2", "trace"),
        ("eval --controller off --simulate --recordings {used} --temperature 1", "--temperature"),
        ("eval --controller off --simulate --recordings {used} --engine-arg a=1", "--engine-arg"),
        ("eval --controller off --simulate --recordings {used} --draft ngram", "--draft"),
        ("eval --controller off --simulate --recordings {used} --exact", "--exact"),
        ("eval --controller off --simulate --recordings {used} --rounds 5", "--rounds"),
        ("eval --controller off --simulate --recordings {used} --hardware rtx4090:70b", "has 21"),
        ("eval --controller off --simulate --recordings {used} --capacity", "latency targets"),
        ("eval --controller off --capacity --rate 2", "--rate"),
        ("eval --controller off --capacity --attainment 90", "at most 1"),
        ("eval --controller off --attainment 0.5", "--capacity"),
        ("eval --controller off --ragged-charge 0.14", "--simulate"),
        ("eval --controller off --simulate --recordings {used} --hide-lengths", "trace"),
        ("train --out {tmp}/new --input-scale 2", "--arrivals"),
        ("train --out {tmp}/new --arrivals {tmp}/empty.jsonl", "empty"),
        ("train --out {tmp}/new --simulate --recordings {used} --device cpu", "--device"),
    ],
)
def test_bad_input_exits_with_2_and_names_the_cause(recordings, tmp_path, arguments, cause):
    (tmp_path / "empty.jsonl").touch()
    used = shutil.copytree(recordings, tmp_path / "used")
    result = specrl(*arguments.format(tmp=tmp_path, used=used).split())
    assert (result.code, result.out) == (2, "") and cause in result.err
    assert not (tmp_path / "new").exists() and len(list(used.iterdir())) == 1
