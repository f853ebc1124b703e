"""The Triton kernels of gated delta nets and experts: on CUDA if there is one, else under the interpreter."""

from dataclasses import replace

import pytest
import torch

from specrl.kernels.gpu.backend import TritonBackend
from specrl.kernels.layout import DeltaNet, DeltaShape, Experts, Mlp
from specrl.kernels.reference import Backend
from tests.kernels.test_triton import DEVICE, assert_close, both_dtypes, ints, ragged, randn

RING = 6


def delta_net(shape):
    torch.manual_seed(0)
    rates = torch.logspace(-3, 1, shape.value_heads, device=DEVICE)
    return DeltaNet(
        shape,
        None,
        randn(shape.taps, shape.channels),
        rates,
        4 * randn(len(rates)),
        randn(shape.value_dim),
        None,
    )


class Layer:
    """One layer's cache, with NaN wherever nothing may be read."""

    def __init__(self, backend, net):
        shape, self.backend, self.net = net.shape, backend, net
        self.states = torch.full(
            (4, shape.value_heads, shape.key_dim, shape.value_dim), torch.nan, device=DEVICE
        )
        self.recent = torch.full((4, RING, shape.kept), torch.nan, device=DEVICE, dtype=backend.dtype)

    def run(self, texts, *sequences, padding=0):
        """Each sequence is its text's index, its start and its end, then its row of the state plan."""
        batch, _ = ragged([(end - start, end) for _, start, end, *_ in sequences])
        projected = torch.cat(
            [*(texts[text, start:end] for text, start, end, *_ in sequences), texts[0, :padding]]
        )
        positions = torch.cat([batch.positions, batch.positions.new_zeros(padding)])
        batch = replace(batch, positions=positions, state_plan=ints([plan for _, _, _, *plan in sequences]))
        return self.backend.delta_net(self.net, projected, self.states, self.recent, batch, 1e-6)


def texts_for(shape, dtype):
    """Two texts, and a third that parts from the first after 7 tokens, as a rejected draft does."""
    texts = randn(3, 12, shape.kept + shape.value_heads * shape.value_dim, dtype=dtype)
    texts[2, :7] = texts[0, :7]
    return texts


def in_pieces(layer, texts):
    """The first text by a chunk, a draft and a replay; the second from a snapshot in its middle."""
    chunks = layer.run(texts, (0, 0, 5, 0, 0, 5, 0, 0), (1, 0, 9, 1, 0, 9, 8, 3), padding=2)
    draft = layer.run(texts, (2, 5, 9, 0, 0, 1, 0, 0))
    rest = layer.run(texts, (1, 8, 12, 3, 0, 4, 0, 0), (0, 7, 12, 0, 1, 6, 0, 0))
    assert not chunks[-2:].any()
    return torch.cat([chunks[:5], draft[:2], rest[4:], chunks[5:13], rest[:4]])


@both_dtypes
@pytest.mark.parametrize(
    "shape", [DeltaShape(1, 2, 16, 16, 4), DeltaShape(2, 2, 24, 20, 3)], ids=["even", "odd"]
)
def test_the_delta_net_gives_the_same_bits_however_a_text_is_cut(shape, dtype):
    net, texts = delta_net(shape), texts_for(shape, dtype)
    whole = (0, 0, 12, 0, 0, 12, 0, 0), (1, 0, 12, 1, 0, 12, 0, 0)
    ours, reference = (
        Layer(kind(DEVICE, dtype), net).run(texts, *whole) for kind in (TritonBackend, Backend)
    )
    assert_close(ours, reference, dtype)
    assert torch.equal(in_pieces(Layer(TritonBackend(DEVICE, dtype), net), texts), ours)
    assert_close(in_pieces(Layer(Backend(DEVICE, dtype), net), texts), reference, dtype)


def experts_on(backend, count, top_k, normalises, has_shared):
    torch.manual_seed(0)
    router, *matrices = (
        randn(*size) / 6 for size in ((count + has_shared, 40), (count, 48, 40), (count, 40, 24))
    )
    router[1] = router[0]  # a tie
    shared = Mlp(*(backend.pack(matrix[0]) for matrix in matrices)) if has_shared else None
    return Experts(
        count,
        top_k,
        normalises,
        backend.pack(router, is_head=True),
        *map(backend.pack_experts, matrices),
        shared,
    )


@pytest.mark.parametrize("settings", [(5, 3, True, True), (2, 1, False, False)])
def test_experts_match_the_reference_and_give_a_token_the_same_bits_in_any_batch(settings):
    ours, reference = TritonBackend(DEVICE, torch.float32).batch_invariant(), Backend(DEVICE, torch.float32)
    experts, x = experts_on(ours, *settings), randn(40, 40)
    out = ours.experts(experts, x, ragged([(38, 38)])[0])  # two rows of padding
    assert_close(out[:38], reference.experts(experts_on(reference, *settings), x[:38], None))
    assert out.isfinite().all() and torch.equal(ours.experts(experts, x[:1], ragged([(1, 1)])[0]), out[:1])


def test_8_bit_matrices_match_the_reference_and_a_tile_of_padding_is_skipped():
    ours, reference = TritonBackend(DEVICE, torch.float32).batch_invariant(), Backend(DEVICE, torch.float32)
    weights, x = randn(3, 48, 40), randn(70, 40)
    stored, linear = ours.pack_experts(weights, quantize=True), ours.pack(weights[0], quantize=True)
    rounded = stored.weights * stored.scales.view(3, 48, 1)
    assert stored.nbytes == weights.numel() and (rounded - weights).abs().max() < 0.02
    assert_close(linear(x), x @ rounded[0].T)
    own, plain = (experts_on(backend, 3, 2, True, False) for backend in (ours, reference))
    own, plain = replace(own, gate_up=stored), replace(plain, gate_up=reference.pack_experts(rounded))
    assert_close(ours.experts(own, x[:9], ragged([(9, 9)])[0]), reference.experts(plain, x[:9], None))
    whole, linear.current.num_tokens = linear(x), ints([64])
    assert torch.equal(linear(x)[:64], whole[:64]) and not linear(x)[64:].any()


@both_dtypes
def test_a_split_matmul_with_its_norm_and_a_gated_one_match_the_reference(dtype):
    ours, reference = TritonBackend(DEVICE, dtype).batch_invariant(), Backend(DEVICE, dtype)
    weight, bias = randn(42, 300, dtype=dtype) / 17, randn(42, dtype=dtype)
    x, residual, linear = randn(3, 300, dtype=dtype), randn(3, 42, dtype=dtype), ours.pack(weight, bias)
    whole, parts = reference.pack(weight, bias)(x), linear.in_parts(x)
    assert len(parts) > 1 and torch.equal(linear.in_parts(x[2:]), parts[:, 2:])
    normed = ours.add_rms_norm(parts, residual, bias, 1e-6)
    assert_close(normed, reference.add_rms_norm(whole, residual, bias, 1e-6), dtype)
    assert_close(linear.gated(x), reference.gated_activation(whole), dtype)
