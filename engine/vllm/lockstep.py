"""The live engine's scheduler: one pass at a time, which either reads prompts or decodes."""

from collections.abc import Container
from typing import Any

from specrl.engine.vllm.bases import PauseState, SyncScheduler, build_scheduler, check_scheduler
from specrl.engine.vllm.steering import Outcome


class LockstepScheduler(SyncScheduler):  # type: ignore[misc]
    """Call `prepare`, then step vLLM while `is_pending`; `outcome` is then that pass's."""

    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(vllm_config, *args, **kwargs)
        check_scheduler(self)
        self.asynchronous = bool(vllm_config.scheduler_config.async_scheduling)
        self.outcome = Outcome({}, {})
        self.is_pending = False
        self.scheduled_tokens = 0
        self._is_in_flight = False
        self._decoding: Container[str] | None = None

    def prepare(self, decoding: Container[str] | None, draft_depth: int) -> None:
        """The next pass decodes these requests, or with None reads prompts; then it drafts this deep."""
        self._decoding, self.is_pending = decoding, True
        self.dynamic_sd_lookup = [draft_depth] * (len(self.requests) + 1)

    def has_requests(self) -> bool:
        """Saying no keeps vLLM from queueing a second pass, whose time would blur with the first's."""
        return self.is_pending and not self._is_in_flight

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        decoding = self._decoding
        for request in self.running:
            takes_part = request.is_prefill_chunk if decoding is None else request.request_id in decoding
            request.next_decode_eligible_step = 0 if takes_part else self.current_step + 2
            if self.asynchronous and not takes_part:
                request.spec_token_ids = []  # placeholders: the worker keeps only its last pass's drafts
        self.set_pause_state(PauseState.UNPAUSED if decoding is None else PauseState.PAUSED_NEW)
        output = super().schedule(*args, **kwargs)
        self.set_pause_state(PauseState.UNPAUSED)
        self._is_in_flight, self.scheduled_tokens = True, sum(output.num_scheduled_tokens.values())
        return output

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        self.outcome = Outcome.read(scheduler_output, model_runner_output)
        self.is_pending = self._is_in_flight = False
        return super().update_from_output(scheduler_output, model_runner_output)


class Scheduler:
    def __new__(cls, vllm_config: Any, *args: Any, **kwargs: Any) -> Any:
        return build_scheduler(LockstepScheduler, vllm_config, *args, **kwargs)
