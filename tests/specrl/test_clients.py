"""guidellm, lm-eval and LangChain, unchanged, against a server. `make test-clients` installs them."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
import transformers

from specrl.engine.policy.rules import PLANNER
from tests.serving import ALLOW_COMPLETIONS, serving
from tests.tiny import open_tiny
from tests.tiny_chat import chat_pair

pytestmark = [pytest.mark.clients, ALLOW_COMPLETIONS]

CLIENTS = Path(os.environ.get("CLIENTS_BIN", ".venv-clients/bin")).resolve()
QUESTIONS = [
    {"question": f"What follows {number}? " * number, "choices": ["one", "a two", "three!"], "answer": 1}
    for number in (1, 4, 9)
]


@pytest.fixture(scope="module")
def server(tiny_target, tiny_draft):
    with serving(open_tiny(tiny_target, tiny_draft), PLANNER) as server:
        yield server
        assert server.metric("refused_requests_total", status="400") == 0


def client(folder, name, *arguments):
    environment = os.environ | {"HF_HOME": str(folder), "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [CLIENTS / name, *arguments], cwd=folder, env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-3000:]


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions"])
def test_guidellm_measures_every_request(server, tmp_path, route):
    client(
        tmp_path,
        *("guidellm", "run", "--disable-progress"),
        *("--backend", f"kind=openai_http,target={server.url},request_format={route}"),
        *("--profile", "kind=concurrent,streams=3"),
        *("--constraint", "kind=max_requests,count=9"),
        *("--data", "kind=synthetic_text,prompt_tokens=40,output_tokens=24"),
        *("--output", "kind=json,path=report.json"),
    )
    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert not requests["errored"]
    assert [one["output_tokens"] for one in requests["successful"]] == [24] * 9


def lm_eval(folder, model, arguments, task, *flags):
    """The samples of a task made of QUESTIONS."""
    (folder / "questions.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "questions.jsonl"}}}
    task = data | {"task": "own", "test_split": "test", "doc_to_text": "question"} | task
    (folder / "own.yaml").write_text(json.dumps(task))
    client(
        folder,
        *("lm-eval", "run", "--model", model, "--model_args", arguments, "--tasks", "own"),
        *("--include_path", ".", "--log_samples", "--output_path", "out", *flags),
    )
    (samples,) = folder.glob("out/**/samples_*.jsonl")
    return [json.loads(line) for line in samples.read_text().splitlines()]


def test_lm_evals_likelihoods_are_transformers(server, tiny_target, tmp_path):
    task = {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer"}
    arguments = f"model={tiny_target},base_url={server.url}/v1/completions"
    samples = lm_eval(tmp_path, "local-completions", arguments, task, "--batch_size", "4")
    model, encode = (
        transformers.AutoModelForCausalLM.from_pretrained(tiny_target),
        server.engine.tokenizer.encode,
    )
    assert len(samples) == len(QUESTIONS)
    for sample in samples:
        question = sample["doc"]["question"]
        for choice, (likelihood, _) in zip(sample["doc"]["choices"], sample["filtered_resps"], strict=True):
            ids, start = torch.tensor(encode(f"{question} {choice}")), len(encode(question.rstrip()))
            logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
            assert float(likelihood) == pytest.approx(logprobs[start - 1 :].sum().item(), abs=1e-3)


@pytest.mark.parametrize("is_chat", [False, True])
def test_lm_eval_generates_the_servers_text(server, tiny_target, tmp_path, is_chat):
    task = {
        "output_type": "generate_until",
        "doc_to_target": "question",
        "generation_kwargs": {"until": ["\n\n"], "max_gen_toks": 12, "do_sample": False},
    }
    model, route = (
        ("local-chat-completions", "chat/completions") if is_chat else ("local-completions", "completions")
    )
    flags = ["--apply_chat_template"] if is_chat else []
    samples = lm_eval(tmp_path, model, f"model={tiny_target},base_url={server.url}/v1/{route}", task, *flags)
    assert len(samples) == len(QUESTIONS)
    for sample in samples:
        question, settings = sample["doc"]["question"], {"max_tokens": 12, "stop": "\n\n"}
        if is_chat:
            assert sample["resps"] == [[server.chat(question, **settings).choices[0].message.content]]
        else:
            assert sample["resps"] == [[server.complete(question, **settings).choices[0].text]]


def test_langchain_binds_tools_and_parses_structured_output(tmp_path):
    with serving(open_tiny(*chat_pair(tmp_path, "no tools")), PLANNER) as server:
        client(tmp_path, "python", Path(__file__).parents[1] / "langchain_client.py", f"{server.url}/v1")
