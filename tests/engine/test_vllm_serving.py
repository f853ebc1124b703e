"""The scheduler's logic, on a stand-in for vLLM."""

import itertools
import logging
import subprocess
import sys
from types import SimpleNamespace

import pytest

from specrl.engine.errors import InputError
from specrl.engine.recordings import UNKNOWN, RecordingSet
from specrl.engine.vllm.compatibility import USED_NAMES, check_interface
from specrl.engine.vllm.serving import Serving
from tests.tiny import Scripted
from tests.vllm_fakes import FakeScheduler, ledger_states, length_policy, play

both_modes = pytest.mark.parametrize("asynchronous", [False, True])


@pytest.fixture
def start(tmp_path):
    def start(asynchronous=False, *, policy=None, draft="draft", choose=None, **variables):
        (policy or length_policy(draft=draft)).save(tmp_path / "policy.safetensors")
        environment = {"SPECRL_POLICY": str(tmp_path)} | variables
        about = {"target": "target", "draft": draft}
        serving = Serving.from_environment(about, 4, 2048, asynchronous=asynchronous, environment=environment)
        if choose:
            serving.guard.controller = Scripted(choose)
        return FakeScheduler(serving, asynchronous=asynchronous)

    return start


def is_complete(request):
    return len(request.all_token_ids) == request.num_prompt_tokens + request.max_tokens


@both_modes
@pytest.mark.parametrize("draft", ["draft", "ngram"])
def test_the_policy_gives_each_request_its_own_depth(start, asynchronous, draft, caplog):
    caplog.set_level(logging.INFO, "vllm.specrl")
    scheduler = start(asynchronous, draft=draft, SPECRL_LOG_SECONDS="0")
    requests = [scheduler.add("long", 10, 60), scheduler.add("short", 10, 10)]
    depths = play(scheduler, asynchronous=asynchronous)
    assert depths[1] == {"long": 3, "short": 1}
    assert all(map(is_complete, requests)) and not scheduler.serving.is_bypassed
    assert not scheduler.serving.steering.tracked
    assert "1 with different depths" in caplog.text and "last step verified [3, 1]" in caplog.text


@both_modes
def test_history_follows_the_outputs(start, asynchronous):
    seen = []

    def choose(observation):
        history = observation.acceptance
        seen.append((observation.sequences["generated"][0], history.hits[0, 0], history.trials[0, 0]))
        return [4]

    scheduler = start(asynchronous, choose=choose)
    scheduler.add("a", 40, 20)  # three chunks of prefill
    play(scheduler, asynchronous=asynchronous)
    late = [(0, 0, 0)] if asynchronous else []
    assert seen[: 3 + asynchronous] == [*late, (1, 0, 0), (4, 2, 3), (7, 4, 6)]


def test_lookup_matches_only_where_vllm_has_a_proposal(start):
    seen = []
    scheduler = start(draft="ngram", choose=lambda o: seen.append(o.lookup_match.tolist()) or [4] * len(o))
    scheduler.add("offered", 3, 6)
    barren = scheduler.add("barren", 14, 6)
    play(scheduler, asynchronous=False, before_step=lambda _: barren.spec_token_ids.clear())
    assert seen[0] == [1, 0]


@both_modes
def test_aborts_and_preemptions_leave_nothing_behind(start, asynchronous):
    scheduler = start(asynchronous)
    kept = scheduler.add("kept", 20, 50)
    scheduler.add("dropped", 5, 50)
    scheduler.add("single", 5, 1)
    states, events = {}, {4: lambda: scheduler.abort("dropped"), 6: lambda: scheduler.preempt("kept")}

    def disturb(index):
        states.update(ledger_states(scheduler))
        events.pop(index, lambda: None)()

    play(scheduler, asynchronous=asynchronous, before_step=disturb)
    assert is_complete(kept) and (states["kept"]["generated"], states["kept"]["tokens_left"]) == (50, 0)
    assert not scheduler.serving.is_bypassed and not scheduler.serving.steering.tracked


def test_a_request_that_had_to_wait_keeps_its_whole_draft(start):
    choices = itertools.chain([0], itertools.repeat(4))
    scheduler = start(choose=lambda observation: [next(choices)])
    scheduler.add("a", 5, 20)

    def leave_out_once(index):
        scheduler.left_out = {"a"} if index == 1 else set()

    assert play(scheduler, asynchronous=False, before_step=leave_out_once)[2] == {"a": 4}


