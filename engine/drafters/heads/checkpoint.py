"""A head's checkpoint, in the `speculators` format or its authors' own, and whether it fits a target."""

import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers
from safetensors.torch import load_file
from torch import Tensor

from specrl.engine.drafters.heads.kinds import KINDS, TITLES, head_kind
from specrl.engine.errors import InputError
from specrl.engine.models import refusals
from specrl.engine.models.checkpoints import Checkpoint, opening
from specrl.engine.models.families import DENSE, FAMILY_NAMES, is_lean
from specrl.engine.models.files import find_file, read_json, stored_types, weight_files

logger = logging.getLogger(__name__)

_ANY_ARCHITECTURE = ["LlamaForCausalLM"]  # some releases of speculators name it for every target
_NESTED_SETTINGS = ("eagle_config", "dflash_config")
_EAGLE_LAYERS = "eagle_aux_hidden_state_layer_ids"

# Keys that make another head of it, each with the values that the engine computes.
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    **refusals.LLAMA_ARITHMETIC,
    "model_type": DENSE,
    "hidden_act": ("silu",),
    "attention_mode": ("gqa", "mha"),
    "projector_type": ("dspark",),
    "markov_head_type": ("vanilla", "gated", "rnn"),
    "parallel_draft_step": (1,),
    "pure_draft_prefix_len": (0,),
    "use_aux_hidden_state": (True,),
    **dict.fromkeys(("use_input_layernorm_in_first_layer", "use_last_layernorm"), (True,)),
    **dict.fromkeys(("use_mtp_layernorm", "eh_proj_before_attn", "parallel_drafting"), (False,)),
    **dict.fromkeys(("attention_sink_bias", "add_swa_attention_sink_bias"), (False,)),
    "shift_label": (False,),
}
# The nested groups describe the head alone, so a key there that is neither read nor harmless is refused.
_READ = {
    *(_EAGLE_LAYERS, "aux_hidden_state_layer_ids", "target_layer_ids", "num_target_layers"),
    *("norm_before_fc", "fc_norm", "norm_before_residual", "norm_output", "target_hidden_size"),
    *("mask_token_id", "block_size", "sample_from_anchor", "dspark_bonus_anchor", "is_causal", "causal"),
    *("use_swa", "swa_window_size", "sliding_window", "sliding_window_non_causal"),
    *("markov_rank", "enable_confidence_head", "confidence_head_with_markov"),
}
_HARMLESS = {  # for training, or told by the tensors
    *("confidence_head_alpha", "loss_decay_gamma", "num_anchors", "parallel_draft_heads_num_layers"),
    *("has_lm_head", "draft_vocab_size", "num_aux_hidden_states", "next_layer_regular"),
}


@dataclass(frozen=True)
class HeadCheckpoint:
    name: str
    kind: str
    settings: dict[str, Any]  # the whole of config.json, with nested groups flattened
    config: Any  # transformers' configuration of its layers
    taps: tuple[int, ...]  # the target's layers whose inputs it reads; one past the last is that one's output
    target_width: int

    @classmethod
    def open(cls, name: str, target: Checkpoint) -> "HeadCheckpoint":
        if (kind := head_kind(name)) not in KINDS:
            raise InputError(
                f"{name} is a head of the kind {TITLES.get(str(kind), kind)}, which the built-in engine does "
                f"not run. Choose one of {', '.join(map(TITLES.__getitem__, KINDS))}, or use --engine vllm."
            )
        if not is_lean(target.config):
            raise InputError(
                f"Heads can read {FAMILY_NAMES}, and {target.name} is "
                f"{target.config.model_type}. Choose another --draft, or use --engine vllm."
            )
        with opening(name, "configuration"):
            stated = read_json(name, "config.json")
            layers = stated.get("transformer_layer_config", stated)
            nested = {
                key: value for group in _NESTED_SETTINGS for key, value in (stated.get(group) or {}).items()
            }
            settings = stated | nested
            refusals.require_unquantized(name, layers | settings)
            _require_supported(name, str(kind), settings | layers | nested, nested)
            config = transformers.AutoConfig.for_model(**layers)
            taps = _taps(name, str(kind), settings, target.config.num_hidden_layers)
            head = cls(name, str(kind), settings, config, taps, target.config.hidden_size)
        head._require_fit(target)
        return head

    def cannot_run(self, cause: str) -> InputError:
        return _variant(self.name, self.kind, cause)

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
        with opening(self.name, "weights"):
            return weight_files(self.name)

    def read_weights(self) -> dict[str, Tensor]:
        """The head's tensors, under the names that `speculators` gives them."""
        with opening(self.name, "weights"):
            types = {name: stored for name, stored in stored_types(self.files).items() if _is_needed(name)}
            refusals.require_floats(self.name, {n: t for n, t in types.items() if not n.endswith("d2t")})
            return {
                name.removeprefix("model.").replace("midlayer.", "layers.0."): weight
                for file in self.files
                for name, weight in load_file(file).items()
                # A mask embedding of zeros is a placeholder.
                if name in types and (not name.endswith("mask_embedding") or weight.any())
            }


def _is_needed(tensor: str) -> bool:
    """Whether inference uses this tensor. `t2d` and the verifier's tensors are only for training."""
    return not (tensor.endswith("t2d") or tensor.startswith("verifier_") or refusals.DERIVED.search(tensor))


def _variant(name: str, kind: str, cause: str) -> InputError:
    return InputError(
        f"{name} is a variant of {TITLES[kind]} that the built-in engine cannot run: {cause}. "
        "Choose another head, or use --engine vllm."
    )


def _require_supported(name: str, kind: str, settings: dict[str, Any], nested: dict[str, Any]) -> None:
    unknown = sorted(nested.keys() - _SUPPORTED.keys() - _READ - _HARMLESS)
    allowed: dict[str, tuple[Any, ...]] = _SUPPORTED | dict.fromkeys(unknown, (False, [], {}))
    if kind == "eagle3":
        allowed["is_causal"] = (True,)
    if setting := refusals.unsupported_setting(settings, allowed):
        raise _variant(name, kind, f"it sets {setting}")
    if kind != "eagle3" and find_file(name, "mask_embedding.pt"):
        raise _variant(name, kind, "it needs its mask_embedding.pt, and a pickle is never read")


def _taps(name: str, kind: str, settings: dict[str, Any], num_layers: int) -> tuple[int, ...]:
    """The target's layers whose inputs the head reads.

    `speculators` and vLLM number the layers whose inputs a head reads; SpecForge and DFlash, outputs.
    """
    inputs = settings.get(_EAGLE_LAYERS) or settings.get("aux_hidden_state_layer_ids")
    outputs = settings.get("target_layer_ids") or settings.get("dspark_target_layer_ids")
    if kind == "eagle3":
        default = [2, num_layers // 2, num_layers - 3]
        nested = (settings.get("eagle_config") or {}).get(_EAGLE_LAYERS)
        # Some other trainers put inputs in SpecForge's place. They show by being the default inputs, or by
        # naming one past the last layer.
        if nested and nested != default and num_layers not in nested:
            inputs, outputs = None, nested
        elif not (inputs or outputs):
            inputs = default
    if not (inputs or outputs):
        key = "aux_hidden_state_layer_ids" if "speculators_model_type" in settings else "target_layer_ids"
        raise InputError(
            f"The config.json of {name} has no {key}, so nothing says which of the target's layers the head "
            "reads. Add those that it was trained on."
        )
    return tuple(map(int, inputs or [layer + 1 for layer in outputs or ()]))
