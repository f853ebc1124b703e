import json
import pickle
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

from specrl import InputError, Policy
from specrl.agents.checkpoint import RunFolder
from specrl.engine.core.plan import Plan
from specrl.engine.costs.hardware import on_hardware
from specrl.engine.policy.actions import Actions
from specrl.engine.policy.features import BATCH_FEATURES
from specrl.engine.policy.rules import OFF
from specrl.engine.policy.version1 import FEATURES, feature_rows
from specrl.engine.recording.recordings import RecordingSet
from specrl.engine.storage import open_arrays, save_arrays
from specrl.envs.simulator.drift import Drift
from specrl.envs.simulator.engine import Simulator
from specrl.envs.simulator.machine import Machine, replay_request
from tests.tiny import Scripted

SAMPLES = Path(__file__).parents[1] / "samples" / "v1"
VERSION_2, VERSION_3 = SAMPLES.with_name("v2"), SAMPLES.with_name("v3")
POLICY = SAMPLES / "policy.safetensors"
ROWS = np.random.RandomState(0).randn(200, len(FEATURES)).astype(np.float32)


def test_version_1_files_open_whole():
    policy, recorded = Policy.load(POLICY), RecordingSet.load(SAMPLES)
    expected = json.loads((SAMPLES / "expected.json").read_text())
    rows = np.zeros((20, len(FEATURES)), np.float32)  # by name, so that later features change nothing
    columns = [FEATURES.index(name) for name in policy.controller.feature_names]
    rows[:, columns] = np.random.RandomState(0).randn(20, len(columns))
    assert policy.controller.choose(rows).tolist() == expected["choices"]
    assert on_hardware(recorded, str(SAMPLES / "profile.json")).costs == recorded.costs
    assert len(RecordingSet.load(RunFolder(SAMPLES).held_out).recordings) == 1
    assert [int(r.hits.sum()) for r in recorded.recordings] == expected["hits"]
    assert policy.priors.costs == recorded.costs and policy.summary["twin"]["loads"] == [1, 2, 4]
    assert RunFolder(SAMPLES).load_checkpoint().finished_stages == ["profile", "record"]  # it learns anew


def test_a_version_1_policy_sees_and_decides_what_it_did_in_its_release():
    policy, recorded = Policy.load(POLICY), RecordingSet.load(SAMPLES)
    simulator = Simulator(Machine(policy.priors, 4, policy.max_depth), Drift(1.5, 0.8))
    for recording in recorded.recordings[:3]:
        simulator.submit(replace(replay_request(recording), slo_tpot=recorded.costs.target.seconds[0]))
    simulator.fill()
    columns = [FEATURES.index(name) for name in policy.controller.feature_names]
    for step, released in enumerate(json.loads((SAMPLES / "decisions.json").read_text())):
        rows, turn = feature_rows(seen := simulator.observe()), np.arange(len(seen)) + step
        np.testing.assert_allclose(rows[:, columns], released["features"], atol=1e-4)
        assert policy.controller.choose(rows).tolist() == released["choices"]
        simulator.step(seen, Plan(turn % 4, 1 * (turn % 3 == 0), np.zeros(len(seen))))


def plans_of(policy):
    simulator, plans = Simulator(Machine(policy.priors, 4, 4), Drift(1.5, 0.8)), []
    for index, recording in enumerate(RecordingSet.load(VERSION_2).recordings):
        simulator.submit(replace(replay_request(recording), slo_ttft=2, slo_tpot=0.1 * index + 0.1))
    for _ in range(30):
        record = simulator.advance(policy)
        plans.append(
            [
                record.plan.depths.tolist(),
                record.drafters.tolist(),
                record.used.tolist(),
                record.prefill.tokens,
            ]
        )
    return plans


@pytest.mark.parametrize("kind", ["policy", "table", "slack"])
def test_a_version_2_policy_of_each_kind_decides_what_it_did(kind):
    policy = Policy.load(VERSION_2 / f"{kind}.safetensors")
    # The stored steps of plain decoding read prompts as `off` does.
    controller = Scripted(lambda seen: (OFF if policy.is_plain_at(len(seen)) else policy).decide(seen))
    controller.priors, controller.planner = policy.priors, policy.planner
    assert plans_of(controller) == json.loads((VERSION_2 / "decisions.json").read_text())[kind]


@pytest.mark.parametrize("kind", ["random-network", "random-depth-network"])
def test_networks_that_hang_on_every_feature_decide_what_they_did(kind):
    expected = json.loads((VERSION_2 / "random-decisions.json").read_text())[kind]
    assert len({depth for depths, *_ in expected for depth in depths}) >= 3
    assert plans_of(Policy.load(VERSION_2 / f"{kind}.safetensors")) == expected


def test_a_version_3_network_reads_the_features_that_it_names_and_keeps_its_own_actions():
    """The sample reads fewer features than there are, in another order, and has other budgets and factors."""
    policy = Policy.load(VERSION_3 / "policy.safetensors")
    network = policy.controller
    assert len(network.batch_features) < len(BATCH_FEATURES) and network.actions != Actions(4)
    assert plans_of(policy) == json.loads((VERSION_3 / "decisions.json").read_text())
    assert plans_of(replace(policy, controller=replace(network, actions=Actions(4)))) != plans_of(policy)


