"""`specrl rollout`, and `specrl train --attach`."""

import json
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from specrl.agents.attach import AttachedTraining, TakenOverError
from specrl.agents.checkpoint import Checkpoint, RunFolder
from specrl.cli import rollout as rollout_command
from specrl.engine.control import replica
from specrl.engine.control.fleet import Fleet
from specrl.engine.control.state import Choice, State
from specrl.engine.core.observation import EngineTraits
from specrl.engine.errors import InputError
from specrl.engine.policy.auto import auto
from specrl.engine.policy.file import Policy
from specrl.engine.policy.rules import OFF
from specrl.envs.simulator.drift import Drift
from tests.cli import specrl
from tests.control import in_the_background, server_on, start_trial
from tests.serving import ALLOW_COMPLETIONS, serving, wait_for
from tests.tiny import open_tiny

pytestmark = ALLOW_COMPLETIONS


def rollout(*words):
    result = specrl("rollout", *words)
    assert result.code == 0, result.err
    return result


def status(folder):
    return json.loads(rollout("status", folder, "--json").out)


def controllers(folder):
    return [server["controller"] for server in status(folder)["servers"]]


def test_a_candidate_is_shadowed_compared_promoted_and_rolled_back(tmp_path):
    with in_the_background(tmp_path, 2) as servers:
        assert controllers(tmp_path) == ["off"] * 2 and status(tmp_path)["speedup"] is None
        rollout("shadow", tmp_path, "fixed:3")
        wait_for(lambda: "Its mean depth is 3.00, against 0.00" in rollout("status", tmp_path).out)
        rollout("compare", tmp_path)
        wait_for(lambda: status(tmp_path)["verdict"] == "wins")
        assert "fixed:3 against off: wins" in rollout("promote", tmp_path).out
        shown = status(tmp_path)
        assert (shown["baseline"], shown["candidate"], controllers(tmp_path)) == (
            "fixed:3",
            None,
            ["fixed:3"] * 2,
        )
        assert 1 < shown["speedup_interval"][0] < shown["speedup"] < shown["speedup_interval"][1]
        labels = {"role": "baseline", "bound": "estimate"}
        wait_for(
            lambda: (
                servers[0].registry.get_sample_value("specrl_measured_speedup", labels) == shown["speedup"]
            )
        )
        rollout("rollback", tmp_path)
        assert controllers(tmp_path) == ["off"] * 2 and status(tmp_path)["baseline"] is None


def test_a_policy_is_kept_by_its_hash_so_that_a_rollback_needs_no_file(tmp_path):
    with in_the_background(folder := tmp_path / "control") as (server,):
        Policy(auto(), server.engine.priors).save(path := tmp_path / "policy.safetensors")
        rollout("set", folder, path)
        (name,) = controllers(folder)
        path.unlink()
        rollout("set", folder, "planner")
        rollout("rollback", folder)
        assert controllers(folder) == [name] and name.startswith(f"{path}@")


def test_a_rule_that_leaves_a_value_out_is_tuned_for_the_server(tmp_path):
    with in_the_background(tmp_path) as (server,):
        rollout("set", tmp_path, "table")
        rule = server.switchback.baseline.guard.controller.controller
    assert rule.setting(1).depth > rule.setting(16).depth == 0


def test_a_loser_is_not_promoted(tmp_path):
    with in_the_background(tmp_path, load=16):
        rollout("compare", tmp_path, "fixed:8")
        wait_for(lambda: status(tmp_path)["verdict"] == "loses")
        result = specrl("rollout", "promote", tmp_path)
        assert result.code == 2 and "rollout set" in result.err and controllers(tmp_path) == ["off"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["set", "mine.code:f"], "no code"),
        (["set", "engine"], "vLLM's own behaviour"),
        (["set", "fixed:12"], "from 0 to 8"),
        (["set", "oracle"], "only in the simulator"),
        (["set", "confidence:0.5:4"], "needs logits"),
        (["set", "missing.safetensors"], "no policy file"),
        (["set", "auto", "--recordings", "traffic"], "needs none"),
        (["compare"], "Name a controller"),
        (["compare", "auto", "--share", "0.9"], "at most 0.5"),
        (["compare", "auto", "--stretch-seconds", "nan"], "above 0"),
        (["promote"], "no candidate"),
        (["rollback"], "no change"),
    ],
)
def test_what_cannot_work_is_refused_and_changes_nothing(tmp_path, words, cause):
    server_on(tmp_path, machine=lambda machine: replace(machine, traits=EngineTraits(False, True)))
    result = specrl("rollout", words[0], tmp_path, *words[1:])
    assert result.code == 2 and cause in result.err and not (tmp_path / "state.json").exists()


def test_a_mistyped_folder_is_refused_but_a_baseline_can_be_set_before_any_server(tmp_path):
    assert "no control folder" in specrl("rollout", "status", tmp_path / "typo").err
    assert "none is running" in rollout("set", tmp_path / "new", "fixed:2").out
    assert server_on(tmp_path / "new").switchback.arm.name == "fixed:2"


