import json
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from specrl.cli.workload import workload

ROOT = Path(__file__).parents[2]
PUBLIC_DATA = ROOT.parent / "shared" / "data"
PUBLIC_FILES = {
    "prompts/HumanEval.jsonl.gz": 164,
    "prompts/deepspec_gsm8k_500.jsonl": 500,
    "prompts/deepspec_humaneval.jsonl": 164,
    "prompts/deepspec_mbpp.jsonl": 257,
    "prompts/deepspec_mt_bench.jsonl": 80,
    "prompts/gsm8k_test_500.jsonl": 500,
    "prompts/gsm8k_train_500.jsonl": 500,
    "prompts/openai_batch_example.jsonl": 2,
    "prompts/self_instruct_seed_tasks.jsonl": 175,
    "prompts/sharegpt_format_dummy_conversation.json": 500,
    "prompts/spec_bench_question.jsonl": 480,
    "traces/azure_llm_2023_code_5000.csv": 5000,
    "traces/azure_llm_2023_conv_5000.csv": 5000,
    "traces/mooncake_conversation_2000.jsonl": 2000,
    "traces/mooncake_synthetic_2000.jsonl": 2000,
}


def run(*arguments):
    app = typer.Typer()
    app.command()(workload)
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)


@pytest.mark.skipif(not PUBLIC_DATA.is_dir(), reason="the public data sets are not beside the repository")
@pytest.mark.parametrize(("name", "count"), PUBLIC_FILES.items())
def test_public_data_loads_as_it_is(name, count):
    result = run(PUBLIC_DATA / name, "--json")
    shown = json.loads(result.stdout)
    assert result.exit_code == 0
    assert shown["kind"] == ("prompts" if name.startswith("prompts") else "arrivals")
    assert len(shown["requests"]) == count


def test_a_trace_is_summarised(tmp_path):
    (tmp_path / "t.csv").write_text("at,text,out\n0,5,6\n4,7,8\n")
    flags = ("--time-column", "at", "--input-column", "text", "--output-column", "out", "--time-unit", "s")
    assert "Arrivals: 2 over 4.0 s" in run(tmp_path / "t.csv", *flags).stdout


def test_a_bad_record_is_shown_and_then_exits_with_2(tmp_path):
    (tmp_path / "p.jsonl").write_text('{"query": "Hi"}\n{"query": ""}\n')
    result = run(tmp_path / "p.jsonl", "--json", "--prompt-field", "query")
    good, bad = json.loads(result.stdout)["requests"]
    assert result.exit_code == 2
    assert good["text"] == "Hi"
    assert "line 2" in bad["error"] and bad["error"] in result.stderr


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_text_stays_text_in_the_terminal(tmp_path, flags):
    text = "[bold]a[/bold]\x1b]0;title\x07\x9b\u202e\x7f"
    records = [{"prompt": text, "custom_id": text, "stop": text}, {text: 1}]
    (tmp_path / "p.json").write_text(json.dumps(records))
    output = run(tmp_path / "p.json", *flags).output
    assert "[bold]a[/bold]" in output
    assert output.replace("\n", "").isprintable()


def test_workload_imports_no_torch():
    code = "import sys, specrl.cli.workload; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
