"""Keys, queues, failures, the guard, recording and signals."""

import json
import logging
import signal
import socket
import threading
import time

import numpy as np
import openai
import psutil
import pytest
import typer
from typer.testing import CliRunner

from specrl.agents import preparation
from specrl.cli import serve as serve_command
from specrl.engine.core.plan import Plan
from specrl.engine.errors import InputError
from specrl.engine.policy import guard
from specrl.engine.policy.rules import OFF
from specrl.engine.recording import archive
from specrl.engine.recording.recordings import UNKNOWN, RecordingSet
from specrl.server import limits
from specrl.server.service import Service
from tests.cli import specrl
from tests.serving import ALLOW_COMPLETIONS, pinned_policy, serving, serving_in_a_process, wait_for
from tests.tiny import Scripted, open_tiny

pytestmark = ALLOW_COMPLETIONS

SECRET = "the-secret-prompt"
DEPTH_2 = Scripted(lambda observation: [2] * len(observation))


@pytest.fixture
def engine(tiny_target, tiny_draft):
    return open_tiny(tiny_target, tiny_draft, max_batch_size=4)


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("specrl"), "propagate", True)  # the command line turns it off
    caplog.set_level(logging.INFO, "specrl")
    return caplog


def test_the_api_key(engine):
    with serving(engine, OFF, api_key="sesame") as server:
        server.complete()
        with pytest.raises(openai.AuthenticationError):
            server.client.with_options(api_key="sesam").models.list()
        for headers in ({}, {"Authorization": "sesame"}, {"Authorization": b"Bearer s\xe9same"}):
            assert (
                server.http.post("/v1/completions", json={"prompt": "a"}, headers=headers).status_code == 401
            )
        assert server.http.get("/health").status_code == 200


def test_a_full_queue_gets_429_until_there_is_room(engine):
    gate = threading.Event()
    with serving(engine, Scripted(lambda seen: [0] * len(seen) * gate.wait(60)), max_queue=1) as server:
        stream = server.complete(n=5, stream=True)
        with pytest.raises(openai.RateLimitError):
            server.complete()
        with pytest.raises(openai.BadRequestError, match="at most 5"):
            server.complete(n=6)
        gate.set()
        list(stream)
        server.complete(n=5)


def test_a_slow_reader_blocks_nobody_and_is_dropped(engine, monkeypatch):
    monkeypatch.setattr(limits, "READER_SECONDS", 0.05)
    bulky = {"prompt": "a", "max_tokens": 2000, "n": 3, "logprobs": 20, "stream": True}
    with serving(engine, OFF) as server, server.send_without_reading(**bulky) as unread:
        wait_for(lambda: server.metric("generated_tokens_total"))
        assert server.complete().usage.completion_tokens == 16
        wait_for(lambda: server.metric("sequences_total", reason="abort") == 3)
        wait_for(lambda: not is_open(unread))


def is_open(connection):
    """At the server's end, which is in this process."""
    return any(one.raddr == connection.getsockname() for one in psutil.Process().net_connections())


def test_an_unread_answer_that_is_complete_is_dropped_too(engine, monkeypatch):
    monkeypatch.setattr(limits, "READER_SECONDS", 0.05)
    with (
        serving(engine, OFF) as server,
        server.send_without_reading(prompt="a", max_tokens=60, logprobs=20) as unread,
    ):
        wait_for(lambda: server.metric("sequences_total", reason="length"))
        wait_for(lambda: not is_open(unread))


def test_an_error_while_reading_a_prompt_does_not_log_it(engine, log):
    engine.tokenizer.encode = lambda text, **_: int(text)  # raises, quoting its argument
    with serving(engine, OFF) as server, pytest.raises(openai.InternalServerError):
        server.complete(SECRET)
    assert "ValueError" in log.text
    assert SECRET not in log.text


def test_a_drain_cuts_off_what_takes_too_long(engine):
    with serving(engine, OFF, drain_seconds=0) as server:
        stream = server.complete(max_tokens=2000, stream=True)
        next(stream)
        server.service.shut_down()
        with pytest.raises(openai.APIError, match="shut down"):
            list(stream)