def test_set_replaces_a_damaged_state_but_not_a_newer_one(tmp_path):
    (tmp_path / "state.json").write_text('{"version": 1, "base')
    assert "rollout set" in specrl("rollout", "status", tmp_path).err
    rollout("set", tmp_path, "auto")
    assert status(tmp_path)["baseline"] == "auto" and (tmp_path / "state-damaged.json").exists()
    (tmp_path / "state.json").write_text('{"version": 2}')
    assert "Upgrade specrl" in specrl("rollout", "set", tmp_path, "off").err


def test_a_server_that_does_not_follow_fails_the_command(tmp_path, monkeypatch):
    monkeypatch.setattr(rollout_command, "WAIT_SECONDS", 0)
    server_on(tmp_path)
    result = specrl("rollout", "set", tmp_path, "auto")
    assert result.code == 1 and "does not follow the last change" in result.out


def test_two_servers_under_load_change_controllers_and_no_text(tiny_target, tiny_draft, tmp_path):
    with ExitStack() as stack:
        engines = [open_tiny(tiny_target, tiny_draft, max_batch_size=4) for _ in range(2)]
        servers = [
            stack.enter_context(serving(e, OFF, control=tmp_path, controller_name="off")) for e in engines
        ]
        is_over, asked = threading.Event(), {"max_tokens": 40, "temperature": 0.8, "seed": 1}
        wanted = servers[0].complete(**asked).choices[0].text

        def keep_asking(server):
            texts = set()
            while not is_over.is_set():
                texts.add(server.complete(**asked).choices[0].text)
            return texts

        pool = stack.enter_context(ThreadPoolExecutor(4))
        stack.callback(is_over.set)
        asking = [pool.submit(keep_asking, server) for server in servers * 2]
        rollout("set", tmp_path, "fixed:3")
        wait_for(lambda: all(3 in server.depths() for server in servers))
        rollout("compare", tmp_path, "fixed:5", "--stretch-seconds", 0.01)
        wait_for(lambda: status(tmp_path)["pairs"] > 2)
        rollout("rollback", tmp_path), rollout("rollback", tmp_path)
        assert controllers(tmp_path) == ["off"] * 2
        for server in servers:
            wait_for(lambda: server.metric("controller_info", role="baseline", controller="off"))  # noqa: B023
            drafted = server.metric("draft_tokens_total", position="1")
            server.complete(**asked)
            assert server.metric("draft_tokens_total", position="1") <= drafted + 4
        is_over.set()
        assert [each.result() for each in asking] == [{wanted}] * 4
    assert controllers(tmp_path) == []


def attached(tmp_path, server, minutes, state=None):
    run = RunFolder(tmp_path / "run")
    fleet, state = (
        Fleet(tmp_path / "control", server.clock),
        state or Checkpoint({"minutes": minutes, "seed": 0}),
    )
    (training := AttachedTraining(fleet, run, state, server.clock)).start()
    return training, fleet, run, state


def test_attached_training_learns_a_hidden_cost_and_a_comparison_promotes_it(tmp_path):
    """Ragged steps take half as long again, of which the planner knows nothing."""
    settings = {"load": 4, "own": "planner", "drift": Drift(ragged=0.5, jitter=0.03)}
    server, untrained = server_on(tmp_path / "control", **settings), server_on(tmp_path / "other", **settings)
    training, fleet, run, _ = attached(tmp_path, server, 200)
    while training.poll():
        server.serve(20)
    wins = [comparison for comparison in training.comparisons if comparison.verdict == "wins"]
    assert fleet.state().baseline.proof == wins[-1] and len(fleet.state().earlier) == len(wins)
    assert fleet.state().rolled_back().baseline == fleet.state().earlier[-1]
    training.stop()
    assert fleet.state().trial is None and len(list(fleet.folder.policies.iterdir())) == len(wins)
    server.serve(1)
    server.tokens = server.busy_seconds = 0
    charged = EngineTraits(ragged_charge=0.5)
    told = server_on(tmp_path / "told", 4, "planner", lambda machine: replace(machine, traits=charged))
    for each in (server, untrained, told):
        each.serve(600)
    assert server.tokens - untrained.tokens > 0.8 * (told.tokens - untrained.tokens) > 0.02 * told.tokens
    (board := EventAccumulator(str(run.tensorboard))).Reload()
    assert {"live/reward", "comparison/speedup", "train/policy_gradient_loss"} <= set(board.Tags()["scalars"])


