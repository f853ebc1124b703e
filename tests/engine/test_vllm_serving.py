"""The scheduler's logic, on a stand-in for vLLM."""

import itertools
import logging
import statistics
import subprocess
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from prometheus_client import REGISTRY

from specrl.engine.core.ngram import find_matches
from specrl.engine.core.plan import Plan
from specrl.engine.errors import InputError
from specrl.engine.recording import archive
from specrl.engine.recording.recordings import UNKNOWN, RecordingSet
from specrl.engine.vllm import matches
from specrl.engine.vllm.compatibility import USED_NAMES, check_interface
from specrl.engine.vllm.environment import Environment
from specrl.engine.vllm.serving import Serving
from tests.tiny import Scripted
from tests.vllm_fakes import FakeScheduler, fake_setup, length_policy, play, sequence_states

both_modes = pytest.mark.parametrize("asynchronous", [False, True])


@pytest.fixture
def start(tmp_path):
    def start(asynchronous=False, *, policy=None, draft="draft", choose=None, setup=None, **variables):
        (policy or length_policy(draft=draft)).save(tmp_path / "policy.safetensors")
        environment, clock = Environment.read({"SPECRL_POLICY": str(tmp_path)} | variables), Clock()
        serving = Serving(fake_setup(draft, asynchronous=asynchronous, **setup or {}), environment, clock)
        if choose:
            serving.switchback.own.guard.controller = Scripted(choose)
        scheduler = FakeScheduler(serving, asynchronous=asynchronous)
        scheduler.clock = clock
        return scheduler

    return start


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def taking(scheduler, seconds_of):
    """Make each pass take `seconds_of(tokens, rounds)`."""
    update = scheduler.update_from_output

    def timed(output, model_output):
        scheduler.clock.now += seconds_of(
            output.total_num_scheduled_tokens, output.num_spec_tokens_to_schedule
        )
        update(output, model_output)

    scheduler.update_from_output = timed
    return scheduler


def metric(name, **labels):
    """Gauges have the label of a data-parallel rank."""
    rank = {} if name.endswith("_total") else {"engine": "0"}
    return REGISTRY.get_sample_value(f"specrl_{name}", labels | rank) or 0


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
    assert not scheduler.serving.tracker.requests
    assert "1 with different depths" in caplog.text and "last step verified [3, 1]" in caplog.text


@both_modes
def test_history_follows_the_outputs(start, asynchronous):
    seen = []

    def choose(observation):
        history = observation.history[0, 0]
        seen.append((observation.generated[0], history.hits, history.trials))
        return [4]

    scheduler = start(asynchronous, choose=choose)
    scheduler.add("a", 40, 20)  # two chunks of prefill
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
        states.update(sequence_states(scheduler))
        events.pop(index, lambda: None)()

    play(scheduler, asynchronous=asynchronous, before_step=disturb)
    assert is_complete(kept) and (states["kept"]["generated"], states["kept"]["tokens_left"]) == (50, 0)
    assert not scheduler.serving.is_bypassed and not scheduler.serving.tracker.requests


def test_a_request_that_had_to_wait_keeps_its_whole_draft(start):
    choices = itertools.chain([0], itertools.repeat(4))
    scheduler = start(choose=lambda observation: [next(choices)])
    scheduler.add("a", 5, 20)

    def leave_out_once(index):
        scheduler.left_out = {"a"} if index == 1 else set()

    assert play(scheduler, asynchronous=False, before_step=leave_out_once)[2] == {"a": 4}


def test_costs_are_learnt_from_passes_with_prompts_and_not_from_idleness(start):
    scheduler = taking(start(draft="ngram"), lambda tokens, _: 0.002 + 0.0005 * tokens)
    for index in range(40):
        scheduler.add(f"decoding {index}", 1, 3)
        scheduler.add(f"long {index}", 90, 1)
        play(scheduler, asynchronous=False)
        scheduler.clock.now += 1000
    assert scheduler.serving.tracker.monitor.costs.target.curve(32) == pytest.approx(0.018, rel=0.1)


