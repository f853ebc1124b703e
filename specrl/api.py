"""The public Python API: load a pair with a controller, and generate."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from specrl.engine.config import MTP, NGRAM, SUFFIX, EngineConfig
from specrl.engine.core.observation import Priors
from specrl.engine.core.plan import Controller
from specrl.engine.core.record import StepRecord
from specrl.engine.errors import InputError
from specrl.engine.functions import import_function, names_function
from specrl.engine.interface import LiveEngine
from specrl.engine.policy.agent import Agent
from specrl.engine.policy.file import Policy
from specrl.engine.policy.model import Model, actions_of, is_model
from specrl.engine.policy.names import RULE_FORMS, RuleSpec, is_rule, parse_rule
from specrl.engine.policy.prices import Prices
from specrl.engine.requests import Request, SamplingParams, samples_of
from specrl.engine.vllm.command import engine_arguments

logger = logging.getLogger(__name__)

QUICK_PROFILE_SECONDS = 2.0
Prompt = str | Sequence[Mapping[str, str]] | Mapping[str, Any]  # a message, a chat, or token ids


@dataclass
class Completion:
    """One prompt's result. If it could not run, `error` says why and the rest is empty."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    finish_reason: str | None = None
    error: str | None = None
    logprobs: list[float] = field(default_factory=list)  # before penalties, masks and temperature
    top_logprobs: list[dict[int, float]] = field(default_factory=list)  # if `SamplingParams.logprobs` asks
    prompt_token_ids: list[int] = field(default_factory=list)


def policy_file(path: Path) -> Path:
    """`path` is a policy file, or the run folder that holds it."""
    return path / "policy.safetensors" if path.is_dir() else path


def read_controller(given: Any, max_depth: int) -> Any:
    """A name or a path as its RuleSpec, Policy or function; any other controller as it is. No model loads."""
    if not isinstance(given, str | os.PathLike):
        if not (callable(given) or is_model(given) or isinstance(given, Policy | RuleSpec)):
            raise InputError(
                "A controller is a rule, a policy or its file, a stable-baselines3 model or a function, "
                f"not {type(given).__name__}."
            )
        return given
    if isinstance(given, str) and is_rule(given):
        return parse_rule(given, max_depth)
    if isinstance(given, str) and names_function(given):
        return import_function(given, "--controller")
    path = Path(given)
    if not path.exists() and not path.suffix and len(path.parts) == 1:
        raise InputError(
            f"The controller {str(given)!r} is neither a policy file nor a rule ({RULE_FORMS}), "
            "nor MODULE:FUNCTION."
        )
    policy = Policy.load(policy_file(path))
    if policy.caveat:
        logger.warning("%s: %s", path, policy.caveat)
    return policy


def agent_limits(controller: Any) -> dict[str, int]:
    """The engine settings that a stable-baselines3 model or its policy file implies; else empty."""
    if isinstance(controller, Policy) and isinstance(controller.controller, Agent):
        return {"max_batch_size": controller.controller.slots, "max_depth": controller.max_depth}
    if not is_model(controller):
        return {}
    actions, slots = actions_of(controller)
    return {"max_batch_size": slots} | (
        {} if isinstance(actions, Prices) else {"max_depth": actions.max_depth}
    )


def agent_for(given: Any, max_batch_size: int, max_depth: int) -> Agent:
    """`given` is a stable-baselines3 model, or a function from the envs' observation to their action."""
    if not is_model(given):
        return Agent.of_function(given, max_batch_size, max_depth)
    actions, slots = actions_of(given, max_depth)
    if max_batch_size > slots or max_depth != actions.max_depth:
        raise InputError(
            f"This model was trained with max_batch_size={slots} and max_depth={actions.max_depth}. "
            "Use that depth, and no larger a batch."
        )
    return Agent(Model(given, actions.blank(slots)), actions, slots)


