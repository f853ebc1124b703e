"""The machine that the simulator stands for, and its requests."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from specrl.engine.core.arrays import Array, dtype_of, zeros
from specrl.engine.core.calibration import Calibration
from specrl.engine.core.observation import EngineTraits, Priors
from specrl.engine.core.plan import Controller
from specrl.engine.errors import InputError
from specrl.engine.policy.rules import Rule
from specrl.engine.recording.recordings import Recording, RecordingSet
from specrl.engine.requests import Request, SamplingParams
from specrl.envs.simulator.drift import Drift
from specrl.envs.simulator.replay import ReplayTable
from specrl.envs.simulator.step import MachineArrays, MachineState, SimulatedRequest
from specrl.envs.workload.requests import answer_length
from specrl.kernels.paging import PAGE_SIZE

USUAL_CACHE = 1024  # tokens for each place in the batch: what an endless cache shows its use against
NOISE_DRAWS = 4093  # steps, after which the jitter repeats


@dataclass(frozen=True)
class Machine:
    """Everything about an engine that the simulator must know."""

    priors: Priors
    max_batch_size: int = 32
    max_depth: int = 8
    traits: EngineTraits = EngineTraits()  # noqa: RUF009 (frozen)
    cache_tokens: int | None = None  # None for a cache that never fills
    plain_cache_tokens: int | None = None  # with no main drafter loaded; None if that frees nothing
    front_end_seconds: float = 0.0  # that a request has waited when it reaches the scheduler
    draft_token_share: float = 0.0  # of a sequence's memory, that recurrent layers add for a token of depth

    @classmethod
    def of(
        cls,
        recorded: RecordingSet,
        max_batch_size: int,
        max_depth: int,
        cache_tokens: int | None = None,
        ragged_charge: float | None = None,
    ) -> "Machine":
        priors = Priors(recorded.costs, Calibration.fit(recorded.recordings))
        is_vllm = recorded.about.get("engine") == "vllm"
        traits = replace(EngineTraits(not is_vllm, is_vllm), **recorded.about.get("traits", {}))
        if ragged_charge is not None:
            if not 0 <= ragged_charge <= 10:
                raise InputError(f"--ragged-charge is a share of a step, such as 0.14, not {ragged_charge}.")
            traits = replace(traits, ragged_charge=ragged_charge)
        given = dict(recorded.about.get("deployment") or {})
        traits = replace(traits, token_budget=given.pop("token_budget", 0))
        if cache_tokens:
            given |= {"cache_tokens": cache_tokens, "plain_cache_tokens": None, "draft_token_share": 0.0}
        return cls(priors, max_batch_size, max_depth, traits, **given)

    def capacity(self, controller: Controller | None = None) -> float:
        """Of the cache, in tokens. A rule is served with only the drafter and the depth that it uses."""
        is_plain = isinstance(controller, Rule) and not controller.uses_main_drafter
        if not (tokens := (is_plain and self.plain_cache_tokens) or self.cache_tokens):
            return math.inf
        depth = min(controller.deepest, self.max_depth) if isinstance(controller, Rule) else self.max_depth
        return int(tokens / (1 + depth * self.draft_token_share)) // PAGE_SIZE * PAGE_SIZE

    @cached_property
    def replays(self) -> ReplayTable:
        return ReplayTable()

    @cached_property
    def _recent_loads(self) -> deque[tuple[Sequence[Request], Array[SimulatedRequest]]]:
        return deque(maxlen=32)  # tuning plays the same few many times

    def replay_start(self, recording: Recording) -> int:
        """New recordings may not come from several threads at once."""
        return self.replays.start_of(recording, self.priors.calibration.at(recording.temperature))

    def request_row(self, request: Request) -> tuple[Any, ...]:
        """Its SimulatedRequest."""
        if (recording := request.recording) is None:
            raise InputError("The simulator can only replay requests that carry a recording.")
        prompt, length = len(request.prompt_ids), answer_length(request)
        if prompt + length > self.capacity():
            raise InputError(
                f"A request needs {prompt + length} tokens of cache, and there are {self.capacity()}. "
                "Raise --kv-cache-tokens, or give --hardware more memory."
            )
        start = self.replay_start(recording)
        given = prompt, request.params.max_tokens, request.arrival or 0.0, recording.temperature
        targets = request.slo_ttft, request.slo_tpot, request.in_job
        return *given, *targets, start, len(recording), length, 0, 0.0, 0, 0

    def request_rows(self, requests: Sequence[Request]) -> Array[SimulatedRequest]:
        """The array is shared, so change a copy."""
        for known, rows in self._recent_loads.copy():
            if known is requests:
                return rows
        rows = np.array(list(map(self.request_row, requests)), dtype_of(SimulatedRequest))  # type: ignore[assignment]
        self._recent_loads.appendleft((requests, rows))
        return rows

    def start(
        self, requests: Array[SimulatedRequest], drift: Drift, seed: int, controller: Controller | None = None
    ) -> MachineArrays:
        """At time 0."""
        state = zeros(MachineState)
        shown_capacity = self.cache_tokens or USUAL_CACHE * self.max_batch_size
        sizes = self.capacity(controller), shown_capacity
        state[0] = 0.0, *sizes, self.front_end_seconds, 0, astuple(drift), 0.0
        noise = np.random.default_rng(seed).standard_normal(NOISE_DRAWS) if drift.jitter else np.zeros(1)
        return MachineArrays(
            state, drift.true_costs(self.priors.costs).packed, requests, self.replays.positions, noise
        )


def replay_request(recording: Recording) -> Request:
    """The request that a recording came from, as far as the simulator can tell."""
    cap = max(len(recording), recording.max_tokens or SamplingParams.max_tokens)
    return Request(
        range(recording.prompt_tokens),
        SamplingParams(cap, recording.temperature),
        slo_ttft=recording.slo_ttft or math.inf,
        slo_tpot=recording.slo_tpot or math.inf,
        recording=recording,
    )
