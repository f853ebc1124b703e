"""Matches the module names, globs and regular expressions by which a checkpoint says what is quantised."""

import fnmatch
import re
from collections.abc import Mapping
from typing import Generic, TypeVar

Value = TypeVar("Value")

_ROOTS = ("", "model.", "model.language_model.", "language_model.model.", "language_model.", "backbone.")
_ROOT = re.compile(r"^((model|language_model|backbone|transformer)\.)+")
# A part of our name for a matrix, and what other families call it or fuse it into.
_SYNONYMS = {
    ".self_attn.": (".mixer.",),
    ".mamba.": (".mixer.",),
    ".shared_experts.": (".shared_expert.",),
    ".mlp.": (".mixer.", ".block_sparse_moe.", ".feed_forward."),
    ".gate_proj": (".gate_up_proj", ".w1"),
    ".up_proj": (".gate_up_proj", ".w3"),
    ".down_proj": (".w2",),
    **dict.fromkeys((".q_proj", ".k_proj", ".v_proj"), (".qkv_proj",)),
    **dict.fromkeys((".in_proj_qkv", ".in_proj_z"), (".in_proj_qkvz",)),
    **dict.fromkeys((".in_proj_a", ".in_proj_b"), (".in_proj_ba",)),
    ".weights_proj": (".indexers_proj",),
    "embed_tokens": ("embeddings",),
}
# Few checkpoints have these names, so a pattern matches them only if it spells them out.
_RARE = re.compile("switch_mlp|gate_up|qkv_proj")
_IN_A_LAYER = re.compile(r"(?:decoder\.|gpt_neox\.)?(?:layers|h|blocks)\.(\d+)\.")
_SMALL = re.compile(r"norm|ln_|bias|conv|router|gate\W*$|sinks|A_log|\.D$|scal|rotary|indexer|\.(x|dt)_proj")


def spellings(name: str, family: str) -> list[str]:
    """What a checkpoint may call the matrix, without the root of its name."""
    if family.startswith("gemma4"):  # its experts lie beside its dense network, not inside it
        return [name.replace(".mlp.experts.", module) for module in (".experts.", ".moe.experts.")]
    names = [name]
    for ours, others in _SYNONYMS.items():
        if ours in name:
            names += [known.replace(ours, other) for known in names for other in others]
    if ".experts." in name:  # experts may be stored stacked, with no number
        names += [re.sub(r"experts\.\d+", "experts", known) for known in names]
        names.append(re.sub(r"experts\.\d+", "switch_mlp", name))
    return names


class Modules(Generic[Value]):
    """A value for each module that a pattern names, and for all that lies inside that module."""

    def __init__(self, values: Mapping[str, Value]) -> None:
        self._values = {_ROOT.sub("", key).removesuffix(".weight"): value for key, value in values.items()}
        self._unmatched = set(self._values)
        # With each expression, text that any match holds: hundreds of globs meet thousands of names.
        self._expressions: dict[str, tuple[re.Pattern[str], str]] = {}
        for key in self._values:
            try:
                if key.startswith("re:"):
                    self._expressions[key] = re.compile(key[3:]), ""
                elif "*" in key or "?" in key:
                    either = "|".join(map(fnmatch.translate, (key, f"{key}.*")))
                    pieces = re.split(r"\[.*?\]|[*?]|language_model\.|backbone\.", key)
                    self._expressions[key] = re.compile(either), max(pieces, key=len)
            except re.error as error:
                raise ValueError(f"its pattern {key!r} is not a regular expression: {error}") from error
        self.tells_experts_apart = any(re.search(r"experts\\?\.[\d(\[]", key) for key in self._values)

    def find(self, names: list[str]) -> Value | None:
        """For a matrix with these spellings. A plain name beats a pattern, and a longer name a shorter."""
        found = []
        for parts in (name.split(".") for name in names if self._values):
            runs = (".".join(parts[a:b]) for a in range(len(parts)) for b in range(a + 1, len(parts) + 1))
            found += [run for run in runs if run in self._values]
        found.sort(key=len, reverse=True)
        everything = " ".join(f"model.{name}." for name in names)
        for key, (expression, literal) in self._expressions.items():
            if literal in everything:
                meant = (name for name in names if not (rare := _RARE.search(name)) or rare[0] in key)
                if any(expression.match(root + name) for name in meant for root in _ROOTS):
                    found.append(key)
        self._unmatched.difference_update(found)
        return self._values[found[0]] if found else None

    def require_all_found(self, layers: int) -> None:
        """A name inside a layer that matched no matrix means that this family's names are not ours."""
        for key in sorted(self._unmatched):
            if (inside := _IN_A_LAYER.match(key)) and int(inside[1]) < layers and not _SMALL.search(key):
                raise ValueError(f"its quantisation names {key}, whose size is not known")
