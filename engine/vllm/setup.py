"""What specrl must know of a vLLM's configuration. It imports no vLLM."""

import re
from dataclasses import dataclass
from typing import Any

from specrl.engine.config import NGRAM, SUFFIX
from specrl.engine.core.observation import EngineTraits
from specrl.engine.costs.model import USUAL_CPU, USUAL_GPU, Costs, PassCost, roofline
from specrl.engine.errors import InputError
from specrl.engine.vllm.command import drafts_in_rounds, is_lookup

FREE = 1e-3  # of the target's cost: a drafter whose work no plan can change counts as part of the pass
HEAD_SHARE = 0.1  # of the target's cost, for a round of a head that has few layers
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

    @property
    def traits(self) -> EngineTraits:
        return EngineTraits(sees_logits=False, drafts_ahead=True, feedback_delay=int(self.asynchronous))

    @classmethod
    def of(cls, vllm_config: Any, version: str) -> "Setup":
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
        target, varies_rounds = _guess_pass(model, is_cpu), shortens and _varies_rounds(vllm_config)
        draft = None if method == "ngram" else target.scaled(HEAD_SHARE if varies_rounds else FREE)
        if varies_rounds and method == "draft_model":
            draft = _guess_pass(speculation.draft_model_config, is_cpu)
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


def _guess_pass(model_config: Any, is_cpu: bool) -> PassCost:
    """A pass's cost, guessed as for a dense decoder. Its many knots let the online fit reshape it."""
    text, width = model_config.hf_text_config, model_config.get_hidden_size()
    layers, inner = (
        getattr(text, "num_hidden_layers", 1),
        getattr(text, "intermediate_size", None) or 4 * width,
    )
    parameters = width * (layers * (3 * width + 3 * inner) + model_config.get_vocab_size())
    bandwidth, flops = USUAL_CPU if is_cpu else USUAL_GPU
    itemsize = model_config.dtype.itemsize
    ideal = roofline(parameters, parameters * itemsize, layers * width * itemsize, bandwidth, flops)
    # Real passes have no sharp knee.
    seconds = tuple(
        (ideal.seconds[0] ** 2 + (n * ideal.per_prefill_token) ** 2) ** 0.5 for n in GUESSED_SIZES
    )
    per_sequence = 0.1 * ideal.per_prefill_token
    return PassCost(
        GUESSED_SIZES, seconds, per_sequence, ideal.per_context, ideal.per_pair, 0.0, ideal.flops_per_token
    )
