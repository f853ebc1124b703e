"""Answers with no GPU, no model and no run."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from specrl import evaluate
from tests.cli import specrl

LLAMA_8B = json.loads((Path(__file__).parents[2] / "engine/models/shapes.json").read_text())["llama-8b"]
AT_32 = ("--max-batch-size", 32)


@pytest.fixture(autouse=True)
def _elsewhere_and_without_charts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for module in ("page", "evaluation"):  # they take most of the time, and have their own tests
        for chart in ("line_chart", "heat_map"):
            monkeypatch.setattr(f"specrl.reports.{module}.{chart}", lambda *_, **__: "")


def profile(hardware, *more):
    result = specrl("profile", "--json", "--hardware", hardware, *more)
    assert result.code == 0, result.err
    return json.loads(result.out)


def test_the_first_question_imports_no_model_library_and_says_what_it_assumed():
    script = (
        "import sys; from specrl.cli.main import application; "
        "application()(sys.argv[1:], standalone_mode=False); "
        "assert not {'torch', 'transformers', 'huggingface_hub', 'matplotlib.pyplot'} & sys.modules.keys()"
    )
    words = "profile --hardware h100:27b:0.5b --acceptance 0.8 --context 2000 --max-batch-size 256"
    printed = subprocess.check_output([sys.executable, "-c", script, *words.split()], text=True)
    for answer in (printed, Path("profile.html").read_text()):
        for part in (
            "Simulated",
            "knee: ",
            "probability 0.8",
            "2,000 tokens",
            "256*",
            "a batch of 38 at most",
        ):
            assert part in answer


def test_the_figures_follow_from_the_times_of_the_passes():
    result = profile("h100:27b:0.5b", "--acceptance", 0.8, "--context", 1, "--max-depth", 2, *AT_32)
    row, target, draft = result["depths"][2], result["target_ms"], result["draft_ms"]
    assert result["simulated"] and result["hit_rate"] == pytest.approx(0.8) and len(result["depths"]) == 3
    assert row["speedup"]["1"] == pytest.approx(2.44 * target["1"] / (target["2"] + 2 * draft["1"]), rel=0.01)
    assert row["wasted_share"] == pytest.approx(1 - 2.44 * 27 / (3 * 27 + 2 * 0.5))
    assert result["stops_paying_at"] is None and "still pays at the largest, 32" in result["verdict"]


def test_the_batch_size_at_which_it_stops_paying_is_exact():
    flags = ("h100:8b:0.5b", "--acceptance", 0.6, "--context", 100, "--max-batch-size")
    stop = profile(*flags, 512)["stops_paying_at"]
    before, at = (profile(*flags, size)["best_depth"][str(size)] for size in (stop - 1, stop))
    assert 128 < stop < 256 and before > at == 0
    assert profile("h100:8b", "--acceptance", 0)["stops_paying_at"] == 1


def test_only_the_batches_of_a_real_shape_that_fit_are_shown():
    Path("config.json").write_text(json.dumps(LLAMA_8B))
    result = profile("rtx4090:config.json:0.5b", "--context", 8000)
    # 21.2 GB to use, less 17.06 of weights, over 8,000 tokens of 131 + 41 kB; or with no drafter.
    assert result["largest_batch_in_memory"] == 3 and list(result["best_depth"]) == ["1", "2", "3"]
    assert result["largest_plain_batch_in_memory"] == 4
    said = " ".join(result["assumptions"])
    assert all(part in said for part in ("8.03B weights", "bundled", "4 sequences fit and not 3"))


def test_saved_costs_give_the_same_answer_and_keep_their_assumptions():
    first = profile("2xa100:70b@8bit:1b", "--acceptance", 0.7, "--save", "costs.json", *AT_32)
    again = profile("costs.json", "--acceptance", 0.7)
    assert again["depths"] == first["depths"] and first["assumptions"][0] in again["assumptions"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--hardware h100:70b", "has 75"),
        ("--hardware h100:27b --context 200000", "of cache"),
        ("--hardware h100:27b --context 0", "--context"),
        ("--hardware h100:27b --acceptance nan", "from 0 to 1"),
        ("--hardware h100:27", "h100:27b"),
        ("--hardware h100:27b@3bit", "@8bit"),
        ("--hardware h100:27b@fp8@4bit", "one of @8bit"),
        ("--hardware h100:eagle3", "DRAFT may also be"),
        ("--hardware h100:27b --engine tgi", "vllm, sglang, trtllm"),
        ("--engine sglang", "builtin or vllm"),
        ("--hardware 0xh100:27b", "COUNT"),
        ("--hardware h100:./none", "No such file"),
        ("--hardware h100:27b --target other", "Name the models there"),
        ("--hardware h100:27b --min-p 0.1", "--min-p"),
        ("--hardware h100:27b --seconds 30", "--seconds"),
        ("--hardware h100:27b --prompts some.jsonl", "--prompts"),
        ("--hardware h100:27b --no-quantize-draft", "--quantize-draft"),
        ("--acceptance 0.8", "add --hardware"),
        ("--context 100", "add --hardware"),
    ],
)
def test_what_cannot_act_or_fit_is_refused(arguments, cause):
    result = specrl("profile", *arguments.split())
    assert (result.code, result.out) == (2, "") and cause in result.err and not Path("profile.html").exists()


def test_evaluation_needs_no_run():
    flags = {"hardware": "2xh100:70b@8bit", "acceptance": 0.5, "concurrency": [4], "html": "page.html"}
    report = evaluate(["fixed:1", "off"], simulate=True, **flags)
    assert report["rows"][0]["acceptance_by_position"] == pytest.approx([0.5], abs=0.04)
    for answer in (" ".join(report["assumptions"]), Path("page.html").read_text()):
        assert all(part in answer for part in ("2 h100", "16-bit cache", "bundled", "probability 0.5"))


def test_training_needs_no_run_and_its_folder_keeps_the_assumptions():
    flags = ("--max-batch-size", 1, "--max-depth", 1, "--minutes", 0.02, "--decisions", 1, "--out", "run")
    trained = specrl("train", "--simulate", "--hardware", "h100:27b", "--acceptance", 0.3, *flags)
    scored = specrl(
        "eval", "--simulate", "--controller", "run", "--controller", "fixed:1", "--concurrency", 1
    )
    for answer in (trained.out, scored.out, Path("run/report.html").read_text()):
        assert all(part in answer for part in ("simulated", "1 h100", "bundled", "probability 0.3"))
    rows = json.loads(Path("run/summary.json").read_text())["twin_check"]["rows"]
    report = evaluate(["fixed:1"], simulate=True, recordings="run", concurrency=[1])
    assert rows and report["rows"][0]["acceptance_by_position"] == pytest.approx([0.3], abs=0.05)
    assert "redrawn" in specrl("train", "--recordings", "run", "--out", "live").err
