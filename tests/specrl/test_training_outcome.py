"""What `specrl train` exports, and what it says of that."""

import json
import sys

import numpy as np
import pytest

from specrl import Policy
from specrl.agents.checkpoint import Checkpoint, RunFolder
from specrl.agents.gains import Gain
from specrl.agents.run import Recipe, TrainingRun
from specrl.agents.selection import Selection
from specrl.engine.core.observation import Priors
from specrl.engine.policy.auto import auto
from specrl.engine.policy.network import Network
from specrl.engine.policy.rules import OFF
from tests.cli import specrl
from tests.synthetic import KNEE

REWARDS = """
def waiting(info):
    return -sum(info["ttft"])

def broken(info):
    return info["latency"]

def silent(info):
    pass
"""


@pytest.fixture
def flags(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    (tmp_path / "my_rewards.py").write_text(REWARDS)
    times = np.random.default_rng(0).exponential(1, 150).cumsum()
    (tmp_path / "trace.csv").write_text(
        "time_s,prompt_tokens,output_tokens\n" + "".join(f"{t},2000,28\n" for t in times)
    )
    hardware = ("--hardware", "h100:8b:0.5b", "--max-batch-size", 4, "--max-depth", 2)
    return "train", "--simulate", *hardware, "--minutes", 0.1, "--seed", 0, "--out", "run"


def test_an_interval_is_students():
    gain = Gain.of([1.0, 2.0, 3.0], [0.0, 0.0, 0.0])
    assert (
        gain == pytest.approx((2, 2 - 4.3027 / 3**0.5, 2 + 4.3027 / 3**0.5, 3), abs=1e-4)
        and not gain.is_clear
    )


@pytest.mark.parametrize(
    ("low", "doubts", "is_kept"), [(0.01, (), True), (-0.01, (), False), (0.01, ("few",), False)]
)
def test_only_a_clear_gain_replaces_the_policy(tmp_path, low, doubts, is_kept):
    selection = Selection(TrainingRun(Recipe(), RunFolder(tmp_path), Checkpoint({}), print), doubts)
    selection.offer("first", Policy(OFF, Priors(KNEE)), None)
    selection.offer("second", Policy(auto(), Priors(KNEE)), Gain(0.2, low, 0.4, 5))
    assert isinstance(selection.held.controller, Network) == is_kept


def test_a_users_reward_is_learned_and_the_outcome_comes_first(flags, tmp_path):
    result = specrl(
        *flags,
        "--arrivals",
        "trace.csv",
        "--rate",
        6,
        "--reward",
        "my_rewards:waiting",
        "--decisions",
        60_000,
    )
    assert result.code == 0, result.err
    exported, advice, tuning, offline, live = result.out.splitlines()[:5]
    assert exported.startswith("Exported: a network") and advice == "Deploy it for my_rewards:waiting."
    assert tuning.startswith("Tuning: ") and "return over" in offline and "95% interval" in offline
    assert live == "Live PPO did not run: --simulate loads no model."
    page = (tmp_path / "run" / "report.html").read_text()
    assert page.index("Exported: ") < page.index("Offline PPO: ") < page.index("Replayed (simulated)")
    policy = Policy.load(tmp_path / "run" / "policy.safetensors")
    scores = {
        each["label"]: each["score"]
        for each in json.loads((tmp_path / "run/summary.json").read_text())["candidates"]
    }
    assert scores[policy.summary["chosen"]] > scores["auto"]
    assert policy.objective == "throughput"  # so it acts on requests that have no targets


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (("--reward", "my_rewards:broken"), "KeyError('latency')"),
        (("--reward", "my_rewards:silent"), "returned None"),
        (("--reward", "my_rewards:absent"), "has no function absent"),
        (("--reward", "my_rewards:waiting", "--objective", "makespan"), "Leave one out"),
        (("--reward", "my_rewards:waiting", "--slo-ttft", 1), "--arrivals"),
        (("--arrivals", "trace.csv", "--rate", 2), "--rate goes with --reward"),
        (("--arrivals", "trace.csv", "--reward", "my_rewards:waiting", "--rate", 0), "above 0"),
    ],
)
def test_a_bad_reward_or_rate_is_refused(flags, more, cause):
    result = specrl(*flags, *more)
    assert result.code == 2 and cause in result.err and "Traceback" not in result.err
