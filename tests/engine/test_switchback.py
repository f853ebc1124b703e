"""Comparisons in alternating stretches, and what a server does when its control folder fails."""

import errno
import json
import shutil
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from specrl.engine.control import replica
from specrl.engine.control.comparison import Comparison, Sums, Tally
from specrl.engine.control.fleet import Fleet
from specrl.engine.control.folder import ControlFolder
from specrl.engine.control.logs import Log
from specrl.engine.control.state import Choice, State, Trial
from specrl.engine.policy.auto import auto
from specrl.engine.policy.file import Policy
from specrl.engine.policy.network import NUM_OUTPUTS
from tests.control import server_on, start_trial
from tests.synthetic import machine_and_requests

SAMPLE = Path(__file__).parents[1] / "samples" / "control-v1"


def looks(costs):
    """The interval after each pair."""
    sums = Sums()
    return [(sums := sums + Sums.of(*pair)).ratio_interval() for pair in costs.tolist()]


@pytest.mark.parametrize("ratio", [1.0, 1.3])
def test_an_interval_that_is_looked_at_after_every_pair_rarely_misses(ratio):
    rng, misses, naive_misses = np.random.default_rng(0), 0, 0
    for _ in range(60):
        load = np.exp(np.cumsum(rng.normal(0, 0.03, 160))).reshape(-1, 2)  # it drifts within a pair too
        costs = rng.permuted(load * rng.lognormal(0, 0.1, load.shape), axis=1) * [ratio, 1]
        misses += any(each and not each[0] <= ratio <= each[1] for each in looks(costs))
        differences = costs[:, 0] - ratio * costs[:, 1]
        naive_misses += (abs(differences.cumsum()) > 1.96 * np.sqrt((differences**2).cumsum())).any()
    assert misses <= 3 < naive_misses


def test_an_interval_narrows_around_the_ratio_of_the_totals():
    costs = np.random.default_rng(0).lognormal(0, 0.1, (400, 2)) * [2, 1]
    intervals = looks(costs)
    assert intervals[5] is None
    (low, high), early = intervals[-1], intervals[40]
    assert early[0] < low < costs[:, 0].sum() / costs[:, 1].sum() < high < early[1] and high / low < 1.06


@pytest.mark.parametrize(
    ("speedup", "share_gain", "verdict"),
    [
        (1.2, None, "wins"),
        (0.8, None, "loses"),
        (1.0, None, "ties"),
        (0.8, 0.1, "wins"),
        (1.2, -0.1, "loses"),
        (1.2, 0.0, "wins"),
        (0.8, 0.0, "loses"),
    ],
)
def test_targets_decide_before_speed(speedup, share_gain, verdict):
    tally = Tally()
    for first, second in np.random.default_rng(0).normal(1, 0.01, (200, 2)).tolist():
        shares = Sums() if share_gain is None else Sums.of(0.8 * first + share_gain, 0.8 * second)
        tally += Tally(Sums.of(speedup * first, second), shares)
    assert Comparison("old", "new", tally).verdict == verdict


def test_the_measured_speedup_is_that_of_whole_runs(tmp_path):
    def rate(name):
        (server := server_on(tmp_path / name, own=name)).serve(3000)
        return server.tokens / server.busy_seconds

    server = server_on(tmp_path)
    fleet, state = start_trial(tmp_path, server, "compare", "fixed:3")
    for _ in range(30):
        server.serve(100)
    comparison, truth = fleet.comparison(state), rate("fixed:3") / rate("off")
    assert comparison.verdict == "wins" and comparison.speedup == pytest.approx(truth, rel=0.05)
    assert comparison.speedup_interval[0] < truth < comparison.speedup_interval[1]
    sample = server.registry.get_sample_value
    labels = {"role": "candidate", "bound": "estimate"}
    assert sample("specrl_measured_speedup", labels) == pytest.approx(comparison.speedup)
    assert sample("specrl_controller_info", {"role": "compare", "controller": "fixed:3"}) == 1


def test_every_server_stops_a_candidate_that_loses_and_the_sums_of_all_count(tmp_path):
    servers = [server_on(tmp_path, 16, seed=seed) for seed in range(2)]
    fleet, state = start_trial(tmp_path, servers[0], "compare", "fixed:8", stretch_seconds=5)
    for _ in range(60):
        for server in servers:
            server.serve(20)
    counts, comparison = (
        [beat.tally.costs.count for beat in fleet.folder.read_heartbeats()],
        fleet.comparison(state),
    )
    assert (
        comparison.verdict == "loses" and comparison.tally.costs.count == sum(counts) < 30 and min(counts) > 4
    )
    for server in servers:
        assert server.switchback.arm.name == "off" and not server.switchback.orders.trial
        assert server.registry.get_sample_value("specrl_candidate_stopped") == 1


