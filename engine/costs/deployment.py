"""A target and its drafter on named GPUs: what their passes cost, what fits, and what that assumes."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from specrl.engine.config import NGRAM
from specrl.engine.costs.gpus import GPUS, GpuGroup, constants_for, fitted
from specrl.engine.costs.model import Costs
from specrl.engine.costs.shapes import Shape, Weights
from specrl.engine.errors import InputError

MODEL, NONE = "model", "none"
DEFAULT_ENGINE = "vllm"  # whose overheads apply when none is named
MEMORY_SHARE = 0.9  # that an engine takes, as with vLLM's gpu_memory_utilization
ACTIVATION_RESERVE = 2e9  # bytes on each GPU, for activations and graphs
EAGLE3_VOCABULARY, DFLASH_LAYERS, DFLASH_BLOCK = 32_000, 5, 16
MORE_ROOM = "Choose smaller models, 8-bit weights (27b@fp8), more GPUs (2xh100) or a larger GPU."


def _head(target: Shape, name: str, layers: int, dense: Weights, note: str) -> Shape:
    """Layers of full attention, as wide as the target's, that use its output layer."""
    cached = layers * (target.full_cache + target.windowed_cache) / target.layers
    kept = (target.cache_heads, cached, target.flops_per_cached)
    return Shape(
        name,
        layers,
        target.hidden,
        dense,
        target.output,
        *kept,
        cache_bits=target.cache_bits,
        shares_output=True,
        is_guessed=target.is_guessed,
        notes=(note,),
    )


def _layer_size(target: Shape) -> float:
    """The weights that one token uses in one of the target's layers."""
    return (target.active_weights - target.output.size) / target.layers


def _eagle3(target: Shape) -> Shape:
    note = f"It is one dense layer, with an output layer of {EAGLE3_VOCABULARY:,} tokens."
    head = _head(target, "eagle3", 1, Weights(_layer_size(target) + 4 * target.hidden**2), note)
    output = Weights(min(EAGLE3_VOCABULARY * target.hidden, target.output.size))
    return replace(head, output=output, shares_output=False)


def _dflash(target: Shape) -> Shape:
    note = f"It is {DFLASH_LAYERS} dense layers, which draft a block of {DFLASH_BLOCK} in one pass."
    dense = Weights(DFLASH_LAYERS * (_layer_size(target) + target.hidden**2))
    return _head(target, "dflash", DFLASH_LAYERS, dense, note)


def _mtp(target: Shape) -> Shape:
    dense = target.dense._replace(size=target.dense.size / target.layers + 2 * target.hidden**2)
    missing = "" if target.has_mtp or target.is_guessed else " The configuration names no such head."
    head = _head(target, "mtp", 1, dense, f"It is one more layer of the target's.{missing}")
    if not target.expert_layers:
        return head
    experts = target.experts.scaled(1 / target.expert_layers)
    return replace(head, experts=experts, expert_share=target.expert_share, expert_layers=1)


HEADS: dict[str, Callable[[Shape], Shape]] = {"eagle3": _eagle3, "dflash": _dflash, "mtp": _mtp}
DRAFTERS = (NONE, NGRAM, *HEADS)


