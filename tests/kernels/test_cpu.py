"""The compiled kernels against the reference, at every vector width."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from specrl.engine.models.decoder import Decoder
from specrl.kernels.cpu.backend import CpuBackend
from specrl.kernels.layout import RaggedBatch
from specrl.kernels.noise import NO_NOISE, gumbel
from specrl.kernels.paging import PAGE_SIZE
from specrl.kernels.reference import Backend
from tests.tiny import Segment, bare_runner, build_model, forward, noise_key

CPU = torch.device("cpu")
REFERENCE = Backend(CPU, torch.float32)


WIDTHS = {
    "own": (),
    "4": ("-DLANES=4",),
    "8": ("-DLANES=8",),
    # Vectors wider than the processor's take half a minute to optimise fully. AMX would replace them.
    "16": ("-DLANES=16", "-Og", "-U__AMX_BF16__"),
}


@pytest.fixture(scope="module", params=WIDTHS.values(), ids=WIDTHS)
def backend(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPECRL_MATMUL", "native")
        built = CpuBackend(CPU, torch.float32, request.param)
    if built.form != "native":
        pytest.skip("no C compiler")
    return built


@pytest.fixture(autouse=True)
def _seeded_on_one_thread():
    torch.manual_seed(0)
    yield
    torch.set_num_threads(1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.int8], ids=str)
def test_matmul_matches_the_reference(backend, dtype):
    shapes = [(1, 1), (7, 3), (33, 65), (130, 17), (64, 128), (300, 2500)]  # the last takes several chunks
    for (outputs, inputs), has_bias in itertools.product(shapes, (False, True)):
        weight, bias = torch.randn(outputs, inputs), torch.randn(outputs) if has_bias else None
        weight = weight if dtype == torch.int8 else weight.to(dtype)
        linear = backend.pack(weight, bias, quantize=dtype == torch.int8)
        tolerance = 0.08 * inputs**0.5 if dtype == torch.int8 else 1e-3  # eight standard deviations
        for rows in (0, 1, 2, 3, 5, 6, 7, 12, 13, 16, 17, 25, 32, 33):
            x = torch.randn(rows, inputs)
            torch.testing.assert_close(
                linear(x), F.linear(x, weight.float(), bias), atol=tolerance, rtol=1e-4
            )


def test_one_huge_input_costs_the_drafter_no_precision_in_other_blocks(backend):
    block = 64 if backend._library.has_integer_dots() else 256  # the inputs that share a scale
    weight, x = torch.randn(40, 512), torch.randn(3, 512)
    weight[:, :block], x[:, 5] = 0, 1e4
    error = backend.pack(weight, quantize=True)(x) - F.linear(x, weight)
    assert error.norm() < 0.02 * F.linear(x, weight).norm()


def test_a_large_input_costs_its_own_block_little(backend):
    weight, x = torch.randn(40, 64), torch.randn(30, 64)
    weight[:, 5], x[:, 5] = 0, 40  # plain 8-bit steps would be off by 9%
    error = backend.pack(weight, quantize=True)(x) - F.linear(x, weight)
    assert error.norm() < 0.05 * F.linear(x, weight).norm()


@pytest.mark.parametrize("quantize", [False, True])
def test_a_long_row_has_the_same_bits_beside_any_number_of_others(backend, quantize):
    linear = backend.pack(torch.randn(200, 4500).bfloat16(), quantize=quantize)
    x = torch.randn(40, 4500)
    alone = torch.cat([linear(row[None]) for row in x])
    torch.set_num_threads(2)
    for rows in (2, 3, 4, 7, 12, 13, 17, 32, 40):
        assert torch.equal(linear(x[:rows]), alone[:rows])


def test_float16_subnormals_and_a_zero_row_survive(backend):
    weight = torch.tensor([[6e-8, -3e-6, 65504.0], [0, 0, 0]], dtype=torch.float16)
    assert torch.equal(backend.pack(weight)(torch.eye(3)), weight.float().T)
    assert not backend.pack(weight, quantize=True)(torch.eye(3))[:, 1].any()


def test_weights_are_narrowed_only_where_that_loses_nothing(backend):
    weight = torch.randn(64, 64)
    assert backend.pack(weight).nbytes == 4 * weight.numel()
    assert backend.pack(weight.bfloat16().float()).nbytes == 2 * weight.numel()
    assert backend.pack(weight, quantize=True).nbytes == weight.numel()


def test_a_wrong_width_is_refused_before_memory_is_read(backend):
    with pytest.raises(ValueError, match="Expected"):
        backend.pack(torch.ones(4, 8))(torch.ones(2, 7))


def ragged(spans, tables):
    places = [(row, at) for row, (start, count) in enumerate(spans) for at in range(start, start + count)]
    arrays = (
        [at for _, at in places],
        [tables[row][at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE for row, at in places],
        list(itertools.accumulate((count for _, count in spans), initial=0)),
        list(map(sum, spans)),
        tables,
    )
    return RaggedBatch(*(torch.tensor(x, dtype=torch.int32) for x in arrays), max(n for _, n in spans))


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(1, 1, 16), (9, 3, 64), (5, 1, 48), (4, 2, 24)])
@pytest.mark.parametrize(("window", "softcap"), [(0, 0), (1, 0), (19, 0), (0, 2.0)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_attention_matches_the_reference(backend, heads, kv_heads, head_dim, window, softcap, dtype):
    spans = [(0, 1), (15, 2), (7, 0), (0, 37), (70, 9), (31, 1)]
    tables = torch.randperm(30).view(6, 5).tolist()
    whole, new = ragged([(0, sum(span)) for span in spans], tables), ragged(spans, tables)
    k, v = torch.randn(2, len(whole.positions), kv_heads, head_dim)
    q = torch.randn(len(new.positions), heads, head_dim)
    results = []
    for each in (backend, REFERENCE):
        keys, values = 100 * torch.randn(2, 30, kv_heads, PAGE_SIZE, head_dim).to(dtype)  # stale pages
        each.store(k, v, keys, values, whole)
        results.append(each.attention(q, keys, values, new, 0.3, window, softcap))
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("vocab", [1, 3, 17, 250, 4099])
def test_sampling_matches_the_reference(backend, vocab):
    logits = 3 * torch.randn(40, vocab + 5)[:, :vocab]
    logits[::3, 1::2] = -torch.inf
    keys = torch.tensor([noise_key(1, 0, row) if row % 4 else NO_NOISE for row in range(40)])
    for rows, noise in itertools.product((logits, logits.bfloat16(), logits.T.contiguous().T), (None, keys)):
        torch.testing.assert_close(backend.sample(rows, noise), REFERENCE.sample(rows, noise))


def test_a_tie_goes_to_the_first_token(backend):
    logits = torch.zeros(1, 100)
    logits[0, [37, 21, 53, 64]] = 1
    assert backend.sample(logits, None)[0].item() == 21


def test_noise_is_the_shared_noise(backend):
    """With the noise taken off beforehand, all tokens tie exactly if the kernel puts the same back."""
    keys = torch.tensor([noise_key(seed, 1, 5) for seed in range(64)])
    _, shares = backend.sample(-gumbel(keys, 1001), keys)
    torch.testing.assert_close(shares, torch.full((64,), 1 / 1001), atol=0, rtol=2e-5)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("quantize", [False, True])
def test_logits_are_the_same_bits_alone_in_a_batch_and_inside_a_draft(backend, threads, quantize):
    source = build_model("qwen3", hidden_size=72, intermediate_size=101, vocab_size=251).bfloat16()
    runner = bare_runner(Decoder(source, backend, 64, quantize=quantize), 8)
    text, other = torch.randint(251, (2, 40))
    alone = torch.cat([forward(runner, text[i : i + 1], [Segment(i, 1, [0, 1, 2], 1)]) for i in range(40)])

    torch.set_num_threads(threads)
    segments = [Segment(0, 23, [6, 7], 0), Segment(0, 31, [5, 3, 4], 31)]
    in_batch = forward(runner, torch.cat([other[:23], text[:31]]), segments)
    in_draft = forward(runner, torch.cat([text[31:33], other[:3]]), [Segment(31, 5, [5, 3, 4], 5)])
    after_rejection = forward(runner, text[33:], [Segment(33, 7, [5, 3, 4], 7)])
    assert torch.equal(torch.cat([in_batch, in_draft[:2], after_rejection]), alone)


def test_two_threads_sample_as_one_does(backend):
    logits, keys = torch.randn(9, 777), torch.arange(9)
    expected = backend.sample(logits, keys)
    torch.set_num_threads(2)
    torch.testing.assert_close(backend.sample(logits, keys), expected, atol=0, rtol=0)