def test_prefill_and_idleness_stay_out_of_the_pace(start, monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("time.perf_counter", lambda: clock.now)
    scheduler = start(draft="ngram")
    update = scheduler.update_from_output

    def take_time(output, model_output):
        clock.now += 100 if max(output.num_scheduled_tokens.values(), default=0) > 5 else 0.001
        update(output, model_output)

    scheduler.update_from_output = take_time
    ratios = []

    def arrive(index):
        ratios.append(scheduler.serving.steering.monitor.pace.verify_ratio)
        if index == 5:
            scheduler.add("late", 64, 5)

    for name in ("first", "second"):
        scheduler.add(name, 10, 60)
        play(scheduler, asynchronous=False, before_step=arrive)
        clock.now += 1000
    assert 0.8 < min(ratios) <= max(ratios) <= 1.0 and len(set(ratios)) > 5


@both_modes
@pytest.mark.parametrize("choose", [lambda observation: 1 / 0, lambda observation: [-3] * 7])
def test_a_failing_policy_falls_back_to_whole_drafts(start, asynchronous, choose):
    scheduler = start(asynchronous, choose=choose)
    request = scheduler.add("a", 5, 30)
    depths = play(scheduler, asynchronous=asynchronous)
    assert depths[1:4] == [{"a": 4}] * 3 and is_complete(request)
    assert scheduler.serving.guard.reason in ("error", "nonsense")


@both_modes
def test_a_fault_in_the_bookkeeping_loses_no_request(start, asynchronous, caplog):
    scheduler = start(asynchronous)
    scheduler.serving.steering.settle = lambda *_: 1 / 0
    request = scheduler.add("a", 5, 30)
    depths = play(scheduler, asynchronous=asynchronous)
    assert depths[4] == {"a": 4} and is_complete(request)
    assert caplog.text.count("vLLM's own depths") == 1


@both_modes
def test_traffic_is_recorded(start, asynchronous, tmp_path):
    scheduler = start(asynchronous, choose=lambda o: [3] * len(o), SPECRL_RECORD=str(tmp_path / "traffic"))
    scheduler.add("a", 20, 10)
    play(scheduler, asynchronous=asynchronous)
    scheduler.serving.save_recordings()
    (recording,) = RecordingSet.load(tmp_path / "traffic").recordings
    assert recording.prompt_tokens == 20
    assert recording.hits[:7].tolist() == [UNKNOWN, 1, 1, 0, 1, 1, 0]


def test_start_up_refuses_what_cannot_work(start, tmp_path):
    with pytest.raises(InputError, match="specrl train --engine vllm --target target --draft draft"):
        start(policy=length_policy(depth_only=False))
    with pytest.raises(InputError, match="SPECRL_POLICY is not set"):
        start(SPECRL_POLICY="")
    with pytest.raises(InputError, match="writable folder"):
        start(SPECRL_RECORD=str(tmp_path / "policy.safetensors" / "inside"))


@pytest.mark.parametrize(("trained", "served"), [("ngram", "draft"), ("draft", "ngram")])
def test_another_drafter_gets_a_warning_and_still_runs(start, trained, served, caplog):
    scheduler = start(policy=length_policy(draft=trained), draft=served)
    scheduler.add("a", 5, 30)
    assert play(scheduler, asynchronous=False)[1] == {"a": 3}
    assert f"draft is {served}" in caplog.text


def test_versions_and_interfaces_are_checked(caplog):
    request = SimpleNamespace(**dict.fromkeys(USED_NAMES["Request"].split()))
    check_interface("0.32.1+cpu", {"Request": request})
    assert not caplog.text
    check_interface("0.40.0", {"Request": request})
    assert "tested with vLLM 0.32" in caplog.text
    del request.spec_token_ids
    with pytest.raises(InputError, match=r"lacks Request\.spec_token_ids"):
        check_interface("0.40.0", {"Request": request})


def test_serving_imports_only_numpy_and_safetensors():
    code = (
        "import sys; before = set(sys.modules); import specrl.engine.vllm.serving; "
        "print(*{name.partition('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    names = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert {name for name in names.split() if not name.startswith(("_", "cython"))} == {
        "specrl",
        "numpy",
        "safetensors",
    }
