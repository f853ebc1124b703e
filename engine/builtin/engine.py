"""The built-in engine: real models behind the shared step."""

import copy
import gc
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from specrl.engine.builtin.running import RunningSequences
from specrl.engine.builtin.sampling import Sampler
from specrl.engine.builtin.verification import Verification
from specrl.engine.core.observation import DraftEstimate, EngineTraits, Observation, Priors
from specrl.engine.core.plan import Plan, feasible, trim
from specrl.engine.core.record import StepRecord
from specrl.engine.core.scheduler import NO_ROWS, Chunks
from specrl.engine.core.sequences import LOOKUP, MAIN
from specrl.engine.costs.model import Costs, Floats, Ints
from specrl.engine.costs.profiling import PassTimer, guess_pass, take_turns
from specrl.engine.drafters.base import Drafter, MainDrafter, Order, Proposal
from specrl.engine.drafters.lookup import LookupDrafter
from specrl.engine.errors import InputError
from specrl.engine.interface import Chore, LiveEngine
from specrl.engine.models.clock import Stopwatch, TurnClock
from specrl.engine.models.device_state import Download
from specrl.engine.models.runner import Runner, only_rows
from specrl.engine.models.tokenizer import Tokenizer
from specrl.engine.policy.rules import Rule, Setting
from specrl.engine.recording.recordings import Recording
from specrl.engine.recording.teacher_forcing import Draft, record_requests
from specrl.engine.requests import Request, SamplingParams, check_request
from specrl.engine.stepping import SteppingEngine

GPU_PREFILL_TOKENS = 4096  # in one pass: the cache leaves room for no more
Proposals = list[tuple[Ints, Proposal]]  # each with the indices of its sequences


