"""The built-in engine: real models behind the shared step."""

import copy
import gc
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from specrl.engine.builtin.device_trim import Proposals, gathered, trimmed
from specrl.engine.builtin.running import RunningSequences
from specrl.engine.builtin.sampling import Sampler
from specrl.engine.builtin.sleep import Sleep
from specrl.engine.builtin.verification import Verification
from specrl.engine.core.acceptance import discount_trials
from specrl.engine.core.arrays import Floats, Ints
from specrl.engine.core.compiler import allocating
from specrl.engine.core.observation import EngineTraits, Observation, ObservationArrays, Priors
from specrl.engine.core.plan import PlanArrays
from specrl.engine.core.record import StepArrays, StepRecord, add_survival, count_work, start_drafts
from specrl.engine.core.scheduler import NO_ROW, next_prompt, pass_over, preempt_newest, take_prompt
from specrl.engine.core.sequences import LOOKUP, MAIN
from specrl.engine.core.settings import Setting
from specrl.engine.core.trim import trim
from specrl.engine.costs.model import Costs
from specrl.engine.costs.profiling import PassTimer, guess_pass, take_turns
from specrl.engine.drafters.base import Drafter, MainDrafter, Order
from specrl.engine.drafters.cached import CachedDrafter
from specrl.engine.drafters.lookup import LookupDrafter
from specrl.engine.errors import ContextLengthError
from specrl.engine.interface import Chore, LiveEngine
from specrl.engine.models.base import Model
from specrl.engine.models.clock import Stopwatch, TurnClock
from specrl.engine.models.device_state import Download
from specrl.engine.models.runner import Runner, only_rows
from specrl.engine.models.tokenizer import Tokenizer
from specrl.engine.policy.rules import Rule
from specrl.engine.recording.recordings import Recording
from specrl.engine.recording.teacher_forcing import Draft, record_requests
from specrl.engine.requests import Request, SamplingParams, check_request
from specrl.engine.stepping import SteppingEngine

GPU_PREFILL_TOKENS = 4096  # in one pass: the cache leaves room for no more


