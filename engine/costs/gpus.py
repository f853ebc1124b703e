"""The seconds of a pass on GPUs in tensor parallel, as a sum over its kinds of kernel.

The constants come from `python -m benchmarks.gpu_costs fit`, and docs/hardware.md gives their error.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from specrl.engine.costs.model import PassCost
from specrl.engine.costs.shapes import Shape, Weights

FITTED = Path(__file__).with_name("fitted.json")
SIZES = (1, *(round(2 ** (half / 2)) for half in range(2, 31)))  # tokens, up to 32,768
LOGIT_TOKENS = 1024  # the tokens of a larger pass are a prompt's, which need no logits
ACTIVATION_BYTES = 2


class Gpu(NamedTuple):
    """From its data sheet."""

    bandwidth: float  # bytes/s
    flops: float  # dense, in 16 bits
    narrowest: int  # the bits of its fastest floating-point matmul; each halving doubles the rate
    memory: float  # bytes, as the driver reports them
    link: float  # bytes/s to the other GPUs, one way


GPUS = {
    "a100": Gpu(2.039e12, 312e12, 16, 85.9e9, 300e9),
    "h100": Gpu(3.35e12, 989e12, 8, 85.5e9, 450e9),
    "h200": Gpu(4.8e12, 989e12, 8, 150.8e9, 450e9),
    "b200": Gpu(8e12, 2250e12, 4, 192.3e9, 900e9),
    "l40s": Gpu(0.864e12, 362e12, 8, 48.3e9, 32e9),
    "rtx4090": Gpu(1.008e12, 165e12, 8, 25.8e9, 32e9),
}
# Each engine's default for the tokens in a pass. vLLM's server raises its own to 8,192 on an H100, but the
# published runs match its scheduler's default far better.
ENGINES = {"vllm": 2048, "sglang": 8192, "trtllm": 8192}


class Constants(NamedTuple):
    """For one engine. A share is of the data sheet's rate, and the rest are seconds."""

    bandwidth_share: float  # in streaming weights
    compute_share: float  # of a wide 16-bit matmul
    narrow_compute_share: float  # of a wide matmul in fewer bits
    half_width: float  # of a shard whose matmuls reach half of those shares
    attention_bandwidth_share: float
    attention_compute_share: float
    expert_bandwidth_share: float
    expert_compute_share: float
    routing_exponent: float  # n tokens reach as many experts as n to this power would if they chose evenly
    activation_copies: float  # how often a layer's small kernels move a token's hidden state
    link_share: float
    all_reduce: float  # the latency of one, for each doubling of the GPUs
    launch: float  # of a layer's kernels
    expert_launch: float  # more for a layer with experts
    per_sequence: float  # on the host, and in sampling
    front_end: float  # from a client to the scheduler and back, which delays the first token


@cache
def fitted() -> dict[str, Any]:
    """`constants`, their cross-validated `error`, and the `range` of the runs that they were fitted to."""
    stored: dict[str, Any] = json.loads(FITTED.read_bytes())
    return stored


def constants_for(engine: str, table: Mapping[str, float] | None = None) -> Constants:
    """The table has each constant, and for some a factor named `constant.engine`."""
    known = table or fitted()["constants"]
    return Constants(*(known[name] * known.get(f"{name}.{engine}", 1) for name in Constants._fields))


@dataclass(frozen=True)
class GpuGroup:
    """GPUs in tensor parallel. Methods take a number of tokens, or an array of them."""

    gpu: Gpu
    count: int
    constants: Constants

    @property
    def bandwidth(self) -> float:
        return self.count * self.gpu.bandwidth

    @property
    def flops(self) -> float:
        return self.count * self.gpu.flops

    def _matmuls(self, model: Shape, weights: Weights, read: Any, products: Any) -> Any:
        """`read` and `products` are in passes over the weights, at the efficiency of dense matmuls."""
        c, bits = self.constants, max(weights.precision.arithmetic_bits, self.gpu.narrowest)
        share = c.compute_share if bits == 16 else c.narrow_compute_share
        rate = self.flops * 16 / bits * share / (1 + c.half_width * self.count / model.hidden)
        streaming = read * weights.bytes / (self.bandwidth * c.bandwidth_share)
        return np.hypot(streaming, products * 2 * weights.size / rate)  # the two overlap, but not wholly

    def layer_seconds(self, model: Shape, tokens: Any) -> Any:
        """Of all layers, attention aside."""
        c, moved = self.constants, tokens * model.hidden * ACTIVATION_BYTES
        small = c.launch + c.activation_copies * moved / self.gpu.bandwidth
        ring = 2 * (1 - 1 / self.count) * moved / (self.gpu.link * c.link_share)
        all_reduce = c.all_reduce * np.log2(self.count) + ring
        reached = 1 - (1 - model.expert_share) ** (tokens**c.routing_exponent)
        products = tokens * model.expert_share / c.expert_compute_share
        return (
            model.layers * (small + 2 * all_reduce)
            + model.expert_layers * c.expert_launch
            + self._matmuls(model, model.dense, 1, tokens)
            + self._matmuls(model, model.experts, reached / c.expert_bandwidth_share, products)
        )

    def pass_seconds(self, model: Shape, tokens: Any) -> Any:
        logits = self._matmuls(model, model.output, 1, np.minimum(tokens, LOGIT_TOKENS))
        return self.layer_seconds(model, tokens) + logits

    def rates(self, model: Shape, context: int | None) -> tuple[float, float, float]:
        """PassCost's `per_sequence`, `per_context` and `per_pair`."""
        c = self.constants
        bandwidth = self.bandwidth * c.attention_bandwidth_share
        return (
            c.per_sequence + 2 * model.state_bytes / bandwidth,  # a state is read, and written back
            model.cache_bytes_per_token(context, self.count) / bandwidth,
            model.cached_per_token(context)
            * model.flops_per_cached
            / (self.flops * c.attention_compute_share),
        )

    def pass_cost(self, model: Shape, context: int | None, block: int = 0) -> PassCost:
        """A drafter with a `block` puts that many tokens of each sequence into its pass."""
        seconds = self.pass_seconds(model, np.array(SIZES) * max(block, 1))
        per_prefill_token = float(self.layer_seconds(model, SIZES[-1])) / SIZES[-1]
        flops = 2 * model.active_weights * max(block, 1)
        return PassCost(
            SIZES, tuple(seconds.tolist()), *self.rates(model, context), per_prefill_token, flops, block
        )
