import json
import shlex
from dataclasses import replace

import pytest

from specrl.api import config_for
from specrl.engine.config import EngineConfig
from specrl.engine.errors import InputError
from specrl.engine.policy.rules import PLANNER
from specrl.engine.vllm.command import (
    METRICS_SETTING,
    TABLE_KEY,
    serve_command,
    server_program,
    speculative_config,
    steered_config,
)
from specrl.engine.vllm.launch import live_arguments, prepare_environment
from tests.vllm_fakes import length_policy

PAIR = {"target": "big", "draft": "small"}


def test_the_table_becomes_inclusive_ranges_from_one():
    assert speculative_config(PAIR, {2: 4, 3: 4, 8: 2, 16: 0}) == {
        "method": "draft_model",
        "model": "small",
        "num_speculative_tokens": 4,
        TABLE_KEY: [[1, 7, 4], [8, 15, 2], [16, 1024, 0]],
    }


def test_one_depth_needs_no_table_unless_it_is_zero():
    assert TABLE_KEY not in speculative_config(PAIR, {1: 3, 4: 3})
    off = speculative_config(PAIR, {1: 0})
    assert (off["num_speculative_tokens"], off[TABLE_KEY]) == (1, [[1, 1024, 0]])


def test_ngram_names_no_model():
    config = speculative_config({"target": "big", "draft": "ngram"}, {1: 2})
    assert (config["method"], config["prompt_lookup_min"]) == ("ngram", 1) and "model" not in config


@pytest.mark.parametrize(
    "given",
    [{"method": "mtp"}, {"speculative_config.method": "mtp"}, {"speculative_config": {"method": "mtp"}}],
)
def test_engine_arguments_choose_the_method(given):
    about = {"target": "big", "draft": "big", "engine_args": given | {"tensor_parallel_size": 2}}
    assert speculative_config(about, {1: 2}) == {"method": "mtp", "num_speculative_tokens": 2}


def test_the_command_survives_a_shell(tmp_path):
    arguments = {
        "tensor_parallel_size": 2,
        "enforce_eager": True,
        "async_scheduling": False,
        "method": "eagle3",
    }
    policy = length_policy(
        "my models/big",
        "head",
        dtype="float32",
        engine_args=arguments,
        summary={"draft_table": {"1": 4, "8": 1}},
    )
    path = tmp_path / "it's a policy.safetensors"
    *words, speculation, flag, scheduler, worker_flag, worker = shlex.split(
        serve_command(policy, path).replace(METRICS_SETTING, "")
    )
    assert words[:-9] == [f"SPECRL_POLICY={path}", *server_program(), "my models/big"]
    assert " ".join(words[-9:]) == (
        "--dtype float32 --max-num-seqs 256 "
        "--tensor-parallel-size 2 --enforce-eager --no-async-scheduling --speculative-config"
    )
    assert (flag, scheduler) == ("--scheduler-cls", "specrl.vllm.Scheduler")
    assert (worker_flag, worker) == ("--worker-cls", "specrl.vllm.Worker")
    config = json.loads(speculation)
    assert (config["method"], config["model"], config[TABLE_KEY]) == (
        "eagle3",
        "head",
        [[1, 7, 4], [8, 1024, 1]],
    )


@pytest.mark.parametrize("max_batch_size", [1, 32, 512])
def test_training_and_serving_list_every_depth_for_graphs(max_batch_size):
    trained = live_arguments(EngineConfig("big", "small", "vllm", max_batch_size=max_batch_size, max_depth=4))
    words = shlex.split(serve_command(replace(length_policy("big", "small"), controller=PLANNER), "policy"))
    served = json.loads(words[words.index("--speculative-config") + 1])
    seats = int(words[words.index("--max-num-seqs") + 1])
    for config, limit in ((trained["speculative_config"], trained["max_num_seqs"]), (served, seats)):
        last_rows = [(first, depth) for first, _, depth in config[TABLE_KEY][-5:]]
        assert last_rows == [(limit - depth, depth) for depth in (4, 3, 2, 1, 0)]


@pytest.mark.parametrize("method", ["ngram_gpu", "suffix", "medusa"])
def test_drafters_of_the_first_model_runner_get_no_table(method):
    assert TABLE_KEY not in steered_config(PAIR | {"draft_method": method}, 4, 64, (0, 32))


@pytest.mark.parametrize(
    ("method", "release"), [("ngram", (0, 32)), ("dflash", (0, 32)), ("suffix", (0, 36))]
)
def test_a_table_that_is_only_for_graphs_keeps_a_full_batch_at_the_full_depth(method, release):
    table = steered_config(PAIR | {"draft_method": method}, 2, 64, release)[TABLE_KEY]
    assert table == [[1, 61, 2], [62, 62, 0], [63, 63, 1], [64, 1024, 2]]


def test_a_policys_engine_arguments_come_with_its_models():
    arguments = {"method": "eagle3", "tensor_parallel_size": 2, "max_model_len": 99}
    about = length_policy("big", "head", dtype="float16", engine_args=arguments).about
    same = config_for({"engine": "vllm", "engine_args": {"tensor_parallel_size": 4}}, about)
    assert (same.draft, same.dtype, same.max_model_len) == ("head", "float16", 99)
    assert same.engine_args == {"method": "eagle3", "tensor_parallel_size": 4}
    other = config_for({"engine": "vllm", "draft": "ngram", "max_model_len": 50}, about)
    assert (other.engine_args, other.max_model_len) == ({"tensor_parallel_size": 2}, 50)


def test_a_policy_that_needs_logits_gets_no_command():
    with pytest.raises(InputError, match="specrl train --engine vllm --target target --draft draft"):
        serve_command(length_policy(depth_only=False), "policy.safetensors")


def test_engine_arguments_reach_the_live_engine():
    given = {"pipeline_parallel_size": 2, "distributed_executor_backend": "ray", "prompt_lookup_min": 3}
    arguments = live_arguments(EngineConfig("big", "ngram", "vllm", max_depth=5, engine_args=given))
    assert (arguments["pipeline_parallel_size"], arguments["distributed_executor_backend"]) == (2, "ray")
    speculation = arguments["speculative_config"]
    assert (speculation["prompt_lookup_min"], speculation["num_speculative_tokens"]) == (3, 5)


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"engine_args": {"max_num_seqs": 4}}, "--max-batch-size"),
        ({"engine_args": {"speculative_config": "mtp"}}, "must be JSON"),
        ({"device": "cuda:1"}, "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_settings_that_cannot_apply_are_refused(settings, remedy):
    with pytest.raises(InputError, match=remedy):
        live_arguments(EngineConfig(engine="vllm", **settings))


def test_a_missing_vllm_names_the_remedy(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(InputError, match="pip install"):
        prepare_environment({})


@pytest.mark.parametrize("shares", [False, True])
def test_vllms_suffix_keeps_earlier_answers_only_if_asked(shares):
    config = live_arguments(EngineConfig("big", "suffix", "vllm", share_suffix=shares))["speculative_config"]
    assert config["method"] == "suffix" and "model" not in config
    assert config.get("suffix_decoding_max_cached_requests") == (None if shares else 0)
