"""What specrl must know of a vLLM's configuration. It imports no vLLM."""

import re
from dataclasses import dataclass, replace
from typing import Any

from specrl.engine.config import NGRAM, SUFFIX
from specrl.engine.core.observation import EngineTraits
from specrl.engine.costs.checkpoints import shape_of
from specrl.engine.costs.gpus import GPUS, GpuGroup, constants_for
from specrl.engine.costs.model import USUAL_CPU, Costs, PassCost, roofline
from specrl.engine.costs.shapes import PRECISIONS, Shape
from specrl.engine.errors import InputError
from specrl.engine.vllm.command import drafts_in_rounds, is_lookup

FREE = 1e-3  # of the target's cost: a drafter whose work no plan can change counts as part of the pass
HEAD_SHARE = 0.1  # of the target's cost, for a round of a head that has few layers
USUAL_GPU = "h100"  # for one of another name; the online fit then scales the guess
GUESSED_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 4096)


@dataclass(frozen=True)
class Setup:
    about: dict[str, Any]  # `target`, `draft` and, where those do not say it, the method
    guess: Costs  # without a drafter's costs for `ngram`, whose acceptance follows from the text
    max_depth: int
    max_model_len: int
    asynchronous: bool = False
    varies_rounds: bool = False  # whether the drafter's depth may change from pass to pass
    least_budget: int | None = 1  # prompt tokens that a pass needs to read any; None if it must read all
    shortens: bool = True  # whether vLLM gives the right text after a draft is shortened
    has_priorities: bool = False  # otherwise vLLM ignores a request's
    # vLLM's CPU build verifies a whole pass's drafts at uninitialised temperatures if any request samples.
    drafts_need_greedy: bool = False
    max_batch_size: int = 256

    @property
    def traits(self) -> EngineTraits:
        return EngineTraits(sees_logits=False, drafts_ahead=True, feedback_delay=int(self.asynchronous))

    @classmethod
    def of(cls, vllm_config: Any, version: str, device_name: str = "") -> "Setup":
        speculation, model = vllm_config.speculative_config, vllm_config.model_config
        if getattr(speculation, "enable_adaptive_verification", False):
            raise InputError(
                "vLLM's adaptive verification trims drafts after the scheduler, which would take the trimmed "
                "tokens for misses. Use one of the two: leave out enable_adaptive_verification, or specrl."
            )
        if getattr(model, "is_diffusion", False):
            raise InputError("specrl cannot steer a diffusion model. Leave out --scheduler-cls.")
        method = speculation.method if speculation else "ngram"
        about = {
            "target": model.model,
            "draft": (SUFFIX if method == SUFFIX else NGRAM)
            if is_lookup(method)
            else speculation.model or model.model,
        }
        if method not in ("ngram", "draft_model"):
            about["engine_args"] = {"method": method}
        is_cpu = vllm_config.device_config.device_type == "cpu"
        # Before 0.35 the CPU's recurrent layers misplace their state after any draft but a whole one.
        shortens = not (speculation and is_cpu and model.is_hybrid and _release(version) < (0, 35))
        if not shortens and (is_lookup(method) or vllm_config.cache_config.enable_prefix_caching):
            raise InputError(
                f"On a CPU, vLLM {version} crashes when a model with recurrent layers speculates with lookup "
                "or with prefix caching. Use the method mtp and --no-enable-prefix-caching."
            )
        varies_rounds = shortens and _varies_rounds(vllm_config)
        target = _guess_pass(model, vllm_config.parallel_config, vllm_config, device_name)
        draft = None if method == "ngram" else target.scaled(HEAD_SHARE if varies_rounds else FREE)
        if varies_rounds and method == "draft_model":
            split = speculation.draft_parallel_config
            draft = _guess_pass(speculation.draft_model_config, split, vllm_config, device_name)
        return cls(
            about,
            Costs(target, draft),
            speculation.num_speculative_tokens if speculation else 1,
            model.max_model_len,
            bool(vllm_config.scheduler_config.async_scheduling),
            varies_rounds,
            _least_budget(vllm_config),
            shortens,
            vllm_config.scheduler_config.policy == "priority",
            bool(speculation) and is_cpu,
            vllm_config.scheduler_config.max_num_seqs,
        )


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def has_second_runner(vllm_config: Any) -> bool:
    """Whether vLLM uses its V2 model runner, which keeps a draft until it is used.

    V1 keeps it for one pass.
    """
    return bool(getattr(vllm_config, "use_v2_model_runner", True))