@pytest.mark.parametrize(
    ("per_token", "per_round", "best"), [(0.001, 0.002, {4}), (0.001, 0.1, {1}), (0.2, 0.002, {0})]
)
@both_modes
def test_with_no_policy_auto_finds_the_depth_that_pays(start, asynchronous, per_token, per_round, best):
    rng = np.random.default_rng(0)
    scheduler = start(asynchronous, setup={"varies_rounds": True}, SPECRL_POLICY="")
    taking(
        scheduler,
        lambda tokens, rounds: (
            (0.1 + per_token * tokens + per_round * max(rounds - 1, 0)) * rng.lognormal(0, 0.05)
        ),
    )
    for index in range(4):
        scheduler.add(str(index), 5, 2000)

    def stop_in_time(index):
        for name in list(scheduler.requests) if index == 400 else ():
            scheduler.abort(name)

    depths = play(
        scheduler, asynchronous=asynchronous, hits=lambda: rng.geometric(0.25) - 1, before_step=stop_in_time
    )
    assert statistics.mode(step.get("0", 0) for step in depths[250:400]) in best
    assert not scheduler.serving.is_bypassed and not scheduler.serving.switchback.fallback


def with_rounds(rounds):
    return lambda seen: replace(Plan.of_depths([4] * len(seen)), max_rounds=rounds)


@both_modes
@pytest.mark.parametrize("varies", [False, True])
def test_the_plan_sets_how_deep_the_drafter_runs_where_it_may(start, asynchronous, varies):
    scheduler = start(asynchronous, choose=with_rounds(2), setup={"varies_rounds": varies})
    scheduler.add("a", 5, 30)
    assert play(scheduler, asynchronous=asynchronous)[3] == {"a": 2 if varies else 4}
    assert scheduler.dynamic_sd_lookup is None


def with_budget(budget):
    return lambda seen: replace(Plan.of_depths([1] * len(seen)), prefill_budget=budget)


def reading_after_a_start(scheduler, arrive, asynchronous=False):
    """What each pass reads, once one request decodes and `arrive` adds more, by the pass's index."""
    scheduler.add("decoding", 2, 80)
    play(scheduler, asynchronous=asynchronous, before_step=lambda index: arrive.get(index, list)())
    passes = [dict(output.num_scheduled_tokens) for output in scheduler.outputs[3:20]]
    assert [counts.pop("decoding") for counts in passes] == [2] * len(passes)
    assert not scheduler.serving.is_bypassed
    return [counts for counts in passes if counts]


@both_modes
def test_prompts_get_the_budget_and_an_urgent_one_overtakes(start, asynchronous):
    scheduler = start(asynchronous, choose=with_budget(8), SPECRL_SLO_TTFT="100")
    arrive = {3: lambda: scheduler.add("long", 24, 1), 4: lambda: scheduler.add("urgent", 8, 1, slo_ttft=1)}
    read = reading_after_a_start(scheduler, arrive, asynchronous)
    assert read[:2] == [{"long": 8}, {"urgent": 8}]
    assert [counts["long"] for counts in read if "long" in counts][:3] == [8, 8, 8]
    assert scheduler.max_num_scheduled_tokens == 32


@pytest.mark.parametrize("has_priorities", [False, True])
def test_vllms_priorities_beat_deadlines_where_it_has_them(start, has_priorities):
    scheduler = start(choose=with_budget(8), setup={"has_priorities": has_priorities})
    asked = {"relaxed": (1, 50), "urgent": (1, 5), "important": (0, 99)}
    arrive = {
        3: lambda: [scheduler.add(name, 8, 1, rank, slo_ttft=due) for name, (rank, due) in asked.items()]
    }
    order = ["important", "urgent", "relaxed"] if has_priorities else ["urgent", "relaxed", "important"]
    assert reading_after_a_start(scheduler, arrive) == [{name: 8} for name in order]


def test_in_a_full_cache_no_prompt_is_held_back(start):
    scheduler = start(choose=with_budget(8), SPECRL_SLO_TTFT="100")
    scheduler.get_kv_cache_usage = lambda: 0.9
    arrive = {3: lambda: scheduler.add("long", 24, 1), 4: lambda: scheduler.add("urgent", 8, 1, slo_ttft=1)}
    assert reading_after_a_start(scheduler, arrive) == [{"long": 8}] * 3 + [{"urgent": 8}]


