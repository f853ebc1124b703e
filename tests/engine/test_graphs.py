"""GraphRunner gives the plain runner's logits and cache: padded and eager on the CPU, captured on CUDA."""

import numpy as np
import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from specrl.engine.models.decoder import Decoder
from specrl.engine.models.graphs import BUCKETS, GraphRunner, GraphShape
from specrl.engine.models.runner import Runner, only_rows
from specrl.kernels.gpu.backend import TritonBackend
from specrl.kernels.reference import Backend
from tests.tiny import GraphBackend, Segment, bare_runner, forward

HAS_CUDA = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_CUDA else "cpu")
NUM_PAGES, VOCAB = 48, 97
needs_cuda = pytest.mark.skipif(not HAS_CUDA, reason="needs CUDA")
A, B, C = [5, 0, 9], [7, 2], [1]  # three sequences' pages
PASSES = [
    [Segment(0, 3, A, 1), Segment(0, 2, B, 0)],
    [Segment(3, 1, A, 1), Segment(2, 4, B, 4), Segment(0, 2, C, 2)],
    [Segment(4, 14, A, 0)],
    [Segment(18, 5, A, 5)],  # the second pass's tokens, with fewer sequences and more pages
    [Segment(2, 1, C, 1)],
    [Segment(6, 1, B, 1), Segment(20, 2, A, 2)],  # over a rejected draft
]


def make_runner(runner_type, backend):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCAB,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        initializer_range=0.2,
    )
    model = Decoder(LlamaForCausalLM(config), backend, 600)
    return bare_runner(model, NUM_PAGES, runner_type, *[5] * (runner_type is GraphRunner))


def tokens_for(passes):
    generator = torch.Generator().manual_seed(1)
    sizes = [sum(segment.length for segment in segments) for segments in passes]
    return [torch.randint(VOCAB, (size,), generator=generator) for size in sizes]


def run(runner, passes, tokens):
    return [forward(runner, ids, segments) for ids, segments in zip(tokens, passes, strict=True)]


def assert_matches_plain_runner(runner, passes, logits):
    plain = make_runner(Runner, Backend(torch.device("cpu"), torch.float32))
    expected = run(plain, passes, tokens_for(passes))
    options = {"atol": 2e-4, "rtol": 2e-4, "check_device": False}
    torch.testing.assert_close(logits, expected, **options)
    # Every page but the scratch page, so stray padding would show.
    torch.testing.assert_close(runner.cache.keys[:, :-1], plain.cache.keys[:, :-1], **options)
    torch.testing.assert_close(runner.cache.values[:, :-1], plain.cache.values[:, :-1], **options)


def check(runner, passes):
    assert_matches_plain_runner(runner, passes, run(runner, passes, tokens_for(passes)))


def test_padding_goes_to_the_scratch_page():
    runner = make_runner(GraphRunner, GraphBackend())
    runner.warm_up(only_rows)
    check(runner, PASSES)
    assert runner.cache.values[:, NUM_PAGES].any()


def test_padded_passes_through_triton():
    check(make_runner(GraphRunner, TritonBackend(DEVICE, torch.float32)), PASSES)


@pytest.mark.parametrize("length", [BUCKETS[-1], BUCKETS[-1] + 1])
def test_passes_around_the_largest_bucket(length):
    pages = list(range(NUM_PAGES))  # more than the longest context needs
    passes = [[Segment(0, length, pages, 2)], [Segment(length, 3, pages, 3)]]
    check(make_runner(GraphRunner, GraphBackend()), passes)


def test_graphs_are_keyed_by_sequences_and_width_as_well_as_tokens(monkeypatch):
    runner, seen = make_runner(GraphRunner, GraphBackend()), []
    compute = runner.model.forward

    def spy(tokens, batch, cache, rows):
        seen.append((len(tokens), len(batch.context_lengths), batch.max_query, len(rows)))
        return compute(tokens, batch, cache, rows)

    monkeypatch.setattr(runner.model, "forward", spy)
    run(runner, PASSES, tokens_for(PASSES))
    assert seen == [(8, 4, 4, 8), (8, 4, 4, 8), (16, 1, 16, 5), (8, 1, 8, 5), (1, 1, 1, 1), (4, 4, 4, 4)]


def test_warming_up_covers_every_pass():
    shapes, rng = set(make_runner(GraphRunner, GraphBackend()).shapes()), np.random.default_rng(0)
    for _ in range(3000):
        counts = (2 ** rng.uniform(0, rng.choice([1, 3, 7]), rng.integers(1, 5))).astype(int)
        shape = GraphShape.holding(counts.sum(), len(counts), counts.max())
        assert shape in shapes and all(np.greater_equal(shape, (counts.sum(), len(counts), counts.max())))


@pytest.fixture
def warm_runner():
    runner = make_runner(GraphRunner, TritonBackend(DEVICE, torch.float32))
    runner.warm_up(only_rows)
    return runner


@pytest.mark.gpu
@needs_cuda
def test_warm_up_captures_every_bucket(warm_runner, monkeypatch):
    monkeypatch.setattr(warm_runner.model, "forward", None)
    pages = list(range(NUM_PAGES))
    check(warm_runner, [[Segment(0, size, pages, 1)] for size in BUCKETS] + PASSES)


@pytest.mark.gpu
@needs_cuda
def test_eager_and_captured_passes_share_the_cache(warm_runner):
    length, pages = BUCKETS[-1] + 1, list(range(NUM_PAGES))
    check(warm_runner, [[Segment(0, length, pages, 2)], [Segment(length, 3, pages, 3)]])


@pytest.mark.gpu
@needs_cuda
def test_the_host_may_run_ahead_and_never_waits(warm_runner):
    tokens = tokens_for(PASSES)
    torch.cuda._sleep(10**9)  # clock cycles: the device is still busy when every pass is queued
    torch.cuda.set_sync_debug_mode("error")
    try:
        logits = run(warm_runner, PASSES, tokens)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_matches_plain_runner(warm_runner, PASSES, logits)
