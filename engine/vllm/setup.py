"""What specrl must know of a vLLM's configuration. It imports no vLLM."""

from dataclasses import dataclass, replace
from typing import Any

from specrl.engine.config import NGRAM, SUFFIX
from specrl.engine.core.observation import EngineTraits
from specrl.engine.costs.checkpoints import shape_of
from specrl.engine.costs.gpus import GPUS, GpuGroup, constants_for
from specrl.engine.costs.model import USUAL_CPU, Costs, PassCost, roofline
from specrl.engine.costs.shapes import PRECISIONS, Shape
from specrl.engine.errors import InputError
from specrl.engine.vllm.command import (
    BLOCK_METHODS,
    SECOND_RUNNER_ONLY,
    TABLE_KEY,
    WORKER,
    drafts_in_rounds,
    is_lookup,
    release_of,
    stays_current,
)

FREE = 1e-3  # of the target's cost: a drafter whose work no plan can change counts as part of the pass
HEAD_SHARE = 0.1  # of the target's cost, for a round of a head that has few layers
USUAL_GPU = "h100"  # for one of another name; the online fit then scales the guess
RAGGED_CHARGE = 0.2  # a guess at what a step loses with its full CUDA graph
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
    steps_in_flight: int = 2  # under asynchronous scheduling
    has_table: bool = False  # of depths by batch size
    needs_one_depth: bool = False  # only a step whose depths are all the same has a full CUDA graph
    trims: bool = False  # with adaptive verification
    drafts_after_output: bool = False  # so that a step's drafting shows in the next step's time
    has_true_times: bool = False  # from the worker, with --enable-logging-iteration-details
    offers_filler: bool = False  # lookup offers a whole draft even where it has no match
    skips: bool = False  # whether a step can go without the drafter's pass
    leaves_gaps: bool = False  # in the drafter's cache, when it does
    shares_prompts: bool = False  # by prefix caching
    rank: int = 0  # under data parallelism

    @property
    def traits(self) -> EngineTraits:
        delay, charge = self.asynchronous * (self.steps_in_flight - 1), RAGGED_CHARGE * self.needs_one_depth
        return EngineTraits(sees_logits=False, drafts_ahead=True, feedback_delay=delay, ragged_charge=charge)

    @property
    def fixed_rounds(self) -> int | None:
        """For a drafter whose rounds cannot vary. Its table is only there to get graphs, and is overruled."""
        return self.max_depth if self.has_table and self.shortens and not self.varies_rounds else None

    @classmethod
    def of(cls, vllm_config: Any, version: str, device_name: str = "") -> "Setup":
        speculation, model, release = (
            vllm_config.speculative_config,
            vllm_config.model_config,
            release_of(version),
        )
        settings, parallel = vllm_config.scheduler_config, vllm_config.parallel_config
        trims = bool(getattr(speculation, "enable_adaptive_verification", False))
        if trims and release < SECOND_RUNNER_ONLY:
            raise InputError(
                f"vLLM {version} does not say what its adaptive verification trims, so specrl would count "
                "those tokens as misses. Upgrade to vLLM 0.36, or leave out enable_adaptive_verification."
            )
        if getattr(model, "is_diffusion", False):
            raise InputError("specrl cannot steer a diffusion model. Leave out --scheduler-cls.")
        method = (speculation.method or "custom") if speculation else "ngram"
        is_cpu, is_second = vllm_config.device_config.device_type == "cpu", has_second_runner(vllm_config)
        # Before 0.35 the CPU's recurrent layers misplace their state after any draft but a whole one.
        shortens = not (speculation and is_cpu and model.is_hybrid and release < (0, 35))
        if not shortens and (is_lookup(method) or vllm_config.cache_config.enable_prefix_caching):
            raise InputError(
                f"On a CPU, vLLM {version} crashes when a model with recurrent layers speculates with lookup "
                "or with prefix caching. Use the method mtp and --no-enable-prefix-caching."
            )
        # Ranks that share experts pad to the largest, and would deadlock if their rounds differed.
        # vLLM makes a dense model's ranks independent before this, and so of size 1.
        shortens &= parallel.data_parallel_size == 1
        varies_rounds = shortens and _varies_rounds(vllm_config, method, release)
        is_current = stays_current(method, release)
        has_worker = parallel.worker_cls == WORKER and (drafts_in_rounds(method) or method in BLOCK_METHODS)
        graphs = vllm_config.compilation_config.cudagraph_mode
        has_decode_graphs = graphs and graphs.has_full_cudagraphs() and graphs.separate_routine()
        return cls(
            _about(vllm_config, method),
            _guess_costs(vllm_config, method, varies_rounds, device_name),
            speculation.num_speculative_tokens if speculation else 1,
            model.max_model_len,
            asynchronous=bool(settings.async_scheduling),
            varies_rounds=varies_rounds,
            least_budget=_least_budget(vllm_config),
            shortens=shortens,
            has_priorities=settings.policy == "priority",
            drafts_need_greedy=bool(speculation) and is_cpu,
            max_batch_size=settings.max_num_seqs,
            steps_in_flight=getattr(settings, "async_scheduling_depth", 2),
            has_table=bool(getattr(speculation, TABLE_KEY, None)),
            needs_one_depth=bool(speculation and has_decode_graphs) and not (is_cpu or trims),
            trims=trims,
            drafts_after_output=bool(speculation) and is_second and not is_cpu,
            has_true_times=getattr(vllm_config, "gpu_iteration_timing", False),
            offers_filler=method == "ngram_gpu" or (method == "ngram" and is_second),
            skips=shortens and (is_current or has_worker),
            leaves_gaps=not is_current,
            shares_prompts=bool(vllm_config.cache_config.enable_prefix_caching),
            rank=parallel.data_parallel_index,
        )


def _about(vllm_config: Any, method: str) -> dict[str, Any]:
    target = vllm_config.model_config.model
    if is_lookup(method):
        draft = SUFFIX if method == SUFFIX else NGRAM
    else:
        draft = vllm_config.speculative_config.model or target
    is_implied = method in ("ngram", "draft_model")
    return {"target": target, "draft": draft} | ({} if is_implied else {"engine_args": {"method": method}})


def _guess_costs(vllm_config: Any, method: str, varies_rounds: bool, device_name: str) -> Costs:
    target = _guess_pass(vllm_config.model_config, vllm_config.parallel_config, vllm_config, device_name)
    if varies_rounds and method == "draft_model":
        speculation = vllm_config.speculative_config
        split = speculation.draft_parallel_config
        return Costs(target, _guess_pass(speculation.draft_model_config, split, vllm_config, device_name))
    if method in ("ngram", "ngram_gpu"):
        return Costs(target, None)
    return Costs(target, target.scaled(HEAD_SHARE if varies_rounds else FREE))


def has_second_runner(vllm_config: Any) -> bool:
    """Whether vLLM uses its V2 model runner, which keeps a draft until it is used.

    V1 keeps it for one pass.
    """
    return bool(getattr(vllm_config, "use_v2_model_runner", True))


def _varies_rounds(vllm_config: Any, method: str, release: tuple[int, ...]) -> bool:
    """Whether fewer rounds save drafting: only where a table of depths could change them."""
    speculation = vllm_config.speculative_config
    if not drafts_in_rounds(method, bool(getattr(speculation, "parallel_drafting", False))):
        return False
    is_old_draft_model = method == "draft_model" and release < SECOND_RUNNER_ONLY
    if has_second_runner(vllm_config) and (is_old_draft_model or speculation.use_multi_module_mtp()):
        return False  # these run every round, and vLLM blanks the surplus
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