class BuiltinEngine(SteppingEngine, LiveEngine):
    """Not thread-safe: one thread owns it. `load_engine` builds one."""

    def __init__(
        self,
        target: Runner,
        drafter: MainDrafter | None,
        tokenizer: Tokenizer,
        max_batch_size: int,
        max_depth: int,
        about: dict[str, Any],
    ) -> None:
        self.target, self.drafter = target, drafter
        self.tokenizer = tokenizer
        self.max_model_len = target.model.shape.max_length
        self._about = about
        if target.device.type == "cuda":
            self.max_prefill_tokens = GPU_PREFILL_TOKENS
        self._texts, self._sampler = target.texts, Sampler(target.model.backend, target.texts)
        self._drafters: dict[int, Drafter] = {LOOKUP: LookupDrafter(target.texts)}
        if drafter:
            drafter.attach(target, self._sampler)
            self._drafters[MAIN] = drafter
        self._running = RunningSequences(target, list(self._drafters.values()), self._sampler, tokenizer)
        self._last_record: StepRecord | None = None
        self._in_step: list[Ints] = []  # rows, until the step is committed
        self._clock: TurnClock | None = None  # a lane's
        costs = Costs(guess_pass(target.model), drafter.guess_cost() if drafter else None)
        super().__init__(Priors(costs), max_batch_size, max_depth, EngineTraits(), self._running)
        self.share_prompts(True)

    def describe(self) -> dict[str, Any]:
        return dict(self._about)

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Compile and capture, so that no timed step pays for either."""
        self.target.warm_up(only_rows)
        for drafter in self._drafters.values():
            drafter.warm_up()
        self._sampler.warm_up(self.target.model.shape.vocab_size)

    def lanes(self, count: int) -> list["BuiltinEngine"]:
        """Each holds at most an equal share of the slots: `open_engine` can set more aside."""
        size = min(self.max_batch_size, self._running.spare_slot // count)
        lanes = [copy.copy(self) for _ in range(count if size else 0)]
        for lane in lanes:
            lane._running, lane._clock, lane._last_record = self._running.beside(), TurnClock(), None
            SteppingEngine.__init__(lane, self.priors, size, self.max_depth, self.traits, lane._running)
        return lanes

    def turn(self) -> AbstractContextManager[None]:
        return self._clock.running() if self._clock else super().turn()

    def now(self) -> float:
        return self._clock.now() if self._clock else super().now()

    def wait_until(self, moment: float) -> None:
        if self._clock:
            self._clock.skip_to(moment)
        else:
            super().wait_until(moment)

    def hold_out(self, requests: Sequence[Request]) -> None:
        if self.drafter:
            self.drafter.hold_out([request.original_prompt or request.prompt_ids for request in requests])

    def share_prompts(self, share: bool) -> None:
        self.target.pages.share_prefixes = share

    def prepare_to_serve(self) -> None:
        for drafter in self._drafters.values():
            drafter.prepare_to_serve()

    def _max_tokens(self, request: Request) -> int:
        return min(request.params.max_tokens, self.max_model_len - len(request.prompt_ids))

    @property
    def max_request_tokens(self) -> int:
        return min(self.max_model_len, self._running.capacity)

    def check(self, request: Request) -> None:
        check_request(request, self.max_model_len, self.target.model.shape.vocab_size)
        if (needed := len(request.prompt_ids) + self._max_tokens(request)) > self._running.capacity:
            raise InputError(
                f"The request needs {needed} tokens of cache, and there are {self._running.capacity}. "
                "Shorten the prompt, lower max_tokens or raise --kv-cache-tokens."
            )

    def submit(self, request: Request) -> int:
        self.check(request)
        request_id, row = self._enqueue(request, self._max_tokens(request), request.params.temperature)
        try:
            self._running.add(row, request)
        except BaseException:
            super()._drop([row])
            raise
        return request_id

    def recover(self) -> list[int]:
        """No bookkeeping of the cache is trusted, so the prompts that are left are read from their start."""
        scheduler, ledger = self.scheduler, self._ledger
        lost = {*np.concatenate([scheduler.running, *self._in_step]).tolist(), *scheduler.chosen}
        kept = self._running.clear(set(ledger.row_of.values()) - lost)
        scheduler.start_over(kept)
        for request_id, row in list(ledger.row_of.items()):
            if row not in kept:
                ledger.remove(request_id)
        self._in_step, self._last_record = [], None
        self._monitor.forget()
        return list(ledger.row_of)

    def self_test(self) -> None:
        gc.collect()  # a traceback's frames hold the failed pass's tensors
        torch.cuda.empty_cache()
        waiting, self.scheduler.waiting = self.scheduler.waiting, NO_ROWS
        try:
            probe = self.submit(Request([0, 0], SamplingParams(4, ignore_eos=True)))
            while probe in self._ledger.row_of:
                self.advance(Rule({1: Setting(1)}))
        finally:
            self._in_step = [np.setdiff1d(np.fromiter(self._ledger.row_of.values(), np.int64), waiting)]
            self.recover()

    def _commit(self, record: StepRecord, ended: list[int], chunks: Chunks, started: float) -> StepRecord:
        super()._commit(record, ended, chunks, started)
        self._in_step = []
        return record

    def _drop(self, rows: list[int]) -> None:
        super()._drop(rows)
        for row in rows:
            self._running.forget(row)

    def _token_ids(self, row: int) -> list[int]:
        token_ids: list[int] = self._texts.of(self._running.slot_of[row]).tolist()
        return token_ids

    def _observe(self, rows: Ints) -> Observation:
        slots, outlook = self._running.slot_of[rows], DraftEstimate.blank(len(rows))
        for index, drafter in self._drafters.items():
            outlook.room[index], outlook.lag[index], outlook.match[index] = drafter.outlook(slots)
        pool = self.target.pages.pool
        return self._snapshot(rows, outlook, 1 - pool.num_free / pool.num_pages)

    @torch.inference_mode()
    def _run(
        self, observation: Observation, plan: Plan, chunks: Chunks, meanwhile: Chore
    ) -> tuple[StepRecord, list[int]]:
        self._in_step = [observation.rows, chunks.rows]
        slots, device_state = self._running.slot_of[observation.rows], self.target.device_state
        reading = self._running.slot_of[chunks.rows]
        if device_state.is_shared:  # a CPU runs its passes on this thread, so there is nothing to wait for
            self._do_chores(meanwhile)
        depths, drafters = feasible(plan, observation)
        watch = Stopwatch(device_state.device)
        proposals = self._draft(observation, plan, slots, depths, drafters)
        watch.mark()

        drafted: Ints = np.zeros(len(slots), np.int64)
        for index, proposal in proposals:
            drafted[index] = proposal.drafted
        used, signals = drafted, None
        if plan.worths is not None and proposals:
            signals = self._signals(proposals, len(slots))
            survival = observation.chances.survival(observation.sequences["band"], drafters, signals)
            used = trim(survival, drafted, plan.worths, observation, chunks.prefill.tokens)

        watch.mark()
        streams = self._running.streams
        verification = Verification(self.target, self._sampler, streams, slots, used, reading, chunks.counts)
        watch.mark()
        if not device_state.is_shared:
            self._do_chores(meanwhile)
        for slot in reading.tolist():
            self.target.pages.publish(slot)
        verified, confidences = verification.wait()
        draft_seconds, _, pass_seconds = watch.laps()

        delivered, has_ended, make_outputs = streams.deliver(
            observation.ids, slots, verified, observation.tokens_left
        )
        self._texts.extend(slots, verified.tokens, delivered)
        if self.drafter and np.count_nonzero(has_ended):
            prompt_lengths = observation.context - observation.sequences["generated"]
            for slot, length in zip(
                slots[has_ended].tolist(), prompt_lengths[has_ended].tolist(), strict=True
            ):
                self.drafter.remember(self._texts.of(slot), length, slot)
        self._last_record = StepRecord(
            observation,
            asked=plan.depths,
            drafters=drafters,
            drafted=drafted,
            used=used,
            accepted=np.minimum(verified.accepted, delivered),
            delivered=delivered,
            draft_seconds=draft_seconds if proposals else 0.0,
            pass_seconds=pass_seconds,
            prefill=chunks.prefill,
            signals=self._signals(proposals, len(slots)) if signals is None and proposals else signals,
            target_confidence=confidences[verified.first_rows + delivered - 1],
            make_outputs=make_outputs,
        )
        return self._last_record, observation.rows[has_ended].tolist()

    def _do_chores(self, meanwhile: Chore) -> None:
        """What the last step left, since this one does not need it."""
        if self._last_record:
            self._last_record.outputs  # noqa: B018 (streams must get their tokens in order)
        self._monitor.fit_costs()
        meanwhile()

    def _draft(
        self, observation: Observation, plan: Plan, slots: Ints, depths: Ints, drafters: Ints
    ) -> Proposals:
        if not np.count_nonzero(depths):
            return []
        # A draft never preempts: it takes the room there is.
        room = self.target.pages.reserve(slots, observation.context + depths) - observation.context
        depths, proposals = np.minimum(depths, room), []
        for kind, drafter in self._drafters.items():
            if len(index := (depths * (drafters == kind)).nonzero()[0]):
                bands, floors = observation.sequences["band"][index], plan.floors[index]
                order = Order(
                    slots[index], depths[index], floors, plan.min_confidence, bands, observation.chances
                )
                proposals.append((index, drafter.propose(order)))
        return proposals

    def _signals(self, proposals: Proposals, size: int) -> Floats:
        signals = np.zeros((size, self.max_depth))
        for index, proposal in proposals:
            own = proposal.signals()
            signals[index, : own.shape[1]] = own
        return signals

    def _prepare(self) -> None:
        """Every sequence gets room for its next token: from rejected drafts first, then from the newest."""
        pages, slot_of, lengths = self.target.pages, self._running.slot_of, self._texts.lengths
        slots = slot_of[self.scheduler.running]
        pages.roll_back(slots)
        for drafter in self._drafters.values():
            drafter.keep(slots)
        while np.count_nonzero(pages.reserve(slots, lengths[slots]) < lengths[slots]):
            if not sum(pages.shrink(slot, lengths[slot]) for slot in slots.tolist()):
                self.scheduler.preempt_newest()
                slots = slot_of[self.scheduler.running]

    @torch.inference_mode()
    def profile(self, seconds: float) -> Costs:
        size = self.max_batch_size
        target = PassTimer(self.target, size, 1 + self.max_depth)
        draft = self.drafter.timer(size) if self.drafter else None
        is_thin = take_turns({target: 0.8, draft: 0.2} if draft else {target: 1.0}, seconds)
        if not self.drafter:
            return Costs(target.cost(), None, is_thin)
        drafting = self.drafter.describe(draft.cost()) if draft else self.drafter.guess_cost()
        return Costs(target.cost(), drafting, is_thin)

    def record(
        self,
        requests: Sequence[Request],
        seconds: float = math.inf,
        on_progress: Callable[[dict[int, Recording]], None] = lambda _: None,
    ) -> dict[int, Recording]:
        peek = self._peek if self.drafter and not self.drafter.can_trace else dict
        self.hold_out(requests)
        return record_requests(self, peek, self._trace, requests, seconds, on_progress)

    @torch.inference_mode()
    def _peek(self) -> dict[int, Draft]:
        """By request id: the main drafter's whole draft from where the text is now. None is verified."""
        seen = self.observe()
        index = seen.outlook.room[MAIN].nonzero()[0]
        if not (self.drafter and len(index)):
            return {}
        slots = self._running.slot_of[seen.rows[index]]
        depths, bands = (
            np.minimum(seen.outlook.room[MAIN, index], self.max_depth),
            seen.sequences["band"][index],
        )
        proposal = self.drafter.propose(Order(slots, depths, np.zeros(len(index)), 0.0, bands, seen.chances))
        places = map(self.target.device_state.upload, self._texts.after_ends(slots, self.max_depth))
        tokens = Download(self.target.device_state, self._texts.tokens.device[tuple(places)]).wait()
        drafts = zip(seen.ids[index].tolist(), proposal.drafted, tokens, proposal.signals(), strict=True)
        self.drafter.keep(slots)
        return {key: Draft(own[:count], signals[:count]) for key, count, own, signals in drafts}

    @torch.inference_mode()
    def _trace(self, request: Request, output: list[int], recording: Recording) -> None:
        if not self.drafter:
            return
        slot, text = self._running.spare_slot, np.array([*request.prompt_ids, *output], np.int32)
        self.drafter.remember(text, len(request.prompt_ids), None)
        if self.drafter.can_trace:
            self._running.seat(slot, request, request.params.seed or 0, text)
            self.drafter.trace(slot, recording)
