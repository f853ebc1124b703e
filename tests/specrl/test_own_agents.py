"""Users' own agents: as controllers, as policy files, as functions by name, and cloning a baseline."""

import gc
import json
import logging
import pickle
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import gymnasium
import numpy as np
import onnx
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import FilterObservation, FlattenObservation, TransformAction, TransformObservation
from sb3_contrib import RecurrentPPO
from stable_baselines3 import A2C, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import CombinedExtractor
from stable_baselines3.common.vec_env import (
    SubprocVecEnv,
    VecExtractDictObs,
    VecFrameStack,
    VecNormalize,
    VecTransposeImage,
)

from specrl import LLM, InputError, Policy, SamplingParams, baseline, evaluate, save_policy
from specrl.engine.core.settings import Constants
from specrl.engine.policy.actions import BATCH_PARTS, Actions
from specrl.engine.policy.agent import Agent, Stateful, _warn_of_larger_batch
from specrl.engine.policy.graph import Graph
from specrl.engine.policy.network import Network
from specrl.engine.policy.rules import Rule
from specrl.engine.storage import open_arrays, save_arrays
from specrl.engine.vllm.environment import Environment
from specrl.engine.vllm.serving import Serving
from specrl.envs.simulator.engine import Simulator
from specrl.envs.workload.loads import Load
from specrl.evaluation.runs import Runner, take_turns
from tests.cli import specrl
from tests.serving import serving
from tests.synthetic import easy_and_hard, machine_and_requests
from tests.vllm_fakes import FakeScheduler, fake_setup, play

TWIN = "specrl.envs:specrl/Twin-v1"
SAMPLES = Path(__file__).parents[1] / "samples" / "v3"
SETTINGS = {"recordings": easy_and_hard(), "max_batch_size": 4, "max_depth": 4, "max_steps": 20}
GOODPUT = {"arrivals": "poisson", "rate": 1.0, "slo_ttft": 1.0, "slo_tpot": [0.07, 0.3], "max_steps": 60}


def twin(**options):
    return gymnasium.make(TWIN, **SETTINGS | options)


def vector(wrapper=None, **options):
    return make_vec_env(TWIN, seed=0, env_kwargs=SETTINGS | options, wrapper_class=wrapper)


def trained(algorithm, env, **policy_kwargs):
    """Small, and with weights large enough that its actions hang on all that it is given."""
    kind = "MultiInput" if isinstance(env.observation_space, spaces.Dict) else "Mlp"
    policy_kwargs, policy = {"net_arch": [8]} | policy_kwargs, f"{kind}Policy"
    options = {"buffer_size": 64} if algorithm in (SAC, TD3) else {"n_steps": 32}
    if algorithm in (PPO, RecurrentPPO):
        options |= {"batch_size": 32, "n_epochs": 1}
    if algorithm is RecurrentPPO:
        policy, policy_kwargs["lstm_hidden_size"] = f"{kind}LstmPolicy", 8
    model = algorithm(policy, env, policy_kwargs=policy_kwargs, seed=0, **options).learn(32)
    for weights in model.policy.parameters():
        torch.nn.init.normal_(weights, std=weights.shape[-1] ** -0.5)
    return model


def actions_under_wrappers(model, seed):
    """What stable-baselines3 itself does in an episode."""
    env, state, is_over, actions = model.env, None, False, []
    if normaliser := model.get_vec_normalize_env():
        normaliser.training = False
    env.seed(seed)
    observation = env.reset()
    while not is_over:
        action, state = model.predict(observation, state, deterministic=True)
        observation, _, (is_over,), _ = env.step(action)
        actions.append(action[0])
    return np.array(actions)


def episode(env, act, seed=0):
    """Its actions, and each step's depths."""
    observation, is_over, actions, depths = env.reset(seed=seed)[0], False, [], []
    while not is_over:
        actions.append(act(observation))
        observation, _, terminated, truncated, info = env.step(actions[-1])
        depths.append(info["depths"].tolist())
        is_over = terminated or truncated
    return np.array(actions), depths


