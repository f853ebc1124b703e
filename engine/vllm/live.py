"""A live vLLM behind the engine interface, for training, evaluation and generation."""

import itertools
import math
import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from specrl.engine.config import EngineConfig
from specrl.engine.core.observation import Observation, Priors
from specrl.engine.core.plan import Plan
from specrl.engine.core.record import StepRecord
from specrl.engine.core.settings import Setting
from specrl.engine.costs.model import Costs
from specrl.engine.errors import InputError
from specrl.engine.interface import STALE, Chore, LiveEngine
from specrl.engine.models import checkpoints
from specrl.engine.models.device import hardware_name
from specrl.engine.policy.rules import Rule
from specrl.engine.recording.recorder import Recorder
from specrl.engine.recording.recordings import Recording
from specrl.engine.recording.teacher_forcing import MIN_TOKENS
from specrl.engine.requests import Output, Request, TokenLogprobs, check_request
from specrl.engine.vllm.drafts import apply_depths
from specrl.engine.vllm.launch import (
    live_arguments,
    prepare_environment,
    samples_drafts_soundly,
    start_vllm,
    wait_for_device,
)
from specrl.engine.vllm.limits import Limiter, Limits
from specrl.engine.vllm.profiling import Shape, profile_steps
from specrl.engine.vllm.setup import has_second_runner
from specrl.engine.vllm.tracking import RequestTracker, Step, Timing, VllmRequest

RECORDING_WIDTH = 8  # sequences; in a wider batch, fewer texts would finish before the deadline