@dataclass(frozen=True)
class Deployment:
    """One replica. Both models are split over all of its GPUs, in tensor parallel."""

    gpu: str
    count: int
    target: Shape
    draft: Shape | None
    drafter: str = MODEL  # or one of DRAFTERS
    engine: str = DEFAULT_ENGINE
    is_builtin: bool = False  # with that engine's overheads

    @property
    def gpus(self) -> GpuGroup:
        return GpuGroup(GPUS[self.gpu], self.count, constants_for(self.engine))

    @property
    def models(self) -> list[Shape]:
        return [self.target, self.draft] if self.draft else [self.target]

    @property
    def without_drafter(self) -> "Deployment":
        return replace(self, draft=None, drafter=NGRAM)

    @property
    def usable_bytes(self) -> float:
        return self.count * (MEMORY_SHARE * GPUS[self.gpu].memory - ACTIVATION_RESERVE)

    @property
    def weight_bytes(self) -> float:
        return sum(model.weight_bytes for model in self.models)

    @property
    def spare_bytes(self) -> float:
        return self.usable_bytes - self.weight_bytes

    @property
    def draft_token_bytes(self) -> float:
        """A recurrent state cannot be cut back, so other engines keep one for each position of a draft."""
        if self.drafter == NONE:
            return 0.0
        return (self.is_builtin and self.target.replayed_bytes) or self.target.state_bytes

    def sequence_bytes(self, context: int, depth: int = 0) -> float:
        """`depth` is the deepest draft that the engine is started for."""
        cached = sum(model.sequence_bytes(context, self.count) for model in self.models)
        return cached + depth * self.draft_token_bytes

    def cache_tokens(self, context: int, depth: int = 0) -> int:
        """That the memory holds, in sequences of this length. Raises InputError if not even one fits."""
        if (each := self.sequence_bytes(context, depth)) > self.spare_bytes:
            raise InputError(
                f"One sequence of {context:,} tokens needs {each / 1e9:,.1f} GB of cache, and the weights "
                f"leave {self.spare_bytes / 1e9:.1f} GB of memory. {MORE_ROOM} Or shorten the sequences."
            )
        return int(self.spare_bytes / each * context)

    def sequences_that_fit(self, context: int, depth: int = 0) -> int:
        return self.cache_tokens(context, depth) // context

    def costs(self, context: int | None = None) -> Costs:
        """Costs are linear in the context, so sliding windows are priced for this one."""
        target = self.gpus.pass_cost(self.target, context)
        if not self.draft:
            return Costs(target, None)
        draft = self.gpus.pass_cost(self.draft, context, DFLASH_BLOCK * (self.drafter == "dflash"))
        return Costs(target, replace(draft, rereads=self.drafter in HEADS))

    @property
    def error(self) -> dict[str, float]:
        """Relative errors on published runs of this kind of model: `tpot`, `tpot_p90` and `ttft`."""
        error: dict[str, float] = fitted()["error"]["experts" if self.target.experts.size else "dense"]
        return error

    def extrapolations(self, context: int | None = None) -> list[str]:
        """What this deployment has that no run of the fit had."""
        known, target = fitted()["range"], self.target
        least, most = known["billions"]
        outside = {
            f"the {self.gpu}": self.gpu not in known["gpus"],
            f"more than {known['count']} GPUs": self.count > known["count"],
            f"a model outside {least}B to {most}B": not least <= target.weights / 1e9 <= most,
            f"contexts past {known['context']:,} tokens": (context or 0) > known["context"],
            "recurrent layers": target.state_bytes,
            "latent attention or one cache head": target.cache_heads == 1,
            "dense layers in under 8 bits": target.dense.precision.bits < 7,
            "an 8-bit cache": target.cache_bits < 16,
            "speculation": self.drafter != NONE,
        }
        return [what for what, applies in outside.items() if applies]

    def assumptions(self, context: int | None = None) -> list[str]:
        error, kind = self.error, "mixtures of experts" if self.target.experts.size else "dense models"
        sentences = [
            f"Step times are a model of {self.count} {self.gpu} with {self.engine}'s overheads, fitted to "
            f"published runs. On {kind} left out of the fit, its time per output token is off by a median "
            f"{error['tpot']:.0%} (by over {error['tpot_p90']:.0%} in a tenth of runs), and its time to "
            f"first token by {error['ttft']:.0%}."
        ]
        if outside := self.extrapolations(context):
            sentences.append(f"Outside what was fitted, so the error may be larger: {'; '.join(outside)}.")
        for role, model in zip(("target", "draft model"), self.models, strict=False):
            active = f" ({model.active_weights / 1e9:.3g}B for a token)" if model.experts.size else ""
            source = "dense, guessed from Llama 3's" if model.is_guessed else "by its configuration"
            sentence = (
                f"The {role}, {model.name}, has {model.weights / 1e9:.3g}B weights{active} in "
                f"{model.weight_bytes / 1e9:.3g} GB, and {model.cache_bytes_per_token(context) / 1e3:.0f} kB "
                f"of {model.cache_bits}-bit cache a token ({source})."
            )
            unfilled = ["Its windows are priced as never full."] if model.window and not context else []
            sentences.append(" ".join([sentence, *model.notes, *unfilled]))
        if each := self.draft_token_bytes:
            way = "a state for each position" if each == self.target.state_bytes else "inputs, to replay them"
            sentences.append(
                f"Each token of depth takes {each / 1e6:.3g} MB a sequence: the engine keeps {way}."
            )
        sentences.append(
            f"Of {MEMORY_SHARE:.0%} of the memory, less {ACTIVATION_RESERVE / 1e9:.0f} GB on each GPU for "
            f"activations, the weights leave {self.spare_bytes / 1e9:.1f} GB for the cache."
        )
        return sentences