def without_mask(env):
    return FilterObservation(env, ["sequences", "batch"])


CASES = {
    "PPO, normalised then stacked": (PPO, "choices", None, lambda env: VecFrameStack(VecNormalize(env), 3)),
    "A2C, stacked then normalised": (
        A2C,
        "prices",
        FlattenObservation,
        lambda env: VecNormalize(VecFrameStack(env, 2), clip_obs=1.5),
    ),
    "recurrent, some keys": (
        RecurrentPPO,
        "choices",
        without_mask,
        lambda env: VecFrameStack(VecNormalize(env, norm_obs_keys=["batch"]), 2),
    ),
    "recurrent, one key": (RecurrentPPO, "prices", None, lambda env: VecExtractDictObs(env, "sequences")),
    "SAC": (SAC, "prices", None, VecNormalize),
    "TD3, rewards normalised": (
        TD3,
        "prices",
        lambda env: FlattenObservation(without_mask(env)),
        lambda env: VecNormalize(env, norm_obs=False),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_model_and_its_policy_file_act_as_under_the_wrappers_of_training(case, tmp_path):
    algorithm, actions, inner, outer = CASES[case]
    model, env = trained(algorithm, outer(vector(inner, actions=actions))), twin(actions=actions)
    save_policy(model, tmp_path / "agent.safetensors")
    expected = [actions_under_wrappers(model, seed) for seed in (1, 2)]
    assert len(np.unique(expected[0], axis=0)) > 5
    for controller in (model, tmp_path / "agent.safetensors"):
        act = baseline(controller, env, as_action=True)
        for seed in (1, 2):  # the second would show state left from the first
            assert episode(env, act, seed)[0] == pytest.approx(expected[seed - 1], abs=1e-3)


@pytest.fixture(scope="module")
def model():
    return trained(RecurrentPPO, VecFrameStack(VecNormalize(vector()), 2))


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    save_policy(model, folder := tmp_path_factory.mktemp("saved"))
    return folder / "policy.safetensors"


def test_engines_that_take_turns_keep_their_own_state_and_drop_it_when_they_go():
    class Counter(Stateful):
        def step(self, arrays, state):
            counts[int(arrays["mask"].sum())].append(state := (state or 0) + 1)
            return Actions(8).sizes(2) - 1, state

    (machine, requests), counts, agent = (
        machine_and_requests(),
        {1: [], 2: []},
        Agent(Counter(), Actions(8), 2),
    )
    take_turns([Runner(Simulator(machine), agent, Load(requests, size, 80)) for size in counts])
    for steps in counts.values():
        assert len(steps) > 8 and steps == list(range(1, len(steps) + 1))
    gc.collect()
    assert not agent._states


def test_a_file_scores_what_its_model_does_whatever_load_came_before(model, saved, tmp_path):
    easy_and_hard(10).save(tmp_path / "recordings.safetensors")
    flags = {"simulate": True, "recordings": tmp_path, "num_requests": 2}
    rows = evaluate([model, saved], concurrency=[1, 3], **flags)["rows"]
    assert [row["speedup"] for row in rows] == pytest.approx([1] * 4)
    alone = evaluate([saved], concurrency=[3], **flags)["rows"]
    assert alone[0]["tokens_per_second"] == pytest.approx(rows[-1]["tokens_per_second"])


@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_a_zip_needs_its_statistics_back(algorithm, tmp_path):
    model = trained(algorithm, VecNormalize(vector(actions="prices")))
    model.save(zipped := tmp_path / "model.zip")
    model.env.save(tmp_path / "statistics.pkl")
    env, path, loaded = twin(actions="prices"), tmp_path / "agent.safetensors", algorithm.load(zipped)
    with pytest.raises(InputError, match=r"trained under VecNormalize.*env="):
        baseline(loaded, env)
    with pytest.raises(InputError, match="trained under VecNormalize"):
        save_policy(loaded, path, env=env)
    with pytest.raises(InputError, match="VecNormalize is new"):
        save_policy(loaded, path, env=VecNormalize(vector(actions="prices")))
    assert not path.exists()
    save_policy(loaded, path, env=VecNormalize.load(tmp_path / "statistics.pkl", vector(actions="prices")))
    found = episode(env, baseline(path, env, as_action=True))[0]
    assert found == pytest.approx(actions_under_wrappers(model, 0), abs=1e-3)


def test_a_zip_with_no_wrappers_is_saved_with_a_warning_and_a_stacked_one_is_refused(tmp_path, caplog):
    model, env = trained(A2C, vector(FlattenObservation)), twin()
    model.save(tmp_path / "model.zip")
    with caplog.at_level(logging.WARNING):
        save_policy(A2C.load(tmp_path / "model.zip"), tmp_path)
    assert "no env" in caplog.text
    assert (
        episode(env, baseline(tmp_path, env, as_action=True))[0] == actions_under_wrappers(model, 0)
    ).all()
    A2C("MultiInputPolicy", VecFrameStack(vector(), 2)).save(tmp_path / "model.zip")
    with pytest.raises(InputError, match=r"VecFrameStack.*env="):
        baseline(A2C.load(tmp_path / "model.zip"), env)


def with_own_key(env):
    space = spaces.Dict({**env.observation_space, "weather": spaces.Box(0, 1, (1,))})
    return TransformObservation(env, lambda seen: seen | {"weather": np.zeros(1, np.float32)}, space)


def halved(env):
    return TransformObservation(env, lambda seen: seen | {"batch": seen["batch"] / 2}, None)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: vector(with_own_key), "'weather'"),
        (lambda: vector(halved), "TransformObservation"),
        (lambda: vector(lambda env: TransformAction(env, np.zeros_like, None)), "TransformAction"),
        (lambda: VecTransposeImage(vector(), skip=True), "VecTransposeImage"),
    ],
)
def test_what_cannot_be_supplied_is_refused_by_name(make, name):
    with pytest.raises(InputError, match=name):
        baseline(A2C("MultiInputPolicy", make()), twin())