def test_a_killed_trainer_goes_on_with_every_log_and_passes_over_a_damaged_one(tmp_path):
    server = server_on(tmp_path / "control", own="auto")
    training, fleet, run, state = attached(tmp_path, server, 600)
    while state.live_updates < 1 or len(training._pairs) < 3:
        server.serve(10), training.poll()
    pairs, trial = len(training._pairs), fleet.state().trial
    server.serve(60)  # it is gone, without `stop`
    left = {path.name for path in fleet.folder.logs.iterdir()}
    (fleet.folder.logs / "half.safetensors").write_bytes(next(fleet.folder.logs.iterdir()).read_bytes()[:200])
    resumed, *_, state = attached(tmp_path, server, 600, run.load_checkpoint())
    resumed.poll()
    assert fleet.state().trial == trial and state.live_updates == 1 and len(resumed._pairs) > pairs
    assert left | {"half.safetensors"} <= {path.name for path in run.logs.rglob("*")}


@pytest.mark.parametrize("is_removed", [False, True])
def test_a_trainer_gives_way_to_a_rollback_or_a_lost_folder(tmp_path, is_removed):
    server = server_on(tmp_path / "control", own="auto")
    training, fleet, run, _ = attached(tmp_path, server, 60)
    shutil.rmtree(fleet.folder.path) if is_removed else fleet.change(State.rolled_back)
    with pytest.raises(TakenOverError):
        training.poll()
    training.stop()
    assert fleet.state().trial is None and run.load_checkpoint().network


def test_a_trainer_and_an_operator_do_not_try_candidates_at_once(tmp_path, monkeypatch):
    server = server_on(folder := tmp_path / "control", own="auto")
    fleet, _ = start_trial(folder, server, "compare", "off")
    result = specrl("train", "--attach", folder, "--out", tmp_path / "refused")
    assert "`specrl rollout` is trying off" in result.err and not (tmp_path / "refused").exists()
    fleet.change(lambda state: state.with_baseline(Choice("auto")))
    attached(tmp_path, server, 60)
    assert "Stop it first" in specrl("rollout", "compare", folder, "off").err
    monkeypatch.setattr("specrl.engine.control.fleet.LEASE_SECONDS", -1)
    assert "its trainer has gone" in rollout("status", folder).out


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--target", "big"], "Leave out --target"),
        (["--simulate"], "Leave out --simulate"),
        ([], "No server"),
    ],
)
def test_attach_refuses_what_it_would_ignore(tmp_path, flags, cause):
    result = specrl("train", "--attach", tmp_path, "--out", tmp_path / "run", *flags)
    assert result.code == 2 and cause in result.err and not (tmp_path / "run").exists()


def test_the_command_is_killed_and_resumed_to_a_verdict_with_no_model(tmp_path, monkeypatch):
    monkeypatch.setattr(replica, "LOG_SECONDS", 0.1)
    folder, run = tmp_path / "control", RunFolder(tmp_path / "run")
    with in_the_background(folder):
        words = ["train", "--attach", folder, "--out", run.path, "--minutes", "10"]
        with subprocess.Popen([sys.executable, "-m", "specrl", *words]) as trainer:
            try:
                wait_for(lambda: run.checkpoint.exists() and run.load_checkpoint().live_updates, 120)
            finally:
                trainer.kill()
        minutes = run.load_checkpoint().spent_seconds / 60 + 0.05
        result = specrl("train", "--resume", "--out", run.path, "--minutes", minutes)
        assert result.code == 0 and "against off: wins" in result.out and "Verdict: promoted" in result.out
        wait_for(lambda: controllers(folder) == [status(folder)["baseline"]])
    assert Policy.load(run.policy).about["target"] == "target" and status(folder)["candidate"] is None


def test_an_interrupted_trainer_keeps_its_pairs_and_passes_over_a_half_copied_log(tmp_path):
    server = server_on(tmp_path / "control", own="auto")
    training, _, run, _ = attached(tmp_path, server, 600)
    while len(training._pairs) < 3:
        server.serve(10), training.poll()
    training.stop()
    (training._logs / ".log.safetensors.1.partial").write_text("half")
    resumed, *_ = attached(tmp_path, server, 600, run.load_checkpoint())
    assert len(resumed._pairs) == len(training._pairs)


def test_a_promotion_that_was_rolled_back_is_not_undone_twice(tmp_path):
    server = server_on(tmp_path / "control")
    (fleet := Fleet(tmp_path / "control", server.clock)).change(lambda s: s.with_baseline(Choice("fixed:0")))
    training, _, run, _ = attached(tmp_path, server, 600)
    while not training.comparisons:
        server.serve(10), training.poll()
    assert training.is_promoted(fleet.state()) and fleet.change(State.rolled_back).baseline.name == "fixed:0"
    attached(tmp_path, server, 600, run.load_checkpoint())
    assert fleet.change(State.rolled_back).baseline.name == "fixed:0"


def test_a_candidate_that_no_server_can_load_stops_the_trainer(tmp_path):
    server = server_on(tmp_path / "control", own="auto")
    training, fleet, *_ = attached(tmp_path, server, 600)
    next(fleet.folder.policies.iterdir()).write_text("damaged")
    server.serve(2)
    with pytest.raises(InputError, match="No server can take part"):
        training.poll()