def test_nobody_waits_for_a_prompt_that_vllm_will_not_admit(start):
    scheduler = start(choose=with_budget(8), SPECRL_SLO_TTFT="100")
    scheduler.left_out = {"urgent"}
    arrive = {3: lambda: scheduler.add("long", 40, 9), 4: lambda: scheduler.add("urgent", 8, 1, slo_ttft=1)}
    assert reading_after_a_start(scheduler, arrive | {9: scheduler.left_out.clear})[:5] == [{"long": 8}] * 5


@pytest.mark.parametrize(
    ("variables", "least", "wanted"),
    [({}, 1, 30), ({"SPECRL_SLO_TPOT": "1"}, None, 30), ({"SPECRL_SLO_TPOT": "1"}, 16, 16)],
)
def test_the_budget_needs_a_target_and_an_engine_that_can_follow_it(start, variables, least, wanted):
    scheduler = start(choose=with_budget(8), setup={"least_budget": least}, **variables)
    assert reading_after_a_start(scheduler, {3: lambda: scheduler.add("long", 60, 1)})[0] == {"long": wanted}


def test_a_requests_own_targets_win_unless_they_are_nonsense(start, caplog):
    scheduler = start(SPECRL_SLO_TTFT="2", SPECRL_SLO_TPOT="0.1")
    scheduler.add("a", 5, 5, slo_ttft="soon", slo_tpot=0.5)
    state = sequence_states(scheduler)["a"]
    assert (state["slo_ttft"], state["slo_tpot"]) == (2, 0.5) and "slo_ttft is not a number" in caplog.text


def test_a_policy_that_appears_replaces_auto_and_a_bad_one_changes_nothing(start, tmp_path, caplog):
    (folder := tmp_path / "watched").mkdir()
    scheduler, path = start(SPECRL_POLICY=str(folder)), folder / "policy.safetensors"
    taking(scheduler, lambda *_: 1.0).add("a", 5, 90)
    before = [metric("policy_reloads_total", result=result) for result in ("loaded", "failed")]
    events = {5: lambda: length_policy().save(path), 10: lambda: path.write_bytes(b"half a file")}
    depths = play(scheduler, asynchronous=False, before_step=lambda index: events.get(index, list)())
    assert depths[8:20] == [{"a": 3}] * 12 and caplog.text.count("stays as it is") == 1
    assert [metric("policy_reloads_total", result=r) - 1 for r in ("loaded", "failed")] == before


def test_prometheus_shows_depths_the_budget_and_the_gain(start):
    scheduler = taking(start(choose=with_budget(8), SPECRL_SLO_TPOT="1e-9"), lambda *_: 0.001)
    before = metric("depth_total", depth="1"), metric("missed_targets_total")
    reading_after_a_start(scheduler, {3: lambda: scheduler.add("long", 24, 1)})
    assert (metric("depth_total", depth="1") - 39, metric("missed_targets_total") - 1) == before
    assert metric("prefill_budget") == 8 and 1.5 < metric("estimated_speedup") < 2.2


@both_modes
@pytest.mark.parametrize("choose", [lambda observation: 1 / 0, lambda observation: [-3] * 7])
def test_the_planner_stands_in_for_a_failing_policy(start, asynchronous, choose):
    scheduler = start(asynchronous, choose=choose)
    request = scheduler.add("a", 5, 30)
    depths = play(scheduler, asynchronous=asynchronous)
    assert depths[2]["a"] > 0 and is_complete(request)
    assert (
        scheduler.serving.switchback.fallback in ("error", "nonsense")
        and metric("policy_fallback_active") == 1
    )


@both_modes
def test_a_slow_policy_gives_way_to_plain_decoding(start, asynchronous):
    scheduler = taking(start(asynchronous, choose=with_rounds(4)), lambda tokens, _: 0.001 * tokens)
    scheduler.add("a", 5, 300)
    depths = play(scheduler, asynchronous=asynchronous, hits=0)
    assert scheduler.serving.switchback.fallback == "slow" and depths[250] == {}


@both_modes
def test_a_fault_in_the_bookkeeping_loses_no_request(start, asynchronous, caplog):
    scheduler = start(asynchronous)
    scheduler.serving.tracker.settle = lambda *_: 1 / 0
    request = scheduler.add("a", 5, 30)
    depths = play(scheduler, asynchronous=asynchronous)
    assert depths[4] == {"a": 4} and is_complete(request)
    assert caplog.text.count("vLLM's own depths") == 1