def test_a_slow_candidate_is_measured_as_it_is_and_guarded_once_promoted(tmp_path):
    server = server_on(tmp_path, 16)
    fleet, _ = start_trial(tmp_path, server, "compare", "fixed:8", stretch_seconds=100)
    for _ in range(4):
        server.serve(200)
    assert not server.switchback.orders.candidate.guard.fallbacks
    fleet.change(lambda state: replace(state, baseline=state.trial.candidate, trial=None))
    for _ in range(4):
        server.serve(200)
    assert server.switchback.baseline.guard.fallbacks["slow"]


def test_a_candidate_that_raises_is_stopped_at_once(tmp_path):
    server = server_on(tmp_path)
    fleet, state = start_trial(tmp_path, server, "compare", "auto")
    server.serve(0)
    server.switchback.orders.candidate.guard.controller = None
    server.serve(40)
    assert fleet.comparison(state).verdict == "loses" and not server.switchback.orders.trial


def test_a_comparison_gives_the_shares_of_targets_met(tmp_path):
    texts = [replace(text, slo_tpot=0.07) for text in machine_and_requests()[1]]  # which needs drafts
    server = server_on(tmp_path, texts=texts)
    fleet, state = start_trial(tmp_path, server, "compare", "fixed:3")
    for _ in range(40):
        server.serve(100)
    comparison = fleet.comparison(state)
    assert comparison.shares_met[0] < 0.05 and 0.35 < comparison.shares_met[1] < 0.8
    assert comparison.share_gain_interval[0] > 0 and comparison.verdict == "wins"


def test_the_candidate_gets_its_share(tmp_path):
    server, names = server_on(tmp_path), []
    start_trial(tmp_path, server, "compare", "fixed:0", share=0.1)
    advance = server.engine.advance
    server.engine.advance = lambda switchback: names.append(switchback.arm.name) or advance(switchback)
    server.serve(0), server.serve(600)
    assert names.count("fixed:0") / len(names) == pytest.approx(0.1, abs=0.02)


def test_a_shadow_decides_nothing(tmp_path):
    server, alone = server_on(tmp_path), server_on(tmp_path / "alone")
    fleet, _ = start_trial(tmp_path, server, "shadow", "fixed:3")
    for _ in range(5):
        server.serve(2), alone.serve(2)
    (shadowed,) = (beat.shadowed for beat in fleet.servers())
    assert shadowed.steps == shadowed.differing > 10 and shadowed.candidate_depth == 3 * shadowed.sequences
    assert (server.tokens, server.busy_seconds) == (alone.tokens, alone.busy_seconds)


def rewritten(**changes):
    def rewrite(folder):
        folder.state_file.write_text(json.dumps(json.loads(folder.state_file.read_text()) | changes))

    return rewrite


def naming(name, digest=None):
    return rewritten(baseline={"name": name, "digest": digest, "proof": None}, revision="new")


