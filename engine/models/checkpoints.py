"""Opens hub names and folders through transformers, turning its failures into clear errors."""

import inspect
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy, deepcopy
from dataclasses import dataclass
from functools import cached_property
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from safetensors import safe_open
from tokenizers import Tokenizer as RawTokenizer
from tokenizers import decoders, models, pre_tokenizers
from torch import Tensor

from specrl.engine.errors import InputError
from specrl.engine.models import fp8, refusals
from specrl.engine.models.families import HYBRIDS
from specrl.engine.models.files import read_json, stored_types, weight_files
from specrl.engine.models.tokenizer import Tokenizer

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "attention"}


@contextmanager
def opening(name: str, what: str) -> Iterator[None]:
    transformers.logging.disable_progress_bar()
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # the tokenizers library and the hub's validators share no narrower class
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise InputError(
            f"Cannot load the {what} of the model {name!r}: {cause} Give a Hugging Face name that you can "
            "reach, or a folder with config.json, a tokenizer and safetensors weights."
        ) from error


def load_config(name: str, *, random_weights: bool = False) -> Any:
    """A model's configuration. With `random_weights`, `name` may also be a shape in shapes.json."""
    shapes = (
        json.loads(resources.files(__package__).joinpath("shapes.json").read_text()) if random_weights else {}
    )
    with opening(name, "configuration"):
        if name in shapes:
            return transformers.AutoConfig.for_model(**shapes[name])
        if name.startswith(("/", "./", "../", "~")) and not Path(name).is_dir():
            raise FileNotFoundError("there is no such folder.")
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)


def require_runnable(name: str, config: Any) -> None:
    text = config.get_text_config()
    model_class: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    layer_types = set(getattr(text, "layer_types", None) or ())
    takes_state = model_class is not None and "state" in inspect.signature(model_class.forward).parameters
    is_stateful = takes_state or getattr(model_class, "_is_stateful", False)
    if config.model_type in HYBRIDS and "full_attention" in layer_types:
        return
    if is_stateful or layer_types - _ATTENTION_LAYERS - {"chunked_attention"}:
        raise InputError(
            f"{name} ({config.model_type}) has layers with recurrent state, which the built-in engine "
            "runs only in Qwen3.5. Choose that or an attention-only model, or use --engine vllm."
        )
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(
        config, "is_decoder", False
    )
    if model_class is None or is_encoder or config.is_encoder_decoder or "chunked_attention" in layer_types:
        raise InputError(
            f"{name} ({config.model_type}) is not a decoder that the built-in engine runs. Choose another."
        )


class Context(NamedTuple):
    """A model's default and longest context lengths, in tokens."""

    default: int
    longest: int


def context_of(config: Any) -> Context:
    text = config.get_text_config()
    length = int(getattr(text, "max_position_embeddings", None) or 2048)
    rope = getattr(text, "rope_parameters", None) or {}
    original, factor = rope.get("original_max_position_embeddings") or length, rope.get("factor") or 1
    if chunks := getattr(text, "dual_chunk_attention_config", None):  # ordinary attention within one chunk
        return Context(*[min(length, chunks["chunk_size"] - chunks["local_size"])] * 2)
    match rope.get("rope_type"):
        case "yarn":  # some configurations give the scaled length, and Qwen's recipe the original one
            return Context(*[max(length, int(original * factor))] * 2)
        case "linear":  # here nothing tells which of the two it is
            return Context(length, max(length, int(length * factor)))
        case "longrope":  # the long factors cost short texts some quality
            return Context(min(length, original), length)
    return Context(length, length)


def with_fixed_rotations(config: Any, max_length: int) -> Any:
    """Pin longrope's factors.

    transformers switches them as a text grows, which would invalidate cached keys.
    """
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope" and max_length > context_of(config).default:
        config = deepcopy(config)
        config.get_text_config().rope_parameters["short_factor"] = rope["long_factor"]
    return config


def load_weights(checkpoint: "Checkpoint", config: Any) -> Any:
    """Load the model in the checkpoint's precision. An unused tensor is an error unless `is_leftover`."""
    name = checkpoint.name
    with opening(name, "weights"):
        if checkpoint.is_fp8:
            tensors = read_tensors(checkpoint, lambda tensor: not refusals.is_leftover(tensor, config))
            return model_of(name, config, tensors)
        _require_floats(checkpoint, lambda tensor: not refusals.is_leftover(tensor, config))
        return _exactly(name, config, transformers.AutoModelForCausalLM, name, use_safetensors=True)


def _require_floats(checkpoint: "Checkpoint", is_wanted: Callable[[str], bool]) -> None:
    tables = tuple(key for key, value in checkpoint.skeleton.named_buffers() if not value.is_floating_point())
    types = stored_types(checkpoint.files).items()
    wanted = {tensor: stored for tensor, stored in types if is_wanted(tensor) and not tensor.endswith(tables)}
    refusals.require_floats(
        checkpoint.name, {t: s for t, s in wanted.items() if not (checkpoint.is_fp8 and s == fp8.TYPE)}
    )


