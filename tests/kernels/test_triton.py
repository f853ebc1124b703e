"""Each Triton kernel against the reference: on CUDA when there is one, else under the interpreter."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from specrl.kernels.gpu import truncation
from specrl.kernels.gpu.backend import TritonBackend
from specrl.kernels.gpu.sampling import CHUNK, uniform_noise
from specrl.kernels.layout import RaggedBatch
from specrl.kernels.noise import NO_NOISE, gumbel
from specrl.kernels.paging import PAGE_SIZE
from specrl.kernels.reference import Backend
from tests.tiny import noise_key

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
HALF = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16  # the interpreter has no bfloat16
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=["float32", "half"])
REFERENCE, TRITON = Backend(DEVICE, torch.float32), TritonBackend(DEVICE, torch.float32)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def ints(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def assert_close(actual, expected, dtype=torch.float32):
    torch.testing.assert_close(actual, expected, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])


def ragged(spans):
    """A batch of (new tokens, context length) spans over shuffled pages, and the number of pages."""
    width = max(-(-context // PAGE_SIZE) for _, context in spans)
    table = torch.randperm(len(spans) * width).view(len(spans), width).tolist()
    positions, slots, starts = [], [], [0]
    for pages, (new, context) in zip(table, spans, strict=True):
        positions += range(context - new, context)
        slots += [pages[p // PAGE_SIZE] * PAGE_SIZE + p % PAGE_SIZE for p in range(context - new, context)]
        starts.append(len(positions))
    arrays = (positions, slots, starts, [context for _, context in spans], table)
    return RaggedBatch(*map(ints, arrays), max(new for new, _ in spans)), len(spans) * width


def filled_cache(batch, num_pages, kv_heads, head_dim, dtype):
    """Keys or values for every context, and NaN in the slots that attention must not read."""
    cache = torch.full((num_pages, kv_heads, PAGE_SIZE, head_dim), torch.nan, dtype=dtype, device=DEVICE)
    for pages, context in zip(batch.page_table, batch.context_lengths.tolist(), strict=True):
        positions = torch.arange(context, device=DEVICE)
        where = (pages[positions // PAGE_SIZE], slice(None), positions % PAGE_SIZE)
        cache[where] = randn(context, kv_heads, head_dim, dtype=dtype)
    return cache


def check_attention(spans, heads, dtype=torch.float32, *, window=0, softcap=0.0, programs=None, padding=0):
    num_heads, kv_heads, head_dim = heads
    batch, num_pages = ragged(spans)
    if padding:  # as a graph's bucket has it
        table = batch.page_table.T.contiguous().T
        batch = replace(batch, page_table=table, max_query=len(batch.positions) + padding)
    keys, values = (filled_cache(batch, num_pages, kv_heads, head_dim, dtype) for _ in range(2))
    q = randn(len(batch.positions) + padding, num_heads + 1, head_dim, dtype=dtype)[:, 1:]
    backend = TritonBackend(DEVICE, dtype)
    backend.resident_programs = programs or backend.resident_programs
    options = (batch, head_dim**-0.5, window, softcap)
    expected = REFERENCE.attention(q.float(), keys.float(), values.float(), *options)
    assert_close(backend.attention(q, keys, values, *options), expected.to(dtype), dtype)


@both_dtypes
@pytest.mark.parametrize("shape", [(1, 7), (3, 576), (2, 4096)])
def test_add_rms_norm(shape, dtype):
    arguments = (randn(*shape, dtype=dtype), randn(*shape, dtype=dtype), randn(shape[1], dtype=dtype), 1e-5)
    assert_close(TRITON.add_rms_norm(*arguments), REFERENCE.add_rms_norm(*arguments), dtype)


@both_dtypes
@pytest.mark.parametrize(("tokens", "width"), [(1, 5), (3, 1100)])
def test_gated_activation(tokens, width, dtype):
    gate_up = randn(tokens, 2 * width, dtype=dtype)
    gate_up[0, :2] = torch.tensor([-200.0, 200.0])
    assert_close(TRITON.gated_activation(gate_up), REFERENCE.gated_activation(gate_up), dtype)


@both_dtypes
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(1, 1, 16), (9, 3, 40)])
def test_rotate_and_store(heads, kv_heads, head_dim, dtype):
    batch, num_pages = ragged([(3, 18), (0, 4), (1, 1)])
    qkv = randn(4, heads + 2 * kv_heads, head_dim, dtype=dtype).split([heads, kv_heads, kv_heads], dim=1)
    angles = randn(18, head_dim // 2)
    actual = randn(2, num_pages, kv_heads, PAGE_SIZE, head_dim, dtype=dtype)
    expected = actual.clone()
    assert_close(
        TRITON.rotate_and_store(*qkv, angles.cos(), angles.sin(), *actual, batch),
        REFERENCE.rotate_and_store(*qkv, angles.cos(), angles.sin(), *expected, batch),
        dtype,
    )
    assert_close(actual, expected, dtype)


@both_dtypes
@pytest.mark.parametrize("heads", [(2, 2, 8), (6, 2, 40), (20, 1, 16)], ids=str)
def test_attention_over_mixed_depths(heads, dtype):
    check_attention([(0, 0), (1, 1), (6, 37), (0, 20), (2, 16), (0, 0)], heads, dtype)


@both_dtypes
def test_attention_over_a_prompt_of_several_tiles(dtype):
    check_attention([(21, 21), (1, 70)], (7, 1, 24), dtype)


@pytest.mark.parametrize("window", [1, 5, 33])
def test_attention_in_a_sliding_window(window):
    check_attention([(9, 75), (3, 3)], (2, 1, 16), window=window)


def test_attention_with_capped_scores():
    check_attention([(3, 40)], (2, 1, 16), softcap=1.5)


@pytest.mark.parametrize(
    ("spans", "window", "programs"),
    [
        pytest.param([(2, 1300)], 0, 12, id="more splits than one merge reads"),
        pytest.param([(1, 9), (5, 300), (0, 500), (1, 129)], 0, 12, id="splits differ"),
        pytest.param([(1, 260), (1, 260), (1, 260)], 0, 4, id="every share is rounded up"),
        pytest.param([(4, 400)], 129, 4, id="in a window"),
        pytest.param([(4, 129)], 0, 2, id="at a block's edge"),
    ],
)
def test_attention_split_across_programs(spans, window, programs):
    check_attention(spans, (3, 1, 24), window=window, programs=programs)


def test_attention_with_splits_that_a_token_cannot_see():
    check_attention([(130, 130)], (1, 1, 16), HALF, programs=8)


def test_attention_zeroes_tokens_that_no_sequence_owns():
    check_attention([(2, 200), (1, 5), (0, 0)], (4, 2, 16), programs=8, padding=3)


@pytest.mark.gpu
@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs CUDA")
@pytest.mark.parametrize("heads", [(32, 8, 128), (32, 8, 64), (8, 4, 256)], ids=str)
@pytest.mark.parametrize("spans", [[(1, 8000)], [(8, 4000), (1, 17)], [(700, 900)] + [(3, 250)] * 40])
def test_attention_at_real_sizes(spans, heads):
    check_attention(spans, heads, HALF)


@pytest.mark.gpu
@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs CUDA")
def test_pages_past_two_billion_elements():
    num_pages, page = 2**31 // (PAGE_SIZE * 64) + 1, 2**31 // (PAGE_SIZE * 64)
    if torch.cuda.mem_get_info()[0] < 10 * 2**30:
        pytest.skip("needs 10 GiB of free GPU memory")
    keys, values = torch.zeros(2, num_pages, 1, PAGE_SIZE, 64, dtype=HALF, device=DEVICE)
    batch = RaggedBatch(*map(ints, ([0], [page * PAGE_SIZE], [0, 1], [1], [[page]])), 1)
    q, k, v = randn(3, 1, 1, 64, dtype=HALF)
    q = TRITON.rotate_and_store(q, k, v, randn(1, 32), randn(1, 32), keys, values, batch)
    assert torch.equal(values[page, :, 0], v[0])
    assert torch.equal(TRITON.attention(q, keys, values, batch, 1.0), v)


@triton.jit
def _uniform_kernel(keys_ptr, out_ptr, VOCAB: tl.constexpr):
    row, ids = tl.program_id(0), tl.arange(0, VOCAB)
    tl.store(out_ptr + row * VOCAB + ids, uniform_noise(tl.load(keys_ptr + row), ids))


def test_noise_has_the_references_bits():
    keys = ints([1, 2**31, 2**32 - 1, 2**63 - 1, noise_key(3, 1, 99)], torch.int64)
    uniform = torch.empty(len(keys), 4096, device=DEVICE)
    _uniform_kernel[(len(keys),)](keys, uniform, VOCAB=4096)
    assert torch.equal(-torch.log(-torch.log(uniform)), gumbel(keys, 4096))


@both_dtypes
@pytest.mark.parametrize("vocab", [3, 2 * CHUNK + 77])
@pytest.mark.parametrize("noisy", [False, True])
def test_sample(noisy, vocab, dtype):
    logits = randn(4, vocab + 5, dtype=dtype)[:, :vocab]
    logits[2, : vocab - 2] = -torch.inf  # whole chunks, as top-k leaves them
    keys = ints([noise_key(0, 0, 0), NO_NOISE, noise_key(0, 0, 2), 2**63 - 1], torch.int64) if noisy else None
    assert_close(TRITON.sample(logits, keys), REFERENCE.sample(logits, keys))


def test_sample_takes_the_first_of_equal_logits():
    logits = torch.zeros(2, 3 * CHUNK, device=DEVICE)
    logits[1, [CHUNK + 9, CHUNK + 700, 2 * CHUNK]] = 1
    assert TRITON.sample(logits, None)[0].tolist() == [0, CHUNK + 9]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_sample_stays_in_the_vocabulary_without_a_finite_logit(value):
    tokens, _ = TRITON.sample(torch.full((1, 2 * CHUNK + 1), value, device=DEVICE), None)
    assert 0 <= tokens.item() <= 2 * CHUNK


@pytest.fixture
def rows_alike(monkeypatch):
    """A GPU's matmul treats every row of a tile alike. The BLAS behind the interpreter's does not."""
    if DEVICE.type == "cpu":
        monkeypatch.setattr(
            np, "matmul", lambda a, b, dtype: (a.astype(dtype)[:, :, None] * b.astype(dtype)).sum(1)
        )


@pytest.mark.usefixtures("rows_alike")
@both_dtypes
@pytest.mark.parametrize("window", [0, 70])
def test_exact_attention_gives_the_same_bits_at_any_depth_and_beside_any_neighbour(window, dtype):
    context, heads, exact = 530, (4, 1, 16), TRITON.batch_invariant()  # the keys wrap around the splits
    whole, num_pages = ragged([(1, context), (1, 90)])
    keys, values = (filled_cache(whole, num_pages, 1, 16, dtype) for _ in range(2))
    q = randn(2, context, heads[0], 16, dtype=dtype)

    def watched(backend, *spans):
        """The result at position 520 of sequence 0, in a pass of (sequence, first position, tokens)."""
        positions = [range(first, first + count) for _, first, count in spans]
        flat, starts = [p for part in positions for p in part], np.cumsum([0, *map(len, positions)]).tolist()
        table = whole.page_table[[span[0] for span in spans]]
        batch = RaggedBatch(*map(ints, (flat, flat, starts, [p.stop for p in positions])), table, len(flat))
        queries = torch.cat([q[owner, first : first + count] for owner, first, count in spans])
        return backend.attention(queries, keys, values, batch, 0.25, window)[flat.index(520)]

    alone = watched(exact, (0, 520, 1))
    assert_close(alone, watched(REFERENCE, (0, 520, 1)), dtype)
    passes = [[(0, 520, 8)], [(0, 510, 11)], [(1, 87, 3), (0, 519, 3)], [(0, 520, 1), (1, 0, 5)]]
    assert all(torch.equal(watched(exact, *spans), alone) for spans in passes)
    if dtype == torch.float32:  # which is what the usual kernel does not promise
        assert not all(torch.equal(watched(TRITON, *spans), alone) for spans in passes)


@pytest.mark.usefixtures("rows_alike")
@both_dtypes
@pytest.mark.parametrize("has_bias", [False, True])
def test_the_exact_matmul_gives_a_row_the_same_bits_in_any_batch(has_bias, dtype):
    weight, x = randn(45, 200, dtype=dtype) / 14, randn(70, 200, dtype=dtype)
    bias = randn(45, dtype=dtype) if has_bias else None
    exact = TritonBackend(DEVICE, dtype).batch_invariant()
    logits = exact.pack(weight, bias, is_head=True)
    assert_close(logits(x), REFERENCE.pack(weight, bias)(x.float()))
    assert torch.equal(logits(x[66:67]), logits(x)[66:67]) and logits(x[:0]).shape == (0, 45)
    assert torch.equal(exact.pack(weight, bias)(x), logits(x).to(dtype))


@both_dtypes
def test_head_norm(dtype):
    arguments = (randn(3, 7, 24, dtype=dtype)[:, 2:5], randn(24, dtype=dtype), 1e-5)
    assert_close(TRITON.head_norm(*arguments), REFERENCE.head_norm(*arguments), dtype)


def test_filters_over_several_blocks():
    scores = 3 * randn(2, 2 * truncation.BLOCK + 5)
    limits, expected = (ints([50, 0], torch.int64), ints([1, 0.9], torch.float32)), scores.clone()
    TRITON.keep_likeliest(scores, *limits)
    REFERENCE.keep_likeliest(expected, *limits)
    assert torch.equal(scores, expected) and scores[0].isfinite().sum() == 50