class VllmEngine(LiveEngine):
    """The token that ends a prefill comes with the request's next Output. It is not in `delivered`."""

    def __init__(self, config: EngineConfig) -> None:
        arguments = live_arguments(config)
        prepare_environment(arguments)
        self.tokenizer = checkpoints.load_tokenizer(
            arguments.get("tokenizer", config.target),
            revision=arguments.get("tokenizer_revision", arguments.get("revision")),
            trust_remote_code=arguments.get("trust_remote_code", False),
        )
        self._vllm, self._scheduler = start_vllm(arguments)
        settings, setup = self._vllm.vllm_config, self._scheduler.setup
        device = torch.device(settings.device_config.device_type)
        if config.device not in ("auto", device.type):
            raise InputError(
                f"This build of vLLM runs on {device.type}, not {config.device}. Leave --device out."
            )
        if setup.asynchronous and self._scheduler.use_pp:
            raise InputError(
                "Asynchronous pipeline stages need several passes in flight, and specrl times one at a time. "
                "Add --engine-arg async_scheduling=false."
            )
        if settings.model_config.is_hybrid and not has_second_runner(settings):
            raise InputError(
                "vLLM's first model runner loses a recurrent state when a request sits out a pass, which "
                "measuring needs. On a GPU, set VLLM_USE_V2_MODEL_RUNNER=1. Otherwise serve with "
                "SPECRL_RECORD, and train with --simulate --recordings."
            )
        super().__init__(Priors(setup.guess), config.max_batch_size, config.max_depth, setup.traits)
        self.max_model_len, self.setup = setup.max_model_len, setup
        self._vocab_size = settings.model_config.get_vocab_size()
        self._can_sample = device.type != "cpu" or samples_drafts_soundly()
        self._tracker = RequestTracker(self._monitor, setup)
        self._limiter = Limiter(setup, self._tracker)
        self._ids = itertools.count()
        self._requests: dict[int, VllmRequest] = {}
        self._unreported: dict[int, list[Any]] = {}  # vLLM's CompletionOutputs, by request
        self._shares_prompts = True
        self._recoveries = 0
        self._stepped: Step | None = None
        self.reset()
        limit = {"max_model_len": config.max_model_len} if config.max_model_len else {}
        self._about = {
            "engine": "vllm",
            "target": config.target,
            "draft": config.draft,
            "hardware": hardware_name(device),
            "backend": f"vLLM {_vllm_module().__version__}",
            "dtype": str(settings.model_config.dtype).removeprefix("torch."),
            "max_depth": config.max_depth,
            "feedback_delay": self.traits.feedback_delay,
            "engine_args": limit | config.engine_args,
            "draft_method": arguments["speculative_config"]["method"],
        }

    def describe(self) -> dict[str, Any]:
        return dict(self._about)

    def check(self, request: Request) -> None:
        check_request(request, self.max_model_len, self._vocab_size)
        if not (request.params.is_greedy or self._can_sample):
            raise InputError(
                "This CPU build of vLLM loses the temperature, top-k and top-p when it verifies drafts. "
                "Use --temperature 0, a GPU, or --engine builtin."
            )
        self._sampling_params(request)

    def _sampling_params(self, request: Request) -> Any:
        vllm, params = _vllm_module(), request.params
        for name in ("min_p", "logit_bias", "prompt_logprobs", "structured_outputs"):
            if getattr(params, name):
                raise InputError(f"{name} needs --engine builtin. Leave it out, or use that.")
        # vLLM looks for stop strings in text that has no special tokens.
        spelled = [token for token, text in self.tokenizer.special_tokens.items() if text in params.stop]
        same = ("top_k", "top_p", "ignore_eos", "logprobs", "min_tokens", "skip_special_tokens")
        penalties = ("frequency_penalty", "presence_penalty", "repetition_penalty")
        try:
            return vllm.SamplingParams(
                max_tokens=min(params.max_tokens, self.max_model_len - len(request.prompt_ids)),
                temperature=0.0 if params.is_greedy else params.temperature,
                seed=None if params.seed is None else (params.seed + request.choice) % 2**63,
                stop=list(params.stop),
                stop_token_ids=[*params.stop_token_ids, *spelled],
                output_kind=vllm.sampling_params.RequestOutputKind.DELTA,
                **{name: getattr(params, name) for name in same + penalties},
            )
        except (ValueError, vllm.exceptions.VLLMValidationError) as error:
            raise InputError(f"vLLM refuses these sampling settings: {error}") from error

    def submit(self, request: Request) -> int:
        self.check(request)
        request_id = next(self._ids)
        prompt = {"type": "token", "prompt_token_ids": list(request.prompt_ids)}
        if not self._shares_prompts:
            prompt["cache_salt"] = secrets.token_hex(8)
        elif request.cache_salt or self._recoveries:
            prompt["cache_salt"] = f"{self._recoveries}-{request.cache_salt}"
        name = self._vllm.add_request(str(request_id), prompt, self._sampling_params(request))
        targets, theirs = (request.slo_ttft, request.slo_tpot), self._scheduler.requests[name]
        self._tracker.track(theirs, self.now(), targets, request_id, request.arrival)
        self._requests[request_id] = theirs
        return request_id

    def abort(self, request_id: int) -> None:
        if request_id in self._requests:
            self._vllm.abort_request([str(request_id)])
            self._forget(request_id)

    def _forget(self, request_id: int) -> None:
        self._tracker.forget(self._requests.pop(request_id).request_id)
        self._unreported.pop(request_id, None)

    def reset(self, max_batch_size: int | None = None) -> None:
        for request_id in list(self._requests):
            self.abort(request_id)
        self._monitor.forget()
        self._batch_limit = self._scheduler.max_num_active_reqs = max_batch_size or self.max_batch_size
        # After a pass that no plan made.
        self._rounds: int | None = 1 if self.setup.varies_rounds else self.setup.fixed_rounds

    def recover(self) -> list[int]:
        """vLLM shares a block once it is scheduled, written or not. A new salt leaves those behind."""
        self._recoveries += 1
        self.reset()
        return []

    def share_prompts(self, share: bool) -> None:
        self._shares_prompts = share

    def observe(self) -> Observation:
        self._observed = self._tracker.observe(self._scheduler, self._ready(), self.now())
        return self._observed.observation

    def _ready(self) -> list[VllmRequest]:
        """One that ended with its prefill is still shown, so that a step can hand over its Output."""
        ended = [self._requests[key] for key in self._unreported if self._requests[key].is_finished()]
        ready = self._tracker.decoding(self._scheduler)
        return ready + ended[: self._batch_limit - len(ready)]

    def fill(self) -> float:
        started = self.now()
        while len(self._ready()) < min(self.num_requests, self._batch_limit):
            held = self._tracker.decoding(self._scheduler)
            step = self._tracker.observe(self._scheduler, [], self.now())
            self._run(Limits(self._rounds, held=held), step)
            if not step.tokens:
                break
            self._tracker.settle(step, (), self.now(), Timing(0.0, step.rounds, is_fitted=False))
        return self.now() - started

    def _run(self, limits: Limits, step: Step | None = None) -> float:
        """One pass of vLLM's, drafting included, and its seconds."""
        started = self.now()
        self._scheduler.prepare(limits, step)
        while self._scheduler.is_pending:
            for output in self._vllm.step():
                self._unreported.setdefault(int(output.request_id), []).append(output.outputs[0])
        if self.setup.drafts_after_output:
            self._vllm.collective_rpc(wait_for_device)
        return self.now() - started

    def step(
        self, observation: Observation, plan: Plan, started: float | None = None, meanwhile: Chore = list
    ) -> StepRecord:
        started, step = self.now() if started is None else started, self._observed
        is_fresh = step is not self._stepped and step.requests == self._ready()
        if not (is_fresh and np.array_equal(observation.ids, step.observation.ids)) or len(
            plan.depths
        ) != len(observation):
            raise ValueError(STALE)
        self._stepped = step
        meanwhile()
        apply_depths(self.setup, step, plan)
        limits = self._limiter.limits(self._scheduler, step, plan)
        if step.requests:
            self._rounds = limits.rounds
        seconds = self._run(limits, step)
        self._limiter.follow(limits, self._scheduler.output)
        names, timing = [request.request_id for request in step.requests], Timing(seconds, step.rounds, True)
        record = self._tracker.settle(step, names, self.now(), timing)
        if not step.tokens:
            record.draft_seconds = record.pass_seconds = 0.0
        record.make_outputs = [
            _join(key, self._unreported.pop(key, [])) for key in observation.ids.tolist()
        ].copy
        for done in record.finished:
            self._forget(done.id)
        record.extend_to(self.now() - started)
        return record

    def profile(self, seconds: float) -> Costs:
        try:
            return profile_steps(
                self, self._time_step, self._vocab_size, seconds, varies_rounds=self.setup.varies_rounds
            )
        finally:
            self.reset()

    def _time_step(self, shape: Shape) -> float | None:
        """For the first of the running requests; None if too few are running."""
        running = self._tracker.decoding(self._scheduler)
        requests, held = running[: shape.sequences], running[shape.sequences :]

        def run(rounds: int) -> float:
            return self._run(
                Limits(rounds if self.setup.varies_rounds else self.setup.fixed_rounds, held=held)
            )

        if self.setup.asynchronous and any(len(r.spec_token_ids) < shape.verified for r in requests):
            run(shape.verified)  # drafts stay in the worker, so they cannot be made up
        for request in requests:
            padding = [] if self.setup.asynchronous else [0] * shape.verified
            request.spec_token_ids = (request.spec_token_ids + padding)[: shape.verified]
        seconds = run(shape.drafted)
        return seconds if self._scheduler.output.total_num_scheduled_tokens == shape.tokens else None

    def record(
        self,
        requests: Sequence[Request],
        seconds: float = math.inf,
        on_progress: Callable[[dict[int, Recording]], None] = lambda _: None,
    ) -> dict[int, Recording]:
        deadline, is_late = self.now() + seconds, False
        # Lookup's hits follow from the text alone; a model's show only when its drafts are verified.
        depth = self.max_depth if self.priors.costs.draft else min(2, self.max_depth)
        rule, recorder = Rule({1: Setting(depth)}), Recorder(self.describe())
        upcoming = list(enumerate(requests))[::-1]
        indices: dict[int, int] = {}
        recordings: dict[int, Recording] = {}
        try:
            while (upcoming or self.num_requests) and not (recordings and is_late):
                while upcoming and self.num_requests < min(self.max_batch_size, RECORDING_WIDTH):
                    index, request = upcoming.pop()
                    indices[self.submit(request)] = index
                if (record := self.advance(rule)).observation:
                    if is_late := self.now() > deadline:
                        self._cut_short(record)
                    recorder.notice(record)
                    for done in record.finished:
                        recording = recorder.finished.pop(done.id)
                        recordings[indices[done.id]] = replace(recording, arrival=None)
                    if record.finished:
                        on_progress(recordings)
        finally:
            self.reset()
        return dict(sorted(recordings.items()))

    def _cut_short(self, record: StepRecord) -> None:
        """End the step's texts that are long enough to learn from."""
        for request_id in record.observation.ids.tolist():
            row = self._monitor.table.row_of.get(request_id)
            if row is not None and self._monitor.table["generated"][row] >= MIN_TOKENS:
                tokens = list(self._requests[request_id].all_token_ids)
                record.finished.append(self._monitor.finish(row, self.now(), tokens))
                self.abort(request_id)


def _vllm_module() -> Any:
    import vllm

    return vllm


def _join(request_id: int, pieces: list[Any]) -> Output:
    logprobs = [
        TokenLogprobs(
            entries[token].logprob,
            [(other, entry.logprob) for other, entry in sorted(entries.items(), key=lambda x: x[1].rank)],
        )
        for piece in pieces
        for token, entries in zip(piece.token_ids, piece.logprobs or (), strict=False)
    ]
    reason = pieces[-1].finish_reason if pieces else None
    return Output(
        request_id,
        [token for piece in pieces for token in piece.token_ids],
        "".join(piece.text for piece in pieces),
        logprobs or None,
        None if reason is None else "length" if reason == "length" else "stop",
    )