@pytest.mark.filterwarnings("ignore:.*fork")
def test_envs_in_other_processes_are_read_too(tmp_path):
    for wrapper in (FlattenObservation, lambda env: FlattenObservation(halved(env))):
        env = SubprocVecEnv([lambda wrapper=wrapper: wrapper(twin())], start_method="fork")
        try:
            if wrapper is FlattenObservation:
                save_policy(A2C("MlpPolicy", env), tmp_path)
                assert Policy.load(tmp_path / "policy.safetensors").about["target"] == "big"
            else:
                with pytest.raises(InputError, match="TransformObservation"):
                    save_policy(A2C("MlpPolicy", env), tmp_path)
        finally:
            env.close()


def test_a_network_that_a_graph_cannot_follow_is_not_saved(tmp_path):
    class Branching(CombinedExtractor):
        def forward(self, observations):
            return super().forward(observations) * (1 if observations["mask"].sum() > 2 else -1)

    with pytest.raises(InputError, match="acts differently"):
        save_policy(trained(A2C, vector(), features_extractor_class=Branching), tmp_path)
    with pytest.raises(InputError, match="MODULE:FUNCTION"):
        save_policy(len, tmp_path)
    assert not list(tmp_path.iterdir())


def changed(path, to, *, graph=None, **controller):
    with open_arrays(path, "policy", 3) as (header, arrays):
        header["controller"] |= controller
        save_arrays(to, "policy", 3, header, {"graph": np.frombuffer(graph, np.uint8)} if graph else arrays)
    return to


