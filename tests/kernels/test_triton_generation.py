"""Whole generations through the Triton kernels and the graph runner give the reference's tokens."""

import pytest
import torch

from specrl.engine.models.graphs import GraphRunner
from specrl.engine.requests import Request, SamplingParams
from specrl.kernels.gpu.backend import TritonBackend
from specrl.kernels.reference import Backend
from tests.tiny import EXPERTS, HYBRID, Scripted, build_model, open_tiny, run
from tests.tiny_heads import save_qwen3_5

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
MIXED_DEPTHS = Scripted(lambda seen: (seen.ids + seen.arrays.sequences["generated"] + 2) % 4)


def check_generation(target, draft, requests, **settings):
    engine = open_tiny(target, draft, TritonBackend(DEVICE, torch.float32), kv_cache_tokens=8192, **settings)
    engine.warm_up()
    assert isinstance(engine.target, GraphRunner)
    assert isinstance(engine.drafter.runner, GraphRunner)
    outputs, records = run(engine, requests, MIXED_DEPTHS)
    plain, _ = run(open_tiny(target, draft, Backend(torch.device("cpu"), torch.float32)), requests)
    assert [output.token_ids for output in outputs] == [output.token_ids for output in plain]
    assert 0 < sum(record.accepted.sum() for record in records) < sum(record.used.sum() for record in records)


def test_speculation_gives_the_references_plain_text(tiny_target, tiny_draft):
    requests = [
        Request(range(30, 42), SamplingParams(max_tokens=8)),  # grows into a second page
        Request([7, 200, 3], SamplingParams(max_tokens=8, temperature=0.8, top_k=40, seed=5)),
    ]
    check_generation(tiny_target, tiny_draft, requests, exact=False)


def test_exact_arithmetic_gives_the_same_text(tiny_target, tiny_draft):
    check_generation(
        tiny_target, tiny_draft, [Request([7, 200, 3], SamplingParams(7, 0.8, 40, seed=5))], exact=True
    )


def test_a_hybrid_with_experts_and_its_own_head_gives_the_same_text(tmp_path):
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    sizes = {"shared_expert_intermediate_size": 16, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
    model = build_model("qwen3_5_moe_text", **HYBRID | EXPERTS | layers | sizes)
    model.model.embed_tokens.weight.data *= 30
    requests = [Request([7, 200, 3], SamplingParams(8))]
    check_generation(save_qwen3_5(model, tmp_path), "mtp", requests, max_depth=3)


@pytest.mark.gpu
@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs CUDA")
def test_a_batch_of_long_texts_on_cuda(tiny_target, tiny_draft):
    prompts = torch.randint(256, (12, 600), generator=torch.Generator().manual_seed(0)).tolist()
    requests = [
        Request(prompt[: 1 + 50 * index], SamplingParams(max_tokens=32, temperature=index % 2, seed=index))
        for index, prompt in enumerate(prompts)
    ]
    check_generation(tiny_target, tiny_draft, requests)
