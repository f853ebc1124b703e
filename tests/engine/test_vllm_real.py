"""Real vLLM on tiny models: `make test-vllm`. Each engine lives in a process of its own."""

import importlib.util
import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

from benchmarks.vllm_overhead import bare_scheduler, made_up_output
from specrl.engine.core.plan import Plan
from specrl.engine.errors import InputError
from specrl.engine.models.checkpoints import load_tokenizer
from specrl.engine.vllm.command import METRICS_SETTING, SCHEDULER, server_program, speculative_config
from specrl.engine.vllm.launch import LOCKSTEP_SCHEDULER
from specrl.engine.vllm.limits import Limits
from specrl.engine.vllm.setup import Setup
from tests.tiny import Scripted, blurred, save_model
from tests.tiny_heads import build_qwen3_5, build_target, save_dflash, save_eagle3, save_qwen3_5
from tests.vllm_fakes import LOOPBACK_ONLY, length_policy, play, sequence_states

pytestmark = [
    pytest.mark.vllm,
    pytest.mark.timeout(1200),
    pytest.mark.skipif(importlib.util.find_spec("vllm") is None, reason="vLLM is not installed"),
]
PROMPTS = {"one two one two one": 200, "abc abc abc": 30, "x" * 150: 60, "Hello": 1}  # to max_tokens
TINY_FLAGS = ["--dtype", "float32", "--engine", "vllm", "--engine-arg", "enforce_eager=true"]


@pytest.fixture(scope="module", autouse=True)
def environment():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in LOOPBACK_ONLY.items():
            patch.setenv(name, value)
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        patch.delenv("TRITON_INTERPRET", raising=False)
        yield


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    model, folder = build_target(embedding_gain=30), tmp_path_factory.mktemp
    return {
        "target": save_model(model, folder("target")),
        "draft_model": save_model(blurred(model), folder("draft")),
        "eagle3": save_eagle3(model, folder("head")),
        "dflash": save_dflash(model, folder("block")),
        "ngram": "ngram",
        "suffix": "ngram",
    }