@allocating
def _drafting_with(
    drafter: int, seen: ObservationArrays, plan: PlanArrays, step: StepArrays, slots: Ints, room: Ints
) -> tuple[Ints, Ints, Ints, Floats, Ints]:
    """The sequences that draft with it, within the cache's `room`: their indices, then an Order's arrays."""
    columns, thresholds, count = np.empty((4, len(slots)), np.int64), np.empty(len(slots)), 0
    for index, own in enumerate(step.sequences):
        own.drafted = min(own.drafted, room[index] - seen.sequences[index].context)
        if own.drafter == drafter and own.drafted:
            columns[0, count], columns[1, count], columns[2, count] = index, slots[index], own.drafted
            thresholds[count], columns[3, count] = plan.sequences[index].threshold, seen.sequences[index].band
            count += 1
    return columns[0, :count], columns[1, :count], columns[2, :count], thresholds[:count], columns[3, :count]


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
        self._drafters: dict[int, Drafter] = {LOOKUP: LookupDrafter(target.texts, self._sampler.grammars)}
        if drafter:
            drafter.attach(target, self._sampler)
            self._drafters[MAIN] = drafter
        self._running = RunningSequences(target, list(self._drafters.values()), self._sampler, tokenizer)
        self._last_record: StepRecord | None = None
        self._in_step: list[int] = []  # the rows whose prompts a step reads, until it is committed
        self._clock: TurnClock | None = None  # of one that takes turns
        costs = Costs(guess_pass(target.model), drafter.guess_cost() if drafter else None)
        super().__init__(Priors(costs), max_batch_size, max_depth, EngineTraits())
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

    def split_for_turns(self, count: int) -> list["BuiltinEngine"]:
        """Each holds at most an equal share of the slots: `open_engine` can set more aside."""
        size = min(self.max_batch_size, self._running.spare_slot // count)
        engines = [copy.copy(self) for _ in range(count if size else 0)]
        for engine in engines:
            engine._running, engine._clock, engine._last_record = (
                self._running.sharing_cache(),
                TurnClock(),
                None,
            )
            engine._in_step = []
            SteppingEngine.__init__(engine, self.priors, size, self.max_depth, self.traits)
        return engines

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
            raise ContextLengthError(
                f"The request needs {needed} tokens of cache, and there are {self._running.capacity}. "
                "Shorten the prompt, lower max_tokens or raise --kv-cache-tokens."
            )
        if grammar := request.params.structured_outputs:
            self._running.compiler.check(grammar)

    def submit(self, request: Request) -> int:
        self.check(request)
        request_id, row = self._enqueue(request, self._max_tokens(request), request.params.temperature)
        try:
            self._running.add(row, request)
        except BaseException:
            self._drop([row])
            raise
        return request_id

    def recover(self) -> list[int]:
        """No bookkeeping of the cache is trusted, so the prompts that are left are read from their start."""
        lost = {*self.scheduler.running.tolist(), *self._in_step}
        kept = self._running.clear(set(self._table.row_of.values()) - lost)
        self.scheduler.start_over(kept, self.scheduler.max_batch_size)
        for request_id, row in list(self._table.row_of.items()):
            if row not in kept:
                self._table.remove(request_id)
        self._in_step, self._last_record = [], None
        self._monitor.forget()
        return list(self._table.row_of)

    def load_weights(self, named_tensors: Iterable[tuple[str, Tensor]]) -> None:
        assert isinstance(self.target.model, Model)
        self.target.model.updater.load(named_tensors)
        discount_trials(self._monitor.arrays.acceptance)
        self._running.clear(())

    def sleep(self) -> Callable[[], None]:
        self._running.clear(())
        drafting = [self.drafter.runner] if isinstance(self.drafter, CachedDrafter) else []
        asleep = Sleep([self.target, *drafting])

        def wake_up() -> None:
            asleep.end()
            self.warm_up()

        return wake_up

    def self_test(self) -> None:
        gc.collect()  # a traceback's frames hold the failed pass's tensors
        torch.cuda.empty_cache()
        waiting = set(self.scheduler.waiting.tolist())
        self.scheduler.start_over([], self.scheduler.max_batch_size)
        try:
            probe = self.submit(Request([0, 0], SamplingParams(4, ignore_eos=True)))
            while probe in self._table.row_of:
                self.advance(Rule({1: Setting(1)}))
        finally:
            self._in_step = list(set(self._table.row_of.values()) - waiting)
            self.recover()

    def _release(self, row: int, *, was_admitted: bool) -> None:
        if was_admitted:
            self._running.release(row)
        self._running.forget(row)

    def _text(self, row: int) -> tuple[Sequence[int], Sequence[bool]]:
        slot = int(self._running.slot_of[row])
        parse = self._sampler.grammars.parses.get(slot)
        return self._texts.of(slot).tolist(), parse.was_forced(self._table["generated"][row]) if parse else ()

    def _estimate(self, observation: Observation) -> None:
        slots, pool = self._running.slot_of[observation.rows], self.target.pages.pool
        for drafter in self._drafters.values():
            drafter.estimate(slots, observation)
        observation.kv_use = 1 - pool.num_free / pool.num_pages

    def _admit_prompts(self, record: StepRecord) -> None:
        queues, table, cache = self.scheduler.queues, self._table.states, self._running
        while (row := next_prompt(queues, table, cache.vacancy)) != NO_ROW:
            waiting, is_admitted = self.scheduler.waiting, self._table["is_admitted"]
            if not is_admitted[row] and cache.awaits_sibling(row, waiting[is_admitted[waiting]].tolist()):
                continue
            self._in_step.append(row)  # first, so that a failure to admit it is put down to it
            if (cached := 0 if is_admitted[row] else cache.admit(row)) is None:
                self._in_step.pop()
                pass_over(queues, table, row, cache.capacity, record.observation.arrays, record.plan.arrays)
            else:
                take_prompt(queues, table, row, cached, record.arrays)

    def _run(self, record: StepRecord, reading: Ints, meanwhile: Chore) -> list[int]:
        seen, plan, device_state = record.observation, record.plan, self.target.device_state
        slots, streams = self._running.slot_of[seen.rows], self._running.streams
        if device_state.is_shared:  # a CPU runs its passes on this thread, so there is nothing to wait for
            self._do_chores(meanwhile)
        cut, is_trimmed = None, plan.weights is not None
        with torch.inference_mode():
            watch = Stopwatch(device_state.device)
            proposals = (
                self._draft(record, slots) if start_drafts(seen.arrays, plan.arrays, record.arrays) else []
            )
            watch.mark()
            if any(proposal.on_device for _, proposal in proposals):
                cut = self._cut_on_device(record, slots, proposals)
            elif is_trimmed and proposals:
                self._add_signals(record, proposals)
                trim(seen.arrays, plan.arrays, record.arrays)
            watch.mark()
            chunks = (
                (self._running.slot_of[reading], self._table["chunk_tokens"][reading])
                if len(reading)
                else None
            )
            verification = Verification(self.target, self._sampler, streams, slots, record.used, chunks)
            watch.mark()
        if not device_state.is_shared:
            self._do_chores(meanwhile)
        for slot in chunks[0].tolist() if chunks else ():
            self.target.pages.publish(slot)
        if cut:
            record.drafted, record.used = cut.wait()
            for index, proposal in proposals:
                if proposal.on_device:
                    self._drafters[MAIN].learn_depths(slots[index], record.drafted[index])
        verified = verification.wait(record.used)
        draft_seconds, _, record.pass_seconds = watch.laps()
        if proposals:
            record.draft_seconds = draft_seconds
            if cut or not is_trimmed:  # on a GPU, reading the signals any earlier would make the host wait
                self._add_signals(record, proposals)

        ended = streams.deliver(record, slots, verified, self._sampler.grammars)
        self._texts.extend(slots, verified.tokens, record.delivered)
        count_work(seen.arrays, record.arrays)
        self._last_record = record
        for one in ended if self.drafter else ():
            slot, prompt_length = int(slots[one]), int(seen.context[one] - seen.generated[one])
            self.drafter.remember(self._texts.of(slot), prompt_length, slot)  # type: ignore[union-attr]
        return [int(seen.rows[index]) for index in ended]

    def _do_chores(self, meanwhile: Chore) -> None:
        """Detokenise the previous step's tokens, and run the caller's `meanwhile`."""
        if self._last_record:
            self._last_record.outputs  # noqa: B018 (streams must get their tokens in order)
        meanwhile()

    def _draft(self, record: StepRecord, slots: Ints) -> Proposals:
        """The record has each sequence's drafter and depth, and gets what was really drafted."""
        seen, plan, drafted, proposals = record.observation, record.plan, record.drafted, []
        # A draft never preempts: it takes the room there is.
        room = self.target.pages.reserve(slots, seen.context + drafted)
        is_cut = plan.weights is not None or plan.min_confidence or plan.thresholds.any()
        stays_on_device = bool(self.target.model.backend.skips_padding and is_cut)
        stays_on_device &= not self._sampler.grammars.among(slots)  # masks are made on the host
        for kind, drafter in self._drafters.items():
            own = _drafting_with(kind, seen.arrays, plan.arrays, record.arrays, slots, room)
            if len(index := own[0]):
                order = Order(*own[1:], plan.min_confidence, seen.arrays.acceptance, stays_on_device)
                proposal = drafter.propose(order)
                drafted[index] = proposal.drafted
                proposals.append((index, proposal))
        record.used = drafted
        return proposals

    def _cut_on_device(self, record: StepRecord, slots: Ints, proposals: Proposals) -> Download:
        """Limits the target's pass. The download has each sequence's `drafted` and `used`."""
        device_state = self.target.device_state
        self._add_signals(record, [pair for pair in proposals if not pair[1].on_device])
        drafts = gathered(device_state, record, proposals)
        used = drafts.drafted if record.plan.weights is None else trimmed(device_state, record, drafts)
        self.target.pages.limit_next_pass(slots, used + 1)
        return Download(device_state, torch.stack([drafts.drafted, used]))

    def _add_signals(self, record: StepRecord, proposals: Proposals) -> None:
        for index, proposal in proposals:
            signals = proposal.signals()
            if proposal.on_device:
                signals = np.where(np.arange(signals.shape[1]) < record.drafted[index, None], signals, 0)
            record.signals[index, : signals.shape[1]] = signals
        add_survival(record.observation.arrays, record.arrays)

    def _prepare(self) -> None:
        """Every sequence gets room for its next token: from rejected drafts first, then from the newest."""
        pages, slot_of, lengths = self.target.pages, self._running.slot_of, self._texts.lengths
        slots = slot_of[self.scheduler.running]
        self._in_step.clear()
        pages.roll_back(slots)
        for drafter in self._drafters.values():
            drafter.keep(slots)
        while not pages.fit_texts(slots):
            if not sum(pages.shrink(slot, lengths[slot]) for slot in slots.tolist()):
                self._preempt()
                slots = slot_of[self.scheduler.running]

    def _preempt(self) -> None:
        self._running.release(preempt_newest(self.scheduler.queues, self._table.states))
        self.scheduler.refresh()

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
        index = seen.main_room.nonzero()[0]
        if not (self.drafter and len(index)):
            return {}
        slots = self._running.slot_of[seen.rows[index]]
        depths, thresholds = np.minimum(seen.main_room[index], self.max_depth), np.zeros(len(index))
        proposal = self.drafter.propose(
            Order(slots, depths, thresholds, seen.bands[index], 0.0, seen.arrays.acceptance)
        )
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
            self._running.seat(slot, request, request.params.seed or 0, text, self._running.parse_of(request))
            try:
                self.drafter.trace(slot, recording)
            finally:
                self._sampler.grammars.parses.pop(slot, None)
