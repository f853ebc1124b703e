"""The commands, with each kind of drafter."""

import json
import shlex
from dataclasses import replace

import numpy as np
import pytest

from specrl import Policy
from specrl.engine.core.sequences import LOOKUP, MAIN
from specrl.engine.costs.hardware import on_hardware
from specrl.engine.recording.recordings import RecordingSet
from specrl.engine.requests import Request, SamplingParams
from specrl.envs.simulator.episode import SimulatedEpisode
from specrl.envs.simulator.machine import Machine, replay_request
from specrl.envs.workload.loads import Load
from tests.cli import specrl
from tests.engine.test_heads import SAMPLES, TARGET, engine_with
from tests.tiny import Scripted
from tests.toy_language import chant, prose


@pytest.mark.parametrize("method", ["dspark", "suffix"])
def test_profile_train_evaluate_and_export(method, tmp_path):
    draft = method if method == "suffix" else SAMPLES / method
    pair = ["--target", TARGET, "--draft", draft, "--max-batch-size", 2, "--max-depth", 4, "--max-tokens", 12]
    profile = specrl("profile", *pair, "--seconds", 0.4, "--json", "--html", tmp_path / "profile.html")
    assert len(profile.lines()[0]["depths"]) == 5, profile.err
    trained = specrl("train", *pair, "--minutes", 0.04, "--out", tmp_path / "run")
    assert trained.code == 0, trained.err
    scored = specrl(
        "eval", "--controller", tmp_path / "run", "--controller", "dspark:4", "--simulate", "--json"
    )
    assert scored.code == 0, scored.err
    fast = {"depth_by_batch_size": {"1": 3}}  # a tiny target gains nothing, and would be exported plain
    replace(Policy.load(tmp_path / "run" / "policy.safetensors"), summary=fast).save(
        tmp_path / "policy.safetensors"
    )
    assert json.loads(shlex.split(specrl("export", tmp_path, "--to", "vllm").out)[-1])["method"] == method
    assert "cannot be exported" in specrl("export", tmp_path, "--to", "transformers").err


def test_a_policy_with_two_drafters_beats_itself_with_either(tmp_path):
    rng, engine = np.random.default_rng(2), engine_with("dspark")
    requests = [Request(make(rng, 12), SamplingParams(40)) for _ in range(16) for make in (prose, chant)]
    recordings = list(engine.record(requests).values())
    recorded = on_hardware(RecordingSet(recordings[:20], engine.costs, engine.describe()), "h100:8b:1b")
    recorded.save(tmp_path / "recordings.safetensors")
    flags = [
        "--simulate",
        "--recordings",
        tmp_path,
        "--max-batch-size",
        4,
        "--decisions",
        2000,
        "--minutes",
        0.1,
    ]
    assert specrl("train", *flags, "--seed", 0, "--out", tmp_path / "run").code == 0
    policy = Policy.load(tmp_path / "run" / "policy.safetensors")

    def speed(only=None):
        def choose(seen):
            plan = policy.decide(seen)
            if only is None:
                return plan
            depths = np.where(plan.drafters == only, plan.depths, 4)  # which its trim or thresholds then cut
            return replace(plan, depths=depths, drafters=0 * plan.drafters + only, max_rounds=None)

        episode = SimulatedEpisode(Machine.of(recorded, 4, 4))
        loads = (Load([replay_request(r) for r in recordings[20:]], size, 480) for size in (1, 4))
        return np.array([episode.play(Scripted(choose), load).tokens_per_second for load in loads])

    assert (speed() > 1.2 * np.maximum(speed(MAIN), speed(LOOKUP))).all()