def specrl(*words):
    done = subprocess.run(
        [sys.executable, "-m", "specrl", *words], capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def real_scheduler(models, *, asynchronous, blocks, method="draft_model", **arguments):
    about = {"draft": models[method], "engine_args": {"method": method}}
    limits = {"max_model_len": 256, "max_num_seqs": 4, "max_num_batched_tokens": 48}
    arguments = (
        limits
        | {"enable_prefix_caching": False, "speculative_config": speculative_config(about, {1: 4})}
        | arguments
    )
    return bare_scheduler(blocks, asynchronous, model=models["target"], **arguments)


@pytest.mark.parametrize("asynchronous", [False, True])
def test_real_scheduler_classes_with_made_up_outputs(models, asynchronous, tmp_path, monkeypatch):
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler
    from vllm.v1.outputs import ModelRunnerOutput
    from vllm.v1.request import RequestStatus

    length_policy(models["target"], models["draft_model"]).save(tmp_path / "policy.safetensors")
    monkeypatch.setenv("SPECRL_POLICY", str(tmp_path))
    scheduler = real_scheduler(models, asynchronous=asynchronous, blocks=16)
    assert isinstance(scheduler, AsyncScheduler) == asynchronous
    sizes = {"long": (10, 150), "short": (10, 20), "chunked": (100, 80), "single": (5, 1)}
    requests = [scheduler.add(name, *size) for name, size in sizes.items()]
    scheduler.add("dropped", 5, 100)
    states = {}

    def disturb(index):
        states.update(sequence_states(scheduler))
        if index == 10:
            scheduler.finish_requests("dropped", RequestStatus.FINISHED_ABORTED)

    depths = play(scheduler, asynchronous=asynchronous, before_step=disturb, model_output=ModelRunnerOutput)
    assert depths[2] == {"long": 3, "short": 1}
    assert any(request.num_preemptions for request in requests)
    for request in requests:
        assert request.num_output_tokens == request.max_tokens
        assert states[request.request_id]["generated"] == request.max_tokens or request.request_id == "single"
    serving = scheduler.serving
    assert not serving.is_bypassed and not serving.switchback.fallback and not serving.tracker.requests


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("order", ["fcfs", "priority"])
def test_real_schedulers_follow_the_budget_the_order_and_the_rounds(models, asynchronous, order):
    from vllm.v1.outputs import ModelRunnerOutput

    scheduler, passes = (
        real_scheduler(models, asynchronous=asynchronous, blocks=64, scheduling_policy=order),
        [],
    )
    plan = partial(replace, prefill_budget=8, max_rounds=2)
    controller = Scripted(lambda seen: plan(Plan.of_depths([4] * len(seen))))
    controller.priors = scheduler.serving._monitor.priors  # with no profile, other depths would be tried too
    scheduler.serving.install(controller, "scripted")
    schedule = scheduler.schedule
    scheduler.schedule = lambda: passes.append(schedule()) or passes[-1]
    scheduler.add("decoding", 2, 80)

    def arrive(index):
        if index == 3:
            scheduler.add("long", 24, 1, order == "priority", slo_ttft=100)
        if index == 4:
            scheduler.add("important", 8, 1, slo_ttft=200)
            scheduler.add("urgent", 8, 1, order == "priority", slo_ttft=5)

    play(scheduler, asynchronous=asynchronous, before_step=arrive, model_output=ModelRunnerOutput)
    rest = (
        ["important", "urgent", "long", "long"]
        if order == "priority"
        else ["urgent", "long", "long", "important"]
    )
    for one, name in zip(passes[3:8], ["long", *rest], strict=True):
        # The token of a request whose last pass is still in flight goes to the prompts.
        assert (
            one.num_scheduled_tokens["decoding"] == 3
            and abs(one.num_scheduled_tokens[name] - 8) <= asynchronous
        )
    assert not scheduler.serving.is_bypassed


def test_a_small_budget_does_not_block_a_prompt_of_one_token(models):
    from vllm.v1.outputs import ModelRunnerOutput

    scheduler = real_scheduler(models, asynchronous=False, blocks=64, method="ngram")
    scheduler.serving.install(
        Scripted(lambda seen: replace(Plan.of_depths([0] * len(seen)), prefill_budget=2)), "scripted"
    )
    decoding, seen = scheduler.add("decoding", 2, 80), []
    events = {3: lambda: scheduler.add("short", 1, 1, slo_ttft=5), 6: lambda: seen.extend(scheduler.requests)}
    play(
        scheduler,
        asynchronous=False,
        before_step=lambda at: events.get(at, list)(),
        model_output=ModelRunnerOutput,
    )
    assert seen == [decoding.request_id]


def test_adaptive_verification_is_refused_before_0_36(models):
    scheduler = real_scheduler(models, asynchronous=False, blocks=16)
    scheduler.vllm_config.speculative_config.enable_adaptive_verification = True
    with pytest.raises(InputError, match="adaptive verification"):
        Setup.of(scheduler.vllm_config, "0.32")


@pytest.mark.parametrize("asynchronous", [False, True])
def test_the_live_scheduler_runs_one_mixed_pass_at_a_time(models, asynchronous):
    from vllm.v1.outputs import ModelRunnerOutput

    scheduler = real_scheduler(models, asynchronous=asynchronous, blocks=64, scheduler_cls=LOCKSTEP_SCHEDULER)

    def run(limits):
        scheduler.prepare(limits)
        assert scheduler.has_requests()
        output = scheduler.schedule()
        assert not scheduler.has_requests() and output.num_spec_tokens_to_schedule == limits.rounds
        names = list(output.num_scheduled_tokens)
        scheduler.update_from_output(output, made_up_output(ModelRunnerOutput, names, [[1] for _ in names]))
        return output.num_scheduled_tokens

    first = scheduler.add("first", 10, 20)
    assert run(Limits(2)) == {"first": 10}
    scheduler.add("second", 12, 20)
    assert run(Limits(0)) == {"first": 3 if asynchronous else 1, "second": 12}
    assert run(Limits(0, held=[first])) == {"second": 1}


@contextmanager
def serving(command, log):
    from openai import APIConnectionError, OpenAI

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    line = f"exec env {command} --host 127.0.0.1 --port {port} --served-model-name tiny"
    with log.open("w") as file:
        server = subprocess.Popen(line, shell=True, stdout=file, stderr=file, start_new_session=True)
    try:
        client = OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
        for _ in range(600):
            assert server.poll() is None, log.read_text()[-4000:]
            with suppress(APIConnectionError):
                client.models.list()
                break
            time.sleep(0.5)
        yield client
    finally:
        server.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.wait(30)
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)