@pytest.mark.parametrize("reason", ["error", "nonsense", "slow"])
def test_the_guard_falls_back_and_says_so(engine, log, monkeypatch, reason):
    monkeypatch.setattr(guard, "WINDOW_STEPS", 20)
    monkeypatch.setattr(guard, "PROBE_EVERY", 10)
    lost = [0.0]
    engine.now = lambda: time.perf_counter() + lost[0]

    def dawdle(observation):
        lost[0] += 100
        return [2] * len(observation)

    choose = {
        "error": lambda _: 1 / 0,
        "nonsense": lambda _: Plan(np.array([np.nan]), np.zeros(1, int), np.zeros(1)),
        "slow": dawdle,
    }[reason]
    with serving(engine, Scripted(choose)) as server:
        first = server.complete(max_tokens=120).choices[0].text
        drafted = server.metric("draft_tokens_total")
        assert server.complete(max_tokens=120).choices[0].text == first
        assert server.metric("draft_tokens_total") == drafted
        assert server.metric("policy_fallbacks_total", reason=reason) == 1
        assert server.metric("policy_fallback_active") == 1
        assert server.http.get("/health").json() == {"status": "ok", "fallback": reason}
    assert "falling back" in log.text


def test_recordings_load_with_unknown_positions_and_no_text(engine, tmp_path):
    with serving(engine, OFF, record=tmp_path) as server:
        with server.complete(SECRET, max_tokens=2000, stream=True) as left:
            next(left)
        server.complete(SECRET, max_tokens=600, extra_body={"slo_tpot": 0.25})
    (recording,) = RecordingSet.load(tmp_path).recordings
    assert (recording.prompt_tokens, len(recording), recording.slo_tpot) == (len(SECRET), 600, 0.25)
    assert recording.arrival == pytest.approx(time.time(), abs=600)
    assert 0.5 < (recording.hits == UNKNOWN).mean() < 1  # the rule never drafts, so the rest was explored
    (content,) = (file.read_bytes() for file in tmp_path.iterdir())
    ids = engine.tokenizer.encode(SECRET)
    for form in (
        SECRET.encode(),
        json.dumps(ids).encode(),
        *(np.array(ids, t).tobytes() for t in ("u1", "i4", "i8")),
    ):
        assert form not in content


def test_an_idle_server_saves_soon_and_retries_after_a_failed_write(engine, tmp_path, log, monkeypatch):
    monkeypatch.setattr(archive, "SAVE_SECONDS", 0.01)
    folder = tmp_path / "recordings"
    with serving(engine, DEPTH_2, record=folder) as server:
        for count in (1, 2):
            server.complete()
            wait_for(lambda count=count: server.metric("recordings_total", result="saved") == count)
        moved = folder.rename(tmp_path / "moved")
        folder.write_text("a file where the folder was")
        server.complete()
        wait_for(lambda: "Cannot write" in log.text)
        server.complete()
        folder.unlink()
        wait_for(lambda: server.metric("recordings_total", result="saved") == 4)
    assert [len(RecordingSet.load(one).recordings) for one in (moved, folder)] == [2, 2]
    assert len(list(moved.iterdir())) == log.text.count("Cannot write") == 1


def test_recordings_that_never_reach_the_disk_are_counted(engine, tmp_path, log):
    folder = tmp_path / "recordings"
    with serving(engine, DEPTH_2, record=folder) as server:
        folder.rmdir()
        folder.touch()
        server.complete(n=2)
    assert "Lost 2 recordings" in log.text


def test_a_folder_takes_more_of_its_own_pair_and_none_of_another(engine, tiny_target, tmp_path):
    for _ in range(2):
        with serving(engine, OFF, record=tmp_path) as server:
            server.complete()
    with pytest.raises(InputError, match="another model pair"):
        archive.Archive(tmp_path, open_tiny(tiny_target, "ngram").describe())
    assert len(RecordingSet.load(tmp_path).recordings) == 2


def refusal(*flags):
    """What `serve` raises. The target does not exist, so any other complaint came before loading."""
    app = typer.Typer()
    app.command()(serve_command.serve)
    error = CliRunner().invoke(app, ["--port", "0", "--target", "/no/such/model", *flags]).exception
    assert isinstance(error, InputError)
    return str(error)


