"""What the cost model must know of a model. checkpoints.py counts it from a hub configuration."""

from dataclasses import dataclass, replace
from typing import NamedTuple

STATE_BYTES = 4  # for one number of a recurrent state
USUAL_VOCABULARY = 128_256


class Precision(NamedTuple):
    bits: float  # stored for a weight, with its share of the scales
    arithmetic_bits: int = 16  # of the matmul's inputs; 16 where only the weights are quantised


WHOLE = Precision(16)
PRECISIONS = {"8bit": Precision(8), "fp8": Precision(8, 8), "4bit": Precision(4.25)}


class Weights(NamedTuple):
    """Weights that play one part. If their precisions differ, `precision.bits` is the mean."""

    size: float = 0.0
    precision: Precision = WHOLE

    @property
    def bytes(self) -> float:
        return self.size * self.precision.bits / 8

    def scaled(self, factor: float) -> "Weights":
        return self._replace(size=self.size * factor)


NO_WEIGHTS = Weights()


@dataclass(frozen=True)
class Shape:
    name: str
    layers: int
    hidden: int
    dense: Weights  # of the layers, that every token is multiplied by
    output: Weights  # the output layer
    cache_heads: int  # over more GPUs than these the cache is copied; 1 for latent attention
    full_cache: float  # numbers for a token, in the layers that keep all of the context
    flops_per_cached: float  # of one token, for each cached number that it attends to
    embedding: Weights = NO_WEIGHTS  # only looked up; empty if it is tied to the output layer
    experts: Weights = NO_WEIGHTS
    expert_share: float = 0.0  # of those, what one token is routed to
    expert_layers: int = 0
    windowed_cache: float = 0.0
    window: int = 0
    cache_bits: int = 16
    state_bytes: float = 0.0  # for a sequence, in recurrent layers
    replayed_bytes: float = 0.0  # that the built-in engine keeps of a draft token instead of a state
    query_heads: int = 0  # tensor parallelism must divide them; 0 if unknown
    has_mtp: bool = False  # whether the checkpoint has a multi-token prediction head, which is not counted
    shares_output: bool = False  # a head that uses its target's output layer holds none itself
    is_guessed: bool = False
    notes: tuple[str, ...] = ()

    @classmethod
    def of_size(cls, billions: float) -> "Shape":
        """Through Llama 3's 8B and 70B. Smaller models narrow and lose few layers: Qwen2.5-0.5B has 24."""
        growth, size = (billions / 8) ** 0.42, billions * 1e9
        layers = round(32 * max(growth, (billions / 8) ** 0.1))
        hidden = max(1, round((size / (15 * layers)) ** 0.5))
        output = min(USUAL_VOCABULARY * hidden, size / 4)
        parts = Weights(size - output), Weights(output)
        return cls(f"{billions:.3g}B", layers, hidden, *parts, 8, 65_536 * growth, 8, is_guessed=True)

    def at(self, precision: Precision) -> "Shape":
        """With its layers quantised. A checkpoint that is that narrow already stays as it was published."""
        stored = (self.experts if self.experts.size else self.dense).precision
        if abs(stored.bits - precision.bits) < 1:
            return self
        dense, experts = (part._replace(precision=precision) for part in (self.dense, self.experts))
        return replace(self, dense=dense, experts=experts)

    @property
    def _held(self) -> list[Weights]:
        return [self.dense, self.experts, self.embedding, *([] if self.shares_output else [self.output])]

    @property
    def weights(self) -> float:
        return sum(part.size for part in self._held)

    @property
    def weight_bytes(self) -> float:
        return sum(part.bytes for part in self._held)

    @property
    def active_weights(self) -> float:
        return self.dense.size + self.output.size + self.expert_share * self.experts.size

    @property
    def bytes_for_a_token(self) -> float:
        """The weights that a pass over one token reads."""
        return self.dense.bytes + self.output.bytes + self.expert_share * self.experts.bytes

    def cached_per_token(self, context: int | None) -> float:
        """Numbers, averaged over `context`. With None, sliding windows are not yet full."""
        return self.full_cache + (min(1, self.window / context) if context else 1) * self.windowed_cache

    def cache_bytes_per_token(self, context: int | None, gpus: int = 1) -> float:
        """Over all of the GPUs."""
        return self.cached_per_token(context) * self.cache_bits / 8 * max(1, gpus / self.cache_heads)

    def sequence_bytes(self, context: int, gpus: int = 1) -> float:
        return context * self.cache_bytes_per_token(context, gpus) + self.state_bytes
