"""A failed step costs its own requests and no more, in the server and in the Python API."""

import contextlib
import itertools
import logging
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from specrl import LLM
from specrl.api import complete
from specrl.engine.builtin.detokenizer import TextStream
from specrl.engine.policy.rules import OFF
from specrl.engine.requests import Request, SamplingParams
from specrl.server import worker
from tests.serving import ALLOW_COMPLETIONS, serving, wait_for
from tests.tiny import GraphBackend, Scripted, all_pages_are_free, open_tiny

pytestmark = ALLOW_COMPLETIONS

SECRET = "the-secret-prompt"
DEPTH_2 = Scripted(lambda observation: [2] * len(observation))


def fail_once(monkeypatch, owner, name, error=MemoryError, after=0):
    original, calls = getattr(owner, name), itertools.count()

    def failing(*arguments, **keywords):
        if next(calls) == after:
            raise error
        return original(*arguments, **keywords)

    monkeypatch.setattr(owner, name, failing)


@pytest.mark.parametrize("place", ["target", "drafter", "commit", "text"])
def test_a_waiting_request_outlives_a_failed_step(tiny_target, tiny_draft, monkeypatch, place):
    engine = open_tiny(tiny_target, tiny_draft, max_batch_size=1)
    with serving(engine, DEPTH_2) as server, ThreadPoolExecutor() as pool:
        wanted = server.complete(SECRET * 3).choices[0].text
        stream = server.complete(max_tokens=2000, stream=True, extra_body={"ignore_eos": True})
        next(stream)
        waiting = pool.submit(server.complete, SECRET * 3)
        wait_for(lambda: engine.num_requests == 2)
        where = {
            "target": (engine.target, "forward"),
            "drafter": (engine.drafter, "propose"),
            "commit": (engine.drafter, "keep"),
            "text": (TextStream, "text_of"),
        }
        fail_once(monkeypatch, *where[place])
        with pytest.raises(openai.APIError, match="engine failed"):
            list(stream)
        assert waiting.result().choices[0].text == wanted
        assert server.http.get("/health").status_code == 200
        assert server.metric("failed_steps_total") == server.metric("sequences_total", reason="error") == 1
    assert all_pages_are_free(engine)


def test_a_prompt_that_never_fits_in_memory_stops_nobody_else(tiny_target):
    engine = open_tiny(tiny_target, "ngram")
    forward = engine.target.forward

    def small_only(segments):
        if engine.target.texts.lengths[segments.slots].max() > 100:
            raise MemoryError
        return forward(segments)

    engine.target.forward = small_only
    with serving(engine, OFF) as server:
        for _ in range(worker.SELF_TESTS + 1):
            with pytest.raises(openai.InternalServerError):
                server.complete("long " * 40)
        assert server.complete().usage.completion_tokens == 16


def test_a_request_that_cannot_be_queued_fails_alone(tiny_target, monkeypatch):
    engine = open_tiny(tiny_target, "ngram", max_batch_size=2)
    with serving(engine, OFF, max_queue=0) as server:
        fail_once(monkeypatch, TextStream, "__init__", after=1)
        with pytest.raises(openai.InternalServerError):
            server.complete(n=2)
        assert len(server.complete(n=2).choices) == 2
    assert not engine.num_requests


@pytest.mark.parametrize("backend", [lambda: None, GraphBackend])
def test_a_prefix_that_was_never_written_is_not_shared(tiny_target, tiny_draft, monkeypatch, backend):
    requests = [Request(list(range(100)), SamplingParams(12))]
    wanted = list(complete(open_tiny(tiny_target, tiny_draft, backend()), OFF, requests))
    engine = open_tiny(tiny_target, tiny_draft, backend())
    forward = engine.target.forward

    def half_a_pass(segments):
        forward(segments)
        engine.target.cache.keys.fill_(1)
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(engine.target, "forward", half_a_pass)
        list(complete(engine, DEPTH_2, requests))
    assert list(complete(engine, DEPTH_2, requests)) == wanted


def test_generate_works_again_wherever_it_was_interrupted(tiny_target, tiny_draft):
    llm = LLM("fixed:2", target=tiny_target, draft=tiny_draft, device="cpu", max_batch_size=2)
    prompts, params = [SECRET * 2, SECRET * 3, "a"], SamplingParams(6)
    wanted = llm.generate(prompts, params, raw=True)

    def interrupt_at(line):
        lines = itertools.count()

        def trace(frame, event, _):
            if not frame.f_globals.get("__name__", "").startswith("specrl.engine"):
                return None
            if event == "line" and next(lines) == line:
                raise KeyboardInterrupt
            return trace

        return trace

    for line in itertools.count(0, 97):
        earlier = sys.gettrace()
        sys.settrace(interrupt_at(line))
        try:
            llm.generate(prompts, params, raw=True)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(earlier)
        assert not llm.engine.num_requests and all_pages_are_free(llm.engine)
        assert llm.generate(prompts, params, raw=True) == wanted
    assert line > 1000


def test_an_engine_that_cannot_go_on_shuts_the_server_down(tiny_target, monkeypatch, caplog):
    def fail(*_):
        raise RuntimeError("device lost")

    monkeypatch.setattr(logging.getLogger("specrl"), "propagate", True)
    monkeypatch.setattr(worker, "SELF_TEST_PAUSE_SECONDS", 0.0)
    engine = open_tiny(tiny_target, "ngram")
    with serving(engine, OFF) as server:
        engine.target.forward = fail
        with pytest.raises(openai.InternalServerError):
            server.complete(SECRET)
        wait_for(lambda: "http" not in {thread.name for thread in threading.enumerate()})
        assert server.service.worker.has_failed
    assert "device lost" in caplog.text and SECRET not in caplog.text


SERVE_BROKEN = """
import runpy, time
from specrl.engine.builtin.engine import BuiltinEngine
from specrl.server import service, worker
worker.SELF_TEST_PAUSE_SECONDS, worker.STALL_SECONDS, service.WATCH_SECONDS = 0, {stall}, 0.1
BuiltinEngine.advance = lambda *_, **__: {fault}
runpy.run_module("specrl", run_name="__main__")
"""


@pytest.mark.parametrize(
    ("fault", "stall", "said"), [("1 / 0", 600, "cannot go on"), ("time.sleep(600)", 2, "has hung")]
)
def test_a_dead_server_exits_with_an_error(tiny_target, fault, stall, said):
    command = [sys.executable, "-c", SERVE_BROKEN.format(fault=fault, stall=stall), "serve", "--port", "0"]
    command += ["--target", tiny_target, "--draft", "ngram", "--device", "cpu"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            url = next(line.split()[-1] for line in process.stdout if line.endswith("/v1\n"))
            with contextlib.suppress(httpx.TransportError):
                httpx.post(f"{url}/completions", json={"prompt": "a"}, trust_env=False, timeout=60)
            assert said in process.communicate(timeout=60)[0]
        finally:
            process.kill()
    assert process.returncode == 1
