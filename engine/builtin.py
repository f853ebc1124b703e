"""The built-in engine: admit, observe, decide, draft, trim, verify, commit."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from specrl.engine.clock import Stopwatch
from specrl.engine.control.monitor import StepRecord, finish, settle
from specrl.engine.control.observation import Observation, Pace, Priors, SequenceState
from specrl.engine.control.plan import Plan, feasible, trim
from specrl.engine.costs import Costs, Ints
from specrl.engine.drafters import Drafts, ModelDrafter, draft_by_lookup
from specrl.engine.errors import InputError
from specrl.engine.interface import PREFILL_CHUNK, LiveEngine
from specrl.engine.models.runner import Runner, Segment, to_device
from specrl.engine.pages import PagePool, PageTable
from specrl.engine.profiling import guess_pass, profile_pass
from specrl.engine.recordings import Recording
from specrl.engine.requests import Output, Request
from specrl.engine.sampling import sample, token_logprobs
from specrl.engine.scheduler import Scheduler
from specrl.engine.sequence import LiveSequence
from specrl.engine.teacher_forcing import record_requests
from specrl.engine.tokenizer import Tokenizer
from specrl.kernels.layout import PAGE_SIZE


class BuiltinEngine(LiveEngine):
    """Not thread-safe: one thread owns it. `load_engine` builds one."""

    def __init__(
        self,
        target: Runner,
        draft: Runner | None,
        tokenizer: Tokenizer,
        max_batch_size: int,
        max_depth: int,
        about: dict[str, Any],
    ) -> None:
        costs = Costs(guess_pass(target.model), guess_pass(draft.model) if draft else None)
        super().__init__(Priors(costs), max_batch_size, max_depth)
        self.target = target
        self.drafter = ModelDrafter(draft, target.model.shape.vocab_size) if draft else None
        self.tokenizer = tokenizer
        self.max_model_len = target.model.shape.max_length
        self.target_pool = PagePool(target.num_pages, share_prefixes=True)
        # Off unless serving: a measurement that repeats prompts must pay for the draft's prefill each time.
        self.draft_pool = PagePool(draft.num_pages if draft else 0, share_prefixes=False)
        self.scheduler = Scheduler(self.target_pool)
        self.prefill_tokens = 0
        # For timing random weights only, as it spoils the text: (request id, output position) to a hit.
        self.forced_hits: Callable[[int, int], bool] | None = None
        self._about = about
        self._ids = itertools.count()
        self._observed: tuple[Observation, list[LiveSequence], float] | None = None

    def describe(self) -> dict[str, Any]:
        return dict(self._about)

    def share_prompts(self, share: bool) -> None:
        self.target_pool.share_prefixes = share

    def prepare_to_serve(self) -> None:
        self.draft_pool.share_prefixes = True

    def _max_tokens(self, request: Request) -> int:
        return min(request.params.max_tokens, self.max_model_len - len(request.prompt_ids))

    def check(self, request: Request) -> None:
        length, capacity = len(request.prompt_ids), self.target_pool.num_pages * PAGE_SIZE
        if not length:
            raise InputError("The prompt is empty. Give it some text.")
        if length >= self.max_model_len:
            raise InputError(
                f"The prompt is too long: {length} tokens, and the context holds {self.max_model_len} "
                "with the answer. Shorten it, or raise --max-model-len if the model allows."
            )
        if length + self._max_tokens(request) > capacity:
            raise InputError(
                f"The request needs {length + self._max_tokens(request)} tokens of cache, and there are "
                f"{capacity}. Shorten the prompt, lower max_tokens or raise --kv-cache-tokens."
            )
        if min(request.prompt_ids) < 0 or max(request.prompt_ids) >= self.target.model.shape.vocab_size:
            raise InputError(
                "The prompt has a token id outside the model's vocabulary. Use the model's tokenizer."
            )

    def submit(self, request: Request) -> int:
        self.check(request)
        request_id = next(self._ids)
        state = SequenceState(
            request_id,
            context=len(request.prompt_ids),
            tokens_left=self._max_tokens(request),
            arrival=self.now() if request.arrival is None else request.arrival,
            temperature=request.params.temperature,
            slo_ttft=request.slo_ttft,
            slo_tpot=request.slo_tpot,
        )
        tables = PageTable(self.target_pool), PageTable(self.draft_pool)
        self.scheduler.add(LiveSequence(request, state, self.tokenizer, *tables))
        return request_id

    def abort(self, request_id: int) -> None:
        self.scheduler.remove(request_id)
        self._observed = None

    def reset(self) -> None:
        for request_id in [*self.scheduler.running, *self.scheduler.waiting]:
            self.scheduler.remove(request_id)
        self.pace = Pace()
        self._observed = None

    @property
    def num_requests(self) -> int:
        return len(self.scheduler.running) + len(self.scheduler.waiting)

    @torch.inference_mode()
    def observe(self, *, fill: bool = False) -> Observation:
        self.scheduler.make_room()
        while self._prefill_chunk() and fill:
            pass
        started = self.now()
        ready = [sequence for sequence in self.scheduler.running.values() if not sequence.unread]
        for sequence in ready:
            sequence.update_lookup()
            if self.drafter:
                sequence.state.draft_lag = len(sequence.tokens) - 1 - sequence.draft_pages.filled
                sequence.state.draft_room = self.drafter.room(len(sequence.tokens))
        observation = Observation(
            [sequence.state for sequence in ready],
            self.priors,
            self.pace,
            self.max_depth,
            started,
            queue_length=self.num_requests - len(ready),
            kv_use=1 - self.target_pool.num_free / self.target_pool.num_pages,
        )
        self._observed = observation, ready, self.now() - started
        return observation

    def _prefill_chunk(self) -> bool:
        """Whether there was anything to read. Admitting late lets a prompt reuse the one before it."""
        newcomers = iter(lambda: self.scheduler.admit_one(self.max_batch_size), None)
        tokens: list[int] = []
        reading: list[tuple[LiveSequence, Segment]] = []
        for sequence in itertools.chain(list(self.scheduler.running.values()), newcomers):
            table = sequence.target_pages
            if count := min(sequence.unread, PREFILL_CHUNK - len(tokens)):
                tokens += sequence.tokens[table.filled : table.filled + count]
                reading.append((sequence, Segment(table.filled, count, table.pages, 0)))
            if len(tokens) == PREFILL_CHUNK:
                break
        if not tokens:
            return False
        watch = Stopwatch(self.target.device)
        self.target.forward(to_device(tokens, self.target.device), [segment for _, segment in reading])
        self.prefill_seconds += watch.laps()[0]
        self.prefill_tokens += len(tokens)
        for sequence, segment in reading:
            sequence.target_pages.filled += segment.length
            sequence.target_pages.publish(sequence.tokens)
        return True

    @torch.inference_mode()
    def step(self, plan: Plan, decide_seconds: float = 0.0) -> StepRecord:
        if self._observed is None or len(plan.depths) != len(self._observed[1]) or not self._observed[1]:
            raise ValueError("A step needs a fresh observation, and a depth for each of its sequences.")
        (observation, sequences, observe_seconds), self._observed = self._observed, None
        started, watch = self.now(), Stopwatch(self.target.device)

        depths, use_lookup = feasible(plan, observation)
        for index in depths.nonzero()[0].tolist():  # a draft never preempts: it takes the room there is
            length = len(sequences[index].tokens)
            depths[index] = min(
                depths[index], sequences[index].target_pages.reserve(length + depths[index]) - length
            )
        drafts = Drafts.empty(len(sequences), self.max_depth)
        draft_by_lookup(sequences, depths * use_lookup, plan, self.priors.calibration, drafts)
        watch.mark()
        if self.drafter:
            self.drafter.draft(sequences, depths * ~use_lookup, plan, self.priors.calibration, drafts)
        watch.mark()

        used = drafted = np.array([len(tokens) for tokens in drafts.tokens])
        if plan.worths is not None and drafted.any():
            used = trim(drafts.survival, drafted, plan.worths, observation)
        kept = [tokens[:count] for tokens, count in zip(drafts.tokens, used.tolist(), strict=True)]
        watch.mark()
        logits, sampled, confidence, accepted = self._verify(sequences, kept)
        _, draft_seconds, _, verify_seconds = watch.laps()

        outputs, row = [], 0
        for index, (sequence, draft) in enumerate(zip(sequences, kept, strict=True)):
            hits = int(accepted[index])
            model_drafted = 0 if use_lookup[index] else int(drafted[index])
            sequence.state.target_confidence = confidence[row + hits]
            if model_drafted:
                sequence.state.draft_confidence = float(
                    drafts.confidence[index, min(hits, model_drafted - 1)]
                )
            outputs.append(
                self._commit(sequence, [*draft[:hits], sampled[row + hits]], model_drafted, logits[row:])
            )
            row += 1 + len(draft)
        delivered = np.array([len(output.token_ids) for output in outputs])
        now = self.now()
        record = StepRecord(
            observation,
            asked=plan.depths,
            use_lookup=use_lookup,
            drafted=drafted,
            used=used,
            accepted=np.minimum(accepted, delivered),
            delivered=delivered,
            draft_seconds=draft_seconds,
            verify_seconds=verify_seconds,
            other_seconds=max(0.0, now - started - draft_seconds - verify_seconds)
            + observe_seconds
            + decide_seconds,
            draft_confidence=drafts.confidence,
            outputs=outputs,
        )
        settle(record, now)
        for sequence, output in zip(sequences, outputs, strict=True):
            if output.finish_reason:
                record.finished.append(finish(sequence.state, now, sequence.tokens))
                self.scheduler.remove(output.id)
        return record

    def _verify(
        self, sequences: list[LiveSequence], drafts: list[list[int]]
    ) -> tuple[Tensor, list[int], list[float], Ints]:
        """One ragged pass. Returns each row's logits, token and confidence, and each accepted length."""
        backend, device = self.target.model.backend, self.target.device
        pairs = list(zip(sequences, drafts, strict=True))
        fed = to_device([token for s, draft in pairs for token in (s.tokens[-1], *draft)], device)
        segments = [
            Segment(len(s.tokens) - 1, 1 + len(d), s.target_pages.pages, 1 + len(d)) for s, d in pairs
        ]
        logits = self.target.forward(fed, segments)
        sampled, confidence = sample(
            backend, logits, [s.rows(0, 1 + len(draft), draft) for s, draft in pairs]
        )
        starts = np.cumsum([0, *(segment.length for segment in segments)], dtype=np.int32)
        accepted = backend.accepted_lengths(fed, sampled, to_device(starts, device)).cpu().numpy()
        if (is_hit := self.forced_hits) is not None:
            for index, (sequence, draft) in enumerate(pairs):
                request_id, first = int(sequence.state.id), sequence.state.generated
                accepted[index] = next(
                    (i for i in range(len(draft)) if not is_hit(request_id, first + i)), len(draft)
                )
        return logits, sampled.tolist(), confidence.tolist(), accepted

    def _commit(
        self, sequence: LiveSequence, candidates: list[int], model_drafted: int, logits: Tensor
    ) -> Output:
        length_before = len(sequence.tokens)
        tokens, text, finish_reason = sequence.append(candidates)
        sequence.target_pages.keep(len(sequence.tokens) - 1)
        if model_drafted:  # the drafter fed itself all but its last token; the rejected ones are stale
            sequence.draft_pages.keep(min(length_before + model_drafted, len(sequence.tokens)) - 1)
        alternatives = sequence.sampling.params.logprobs
        logprobs = (
            None if alternatives is None else token_logprobs(logits[: len(tokens)], tokens, alternatives)
        )
        return Output(int(sequence.state.id), tokens, text, logprobs, finish_reason)

    def profile(self, seconds: float) -> Costs:
        largest = self.max_batch_size * (1 + self.max_depth)
        target = profile_pass(self.target, self.target_pool, self.max_batch_size, largest, 0.8 * seconds)
        if self.drafter is None:
            return Costs(target, None)
        size = self.max_batch_size
        return Costs(target, profile_pass(self.drafter.runner, self.draft_pool, size, size, 0.2 * seconds))

    def record(
        self,
        requests: Sequence[Request],
        seconds: float = math.inf,
        on_progress: Callable[[dict[int, Recording]], None] = lambda _: None,
    ) -> dict[int, Recording]:
        return record_requests(self, self.scheduler, self.drafter, requests, seconds, on_progress)
