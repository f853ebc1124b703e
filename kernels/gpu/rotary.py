"""Rotary positions and the cache write, in one pass over each token."""

# Triton reads a kernel's annotations as its own types.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl
from torch import Tensor

from specrl.kernels.layout import RaggedBatch
from specrl.kernels.paging import PAGE_SIZE

MOST_HEADS = 64  # for one program: more would not fit in its registers


@triton.jit(do_not_specialize=["positions_ptr", "slots_ptr"])
def _rotate_and_store_kernel(
    q_ptr,
    k_ptr,
    v_ptr,
    cos_ptr,
    sin_ptr,
    keys_ptr,
    values_ptr,
    out_ptr,
    positions_ptr,
    slots_ptr,
    q_token_stride,
    q_head_stride,
    k_token_stride,
    k_head_stride,
    v_token_stride,
    v_head_stride,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ROTATED: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KV_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    position = tl.load(positions_ptr + token).to(tl.int64)
    slot = tl.load(slots_ptr + token).to(tl.int64)
    dims = tl.arange(0, BLOCK_HALF)[None, :]
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    kv_heads = tl.arange(0, BLOCK_KV_HEADS)[:, None]
    in_q = (heads < HEADS) & (dims < HALF)
    in_kv = (kv_heads < tl.where(tl.program_id(1) == 0, KV_HEADS, 0)) & (dims < HALF)

    # Dimensions that do not rotate are paired too, with a cosine of 1.
    low, high = dims, dims + HALF
    if ROTATED < HALF:
        low, high = (
            tl.where(dims < ROTATED, low, dims + ROTATED),
            tl.where(dims < ROTATED, dims + ROTATED, high),
        )

    # Every load comes before the first store, so that they are all in flight together.
    q_ptrs = q_ptr + token * q_token_stride + heads * q_head_stride
    k_ptrs = k_ptr + token * k_token_stride + kv_heads * k_head_stride
    v_ptrs = v_ptr + token * v_token_stride + kv_heads * v_head_stride + dims
    q_low = tl.load(q_ptrs + low, in_q, 0.0).to(tl.float32)
    q_high = tl.load(q_ptrs + high, in_q, 0.0).to(tl.float32)
    k_low = tl.load(k_ptrs + low, in_kv, 0.0).to(tl.float32)
    k_high = tl.load(k_ptrs + high, in_kv, 0.0).to(tl.float32)
    v_low = tl.load(v_ptrs, in_kv, 0.0)
    v_high = tl.load(v_ptrs + HALF, in_kv, 0.0)
    cos = tl.load(cos_ptr + position * ROTATED + dims, dims < ROTATED, 1.0)
    sin = tl.load(sin_ptr + position * ROTATED + dims, dims < ROTATED, 0.0)

    out_ptrs = out_ptr + (token * HEADS + heads) * (2 * HALF)
    tl.store(out_ptrs + low, q_low * cos - q_high * sin, in_q)
    tl.store(out_ptrs + high, q_high * cos + q_low * sin, in_q)
    cached = ((slot // PAGE * KV_HEADS + kv_heads) * PAGE + slot % PAGE) * (2 * HALF)
    tl.store(keys_ptr + cached + low, k_low * cos - k_high * sin, in_kv)
    tl.store(keys_ptr + cached + high, k_high * cos + k_low * sin, in_kv)
    tl.store(values_ptr + cached + dims, v_low, in_kv)
    tl.store(values_ptr + cached + dims + HALF, v_high, in_kv)


def rotate_and_store(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos: Tensor,
    sin: Tensor,
    keys: Tensor,
    values: Tensor,
    batch: RaggedBatch,
) -> Tensor:
    """`keys` and `values` are contiguous, and keep the reference's order inside a page."""
    num_tokens, num_heads, head_dim = q.shape
    num_kv_heads = k.shape[1]
    out = q.new_empty(q.shape)
    _rotate_and_store_kernel[(num_tokens, triton.cdiv(num_heads, MOST_HEADS))](
        q,
        k,
        v,
        cos.contiguous(),
        sin.contiguous(),
        keys,
        values,
        out,
        batch.positions,
        batch.slots,
        *q.stride()[:2],
        *k.stride()[:2],
        *v.stride()[:2],
        HEADS=num_heads,
        KV_HEADS=num_kv_heads,
        HALF=head_dim // 2,
        ROTATED=cos.shape[1],
        PAGE=PAGE_SIZE,
        BLOCK_HEADS=min(triton.next_power_of_2(num_heads), MOST_HEADS),
        BLOCK_KV_HEADS=triton.next_power_of_2(num_kv_heads),
        BLOCK_HALF=triton.next_power_of_2(head_dim // 2),
        num_warps=8,
    )
    return out