def read_tensors(checkpoint: "Checkpoint", is_wanted: Callable[[str], bool]) -> dict[str, Tensor]:
    """By their stored names. FP8 weights come multiplied by their scales."""
    _require_floats(checkpoint, is_wanted)
    tensors: dict[str, Tensor] = {}
    for path in checkpoint.files:
        with safe_open(path, "pt") as file:
            tensors |= {name: file.get_tensor(name) for name in filter(is_wanted, file.keys())}
    if checkpoint.is_fp8:
        fp8.apply_scales(
            checkpoint.name, tensors, checkpoint.fp8_block, checkpoint.config.dtype or torch.bfloat16
        )
    return tensors


def model_of(name: str, config: Any, tensors: dict[str, Tensor]) -> Any:
    """From tensors under the names that a checkpoint has for them."""
    return _exactly(
        name, config, transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], None, state_dict=tensors
    )


def _exactly(name: str, config: Any, kind: Any, source: str | None, **settings: Any) -> Any:
    model, report = kind.from_pretrained(
        source,
        config=config,
        dtype="auto",
        trust_remote_code=False,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # so that the report names them
        **settings,
    )
    refusals.require_exact_fit(name, config, report)
    return model


def random_model(config: Any, device: torch.device) -> Any:
    with torch.random.fork_rng([device] if device.type == "cuda" else []), device:
        torch.manual_seed(0)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def load_tokenizer(name: str, config: Any = None, **hub: Any) -> Tokenizer:
    """`hub` has transformers' `revision` and `trust_remote_code`, where a user gave them."""
    with opening(name, "tokenizer"):
        source = transformers.AutoTokenizer.from_pretrained(name, **{"trust_remote_code": False} | hub)
        if len(source) <= len(source.all_special_ids):
            raise FileNotFoundError("it has no tokenizer files.")
        generation = read_json(name, "generation_config.json", hub.get("revision"))
    eos = generation.get("eos_token_id")
    if eos is None and config:
        eos = getattr(config.get_text_config(), "eos_token_id", None)
    return Tokenizer(source, [eos] if isinstance(eos, int) else eos or ())


def byte_tokenizer() -> Any:
    """A token for each byte, for models whose weights mean nothing."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    raw = RawTokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    raw.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    raw.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=raw)


def _text_part(config: Any) -> Any:
    """Of a multimodal Qwen3.5; and with no word of FP8, on which transformers would bring its own kernels."""
    if (text := config.get_text_config()).model_type in HYBRIDS and text is not config:
        text.dtype, text.architectures = text.dtype or config.dtype, config.architectures
        text.tie_word_embeddings = config.tie_word_embeddings
        config = text
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    return config


@dataclass(frozen=True)
class Checkpoint:
    """A model that the built-in engine can run, before its weights are read."""

    name: str
    config: Any
    is_random: bool
    is_fp8: bool = False
    fp8_block: tuple[int, int] | None = (
        None  # the outputs and inputs that share a scale, where that is stated
    )

    @classmethod
    def open(cls, name: str, *, random_weights: bool = False) -> "Checkpoint":
        config = load_config(name, random_weights=random_weights)
        with opening(name, "configuration"):
            settings = config.get_text_config().to_dict() | config.to_dict()
            stated = fp8.stated_format(name, settings, has_files=not random_weights)
            if stated is None:
                refusals.require_unquantized(name, settings, has_files=not random_weights)
            config = _text_part(config)
            require_runnable(name, config)
            refusals.require_known_arithmetic(name, config)
            if not random_weights:
                refusals.require_no_adapter(name)
        block = stated and stated.get("weight_block_size")
        return cls(name, config, random_weights, stated is not None, tuple(block) if block else None)

    @cached_property
    def files(self) -> list[Path]:
        return weight_files(self.name, getattr(self.config, "transformers_weights", None))

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(byte_tokenizer()) if self.is_random else load_tokenizer(self.name, self.config)

    @cached_property
    def skeleton(self) -> Any:
        """The model's modules on the meta device: shapes without values."""
        with opening(self.name, "architecture"), torch.device("meta"):
            return transformers.AutoModelForCausalLM.from_config(copy(self.config), trust_remote_code=False)


def require_same_vocabulary(target: Checkpoint, draft: Checkpoint) -> None:
    """Refuse different vocabularies. Added tokens may differ, since that only lowers acceptance."""
    sources = target.tokenizer.source, draft.tokenizer.source
    added = {index for source in sources for index in source.get_added_vocab().values()}
    ours, theirs = ({i: t for t, i in source.get_vocab().items() if i not in added} for source in sources)
    if differing := sorted(i for i in ours.keys() | theirs.keys() if ours.get(i) != theirs.get(i)):
        first = differing[0]
        raise InputError(
            f"The tokenizers of {target.name} and {draft.name} do not match: {len(differing)} ids differ, "
            f"such as {first} ({ours.get(first)!r} against {theirs.get(first)!r}). "
            "Choose a draft model with the target's vocabulary, or --draft ngram."
        )