def test_a_graph_reads_no_other_file_and_a_bad_one_is_refused(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    graph, path = Policy.load(saved).controller.actor.model, tmp_path / "changed"
    outside, custom = onnx.load_from_string(graph), onnx.load_from_string(graph)
    onnx.save_model(outside, "outside.onnx", save_as_external_data=True, location="weights")
    assert Path("weights").stat().st_size
    custom.graph.node[-1].domain = "custom"
    for bad in (Path("outside.onnx").read_bytes(), custom.SerializeToString(), pickle.dumps(graph)[:40]):
        with pytest.raises(InputError, match="onnxruntime refuses"):
            Policy.load(changed(saved, path, graph=bad))
    with pytest.raises(InputError, match="cannot act"):
        Policy.load(changed(saved, path, slots=5))
    with pytest.raises(InputError, match="cannot supply: weather"):
        Policy.load(changed(saved, path, features={"batch": ["weather"], "sequence": []}))


def actions_on_noise(agent):
    """Features that are newer than its file come last, and stay 0."""
    graph, rng, state, actions = agent.actor, np.random.RandomState(0), None, []
    for _ in range(8):
        arrays = agent.actions.blank(agent.slots)
        for key, part, rows in (("batch", "batch", 1), ("sequences", "sequence", agent.slots)):
            width = len(graph.reads[part])
            arrays[key].reshape(rows, -1)[:, :width] = rng.randn(rows, width)
        action, state = graph.step(arrays, state)
        actions.append(action.tolist())
    return actions


def test_a_graph_finds_its_features_by_name_after_others_are_added(saved):
    agent = Policy.load(saved).controller
    graph, arrays = agent.actor, twin().reset(seed=0)[0]
    later = Graph(graph.model, graph.reads, {part: ["new", *names] for part, names in graph.reads.items()})
    wider = {"batch": np.insert(arrays["batch"], 0, 3), "mask": arrays["mask"]}
    wider["sequences"] = np.insert(arrays["sequences"].reshape(agent.slots, -1), 0, 3, axis=1).ravel()
    assert all(map(np.array_equal, later.step(wider, None), graph.step(arrays, None)))


def test_the_sample_acts_as_it_did_and_needs_no_learning_library():
    copy = pickle.loads(pickle.dumps(Policy.load(path := SAMPLES / "agent.safetensors")))
    assert actions_on_noise(copy.controller) == json.loads((SAMPLES / "agent-actions.json").read_text())
    script = "import sys, specrl; specrl.Policy.load(sys.argv[1]); print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script, path], text=True).split())
    assert "onnxruntime" in loaded and not loaded & {"torch", "onnx", "gymnasium", "stable_baselines3"}


def test_a_saved_agent_generates_and_serves_the_plain_text(saved, tiny_target, tiny_draft, monkeypatch):
    monkeypatch.setattr("specrl.api.QUICK_PROFILE_SECONDS", 0)
    models, params = {"target": tiny_target, "draft": tiny_draft}, SamplingParams(24)
    llm, plain = LLM(saved, **models), LLM(**models).generate("Once upon", params, raw=True)
    assert (llm.engine.max_batch_size, llm.engine.max_depth, llm.is_profiled) == (4, 4, True)
    assert llm.generate("Once upon", params, raw=True) == plain
    with serving(llm.engine, llm.controller) as server:
        assert server.complete(max_tokens=24).choices[0].text == plain[0].text
        assert max(server.depths()) > 0 and not server.metric("fallbacks_total")


def test_a_saved_agent_is_exported_whole_to_vllm_and_elsewhere_as_its_mean_depth(tmp_path):
    model = A2C("MultiInputPolicy", env := twin())
    depth_three = env.action_space.nvec - 1
    depth_three[len(BATCH_PARTS) :][:4] = 3
    chosen = np.concatenate(
        [np.eye(size)[at] for size, at in zip(env.action_space.nvec, depth_three, strict=True)]
    )
    model.policy.action_net.bias.data = torch.tensor(chosen, dtype=torch.float32)
    save_policy(model, saved := tmp_path / "agent.safetensors")
    (result,) = specrl("export", saved, "--to", "vllm", "--json").lines()
    assert f"SPECRL_POLICY={saved}" in result["config"]
    (result,) = specrl("export", saved, "--to", "transformers", "--json").lines()
    assert json.loads(result["config"])["num_assistant_tokens"] == 3


def in_vllm(name, num_requests):
    running = Serving(fake_setup(max_batch_size=8), Environment.read({"SPECRL_POLICY": str(name)}))
    scheduler = FakeScheduler(running, asynchronous=False)
    for index in range(num_requests):
        scheduler.add(f"request {index}", 8, 150 + 50 * index)
    depths = play(scheduler, asynchronous=False)
    assert not running.is_bypassed and not running.switchback.baseline.guard.fallbacks.keys() - {"slow"}
    assert running.switchback.baseline.name == str(name)
    return [depth for step in depths for depth in step.values()]


def test_in_vllm_a_saved_agent_leaves_only_a_larger_batch_to_the_planner(saved, caplog, monkeypatch):
    _warn_of_larger_batch.cache_clear()
    graph, sizes = type(Policy.load(saved).controller.actor), set()
    step = graph.step
    monkeypatch.setattr(graph, "step", lambda *given: sizes.add(given[1]["mask"].sum()) or step(*given))
    with caplog.at_level(logging.WARNING):
        assert any(in_vllm(saved, 6))
    assert sizes >= {1, 2, 3, 4} and caplog.text.count("has 4 slots") == 1


FUNCTIONS = """
import numpy as np
from specrl.engine.policy.actions import Actions
from specrl.engine.policy.prices import Prices

def depth_two(observation):
    slots = len(observation["mask"])
    action = Actions(4).sizes(slots) - 1
    action[6 : 6 + slots] = 2
    return action

def zero_prices(observation):
    return np.zeros(Prices().size(len(observation["mask"])))

def sees_prices(observation):
    assert observation["batch"].shape == Prices.blank(1)["batch"].shape
    return zero_prices(observation)

def misspelt(observation): ...

sees_prices.actions, misspelt.actions, number = "prices", "price", 3
"""


@pytest.fixture
def functions(tmp_path, monkeypatch):
    """The module `mine`, in the working directory."""
    (tmp_path / "mine.py").write_text(FUNCTIONS)
    (tmp_path / "broken.py").write_text("import nowhere_at_all")
    easy_and_hard(10).save(tmp_path / "recordings.safetensors")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield ("eval", "--simulate", "--recordings", ".", "--max-depth", 4, "--concurrency", 2, "--json")
    sys.modules.pop("mine", None)


@pytest.mark.parametrize(
    ("function", "rule"), [("depth_two", "fixed:2"), ("zero_prices", "planner"), ("sees_prices", "planner")]
)
def test_a_function_by_name_scores_what_its_rule_does(functions, function, rule):
    (report,) = specrl(*functions, "--controller", f"mine:{function}", "--controller", rule).lines()
    speeds = {row["controller"]: row["tokens_per_second"] for row in report["rows"]}
    assert speeds[f"mine:{function}"] == pytest.approx(speeds[rule])


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("theirs:f", "no module theirs"),
        ("mine:f", "has no function f"),
        ("mine:number", "has no function number"),
        ("./mine.py:depth_two", "not MODULE:FUNCTION"),
        ("broken:f", "nowhere_at_all"),
        ("mine:misspelt", "'choices' or 'prices'"),
    ],
)
def test_a_function_that_cannot_be_used_is_refused(functions, name, cause):
    result = specrl(*functions, "--controller", name)
    assert result.code == 2 and cause in result.err