def _varies_rounds(vllm_config: Any) -> bool:
    """Whether draft rounds can change between passes: only where a table of depths could change them."""
    speculation = vllm_config.speculative_config
    if speculation is None or not drafts_in_rounds(
        speculation.method, bool(getattr(speculation, "parallel_drafting", False))
    ):
        return False
    if vllm_config.parallel_config.data_parallel_size > 1:  # ranks that disagreed would deadlock
        return False
    graphs = vllm_config.compilation_config.cudagraph_mode
    has_table = speculation.num_speculative_tokens_per_batch_size is not None
    return has_table or not (graphs and graphs.has_full_cudagraphs())  # else a graph holds every round


def _least_budget(vllm_config: Any) -> int | None:
    settings, cache = vllm_config.scheduler_config, vllm_config.cache_config
    if not settings.enable_chunked_prefill or settings.disable_chunked_mm_input:
        return None
    if vllm_config.model_config.is_hybrid and cache.enable_prefix_caching:
        return int(
            cache.block_size
        )  # a recurrent state is cached at a block's end, so chunks are whole blocks
    # vLLM pads a prompt with one token left to a whole draft, and stops admitting if that does not fit.
    return 1 + int(vllm_config.num_speculative_tokens)


def _shape(model_config: Any) -> Shape:
    """A configuration that cannot be counted must not stop a server, so it is taken for a dense decoder."""
    try:
        shape = shape_of(model_config.model, model_config.hf_config.to_dict())
    except (ValueError, TypeError, AttributeError, ArithmeticError):
        width, layers = (
            model_config.get_hidden_size(),
            getattr(model_config.hf_text_config, "num_hidden_layers", 1),
        )
        shape = Shape.of_size(width * (15 * width * layers + model_config.get_vocab_size()) / 1e9)
    # vLLM can quantise a 16-bit checkpoint as it loads it.
    return shape.at(PRECISIONS["fp8"]) if model_config.quantization == "fp8" else shape


def _guess_pass(model_config: Any, parallel_config: Any, vllm_config: Any, device_name: str) -> PassCost:
    """A pass's cost before any is measured. Its many knots let the online fit reshape it."""
    shape = _shape(model_config)
    if vllm_config.device_config.device_type == "cpu":
        return _guess_cpu_pass(shape, model_config.dtype.itemsize)
    if str(vllm_config.cache_config.cache_dtype).startswith("fp8"):
        shape = replace(shape, cache_bits=8)
    gpu = next((name for name in GPUS if name in device_name.lower().replace(" ", "")), USUAL_GPU)
    gpus = GpuGroup(GPUS[gpu], parallel_config.tensor_parallel_size, constants_for("vllm"))
    # vLLM's drafters read a prompt in the target's pass, so no separate prefill is charged.
    return replace(gpus.pass_cost(shape, None), per_prefill_token=0.0)


def _guess_cpu_pass(shape: Shape, itemsize: int) -> PassCost:
    weights = shape.active_weights
    ideal = roofline(weights, weights * itemsize, shape.cached_per_token(None) * itemsize, *USUAL_CPU)
    # Real passes have no sharp knee.
    seconds = tuple(
        (ideal.seconds[0] ** 2 + (n * ideal.per_prefill_token) ** 2) ** 0.5 for n in GUESSED_SIZES
    )
    per_sequence = 0.1 * ideal.per_prefill_token
    return PassCost(
        GUESSED_SIZES, seconds, per_sequence, ideal.per_context, ideal.per_pair, 0.0, ideal.flops_per_token
    )