def test_bad_settings_are_refused_before_the_models_load(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        assert "already in use" in refusal("--port", str(holder.getsockname()[1]))
    (tmp_path / "file").touch()
    assert "Cannot record" in refusal("--record", str(tmp_path / "file"))
    assert "--slo-tpot" in refusal("--slo-tpot", "0")
    assert "--port" in refusal("--port", "70000")


@pytest.mark.parametrize(
    ("is_loopback", "key", "flags", "complaint"),
    [
        (False, "", [], "With no API key"),
        (False, " ", [], "With no API key"),
        (False, " , ", [], "holds no key"),
        (False, "k", ["--no-auth"], "Leave out one"),
        (False, "", ["--no-auth"], "no policy file"),
        (False, "k", [], "no policy file"),
        (True, "", [], "no policy file"),
        (True, "", ["--share-suffix", "--engine", "vllm"], "keep clients apart"),
    ],
)
def test_an_open_server_needs_a_key_or_a_proxy(monkeypatch, is_loopback, key, flags, complaint):
    monkeypatch.setattr(serve_command, "is_loopback", lambda _: is_loopback)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setenv("SPECRL_API_KEY", key)
    assert complaint in refusal("--controller", "/no/such/policy", *flags)


def test_sighup_reloads_and_sigterm_drains(tiny_target, tmp_path):
    engine = open_tiny(tiny_target, tiny_target)
    path, log, folder = tmp_path / "policy.safetensors", tmp_path / "log", tmp_path / "recordings"
    pinned_policy(engine.priors, engine.describe(), 2, summary={"no_verdict": "few texts"}).save(path)
    with serving_in_a_process(log, "--controller", path, "--record", folder, api_key="sesame") as server:

        def reload(result):
            server.process.send_signal(signal.SIGHUP)
            wait_for(lambda: server.metric("policy_reloads_total", result=result) == 1)

        assert server.http.get("/v1/models").status_code == 401
        server.http.headers["Authorization"] = "Bearer sesame"
        wanted = server.complete(SECRET, max_tokens=30).choices[0].text
        path.write_bytes(path.read_bytes()[:-9])
        reload("failed")
        steps = server.metric("depth_total", depth="2")
        assert server.complete(SECRET, max_tokens=30).choices[0].text == wanted
        assert server.metric("depth_total", depth="2") > steps

        pinned_policy(engine.priors, engine.describe(), 5, summary={"no_verdict": "little time"}).save(path)
        reload("loaded")
        steps = server.metric("depth_total", depth="5")
        assert server.complete(SECRET, max_tokens=30).choices[0].text == wanted
        assert server.metric("depth_total", depth="5") > steps

        stream = server.complete(SECRET, max_tokens=600, stream=True, stream_options={"include_usage": True})
        next(stream)
        server.process.send_signal(signal.SIGTERM)
        assert list(stream)[-1].usage.completion_tokens == 600
        assert server.process.wait(60) == 0
    assert len(RecordingSet.load(folder).recordings) == 4
    text = log.read_text()
    assert "The old policy keeps running" in text
    assert text.count("no verdict: few texts") == text.count("no verdict: little time") == 1
    assert not any(word in text for word in (SECRET, "sesame", "Traceback"))


@pytest.mark.parametrize(("rule", "wanted"), [("auto", 1), ("off", 1), ("dspark", 1), (None, 0)])
def test_serve_profiles_once_for_a_rule_and_never_for_a_policy(
    monkeypatch, tiny_target, tmp_path, rule, wanted
):
    engine, policy, profiles = open_tiny(tiny_target, "ngram"), tmp_path / "policy.safetensors", []
    pinned_policy(engine.priors, engine.describe(), 2).save(policy)
    measure = type(engine).profile

    def profile(self, seconds):
        profiles.append(seconds)
        return measure(self, 0.0)

    monkeypatch.setattr(type(engine), "profile", profile)
    monkeypatch.setattr(preparation, "ON_THE_SPOT_SECONDS", 1.0)
    for method in ("run", "install_signal_handlers", "exit_if_stalled"):
        monkeypatch.setattr(Service, method, lambda *_: None)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    flags = ["--target", tiny_target, "--draft", "ngram", "--device", "cpu", "--max-batch-size", 2]
    result = specrl("serve", "--controller", rule or policy, "--port", 0, *flags)
    assert (result.code, len(profiles)) == (0, wanted), result.err