def with_whole_paths(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Make model folders absolute, so that a policy or a resumed run finds them from any directory."""
    names = {
        key: settings[key]
        for key in ("target", "draft")
        if settings.get(key) not in (None, NGRAM, SUFFIX, MTP)
    }
    return {
        **settings,
        **{key: str(Path(name).resolve()) for key, name in names.items() if Path(name).is_dir()},
    }


def config_for(settings: Mapping[str, Any], trained_on: Mapping[str, Any] | None = None) -> EngineConfig:
    """`settings`, with the models that they leave out taken from what a policy was trained on."""
    given = with_whole_paths({key: value for key, value in settings.items() if value is not None})
    if (
        trained_on
        and "target" in trained_on
        and given.get("target", trained_on["target"]) == trained_on["target"]
    ):
        given = {
            key: trained_on[key] for key in ("target", "draft", "max_depth") if key in trained_on
        } | given
        if given.get("engine") == trained_on.get("engine") == "vllm":
            given = _with_vllm_settings(given, trained_on)
    return EngineConfig(**given)


def _with_vllm_settings(given: dict[str, Any], trained_on: Mapping[str, Any]) -> dict[str, Any]:
    """Inherit vLLM's settings from training. Speculation arguments carry over only to the same drafter."""
    is_same_drafter = given.get("draft") == trained_on.get("draft")
    arguments = dict(trained_on.get("engine_args") or {}) if is_same_drafter else engine_arguments(trained_on)
    inherited = {
        "dtype": trained_on.get("dtype", "auto"),
        "max_model_len": arguments.pop("max_model_len", None),
    }
    return inherited | given | {"engine_args": arguments | given.get("engine_args", {})}


def check_fit(policy: Policy, engine: LiveEngine) -> None:
    """Refuse a policy that cannot run on this engine, and warn of one trained elsewhere."""
    about = engine.describe()
    if policy.needs_logits and not engine.traits.sees_logits:
        raise InputError(
            "This policy needs logits, which vLLM's scheduler cannot see. Train one that fits with "
            f"`specrl train --engine vllm --target {about['target']} --draft {about['draft']}`."
        )
    if differences := policy.differences(about):
        remedy = "" if isinstance(policy.controller, Agent) else " `specrl train --from POLICY` adapts it."
        logger.warning(
            "The policy may be slower here (the text is unaffected): %s.%s", "; ".join(differences), remedy
        )


def complete(
    engine: LiveEngine,
    controller: Controller,
    requests: Sequence[Request | InputError],
    on_finish: Callable[[], object] = list,
) -> Iterator[Completion]:
    """Results in input order, each as soon as it and all before it are done."""
    results = [Completion() for _ in requests]
    running: dict[int, Completion] = {}
    upcoming = iter(zip(requests, results, strict=True))
    uncollected: list[StepRecord] = []

    def collect() -> None:
        for output in uncollected.pop().outputs if uncollected else ():
            owner = running.pop(output.id) if output.finish_reason else running[output.id]
            owner.text += output.text
            owner.token_ids += output.token_ids
            owner.finish_reason = output.finish_reason
            owner.logprobs += [entry.logprob for entry in output.logprobs or ()]
            owner.top_logprobs += [dict(entry.top) for entry in output.logprobs or () if entry.top]
            if output.finish_reason:
                on_finish()

    try:
        for result in results:
            while not (result.finish_reason or result.error):
                while len(running) < 2 * engine.max_batch_size and (pair := next(upcoming, None)):
                    try:
                        if isinstance(pair[0], InputError):
                            raise pair[0]
                        running[engine.submit(pair[0])] = pair[1]
                        pair[1].prompt_token_ids = list(pair[0].prompt_ids)
                    except InputError as error:
                        pair[1].error = str(error)
                        on_finish()
                if engine.num_requests:
                    uncollected.append(engine.advance(controller, meanwhile=collect))
                else:
                    collect()
            yield result
    except GeneratorExit:
        for request_id in running:
            engine.abort(request_id)
        raise
    except BaseException:  # Ctrl-C too can strike in the middle of a step
        for request_id in engine.recover():
            engine.abort(request_id)
        raise


class LLM:
    """A target and a drafter, steered by a policy, a rule, or an agent of the v1 envs.

    `settings` are the command line's engine flags, such as `target`, `draft`, `device` and
    `max_batch_size`. The models default to those that the policy was trained on.
    """

    def __init__(self, controller: Any = "off", **settings: Any) -> None:
        chosen = read_controller(controller, settings.get("max_depth") or EngineConfig.max_depth)
        config = config_for(
            {"share_suffix": True} | agent_limits(chosen) | settings,
            chosen.about if isinstance(chosen, Policy) else None,
        )
        if isinstance(chosen, RuleSpec) and chosen.name == "oracle":
            raise InputError("The oracle exists only in the simulator. Use it with `specrl eval --simulate`.")
        if not isinstance(chosen, RuleSpec | Policy):
            chosen = agent_for(chosen, config.max_batch_size, config.max_depth)

        from specrl.engine.load import open_engine

        self.engine = open_engine(config)
        self.controller: Controller
        self.is_profiled = False  # whether step costs have been measured on this engine
        if isinstance(chosen, Policy):
            check_fit(chosen, self.engine)
        # These decide by costs, and bring none.
        if chosen.name in ("auto", "planner") if isinstance(chosen, RuleSpec) else chosen.priors is None:
            self.engine.adopt(Priors(self.engine.profile(QUICK_PROFILE_SECONDS)))
            self.is_profiled = True
        if not isinstance(chosen, RuleSpec):
            self.controller = chosen
        elif (rule := chosen.complete()) is not None:
            self.controller = rule
        else:
            from specrl.agents.preparation import tune_on_the_spot

            self.controller = tune_on_the_spot(self.engine, chosen)
            self.is_profiled = True
        self.engine.prepare_to_serve()
        self._wake_up: Callable[[], None] | None = None  # while it sleeps

    def _encode(self, prompt: Prompt, raw: bool) -> list[int]:
        tokenizer = self.engine.tokenizer
        if isinstance(prompt, str):
            return tokenizer.encode_prompt(prompt, raw=raw)
        if isinstance(prompt, Mapping):
            ids = prompt.get("prompt_token_ids")
            ids = ids.tolist() if hasattr(ids, "tolist") else ids  # type: ignore[union-attr]
            if len(prompt) == 1 and isinstance(ids, Sequence) and all(isinstance(x, Integral) for x in ids):
                return list(map(int, ids))
        elif isinstance(prompt, Sequence) and all(isinstance(message, Mapping) for message in prompt):
            return tokenizer.encode_chat(prompt)  # type: ignore[arg-type]
        raise InputError('A prompt is a string, a list of messages, or {"prompt_token_ids": [...]}.')

    def generate(
        self,
        prompts: str | Mapping[str, Any] | Sequence[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        raw: bool = False,
        use_tqdm: bool = True,
    ) -> list[Completion]:
        """`params.n` completions for the first prompt, and so on. `raw` skips the chat template."""
        self._require_awake()
        prompts = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        each = params if isinstance(params, Sequence) else [params or SamplingParams()] * len(prompts)
        if len(each) != len(prompts):
            raise InputError(
                f"There are {len(prompts)} prompts and {len(each)} params. Give one, or one for each."
            )
        requests: list[Request | InputError] = []
        for prompt, own in zip(prompts, each, strict=True):
            try:
                requests += samples_of(
                    Request(self._encode(prompt, raw), replace(own, logprobs=own.logprobs or 0), in_job=True)
                )
            except InputError as error:
                requests += [error] * own.n
        # None shows it only on a terminal.
        with tqdm(total=len(requests), unit="answer", leave=False, disable=None if use_tqdm else True) as bar:
            return list(complete(self.engine, self.controller, requests, bar.update))

    def load_weights(self, named_tensors: Iterable[tuple[str, Any]] | Mapping[str, Any]) -> None:
        """Replace some or all of the target's parameters. If any is refused, nothing changes."""
        self._require_awake()
        self.engine.load_weights(
            named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors
        )

    def sleep(self) -> None:
        """Free the caches, and move a GPU's weights to the host."""
        self._wake_up = self._wake_up or self.engine.sleep()

    def wake_up(self) -> None:
        if self._wake_up:
            self._wake_up()
            self._wake_up = None

    def _require_awake(self) -> None:
        if self._wake_up:
            raise InputError("This LLM is asleep. Call wake_up() first.")
