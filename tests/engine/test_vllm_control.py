"""The control folder and the worker class in real vLLM, on tiny models: `make test-vllm`."""

import importlib.util
import json
import re
import subprocess
import sys

import pytest

from benchmarks.servers import answer, page, started, under_load
from specrl.engine.vllm import command
from tests.tiny import blurred, save_model
from tests.tiny_heads import build_target
from tests.vllm_fakes import LOOPBACK_ONLY

pytestmark = [
    pytest.mark.vllm,
    pytest.mark.timeout(1200),
    pytest.mark.skipif(importlib.util.find_spec("vllm") is None, reason="vLLM is not installed"),
]
PROMPTS, MAX_TOKENS = ["one two one two one", "abc abc abc", "Hello"], 60


def specrl(*words):
    done = subprocess.run([sys.executable, "-m", "specrl", *map(str, words)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp, build_target(embedding_gain=30)
    target, draft = save_model(model, folder("target")), save_model(blurred(model), folder("draft"))
    speculation = command.steered_config({"draft": draft}, 4, 16, command.installed_release())
    words = [*command.server_program(), target, "--dtype", "float32", "--enforce-eager", "--max-num-seqs", 16]
    control, log = folder("control"), folder("log") / "log"
    variables = {"SPECRL_CONTROL": str(control), "PROMETHEUS_MULTIPROC_DIR": str(folder("metrics"))}
    with started([*words, *command.steering_flags(speculation)], log, **LOOPBACK_ONLY, **variables) as url:
        yield url(), control
    assert "own depths" not in log.read_text() and "despite the control folder" not in log.read_text()


def counted(url, name):
    return sum(
        map(float, re.findall(rf"^specrl_{name}_total\S* (\S+)$", page(f"{url}/metrics"), re.MULTILINE))
    )


def test_the_drafter_is_skipped_and_brought_back_and_the_text_stays(server):
    url, control = server
    texts, skipped, accepted = [], [], []
    for words in (["set", control, "engine"], ["set", control, "off"], ["rollback", control]):
        specrl("rollout", *words)
        texts.append([answer(url, prompt, MAX_TOKENS) for prompt in PROMPTS])
        skipped.append(counted(url, "skipped_drafter_steps"))
        accepted.append(counted(url, "accepted_tokens"))
    assert texts[0] == texts[1] == texts[2]
    assert 0 == skipped[0] < skipped[1] == skipped[2] and 0 < accepted[0] == accepted[1] < accepted[2]
    assert re.search(r'specrl_controller_info\{controller="engine".*\} 1.0', page(f"{url}/metrics"))


def test_attached_training_runs_to_a_verdict(server, tmp_path):
    url, control = server
    specrl("rollout", "set", control, "auto")
    with under_load([url], PROMPTS, MAX_TOKENS, 3) as answers:
        printed = specrl("train", "--attach", control, "--minutes", 2, "--out", tmp_path / "run")
    print(printed)
    assert "Verdict: " in printed and "made 0" not in printed
    assert list((tmp_path / "run" / "logs").rglob("*.safetensors"))
    assert all(len(texts) == 1 for texts in answers.values())
    status = json.loads(specrl("rollout", "status", control, "--json"))
    assert status["candidate"] is None and status["servers"][0]["controller"] == status["baseline"]
