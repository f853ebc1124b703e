"""GraphRunner gives the plain runner's logits and cache: padded and eager on the CPU, captured on CUDA."""

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from specrl.engine.models.decoder import Decoder
from specrl.engine.models.graphs import BUCKETS, GraphRunner
from specrl.engine.models.runner import Runner, Segment
from specrl.kernels.gpu.backend import TritonBackend
from specrl.kernels.reference import Backend

HAS_CUDA = torch.cuda.is_available()
NUM_PAGES, VOCAB = 48, 97
needs_cuda = pytest.mark.skipif(not HAS_CUDA, reason="needs CUDA")
A, B, C = [5, 0, 9], [7, 2], [1]  # three sequences' pages
PASSES = [
    [Segment(0, 3, A, 1), Segment(0, 2, B, 0)],
    [Segment(3, 1, A, 1), Segment(2, 4, B, 4), Segment(0, 2, C, 2)],
    [Segment(4, 14, A, 0)],
    [Segment(18, 5, A, 5)],  # the second pass's bucket, with fewer sequences and more pages
    [Segment(2, 1, C, 1)],
    [Segment(6, 1, B, 1), Segment(20, 2, A, 2)],  # over a rejected draft
]


def make_runner(runner_type, backend_type, device):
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
    model = Decoder(LlamaForCausalLM(config), backend_type(torch.device(device), torch.float32), 600)
    return runner_type(model, NUM_PAGES)


def tokens_for(passes, device):
    generator = torch.Generator().manual_seed(1)
    sizes = [sum(segment.length for segment in segments) for segments in passes]
    return [torch.randint(VOCAB, (size,), generator=generator).to(device) for size in sizes]


def run(runner, passes, tokens):
    return [runner.forward(ids, segments).clone() for ids, segments in zip(tokens, passes, strict=True)]


def assert_matches_plain_runner(runner, passes, logits):
    plain = make_runner(Runner, Backend, "cpu")
    expected = run(plain, passes, tokens_for(passes, "cpu"))
    options = {"atol": 2e-4, "rtol": 2e-4, "check_device": False}
    torch.testing.assert_close(logits, expected, **options)
    # Every page but the scratch page, so stray padding would show.
    torch.testing.assert_close(runner.cache.keys[:, :-1], plain.cache.keys[:, :-1], **options)
    torch.testing.assert_close(runner.cache.values[:, :-1], plain.cache.values[:, :-1], **options)


def check(runner, passes):
    assert_matches_plain_runner(runner, passes, run(runner, passes, tokens_for(passes, runner.device)))


def test_padding_goes_to_the_scratch_page():
    runner = make_runner(GraphRunner, Backend, "cpu")
    runner.warm_up()
    check(runner, PASSES)
    assert runner.cache.values[:, NUM_PAGES].any()


def test_padded_passes_through_triton():
    check(make_runner(GraphRunner, TritonBackend, "cuda" if HAS_CUDA else "cpu"), PASSES)


@pytest.mark.parametrize("length", [BUCKETS[-1], BUCKETS[-1] + 1])
def test_passes_around_the_largest_bucket(length):
    pages = list(range(NUM_PAGES))  # more than the longest context needs
    passes = [[Segment(0, length, pages, 2)], [Segment(length, 3, pages, 3)]]
    check(make_runner(GraphRunner, Backend, "cpu"), passes)


def test_a_bucket_shows_the_model_the_same_memory_whatever_the_depths(monkeypatch):
    """A graph replays addresses, shapes and Python values: none may vary within a bucket."""
    runner, seen = make_runner(GraphRunner, Backend, "cpu"), []
    forward = runner.model.forward

    def spy(tokens, batch, cache, rows):
        tensors = [tokens, rows, *(value for value in vars(batch).values() if torch.is_tensor(value))]
        seen.append((batch.max_query, *((t.data_ptr(), t.shape, t.stride()) for t in tensors)))
        return forward(tokens, batch, cache, rows)

    monkeypatch.setattr(runner.model, "forward", spy)
    run(runner, PASSES, tokens_for(PASSES, "cpu"))
    assert seen[0] == seen[1] == seen[3] != seen[4]


@pytest.fixture
def warm_runner():
    runner = make_runner(GraphRunner, TritonBackend, "cuda")
    runner.warm_up()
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
    tokens = tokens_for(PASSES, "cuda")
    torch.cuda._sleep(10**9)  # clock cycles: the device is still busy when every pass is queued
    torch.cuda.set_sync_debug_mode("error")
    try:
        logits = run(warm_runner, PASSES, tokens)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_matches_plain_runner(warm_runner, PASSES, logits)
