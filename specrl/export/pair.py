"""A policy's target and drafter, and what their configurations say. It needs no network."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from specrl.engine.config import NGRAM
from specrl.engine.errors import InputError
from specrl.engine.policy.file import Policy
from specrl.engine.vllm.command import BLOCK_METHODS, is_lookup, speculative_config

_PREDICTION_LAYER_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")


@dataclass(frozen=True)
class Pair:
    """Whatever comes from a `config.json` is None or empty where that file is not on this machine."""

    target: str
    draft: str  # where the drafter's weights are, which may be the target's own checkpoint
    method: str  # vLLM's name for the kind of drafter
    speculation: dict[str, Any]  # vLLM's settings for it, at a depth of 1
    about: dict[str, Any]

    @classmethod
    def of(cls, policy: Policy) -> "Pair":
        target, draft = policy.about.get("target"), policy.about.get("draft")
        if not (isinstance(target, str) and isinstance(draft, str)):
            raise InputError(
                "This policy does not name its models. Use one that `specrl train` wrote, "
                "or give `save_policy` the env."
            )
        speculation = speculative_config(policy.about, {1: 1})
        method = speculation["method"]
        method = "mtp" if method.endswith("_mtp") else method  # vLLM has an older name for each family
        return cls(target, str(speculation.get("model") or target), method, speculation, policy.about)

    @property
    def has_only_lookup(self) -> bool:
        return self.method in (NGRAM, "ngram_gpu") or (
            self.about["draft"] == NGRAM and is_lookup(self.method)
        )

    @property
    def is_bundled(self) -> bool:
        """Whether the drafter is a part of the target's checkpoint."""
        return self.method != "draft_model" and self.draft == self.target

    @cached_property
    def target_config(self) -> dict[str, Any]:
        return _read_config(self.target)

    @cached_property
    def draft_config(self) -> dict[str, Any]:
        return _read_config(self.draft)

    def draft_group(self, name: str) -> dict[str, Any]:
        """One of the nested objects of the drafter's configuration."""
        return _group(self.draft_config, name)

    @property
    def is_speculators_format(self) -> bool:
        """The `speculators` library nests the settings that other formats have at the top."""
        return "transformer_layer_config" in self.draft_config

    @property
    def vocabulary_sizes(self) -> tuple[int, int] | None:
        target, draft = _count(self.target_config, "vocab_size"), _count(self.draft_config, "vocab_size")
        return (target, draft) if target and draft else None

    @property
    def unequal_vocabularies(self) -> str | None:
        """Words for a draft model whose vocabulary is known to have another size than the target's."""
        sizes = self.vocabulary_sizes
        if self.method != "draft_model" or not sizes or sizes[0] == sizes[1]:
            return None
        return f"{self.target} and {self.draft} have a vocab_size of {sizes[0]:,} and {sizes[1]:,}"

    def unchecked_vocabularies(self, consequence: str) -> list[str]:
        """A note for a draft model whose vocabulary could not be compared with the target's."""
        if self.method != "draft_model" or self.draft == self.target or self.vocabulary_sizes:
            return []
        return [f"The models' configurations are not here to compare. If vocab_size differs, {consequence}"]

    @property
    def target_layers(self) -> int | None:
        return _count(self.target_config, "num_hidden_layers")

    @property
    def prediction_layers(self) -> int | None:
        return _count(self.draft_config, *_PREDICTION_LAYER_KEYS) if self.method == "mtp" else None

    @property
    def block_depth(self) -> int | None:
        """The tokens that one block of a DFlash or DSpark head drafts."""
        settings = self.draft_config | self.draft_group("dflash_config")
        if self.method not in BLOCK_METHODS or not (size := _count(settings, "block_size")):
            return None
        from_anchor = self.method == "dspark" and not settings.get("dspark_bonus_anchor")
        return size if settings.get("sample_from_anchor", from_anchor) else size - 1


def _read_config(name: str) -> dict[str, Any]:
    """From a folder or the hub's cache, with a multimodal model's text settings brought to the top."""
    from huggingface_hub import try_to_load_from_cache  # slow, and every command imports this module

    try:
        is_folder = Path(name).is_dir()
        file = Path(name, "config.json") if is_folder else try_to_load_from_cache(name, "config.json")
        config = json.loads(Path(file).read_bytes()) if isinstance(file, str | Path) else None
    except (OSError, ValueError):
        return {}
    return config | _group(config, "text_config") if isinstance(config, dict) else {}


def _group(config: dict[str, Any], name: str) -> dict[str, Any]:
    return group if isinstance(group := config.get(name), dict) else {}


def _count(config: dict[str, Any], *keys: str) -> int | None:
    """The first of these keys that holds a positive whole number."""
    return next((value for value in map(config.get, keys) if isinstance(value, int) and value > 0), None)