@both_modes
def test_traffic_is_recorded(start, asynchronous, tmp_path):
    scheduler = start(asynchronous, choose=lambda o: [3] * len(o), SPECRL_RECORD=str(tmp_path / "traffic"))
    scheduler.add("a", 20, 10)
    play(scheduler, asynchronous=asynchronous)
    scheduler.serving.close()
    (recording,) = RecordingSet.load(tmp_path / "traffic").recordings
    assert recording.prompt_tokens == 20
    assert recording.hits[:7].tolist() == [UNKNOWN, 1, 1, 0, 1, 1, 0]


def test_an_idle_server_writes_its_recordings_and_keeps_to_its_own_pair(start, tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "SAVE_SECONDS", 0.01)
    scheduler = start(SPECRL_RECORD=str(tmp_path / "traffic"))
    scheduler.add("a", 20, 10)
    play(scheduler, asynchronous=False)
    while not list((tmp_path / "traffic").glob("recordings*.safetensors")):
        time.sleep(0.01)
    assert len(RecordingSet.load(tmp_path / "traffic").recordings) == 1
    scheduler.serving.close()
    with pytest.raises(InputError, match="another model pair"):
        start(draft="ngram", SPECRL_RECORD=str(tmp_path / "traffic"))


@both_modes
@pytest.mark.parametrize("is_bypassed", [False, True])
def test_no_draft_shares_a_pass_with_sampling_where_vllm_gets_that_wrong(start, asynchronous, is_bypassed):
    scheduler = start(asynchronous, choose=lambda o: [4] * len(o), setup={"drafts_need_greedy": True})
    scheduler.serving.is_bypassed = is_bypassed
    scheduler.add("greedy", 5, 90)

    def arrive(index):
        if index == 4:
            scheduler.add("sampled", 5, 6).sampling_params.temperature = 0.7

    depths = play(scheduler, asynchronous=asynchronous, before_step=arrive)
    shared = [
        d for d, o in zip(depths, scheduler.outputs, strict=True) if "sampled" in o.num_scheduled_tokens
    ]
    assert shared and not any(shared)
    assert depths[3] == depths[15] == {"greedy": 4}


def test_start_up_refuses_what_cannot_work(start, tmp_path):
    with pytest.raises(InputError, match="specrl train --engine vllm --target target --draft draft"):
        start(policy=length_policy(depth_only=False))
    with pytest.raises(InputError, match="does not exist"):
        start(SPECRL_POLICY=str(tmp_path / "mistyped"))
    with pytest.raises(InputError, match="SPECRL_SLO_TPOT must be"):
        start(SPECRL_SLO_TPOT="50ms")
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


def test_serving_imports_only_what_vllm_already_has():
    code = (
        "import sys; before = set(sys.modules); import specrl.engine.vllm.serving; "
        "print(*{name.partition('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    names = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert {name for name in names.split() if not name.startswith(("_", "cython"))} == {
        "specrl",
        "numpy",
        "safetensors",
        "prometheus_client",
    }


def test_matches_follow_texts_as_they_grow_and_slide(monkeypatch):
    monkeypatch.setattr(matches, "WINDOW", 16)
    rng, finder = np.random.default_rng(0), matches.Matches()
    texts, rows = [rng.integers(3, size=n).tolist() for n in (5, 50)], np.array([3, 1])
    for row in rows:
        finder.start(row)
    for _ in range(30):
        for text in texts:
            fresh = [10 * len(text) + offset for offset in range(rng.integers(1, 4))]
            text += [-len(text), *fresh, 0, *fresh]
        found = finder.lengths(rows, texts, np.array([len(text) for text in texts]), scans=True)
        assert found.tolist() == [text[::-1].index(0) for text in texts]


@pytest.mark.parametrize("vocabulary", [2, 7, 3000])
def test_the_index_finds_the_matches_that_a_scan_finds(vocabulary):
    texts, finder, rows = (
        np.random.default_rng(0).integers(vocabulary, size=(8, 900), dtype=np.int32),
        matches.Matches(),
        np.arange(8),
    )
    for row in rows:
        finder.start(row)
    for length in range(1, 900, 3):
        lengths = np.full(8, length)
        assert (
            finder.lengths(rows, texts.tolist(), lengths, scans=True).tolist()
            == find_matches(texts, rows, lengths)[1].tolist()
        )
