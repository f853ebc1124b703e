"""YAML for `trtllm-serve`. Its 1.2 and 1.3 series name the drafters differently, so each has a format."""

import json
import shlex
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

from specrl.engine.errors import InputError
from specrl.export.format import Format, Rendered
from specrl.export.pair import Pair
from specrl.export.static_settings import LONGEST_MATCH, Draft, Static

LARGEST_BATCH = 65_536  # TensorRT-LLM stops drafting above its schedule's last key
EAGLE_LAYERS = "eagle_aux_hidden_state_layer_ids"
DFLASH_KEYS = ("target_layer_ids", "mask_token_id")


@dataclass(frozen=True)
class Series:
    decoding_types: dict[str, str]  # by method
    model_key: str
    mtp_depth_key: str
    has_schedule: bool  # whether a model drafter can change its depth with the batch
    scope: str

    @property
    def format(self) -> Format:
        return Format(self._express, self._render, tuple(self.decoding_types))

    def _is_scheduled(self, static: Static) -> bool:
        return self.has_schedule and not static.is_lookup

    def _express(self, static: Static, pair: Pair) -> Static:
        sizes = sorted(static.drafts)
        depths = list(accumulate((static.drafts[size].depth for size in sizes), min))  # they must never rise
        if not self._is_scheduled(static):
            # Drafters outside the target's pass pad a shorter draft back to the full depth, but can stop.
            can_stop = static.is_lookup or pair.method == "draft_model"
            depths = [depths[0] if depth or not can_stop else 0 for depth in depths]
        return replace(static, drafts=dict(zip(sizes, map(Draft, depths), strict=True)))

    def _render(self, static: Static, pair: Pair) -> Rendered:
        command = shlex.join(["trtllm-serve", pair.target, "--extra_llm_api_options", "spec.yaml"])
        notes = [f"Save it as spec.yaml and run `{command}`."]
        if static.is_off:
            return "speculative_config: null", notes
        fields, cautions = (_lookup_fields(), []) if static.is_lookup else self._drafter_fields(pair)
        depths = static.depths
        is_mtp = not static.is_lookup and pair.method == "mtp"
        fields[self.mtp_depth_key if is_mtp else "max_draft_len"] = depths[1]
        if len(depths) > 1 and self._is_scheduled(static):
            fields["draft_len_schedule"] = _schedule(depths)
        elif len(depths) > 1:
            fields["max_concurrency"] = max(depths) - 1
        lines = ["speculative_config:", *(f"  {key}: {_as_yaml(value)}" for key, value in fields.items())]
        is_separate = static.is_lookup or (pair.method == "draft_model" and not self.has_schedule)
        overlap = ["disable_overlap_scheduler: true"] if is_separate else []
        return "\n".join([*overlap, *lines]), [*notes, self.scope, *cautions]

    def _drafter_fields(self, pair: Pair) -> tuple[dict[str, object], list[str]]:
        if pair.is_speculators_format:
            raise InputError(
                f"{pair.draft} is in the `speculators` format, which TensorRT-LLM is not known to read. "
                "Use a head in its authors' format, or --to vllm."
            )
        fields: dict[str, object] = {"decoding_type": self.decoding_types[pair.method]}
        if pair.is_bundled:
            return fields, []
        if pair.method == "mtp" and not self.has_schedule:
            raise InputError(
                f"TensorRT-LLM 1.2 reads prediction layers from the target, and these are in {pair.draft}. "
                "Use --to tensorrt-llm-1.3."
            )
        fields[self.model_key] = pair.draft
        if pair.method == "eagle3" and (layers := _eagle3_outputs(pair)):
            fields["eagle3_layers_to_capture"] = layers
        if pair.method == "dflash":  # TensorRT-LLM looks for these only in a folder
            stated = pair.draft_config | pair.draft_group("dflash_config")
            fields |= {key: stated[key] for key in DFLASH_KEYS if stated.get(key) is not None}
        lacks_keys = pair.method == "dflash" and not all(key in fields for key in DFLASH_KEYS)
        if (lacks_keys or not self.has_schedule) and not Path(pair.draft).is_dir():
            return fields, [f"Download {pair.draft}, and put its folder in {self.model_key}."]
        return fields, []


SERIES = {
    "tensorrt-llm": Series(
        {"draft_model": "DraftTarget", "eagle3": "Eagle", "mtp": "MTP"},
        "speculative_model_dir",
        "num_nextn_predict_layers",
        has_schedule=False,
        scope="This is for TensorRT-LLM 1.2. For 1.3 and later, which can also vary a model drafter's depth, "
        "use --to tensorrt-llm-1.3.",
    ),
    "tensorrt-llm-1.3": Series(
        {"draft_model": "Draft_Target", "eagle3": "Eagle3", "mtp": "MTP", "dflash": "DFlash"},
        "speculative_model",
        "max_draft_len",
        has_schedule=True,
        scope="This is for TensorRT-LLM 1.3 and later. For 1.2, use --to tensorrt-llm.",
    ),
}


def _lookup_fields() -> dict[str, object]:
    # By default all requests draft from one pool, which lets one client time what another sent.
    return {"decoding_type": "NGram", "max_matching_ngram_size": LONGEST_MATCH, "is_public_pool": False}


def _schedule(depths: dict[int, int]) -> dict[int, int]:
    """Both ends of each range, so that it is right whether keys are read as lower or as upper bounds."""
    last_sizes = [*(size - 1 for size in depths if size > 1), LARGEST_BATCH]
    ranges = zip(depths, last_sizes, depths.values(), strict=True)
    return {size: depth for first, last, depth in ranges for size in (first, last)}


def _eagle3_outputs(pair: Pair) -> list[int]:
    """The target's layers whose outputs the head reads, if it names any. See docs/drafters.md."""
    nested = pair.draft_group("eagle_config").get(EAGLE_LAYERS)
    named = (
        nested or pair.draft_config.get(EAGLE_LAYERS) or pair.draft_config.get("aux_hidden_state_layer_ids")
    )
    if not (isinstance(named, list) and all(isinstance(layer, int) for layer in named)):
        return []
    count = pair.target_layers
    shows_inputs = count is not None and (named == [2, count // 2, count - 3] or count in named)
    return named if nested and not shows_inputs else [layer - 1 for layer in named]


def _as_yaml(value: object) -> str:
    """JSON is YAML, but would turn a schedule's keys into strings."""
    return str(value) if isinstance(value, dict) else json.dumps(value, ensure_ascii=False)