def answers(client):
    def ask(prompt):
        reply = client.chat.completions.create(
            model="tiny",
            messages=[{"role": "user", "content": prompt}],
            max_tokens=PROMPTS[prompt],
            temperature=0,
            extra_body={"return_token_ids": True},
        )
        return reply.choices[0].message.content, reply.choices[0].token_ids

    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        return list(pool.map(ask, PROMPTS))


def plain_command(target, dtype="float32"):
    return f"{shlex.join([*server_program(), target])} --dtype {dtype} --enforce-eager"


@pytest.fixture(scope="module")
def plain_answers(models, tmp_path_factory):
    with serving(plain_command(models["target"]), tmp_path_factory.mktemp("plain") / "log") as client:
        return answers(client)


def verified_depths(log):
    return [
        set(json.loads(depths)) - {0}
        for depths in re.findall(r"last step verified (\[.*?\])", log.read_text())
    ]


def metrics_of(client):
    with urllib.request.urlopen(str(client.base_url).replace("/v1/", "/metrics")) as page:
        return page.read().decode()


@pytest.mark.parametrize("method", ["ngram", "draft_model", "eagle3", "dflash", "suffix"])
def test_a_trained_policy_serves_plain_decodings_text(models, method, plain_answers, tmp_path):
    if method == "suffix":
        pytest.importorskip("arctic_inference")
    pair = ["--target", models["target"], "--draft", models[method], "--engine-arg", f"method={method}"]
    sizes = ["--max-batch-size", "4", "--max-depth", "4", "--max-tokens", "32", "--max-model-len", "512"]
    specrl("train", *pair, *TINY_FLAGS, *sizes, "--minutes", "0.3", "--out", str(tmp_path / "run"))
    path, log = tmp_path / "run" / "policy.safetensors", tmp_path / "log"
    if method == "eagle3":  # which needs the engine arguments that the policy remembers
        prompts = [word for prompt in PROMPTS for word in ("--prompt", prompt)]
        lines = specrl(
            "generate",
            "--engine",
            "vllm",
            *prompts,
            "--max-tokens",
            "30",
            "--controller",
            str(path),
            "--json",
        )
        for line, (_, token_ids) in zip(lines.splitlines(), plain_answers, strict=True):
            assert json.loads(line)["token_ids"][: len(token_ids)] == token_ids[:30]

    command = specrl("export", str(path), "--to", "vllm").strip()
    with serving(f"SPECRL_LOG_SECONDS=0 SPECRL_SLO_TPOT=0.05 {command}", log) as client:
        assert answers(client) == plain_answers
        # What a tiny model's policy drafts is the machine's affair; this one is sure to mix its depths.
        length_policy(models["target"], models[method]).save(path)
        assert answers(client) == plain_answers
        assert 'specrl_policy_reloads_total{result="loaded"} 1' in metrics_of(client)
    assert any(len(depths) > 1 for depths in verified_depths(log))
    assert "own depths" not in log.read_text() and "fallen back (error" not in log.read_text()