def test_the_command_line_generates_with_a_function_and_with_an_agent_of_the_live_env(
    functions, tiny_target, tiny_draft, monkeypatch
):
    monkeypatch.setattr("specrl.api.QUICK_PROFILE_SECONDS", 0)
    models = {"target": tiny_target, "draft": tiny_draft}
    env = gymnasium.make(
        "specrl/Live-v1", **models, actions="prices", max_batch_size=2, prompts=["a b"], profile_seconds=0
    )
    save_policy(A2C("MultiInputPolicy", env), "live.safetensors")
    generate = ("generate", "--prompt", "Once upon", "--max-tokens", 16, "--json", "--controller")
    flags = ("--target", tiny_target, "--draft", tiny_draft, "--max-depth", 4)
    plain = specrl(*generate, "off", *flags).lines()
    assert plain[0]["token_ids"] and specrl(*generate, "mine:depth_two", *flags).lines() == plain
    assert specrl(*generate, "live.safetensors").lines() == plain  # it names its own models


def test_the_function_in_the_docs_drafts_less_than_the_planner():
    page, names = (Path(__file__).parents[2] / "docs" / "python.md").read_text(), {}
    exec(re.search(r"```python\n([^`]*def cautious[^`]*)```", page)[1], names)
    env = gymnasium.make(TWIN, max_steps=100, concurrency=2)
    cautious, planner = (
        np.sum(episode(env, baseline(each, env))[1]) for each in (names["cautious"], "planner")
    )
    assert 0 < cautious < planner


