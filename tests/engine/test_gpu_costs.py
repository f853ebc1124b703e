"""The cost of a pass on named GPUs, what fits there, and the fit to published runs."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks import gpu_costs
from specrl import evaluate
from specrl.engine.core.settings import Setting
from specrl.engine.costs.gpus import GPUS, fitted
from specrl.engine.costs.hardware import on_hardware, read_hardware
from specrl.engine.costs.model import Costs
from specrl.engine.errors import InputError
from specrl.engine.policy.rules import OFF, PLANNER, Rule
from specrl.engine.vllm.setup import _guess_pass
from specrl.envs.simulator.engine import Simulator
from specrl.envs.simulator.episode import SimulatedEpisode
from specrl.envs.simulator.machine import Machine, replay_request
from specrl.envs.simulator.recordings import bundled_recordings
from specrl.envs.workload.requests import Targets
from specrl.envs.workload.scenario import Scenario
from specrl.evaluation.runs import run_alone

DENSE = {
    "model_type": "qwen3",
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "vocab_size": 150_000,
}
EXPERTS = DENSE | {
    "model_type": "qwen3_moe",
    "num_experts": 64,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1024,
}


@pytest.fixture(autouse=True)
def _configs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, config in (("dense", DENSE), ("experts", EXPERTS)):
        (tmp_path / f"{name}.json").write_text(json.dumps(config))


def target(hardware):
    return read_hardware(hardware).costs().target


def row(controller="off", **flags):
    return evaluate([controller], simulate=True, **flags)["rows"][0]


@pytest.mark.parametrize("gpu", GPUS)
def test_no_pass_beats_the_data_sheet_and_costs_can_be_stored(gpu):
    deployment = read_hardware(f"4x{gpu}:experts.json@fp8:mtp")
    costs, gpus = deployment.costs(), deployment.gpus
    assert costs.target.seconds[0] > deployment.target.bytes_for_a_token / gpus.bandwidth
    assert costs.target.per_prefill_token > costs.target.flops_per_token / (2 * gpus.flops)
    assert Costs.from_json(costs.to_json()) == costs and (np.diff(costs.target.seconds) > 0).all()


def test_more_gpus_help_a_large_model_less_than_evenly_and_a_small_drafter_not_at_all():
    one, eight = (read_hardware(f"{count}xh200:32b:0.6b").costs() for count in (1, 8))
    assert 2 < one.target.seconds[0] / eight.target.seconds[0] < 5
    assert eight.draft.seconds[0] > 0.9 * one.draft.seconds[0] > 1e-3


def test_narrow_weights_speed_small_passes_and_only_fp8_speeds_prompts():
    wide, weights, fp8, four = (target(f"h100:27b{suffix}") for suffix in ("", "@8bit", "@FP8", "@4bit"))
    assert four.seconds[0] < fp8.seconds[0] < 0.6 * wide.seconds[0]
    assert fp8.per_prefill_token < 0.8 * weights.per_prefill_token
    assert weights.per_prefill_token == pytest.approx(wide.per_prefill_token, rel=0.01)
    assert target("a100:27b@fp8").seconds == target("a100:27b@8bit").seconds


def test_the_cache_halves_in_8_bits_and_is_copied_once_gpus_outnumber_its_heads():
    wide, narrow = (read_hardware(f"h100:dense.json@fp8{suffix}:none") for suffix in ("", "@kv8"))
    assert narrow.cache_tokens(1000) == pytest.approx(2 * wide.cache_tokens(1000), abs=2)
    two, four, eight = (target(f"{count}xh100:dense.json").per_context for count in (2, 4, 8))
    assert two == pytest.approx(2 * four) and four == pytest.approx(eight)


def test_a_pass_reads_the_experts_that_it_reaches():
    dense, experts = (target(f"h100:{name}.json") for name in ("dense", "experts"))
    assert experts.seconds[0] < dense.seconds[0] and experts.curve(64) > 2 * dense.curve(64)


def test_each_head_has_its_own_way_to_draft():
    eagle3, dflash, mtp = (read_hardware(f"h100:dense.json:{head}") for head in ("eagle3", "dflash", "MTP"))
    assert [each.costs().draft.block for each in (eagle3, dflash, mtp)] == [0, 16, 0]
    assert all(each.costs().draft.rereads for each in (eagle3, dflash, mtp))
    assert eagle3.costs().draft.seconds[0] < mtp.costs().draft.seconds[0] < dflash.costs().draft.seconds[0]
    assert mtp.draft.weight_bytes < mtp.target.output.bytes


def test_none_drafts_nothing_and_ngram_only_looks_up():
    none, ngram = (row("auto", hardware=f"h100:8b:{name}", concurrency=[1]) for name in ("none", "ngram"))
    assert none["mean_depth"] == 0 == ngram["depth_by_drafter"]["model"] < ngram["depth_by_drafter"]["lookup"]


def test_an_answer_gives_its_error_and_what_lies_outside_the_fit():
    inside, outside = (
        " ".join(read_hardware(hardware).assumptions(context))
        for hardware, context in (("2xh100:32b:none", 4000), ("16xb200:405b@4bit:eagle3", 50_000))
    )
    error = fitted()["error"]["dense"]["tpot"]
    assert error > 0 and f"off by a median {error:.0%}" in inside and "Outside" not in inside
    assert all(part in outside for part in ("the b200", "more than 8", "contexts past", "speculation"))


def test_plain_decoding_has_the_drafters_memory():
    flags = {"hardware": "h100:27b:7b", "lengths": "2000:20", "concurrency": [24], "num_requests": 24}
    plain, drafting = (row(controller, **flags) for controller in ("off", "fixed:1"))
    assert plain["ttft_p99"] < drafting["ttft_p99"]
    machine = Machine.of(on_hardware(bundled_recordings(), "h100:27b:7b"), 32, 8)
    assert machine.capacity(OFF) > 4 * machine.capacity(PLANNER) == 4 * machine.capacity()
    given = Machine.of(on_hardware(bundled_recordings(), "h100:27b:7b"), 32, 8, cache_tokens=1024)
    assert given.capacity(OFF) == given.capacity(PLANNER) == 1024


def test_under_arrivals_the_batch_is_what_fits():
    flags = {"hardware": "h100:8b:none", "lengths": (64, 64), "arrivals": "poisson", "rate": [200]}
    free, capped = row(**flags, num_requests=200), row(**flags, num_requests=200, max_batch_size=32)
    assert free["ttft_p99"] < 0.2 < 1 < capped["ttft_p99"]


def test_a_named_engine_schedules_rules_that_set_no_budget():
    flags = {"hardware": "h100:8b:none", "lengths": "3000:16", "concurrency": [4]}
    own, named = row(**flags), row(**flags, engine="vllm")
    budgeted = row("chunked:2048:0", **flags)
    assert named["ttft_median"] == pytest.approx(budgeted["ttft_median"])
    assert named["tpot_median"] > 1.5 * own["tpot_median"]


@pytest.mark.parametrize("controller", [OFF, PLANNER])
def test_the_compiled_episode_runs_clients_as_the_engine_does(controller):
    recorded = on_hardware(bundled_recordings(), "h100:27b:7b", "trtllm")
    machine = Machine.of(recorded, 32, 8)
    scenario = Scenario([24], lengths=(1500, 12), targets=Targets((3.0,), (0.3,)))
    texts = scenario.at_lengths([replay_request(each) for each in recorded.recordings[:5]])
    (load,) = scenario.loads(texts, simulated=True)["batch 24"]
    compiled, stepped = (
        SimulatedEpisode(machine).play(controller, load),
        run_alone(Simulator(machine), controller, load),
    )
    assert (compiled.tokens, compiled.finished, compiled.met) == (
        stepped.tokens,
        stepped.finished,
        stepped.met,
    )
    assert compiled.wall_seconds == pytest.approx(stepped.wall_seconds)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"lengths": "1024"}, "such as 1024:256"),
        ({"lengths": "0:5"}, "such as 1024:256"),
        ({"lengths": (1.5, 2)}, "such as 1024:256"),
        ({"lengths": "8:8", "objective": "makespan"}, "Choose one"),
        ({"lengths": "500000:8", "hardware": "h100:27b"}, "of cache"),
        ({"engine": "sglang"}, "Name GPUs"),
        ({"engine": "vllm"}, "--hardware"),
    ],
)
def test_what_cannot_be_simulated_is_refused(flags, cause):
    with pytest.raises(InputError, match=cause):
        row(**flags)


def test_vllm_starts_from_the_split_the_experts_and_the_precision():
    def guess(config, count=1, quantization=None, device="NVIDIA H200"):
        model = SimpleNamespace(
            model="m",
            hf_config=SimpleNamespace(to_dict=lambda: config),
            hf_text_config=SimpleNamespace(num_hidden_layers=36),
            quantization=quantization,
            get_hidden_size=lambda: 4096,
            get_vocab_size=lambda: 150_000,
        )
        vllm_config = SimpleNamespace(
            device_config=SimpleNamespace(device_type="cuda"),
            cache_config=SimpleNamespace(cache_dtype="auto"),
        )
        return _guess_pass(model, SimpleNamespace(tensor_parallel_size=count), vllm_config, device).seconds

    assert guess(EXPERTS, 4, "fp8") == target("4xh200:experts.json@fp8").seconds
    assert guess(DENSE, device="Some new GPU") == target("h100:dense.json").seconds
    assert guess({"model_type": "unheard_of"})[0] == pytest.approx(guess(DENSE)[0], rel=0.3)


def test_the_fit_finds_a_slower_machine_and_its_closed_form_follows_the_simulator():
    truth = fitted()["constants"] | {"bandwidth_share": 0.6, "launch": 9e-5}
    runs = [
        gpu_costs.Run(size, "fp8", (), f"{count}xh100:{size}@fp8:none", "vllm", prompt, 64, clients, 1, 1)
        for size in ("8b", "32b")
        for count in (1, 2, 8)
        for prompt in (128, 512, 1024, 2048)
        for clients in (1, 2, 4, 8, 16, 32)
    ]
    times = np.exp(gpu_costs.log_errors(runs, truth)).T
    runs = [replace(run, tpot=tpot, ttft=ttft) for run, (tpot, ttft) in zip(runs, times, strict=True)]
    assert np.median(abs(gpu_costs.log_errors(runs, fitted()["constants"])[0])) > 0.2
    assert np.median(abs(gpu_costs.log_errors(runs, gpu_costs.fit(runs))[0])) < 0.04
    run = runs[16]
    simulated = row(hardware=run.hardware, engine="vllm", lengths=(run.prompt, 64), concurrency=[run.clients])
    closed = gpu_costs.closed_form([run], fitted()["constants"])[0, 0]
    assert simulated["tpot_median"] == pytest.approx(closed, rel=0.1)


def test_recurrent_state_is_counted_as_each_engine_holds_it(tmp_path):
    sizes = {"linear_num_key_heads": 16, "linear_num_value_heads": 48, "num_hidden_layers": 64}
    sizes |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "model_type": "qwen3_5_text"}
    kinds = (["linear_attention"] * 3 + ["full_attention"]) * 16
    (tmp_path / "config.json").write_text(json.dumps(DENSE | sizes | {"layer_types": kinds}))
    hardware = f"h100:{tmp_path}:mtp"
    ours, theirs = (read_hardware(hardware, engine=engine) for engine in (None, "vllm"))
    assert theirs.draft_token_bytes == 48 * 48 * 128 * 128 * 4
    assert ours.draft_token_bytes == 48 * (2 * 16 * 128 + 48 * 128 + 2 * 48) * 2
    for deployment, engine in ((ours, None), (theirs, "vllm")):
        machine = Machine.of(on_hardware(bundled_recordings(), hardware, engine, 1000), 256, 8)
        for rule, depth in ((Rule({1: Setting(2)}), 2), (PLANNER, 8)):
            assert machine.capacity(rule) == pytest.approx(deployment.cache_tokens(1000, depth), abs=17)
    assert ours.sequences_that_fit(1000, 8) > 4 * theirs.sequences_that_fit(1000, 8)