def learn_while_serving(command, folder):
    """The answers of `auto`, and then of a policy that was trained on its recordings."""
    (watched := folder / "watched").mkdir()
    variables = f"SPECRL_POLICY={watched} SPECRL_RECORD={folder / 'traffic'} SPECRL_LOG_SECONDS=0"
    command = f"{variables} {METRICS_SETTING} {command} --scheduler-cls {SCHEDULER}"
    with serving(command, folder / "log") as client:
        untrained, began = answers(client), time.monotonic()
        while not any((folder / "traffic").glob("recordings*.safetensors")):
            assert time.monotonic() - began < 60
            time.sleep(1)
        recorded = ["--simulate", "--recordings", str(folder / "traffic"), "--max-batch-size", "4"]
        specrl("train", *recorded, "--minutes", "0.2", "--out", str(folder / "run"))
        shutil.copy(folder / "run" / "policy.safetensors", watched)
        trained = answers(client)
        assert "specrl_estimated_speedup" in metrics_of(client)
    log = (folder / "log").read_text()
    assert "running auto" in log and "now running the policy" in log and "own depths" not in log
    return untrained, trained


def test_auto_needs_no_policy_and_one_from_its_recordings_replaces_it(models, plain_answers, tmp_path):
    speculation = json.dumps(speculative_config({"draft": models["draft_model"]}, {1: 4}))
    command = f"{plain_command(models['target'])} --speculative-config '{speculation}'"
    assert learn_while_serving(command, tmp_path) == (plain_answers, plain_answers)
    assert len(set().union(*verified_depths(tmp_path / "log"))) > 1


def test_sampled_requests_beside_greedy_ones_change_no_text(models, plain_answers, tmp_path):
    speculation = json.dumps(speculative_config({"draft": models["draft_model"]}, {1: 4}))
    command = f"{plain_command(models['target'])} --speculative-config '{speculation}'"
    with serving(f"{command} --scheduler-cls {SCHEDULER}", tmp_path / "log") as client:
        ask = partial(client.completions.create, model="tiny", prompt="abc abc", max_tokens=150)
        with ThreadPoolExecutor(1) as pool:
            sampled = pool.submit(ask, temperature=0.9, extra_body={"top_k": 1})
            assert answers(client) == plain_answers
        assert sampled.result().choices[0].text == ask(temperature=0).choices[0].text


def test_a_sampled_request_ends_in_an_error_where_drafts_cannot_be_dropped(models):
    from vllm import SamplingParams
    from vllm.v1.outputs import ModelRunnerOutput
    from vllm.v1.request import Request, RequestStatus

    scheduler = real_scheduler(models, asynchronous=False, blocks=64)
    scheduler.setup = replace(scheduler.setup, shortens=False)
    greedy = scheduler.add("greedy", 5, 20)
    scheduler.add_request(sampled := Request("sampled", [1] * 5, SamplingParams(temperature=0.7), None))
    play(scheduler, asynchronous=False, model_output=ModelRunnerOutput)
    assert sampled.status == RequestStatus.FINISHED_ERROR and greedy.num_output_tokens == 20


def test_qwen3_5_keeps_its_drafts_whole_where_vllm_needs_that(tmp_path):
    pytest.importorskip("torchvision")  # vLLM's Qwen3.5 imports it
    target = save_qwen3_5(model := build_qwen3_5(), tmp_path / "qwen")
    tokenizer = load_tokenizer(target)
    speculation = """--speculative-config '{"method": "mtp", "num_speculative_tokens": 4}'"""
    command = f"{plain_command(target, 'bfloat16')} --no-enable-prefix-caching --max-model-len 512"
    for own in learn_while_serving(f"{command} {speculation}", tmp_path):
        for prompt, (_, ids) in zip(PROMPTS, own, strict=True):
            text = torch.tensor([tokenizer.encode_prompt(prompt) + ids])
            logits = model(text).logits[0, -len(ids) - 1 : -1]
            # vLLM runs it only in bfloat16, where near-ties fall either way even without speculation.
            shortfall = (logits.amax(1) - logits[range(len(ids)), ids]).max()
            assert shortfall < 0.05