def test_vllm_runs_a_function_by_name(functions):
    depths = in_vllm("mine:depth_two", 2)
    assert depths.count(2) > 0.6 * len(depths)


def random_network():
    network, rng = Network.untrained(), np.random.default_rng(0)
    noisy = {name: array + rng.normal(0, 0.05, array.shape) for name, array in network.weights.items()}
    return replace(network, weights={name: array.astype(np.float32) for name, array in noisy.items()})


@pytest.mark.parametrize(
    ("actions", "make"),
    [
        ("choices", lambda: "planner"),
        ("choices", lambda: "fixed:3"),
        ("prices", lambda: "planner"),
        ("prices", lambda: Policy(Rule.by_cost(Constants(token_weight=0.4, spend=3)), None)),
        ("prices", lambda: Policy(random_network(), None)),
    ],
)
def test_a_baselines_actions_lie_in_the_space_and_do_what_its_plans_do(actions, make):
    env, controller = twin(actions=actions, **GOODPUT), make()
    given, depths = episode(env, baseline(controller, env, as_action=True))
    assert all(map(env.action_space.contains, given))
    assert depths == episode(env, baseline(controller, env))[1]
    assert (controller == "planner") == (depths == episode(env, baseline("planner", env))[1])


def test_where_no_action_is_exact_a_baseline_gives_a_near_one():
    env = twin(actions="prices", concurrency=2)
    off, planner = (
        np.mean(episode(env, baseline(rule, env, as_action=True))[1]) for rule in ("off", "planner")
    )
    assert off < 0.1 * planner
    env, cautious = twin(concurrency=2), Policy(Rule.by_cost(Constants(token_weight=0.42)), None)
    given = episode(env, baseline(cautious, env, as_action=True))[0]
    assert np.median(given[:, BATCH_PARTS.index("token_weight")]) == 0  # the factor 0.5
    assert (given == env.action_space.nvec - 1)[:, len(BATCH_PARTS) :].all()  # so the trim stays on


def test_the_simulated_env_needs_no_arguments_and_takes_acceptance():
    assert episode(env := gymnasium.make(TWIN), baseline("planner", env))[1]
    for acceptance in (0.0, 1.0):
        env = gymnasium.make(TWIN, acceptance=acceptance, concurrency=1)
        env.reset(seed=0)
        assert env.step(baseline("fixed:3", env)(None))[4]["accepted"][0] == 3 * acceptance
