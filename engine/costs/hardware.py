"""Costs of simulated hardware: a saved profile, or a roofline for a named GPU."""

import json
import math
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from specrl.engine.config import SUFFIX
from specrl.engine.costs.assumptions import assumed, assuming
from specrl.engine.costs.model import Costs, PassCost, roofline
from specrl.engine.costs.shapes import Shape, read_shape
from specrl.engine.errors import InputError
from specrl.engine.files import write_atomically
from specrl.engine.recording.recordings import RecordingSet
from specrl.engine.storage import checked_about

# Data-sheet memory bandwidth (bytes/s), dense 16-bit compute (FLOP/s) and memory (GB).
GPUS = {
    "a100": (2.039e12, 312e12, 80),
    "h100": (3.35e12, 989e12, 80),
    "h200": (4.8e12, 989e12, 141),
    "l40s": (0.864e12, 362e12, 48),
    "rtx4090": (1.008e12, 165e12, 24),
}
BANDWIDTH_SHARE, COMPUTE_SHARE = 0.8, 0.6  # assumed: what good kernels reach
DRAFT_SHARE = 1 / 12  # of the target's size, when none is named; about that of 135M to 1.7B
PROFILE_VERSION = 1
_MORE_ROOM = "Choose smaller models, 8-bit weights (27b@8bit), more GPUs (2xh100) or a larger GPU."


