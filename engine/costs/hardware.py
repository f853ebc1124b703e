"""Costs of simulated hardware: a saved profile, or models on named GPUs."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from specrl.engine.config import NGRAM, SUFFIX
from specrl.engine.costs.assumptions import assumed, assuming
from specrl.engine.costs.checkpoints import read_shape
from specrl.engine.costs.deployment import DEFAULT_ENGINE, DRAFTERS, HEADS, MODEL, MORE_ROOM, NONE, Deployment
from specrl.engine.costs.gpus import ENGINES, GPUS
from specrl.engine.costs.model import Costs
from specrl.engine.costs.shapes import PRECISIONS, Shape
from specrl.engine.errors import InputError
from specrl.engine.files import write_atomically
from specrl.engine.recording.recordings import Recording, RecordingSet
from specrl.engine.storage import checked_about

DRAFT_SHARE = 1 / 12  # of the target's size, when none is named; about that of 135M to 1.7B
NARROW_CACHE = "kv8"
MODEL_FORMS = (
    "A model is a size such as 70b, a config.json, its folder or a hub name. "
    f"It may end in one of @{', @'.join(PRECISIONS)}, and in @{NARROW_CACHE} for an 8-bit cache."
)
PROFILE_VERSION = 1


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
        f"2xh100:70b@fp8:1b, not {hardware!r}. {MODEL_FORMS} DRAFT may also be {', '.join(DRAFTERS)}. "
        f"The GPUs are {', '.join(GPUS)}."
    )


def split_suffixes(text: str) -> tuple[str, set[str]]:
    """A model's name, and what follows its @ signs."""
    name, suffixes = text, set[str]()
    while ending := re.fullmatch(rf"(?i)(.*)@({'|'.join([*PRECISIONS, NARROW_CACHE])})", name):
        name, suffixes = ending[1], {*suffixes, ending[2].lower()}
    return name, suffixes


def read_model(text: str, malformed: InputError) -> Shape:
    """Raises `malformed` if the text has none of MODEL_FORMS."""
    name, suffixes = split_suffixes(text)
    precisions = [PRECISIONS[suffix] for suffix in suffixes - {NARROW_CACHE}]
    size = re.fullmatch(r"(\d{1,4}(?:\.\d+)?)b", name.lower())
    is_slip = re.fullmatch(rf"(?i)[-\d.,]*[bmkt]?|.*@.*|{'|'.join(DRAFTERS)}", name)
    if len(precisions) > 1:
        raise malformed
    if size and float(size[1]) > 0:
        shape = Shape.of_size(float(size[1]))
    elif os.path.exists(name) or not is_slip:  # the hub need not be asked about a slip
        shape = read_shape(name)
    else:
        raise malformed
    shape = shape.at(precisions[0]) if precisions else shape
    return replace(shape, cache_bits=8) if NARROW_CACHE in suffixes else shape


def read_hardware(
    hardware: str, *, has_draft: bool = True, engine: str | None = None
) -> Deployment | SavedCosts:
    """A saved profile, a run folder, or [COUNTx]GPU:MODEL[:DRAFT]."""
    if os.path.exists(hardware):  # unlike pathlib's, this takes any text
        return _saved_costs(Path(hardware))
    named = re.fullmatch(r"(?i)(?:([1-9]\d{0,2})x)?(\w+):([^:]+)(?::([^:]+))?", hardware)
    if not named or named[2].lower() not in GPUS:
        raise _malformed(hardware)
    target, drafter = read_model(named[3], _malformed(hardware)), (named[4] or "").lower()
    if drafter in DRAFTERS:
        draft = HEADS[drafter](target) if drafter in HEADS else None
    elif drafter:
        draft, drafter = read_model(named[4], _malformed(hardware)), MODEL
    else:
        draft, drafter = Shape.of_size(DRAFT_SHARE * (target.active_weights / 1e9)), MODEL
        draft = replace(draft, notes=("None was named, so it is a twelfth of the target.",))
    machine = Deployment(
        named[2].lower(), int(named[1] or 1), target, draft, drafter, engine or DEFAULT_ENGINE, not engine
    )
    if drafter == MODEL and not has_draft:
        machine = machine.without_drafter
    if machine.spare_bytes <= 0:
        raise InputError(
            f"--hardware {hardware} needs {machine.weight_bytes / 1e9:.0f} GB of "
            f"memory for its weights, and has {machine.usable_bytes / 1e9:.0f} to use. {MORE_ROOM}"
        )
    return machine


def without_lookup(recordings: Sequence[Recording]) -> list[Recording]:
    return [replace(r, lookup_match=0 * r.lookup_match, lookup_run=0 * r.lookup_run) for r in recordings]


def on_deployment(
    recorded: RecordingSet,
    machine: Deployment,
    context: int | None = None,
    *,
    has_engine_scheduling: bool = False,
) -> RecordingSet:
    """The same recordings on these GPUs. `context` is the load's mean, and by default the recordings'."""
    texts, own = recorded.recordings, recorded.costs.draft
    context = context or max(1, sum(text.prompt_tokens + len(text) for text in texts) // len(texts))
    costs, about = machine.costs(context), recorded.about
    if costs.draft and not own:
        raise InputError(
            f"These recordings are of lookup alone, and say nothing of {machine.drafter}'s hits. "
            f"Name {NGRAM} in --hardware, or leave out --recordings."
        )
    if costs.draft and own and machine.drafter == MODEL:
        is_on_host = about.get("draft") == SUFFIX
        costs = Costs(
            costs.target, own if is_on_host else replace(costs.draft, block=own.block, rereads=own.rereads)
        )
    deployment = {
        "cache_tokens": machine.cache_tokens(context),
        "plain_cache_tokens": machine.without_drafter.cache_tokens(context),
        "draft_token_share": machine.draft_token_bytes / machine.sequence_bytes(context),
        "front_end_seconds": machine.gpus.constants.front_end,
        "token_budget": ENGINES[machine.engine] * has_engine_scheduling,
    }
    about = assuming(about, "costs", *machine.assumptions(context)) | {"deployment": deployment}
    return RecordingSet(without_lookup(texts) if machine.drafter == NONE else texts, costs, about)


def on_hardware(
    recorded: RecordingSet, hardware: str | None, engine: str | None = None, context: int | None = None
) -> RecordingSet:
    """The same recordings with the costs of another machine, and with `engine`'s overheads and scheduling."""
    if hardware is None:
        return recorded
    own = recorded.costs.draft
    machine = read_hardware(hardware, has_draft=own is not None, engine=engine)
    label = {"hardware": f"{hardware} (simulated)"}
    if isinstance(machine, Deployment):
        moved = on_deployment(recorded, machine, context, has_engine_scheduling=engine is not None)
        return replace(moved, about=moved.about | label)
    costs = machine.costs()
    if own and not costs.draft:
        raise InputError(
            f"The profile {hardware} has no draft model, and the recordings do. Profile with --draft."
        )
    if not own or recorded.about.get("draft") == SUFFIX:  # which runs on the host, whatever the GPU
        costs = Costs(costs.target, own)
    about = assuming(recorded.about, "costs", *machine.assumptions()) | label
    about.pop("deployment", None)
    return RecordingSet(recorded.recordings, costs, about)


def names_gpus(hardware: str | None) -> bool:
    return hardware is not None and not os.path.exists(hardware)