FAULTS = {
    "removed": lambda folder: shutil.rmtree(folder.path),
    "now a file": lambda folder: (shutil.rmtree(folder.path), folder.path.write_text("")),
    "half written": lambda folder: folder.state_file.write_bytes(folder.state_file.read_bytes()[:40]),
    "not an object": lambda folder: folder.state_file.write_text("[]"),
    "newer": rewritten(version=99),
    "a function": naming("os:abort"),
    "an unknown rule": naming("fastest"),
    "too deep": naming("fixed:16"),
    "vLLM's own": naming("engine"),
    "a missing policy": naming("policy", 64 * "a"),
    "a path for a hash": naming("policy", "../../policy"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_folder_changes_nothing_and_is_reported(tmp_path, fault, caplog, monkeypatch):
    monkeypatch.setattr(replica.logging.getLogger("specrl"), "propagate", True)
    server, folder = server_on(tmp_path / "control"), ControlFolder(tmp_path / "control")
    Fleet(folder.path).change(lambda state: state.with_baseline(Choice("fixed:2")))
    server.serve(2)
    FAULTS[fault](folder)
    for _ in range(3):
        tokens = server.tokens
        server.serve(2)
        assert server.tokens > tokens and server.switchback.arm.name == "fixed:2"
    problems = server.registry.get_sample_value("specrl_control_problems")
    assert 1 <= problems == caplog.text.count("Serving goes on as it is")


def test_a_change_after_the_folder_was_removed_keeps_the_servers_baseline(tmp_path):
    server = server_on(folder := tmp_path / "control")
    fleet = Fleet(folder, server.clock)
    stored = fleet.folder.store(Policy(auto(), server.engine.priors), "mine")
    fleet.change(lambda state: state.with_baseline(stored))
    server.serve(2)
    shutil.rmtree(folder)
    server.serve(2)
    start_trial(folder, server, "shadow", "off")
    server.serve(2)
    assert server.switchback.arm.name == str(stored) and not fleet.servers()[0].problems


def test_a_folder_that_hangs_holds_up_no_step(tmp_path, monkeypatch):
    server, is_reading, is_back = server_on(tmp_path), threading.Event(), threading.Event()
    start_trial(tmp_path, server, "compare", "fixed:2", stretch_seconds=2)
    server.serve(1)
    monkeypatch.setattr(ControlFolder, "read_state", lambda _: is_reading.set() or (is_back.wait() and None))
    server.replica.start()
    is_reading.wait()
    monkeypatch.setattr(server.replica, "sync", list)
    server.serve(60)
    assert len(server.switchback.pairs) > 5
    is_back.set()
    server.replica.close()


def exploring(folder, server):
    fleet = Fleet(folder, server.clock)
    candidate = fleet.folder.store(Policy(auto(), server.engine.priors), "learner")
    trial = Trial("explore", candidate, 1.0, noise=((0.2,) * NUM_OUTPUTS,) * 2, trainer="a trainer")
    fleet.change(lambda state: replace(state, trial=trial))
    return fleet


def logged_pairs(fleet):
    return sum(len(Log.load(path).costs) // 2 for path in fleet.folder.logs.glob("*.safetensors"))


def test_logs_hold_opposite_noise_and_its_probability(tmp_path):
    fleet = exploring(tmp_path, server := server_on(tmp_path))
    server.serve(0), server.serve(30)
    (log,) = map(Log.load, fleet.folder.logs.iterdir())
    assert (
        log.policy == fleet.state().trial.candidate.digest and (log.offsets[::2] == -log.offsets[1::2]).all()
    )
    densities = np.exp(-0.5 * (log.offsets / 0.2) ** 2) / (0.2 * np.sqrt(2 * np.pi))
    assert log.log_probabilities == pytest.approx(np.log(densities).sum(1), abs=1e-3)
    assert set(log.stretches.tolist()) == set(range(len(log.costs))) and log.tokens.min() >= 1


def test_a_full_disk_pauses_exploring_and_loses_no_pair(tmp_path, monkeypatch):
    fleet = exploring(tmp_path, server := server_on(tmp_path))
    server.serve(0), server.serve(20)
    written, ended = logged_pairs(fleet), []

    def full(_):
        ended.append(len(server.replica._unlogged))
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", full)
        server.serve(20), server.serve(6)
        assert not server.switchback.orders.trial and logged_pairs(fleet) == written > 0
    server.serve(6)
    assert logged_pairs(fleet) >= written + ended[0] > written
    server.serve(1)
    assert server.switchback.orders.trial and not list(tmp_path.rglob("*.partial"))


def test_logs_are_capped_and_none_is_deleted(tmp_path, monkeypatch):
    monkeypatch.setattr(replica, "MOST_LOG_BYTES", 1000)
    fleet = exploring(tmp_path, server := server_on(tmp_path))
    for _ in range(5):
        server.serve(20)
    assert len(list(fleet.folder.logs.iterdir())) == 1 and not server.switchback.orders.trial
    assert "is full" in fleet.servers()[0].problems[0]


def test_exploring_ends_when_its_trainer_has_gone_and_goes_on_when_it_is_back(tmp_path):
    fleet = exploring(tmp_path, server := server_on(tmp_path))
    server.serve(0), server.serve(replica.LEASE_SECONDS + 1)
    assert not server.switchback.orders.trial
    fleet.change(lambda state: state)
    server.serve(1)
    assert server.switchback.orders.trial


def test_a_rollback_undoes_one_change_at_a_time():
    first, second = Choice("off"), Choice("auto")
    state = State().with_baseline(first).with_baseline(second).with_baseline(second)
    assert replace(state, trial=Trial("compare", first)).rolled_back() == state
    assert (
        replace(state, trial=Trial("explore", first, follows_promotion=True)).rolled_back().baseline == first
    )
    assert state.rolled_back().rolled_back() == State()


def test_a_version_1_folder_opens_whole():
    folder = ControlFolder(SAMPLE)
    state, (beat,), (log,) = (
        folder.read_state(),
        folder.read_heartbeats(),
        map(Log.load, folder.logs.iterdir()),
    )
    assert (state.baseline.name, state.earlier, state.trial.mode) == ("fixed:3", (None,), "explore")
    assert state.baseline.proof == state.last_comparison and state.last_comparison.verdict == "wins"
    assert (beat.controller, beat.description.max_batch_size, beat.trial) == ("fixed:3", 16, state.trial.id)
    assert log.policy == state.trial.candidate.digest and len(log.features) == len(log.seconds) > 0
    assert folder.load(log.policy).controller.to_json()["features"]["batch"] == log.feature_names


def test_an_arm_that_starves_prompts_is_charged_with_their_misses(tmp_path):
    """They end only in the baseline's stretches, or in the steps that are left out."""
    texts = [replace(text, slo_ttft=2) for text in machine_and_requests()[1]]
    server = server_on(tmp_path, lambda _: 0.2, texts=texts)
    fleet, state = start_trial(tmp_path, server, "compare", "chunked:1:0")
    for _ in range(20):
        server.serve(100)
    baseline, candidate = fleet.comparison(state).shares_met
    assert candidate < 0.1 and baseline > 0.3