@dataclass(frozen=True)
class Roofline:
    """Models on GPUs, which act as one with all of their bandwidth, compute and memory."""

    gpu: str
    count: int
    target: Shape
    draft: Shape | None

    @property
    def bandwidth(self) -> float:
        return self.count * BANDWIDTH_SHARE * GPUS[self.gpu][0]

    @property
    def flops(self) -> float:
        return self.count * COMPUTE_SHARE * GPUS[self.gpu][1]

    @property
    def memory(self) -> float:
        return self.count * GPUS[self.gpu][2] * 1e9

    @property
    def models(self) -> list[Shape]:
        return [self.target, self.draft] if self.draft else [self.target]

    @property
    def spare_bytes(self) -> float:
        return self.memory - sum(model.weight_bytes for model in self.models)

    def sequences_that_fit(self, context: int) -> int:
        """How many sequences of this length fit in the KV cache. Raises InputError if none does."""
        each = sum(model.sequence_bytes(context) for model in self.models)
        if each > self.spare_bytes:
            raise InputError(
                f"One sequence of {context:,} tokens needs {each / 1e9:,.1f} GB of cache, and the weights "
                f"leave {self.spare_bytes / 1e9:.1f} GB of memory. {_MORE_ROOM} Or lower --context."
            )
        return int(self.spare_bytes // each)

    def costs(self, context: int | None = None) -> Costs:
        """Costs are linear in the context, so sliding windows are priced for this one."""
        return Costs(
            self._pass(self.target, context), self._pass(self.draft, context) if self.draft else None
        )

    def _pass(self, model: Shape, context: int | None) -> PassCost:
        cache_bytes = model.cache_bytes_per_token(context)
        all_read = (model.shared_weights + model.expert_weights) * model.bits / 8
        cost = roofline(model.active_weights, all_read, cache_bytes, self.bandwidth, self.flops)
        if model.expert_weights:  # a small pass reads only some of the experts
            sizes = sorted({*cost.tokens, *(2**n for n in range(cost.tokens[-1].bit_length()))})
            seconds = (
                max(model.streamed_bytes(n) / self.bandwidth, n * cost.per_prefill_token) for n in sizes
            )
            cost = replace(cost, tokens=tuple(sizes), seconds=tuple(seconds))
        return replace(
            cost,
            per_sequence=2 * model.state_bytes / self.bandwidth,  # read, and written back
            per_pair=model.flops_per_cache_byte * cache_bytes / self.flops,
        )

    def assumptions(self, context: int | None = None) -> list[str]:
        machine = (
            f"A roofline of {self.count} {self.gpu}: {BANDWIDTH_SHARE:.0%} of the data sheet's bandwidth, "
            f"{COMPUTE_SHARE:.0%} of its 16-bit compute, and no launch overhead."
        )
        if self.count > 1:
            machine += " Models are split evenly over the GPUs, which exchange results in no time."
        sentences = [machine]
        for role, model in zip(("target", "draft model"), self.models, strict=False):
            active = f" ({model.active_weights / 1e9:.3g}B for a token)" if model.expert_weights else ""
            source = (
                "dense, with a cache guessed from Llama 3's" if model.is_guessed else "by its configuration"
            )
            sentence = (
                f"The {role}, {model.name}, has {model.weights / 1e9:.3g}B weights{active} of {model.bits} "
                f"bits, and {model.cache_bytes_per_token(context) / 1e3:.0f} kB of 16-bit cache a token "
                f"({source})."
            )
            unfilled = ["Its windows are priced as never full."] if model.window and not context else []
            sentences.append(" ".join([sentence, *model.notes, *unfilled]))
        per_token = sum(model.cache_bytes_per_token(context) for model in self.models)
        tokens = f", or {math.floor(self.spare_bytes / per_token):,} tokens," if per_token else ""
        sentences.append(
            f"The weights leave {self.spare_bytes / 1e9:.1f} GB{tokens} for the cache, with none set aside "
            "for activations."
        )
        return sentences


@dataclass(frozen=True)
class SavedCosts:
    path: Path
    saved: Costs
    about: dict[str, Any]

    def costs(self, context: int | None = None) -> Costs:
        return self.saved

    def assumptions(self, context: int | None = None) -> list[str]:
        return [f"Step times are those saved in {self.path}.", *assumed(self.about, "costs")]


def save_costs(path: Path, costs: Costs, about: dict[str, Any]) -> None:
    saved = {"kind": "profile", "version": PROFILE_VERSION, "about": about, "costs": costs.to_json()}
    write_atomically(path, json.dumps(saved, indent=2))


def _saved_costs(path: Path) -> SavedCosts:
    if path.is_dir():
        recorded = RecordingSet.load(path)
        return SavedCosts(path, recorded.costs, recorded.about)
    try:
        saved = json.loads(path.read_bytes())
        if saved["kind"] != "profile" or saved["version"] > PROFILE_VERSION:
            raise ValueError("it is of another kind, or from a newer specrl")
        return SavedCosts(path, Costs.from_json(saved["costs"]), checked_about(saved.get("about", {})))
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise InputError(
            f"{path} is not a readable profile ({error}). `specrl profile --save` writes one. "
            "A model's configuration goes after a GPU, as in h100:config.json."
        ) from error


def _malformed(hardware: str) -> InputError:
    return InputError(
        "--hardware takes a saved profile, or [COUNTx]GPU:MODEL[:DRAFT] such as h100:27b or "
        f"2xh100:70b@8bit:1b, not {hardware!r}. A model is a size in billions, a config.json, its folder or "
        f"a hub name, and may end in @8bit. The GPUs are {', '.join(GPUS)}."
    )


def _model(text: str, hardware: str) -> Shape:
    name = re.sub(r"(?i)@8bit$", "", text)
    size = re.fullmatch(r"(\d{1,4}(?:\.\d+)?)b", name.lower())
    if size and float(size[1]) > 0:
        shape = Shape.of_size(float(size[1]))
    elif os.path.exists(name) or not re.fullmatch(r"(?i)[-\d.,]*[bmkt]?|.*@.*|ngram", name):
        shape = read_shape(name)
    else:  # a slip in a size, which the hub need not be asked about
        raise _malformed(hardware)
    return shape if name == text else replace(shape, bits=8)


def read_hardware(hardware: str, *, has_draft: bool = True) -> Roofline | SavedCosts:
    """A saved profile, a run folder, or [COUNTx]GPU:MODEL[:DRAFT]."""
    if os.path.exists(hardware):  # unlike pathlib's, this takes any text
        return _saved_costs(Path(hardware))
    named = re.fullmatch(r"(?i)(?:([1-9]\d{0,2})x)?(\w+):([^:]+)(?::([^:]+))?", hardware)
    if not named or named[2].lower() not in GPUS:
        raise _malformed(hardware)
    target = _model(named[3], hardware)
    if named[4]:
        draft = _model(named[4], hardware)
    else:
        draft = Shape.of_size(DRAFT_SHARE * (target.active_weights / 1e9))
        draft = replace(draft, notes=("None was named, so it is a twelfth of the target.",))
    machine = Roofline(named[2].lower(), int(named[1] or 1), target, draft if has_draft else None)
    if machine.spare_bytes <= 0:
        raise InputError(
            f"--hardware {hardware} needs {(machine.memory - machine.spare_bytes) / 1e9:.0f} GB of memory "
            f"for its weights, and has {machine.memory / 1e9:.0f}. {_MORE_ROOM}"
        )
    return machine


def on_hardware(recorded: RecordingSet, hardware: str | None) -> RecordingSet:
    """The same recordings with the costs of another machine."""
    if hardware is None:
        return recorded
    machine = read_hardware(hardware, has_draft=recorded.costs.draft is not None)
    costs = machine.costs()
    if recorded.costs.draft is None:  # nothing is known of a draft model's hits
        costs = Costs(costs.target, None)
    elif costs.draft is None:
        raise InputError(
            f"The profile {hardware} has no draft model, and the recordings do. Profile with --draft."
        )
    elif recorded.about.get("draft") == SUFFIX:  # which runs on the host, whatever the GPU
        costs = Costs(costs.target, recorded.costs.draft)
    elif costs.draft and isinstance(machine, Roofline):
        kind = recorded.costs.draft
        costs = Costs(costs.target, replace(costs.draft, block=kind.block, rereads=kind.rereads))
    about = assuming(recorded.about, "costs", *machine.assumptions())
    return RecordingSet(recorded.recordings, costs, about | {"hardware": f"{hardware} (simulated)"})
