"""A head's checkpoint, in the `speculators` format or its authors' own, and whether it fits a target."""

import json
import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers
from safetensors.torch import load_file
from torch import Tensor
from transformers.utils.hub import cached_file

from specrl.engine.errors import InputError
from specrl.engine.models.checkpoints import Checkpoint, opening
from specrl.engine.models.decoder import FAMILIES, is_lean

logger = logging.getLogger(__name__)

KINDS = ("eagle3", "dspark", "dflash")  # also vLLM's names for them
_ANY_ARCHITECTURE = ["LlamaForCausalLM"]  # some releases of speculators name it for every target
_NESTED_SETTINGS = ("eagle_config", "dflash_config")


def _read_settings(name: str) -> dict[str, Any]:
    settings: dict[str, Any] = json.loads(Path(str(cached_file(name, "config.json"))).read_bytes())
    return settings


def head_kind(name: str) -> str | None:
    """None for anything else, such as a whole model or a name that cannot be read."""
    if not (Path(name).is_dir() or "/" in name):
        return None
    try:
        settings = _read_settings(name)
        if kind := settings.get("speculators_model_type"):
            return str(kind)
        architecture = " ".join(settings.get("architectures") or ()).lower()
    except (OSError, ValueError, TypeError, AttributeError):
        return None
    # EAGLE-3's authors call their heads LlamaForCausalLM.
    unnamed = (
        "dflash" if "dflash_config" in settings else "eagle3" if "draft_vocab_size" in settings else None
    )
    return next((kind for kind in KINDS if kind in architecture), unnamed)


@dataclass(frozen=True)
class HeadCheckpoint:
    name: str
    kind: str
    settings: dict[str, Any]  # the whole of config.json, with nested groups flattened
    config: Any  # transformers' configuration of its layers
    taps: tuple[int, ...]  # the target's layers whose inputs it reads; one past the last is that one's output

    @classmethod
    def open(cls, name: str, target: Checkpoint) -> "HeadCheckpoint":
        if (kind := head_kind(name)) not in KINDS:
            raise InputError(
                f"{name} is a {kind} head. Choose one of {', '.join(KINDS)}, or use --engine vllm."
            )
        if not is_lean(target.config):
            raise InputError(
                f"Heads can read the {', '.join(FAMILIES)} families, and {target.name} is "
                f"{target.config.model_type}. Choose another --draft, or use --engine vllm."
            )
        with opening(name, "configuration"):
            settings = _read_settings(name)
            config = transformers.AutoConfig.for_model(**settings.get("transformer_layer_config", settings))
            for group in _NESTED_SETTINGS:
                settings |= settings.get(group) or {}
            head = cls(name, str(kind), settings, config, _taps(settings, target.config.num_hidden_layers))
        head._require_fit(target)
        return head

    def _require_fit(self, target: Checkpoint) -> None:
        ours, settings = target.config, self.settings
        verifier = (settings.get("speculators_config") or {}).get("verifier") or {}
        named = verifier.get("architectures")
        theirs = {
            "hidden size": (settings.get("target_hidden_size") or self.config.hidden_size, ours.hidden_size),
            "vocabulary size": (self.config.vocab_size, ours.vocab_size),
            "number of layers": (settings.get("num_target_layers"), ours.num_hidden_layers),
            "architecture": (named != _ANY_ARCHITECTURE and named, ours.architectures),
        }
        misfits = [
            f"its {what} is {own}, not {wanted}"
            for what, (wanted, own) in theirs.items()
            if wanted and own and wanted != own
        ]
        if not 0 <= min(self.taps) <= max(self.taps) <= ours.num_hidden_layers:
            misfits.append(f"it has {ours.num_hidden_layers} layers, and the head reads {list(self.taps)}")
        made_for = verifier.get("name_or_path")
        if misfits:
            raise InputError(
                f"{self.name} was made for {made_for or 'another target'}, not for {target.name}: "
                f"{'; '.join(misfits)}. Choose a head that was trained on this target."
            )
        if made_for and Path(made_for).name.lower() != Path(target.name).name.lower():
            logger.warning(
                "%s was trained on %s. If that is another model, few drafts will hit.", self.name, made_for
            )

    @cached_property
    def files(self) -> list[Path]:
        """Only safetensors: the other format is a pickle."""
        with opening(self.name, "weights"):
            index = cached_file(
                self.name, "model.safetensors.index.json", _raise_exceptions_for_missing_entries=False
            )
            shards = (
                set(json.loads(Path(index).read_bytes())["weight_map"].values())
                if index
                else {"model.safetensors"}
            )
            return [Path(str(cached_file(self.name, shard))) for shard in sorted(shards)]

    def read_weights(self) -> dict[str, Tensor]:
        """Under the names that `speculators` gives them."""
        with opening(self.name, "weights"):
            return {
                name.removeprefix("model.").replace("midlayer.", "layers.0."): weight
                for file in self.files
                for name, weight in load_file(file).items()
                # These are for training, or placeholders.
                if not (name.endswith(("t2d", "mask_embedding")) or name.startswith("verifier_"))
            }


def _taps(settings: dict[str, Any], num_layers: int) -> tuple[int, ...]:
    given = settings.get("eagle_aux_hidden_state_layer_ids") or settings.get("aux_hidden_state_layer_ids")
    outputs = [layer + 1 for layer in settings.get("target_layer_ids") or ()]
    return tuple(map(int, given or outputs or (2, num_layers // 2, num_layers - 3)))