def test_a_network_of_prices_keeps_the_features_and_ranges_that_it_names():
    """The sample has fewer features and prices than there are, in another order, and another range."""
    policy = Policy.load(VERSION_3 / "prices.safetensors")
    network, expected = policy.controller, json.loads((VERSION_3 / "prices-decisions.json").read_text())
    assert plans_of(policy) == expected
    turned = replace(network, batch_features=network.batch_features[::-1])
    assert plans_of(replace(policy, controller=turned)) != expected


def test_a_version_3_checkpoint_opens_whole():
    state = RunFolder(VERSION_3).load_checkpoint()
    assert state.finished_stages[-1] == "rehearse" and state.gains["offline"]["episodes"] == 3
    assert state.latest_network.weights["base.output.bias"].any() and state.network_stage == "twin"
    assert [len(candidate["scores"]) for candidate in state.candidates] == [3, 3, 3]


def test_the_order_in_which_a_network_names_its_features_changes_nothing(tmp_path):
    policy = Policy.load(VERSION_2 / "random-network.safetensors")
    network = policy.controller
    weights = network.weights | {"trunk_in.weight": network.weights["trunk_in.weight"][:, ::-1].copy()}
    turned = replace(network, weights=weights, batch_features=network.batch_features[::-1])
    replace(policy, controller=turned).save(tmp_path / "policy")
    assert plans_of(Policy.load(tmp_path / "policy")) == plans_of(policy)


def test_loading_a_policy_imports_only_numpy_and_safetensors():
    script = (
        "import sys; before = set(sys.modules); from specrl import Policy; [*map(Policy.load, sys.argv[1:])];"
        "print(*{name.partition('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    files = [POLICY, *(VERSION_2 / f"{kind}.safetensors" for kind in ("policy", "table", "slack"))]
    names = subprocess.check_output([sys.executable, "-c", script, *files], text=True).split()
    assert {name for name in names if not name.startswith(("_", "cython"))} == {
        "specrl",
        "numpy",
        "safetensors",
    }


def test_version_2_recordings_and_checkpoints_open_whole():
    assert [(len(r), r.max_tokens) for r in RecordingSet.load(VERSION_2).recordings] == [(40, 200)] * 4
    state = RunFolder(VERSION_2).load_checkpoint()
    assert state.finished_stages == ["profile", "record"] and state.twin_decisions  # PPO starts anew
    assert state.rules["planner"]["kind"] == "slack" and "table" in state.rules


def test_a_moved_policy_decides_the_same_in_a_new_process(tmp_path):
    policy = Policy.load(POLICY)
    policy.save(tmp_path / "saved.safetensors")
    moved = shutil.move(tmp_path / "saved.safetensors", tmp_path / "moved")
    np.save(tmp_path / "rows.npy", ROWS)
    script = (
        "import sys, numpy; from specrl import Policy; p = Policy.load(sys.argv[1]);"
        "rows = numpy.load(sys.argv[2]);"
        "print([p.controller.choose(rows).tolist() for _ in range(2)]); assert 'torch' not in sys.modules"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, moved, tmp_path / "rows.npy"])
    assert json.loads(printed) == [policy.controller.choose(ROWS).tolist()] * 2


def test_a_policy_with_nan_cannot_exist():
    old, new = (Policy.load(folder / POLICY.name).controller for folder in (SAMPLES, VERSION_2))
    with pytest.raises(ValueError, match="not finite"):
        replace(old, layers=[(weight * np.nan, bias) for weight, bias in old.layers])
    with pytest.raises(ValueError, match="not finite"):
        replace(new, weights={name: array * np.nan for name, array in new.weights.items()})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 4}, "Upgrade specrl"),
        ({"kind": "recordings"}, "not a specrl policy"),
        ({"features": ["moon_phase"]}, "moon_phase"),
        ({"calibration": {}}, "damaged"),
        ({"costs": {"target": {"tokens": [1, 2], "seconds": [0, 0]}, "draft": None}}, "cost curve"),
        ({"actions": {"max_depth": 3, "floors": [0], "worths": [1]}}, "does not fit"),
    ],
)
def test_a_well_formed_but_wrong_policy_is_refused(tmp_path, change, cause):
    with open_arrays(POLICY, "policy", 1) as (header, arrays):
        save_arrays(tmp_path / "policy", "policy", 1, header | change, arrays)
    with pytest.raises(InputError, match=cause):
        Policy.load(tmp_path / "policy")


def test_foreign_files_are_refused_and_never_unpickled(tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "sprung",)

    (tmp_path / "pickle").write_bytes(pickle.dumps(Trap()))
    save_file({"weight": np.zeros(3)}, tmp_path / "model")
    for name in ("pickle", "model", "missing"):
        with pytest.raises(InputError, match=name):
            Policy.load(tmp_path / name)
    assert not (tmp_path / "sprung").exists()


@settings(max_examples=150, derandomize=True, deadline=None)
@given(data=st.data(), name=st.sampled_from(["policy", "recordings"]), cut=st.booleans())
def test_damage_anywhere_gives_a_clear_error(tmp_path_factory, data, name, cut):
    content = bytearray((SAMPLES / f"{name}.safetensors").read_bytes())
    at = data.draw(st.integers(0, len(content) - 1))
    if cut:
        del content[at:]
    else:
        content[at] ^= data.draw(st.sampled_from([1, 16, 64, 128]))
    path = tmp_path_factory.getbasetemp() / "damaged.safetensors"
    path.write_bytes(content)
    with pytest.raises(InputError, match=r"damaged\.safetensors"):
        (Policy if name == "policy" else RecordingSet).load(path)
