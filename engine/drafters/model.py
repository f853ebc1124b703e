"""A small model with the target's vocabulary, which drafts one token for each sequence in a round."""

from collections.abc import Callable
from functools import partial
from itertools import product

import numpy as np
import torch
from torch import Tensor

from specrl.engine.config import EngineConfig
from specrl.engine.control.calibration import KNOTS
from specrl.engine.control.observation import Outlook
from specrl.engine.costs import Floats, Ints, PassCost
from specrl.engine.drafters.base import MainDrafter, Order, Proposal
from specrl.engine.errors import InputError
from specrl.engine.models.checkpoints import Checkpoint, require_same_vocabulary
from specrl.engine.models.graphs import runner_for
from specrl.engine.models.link import Download, Mirror
from specrl.engine.models.runner import Rows, Runner, Segments, only_rows
from specrl.engine.models.weights import held_bytes, load_model
from specrl.engine.profiling import PassTimer, guess_pass
from specrl.engine.recordings import AFTER_MISS, Recording
from specrl.engine.sampling import Sampler
from specrl.kernels.reference import Backend

QUANTIZE_FROM = 20_000_000  # parameters; a smaller drafter is read from the CPU's cache anyway
PASS_TOKENS = {"cpu": 256, "cuda": 4096}  # in catching up; they bound the activations' memory
TRACE_TOKENS = 256  # in one pass, each with its logits
TRACE_FLOOR = 0.02  # any floor or trim would have cut a draft that is this unlikely


class ModelDrafter(MainDrafter):
    @staticmethod
    def claims(name: str) -> bool:
        return True

    def __init__(self, config: EngineConfig, target: Checkpoint, backend: Backend) -> None:
        self._checkpoint = Checkpoint.open(config.draft, random_weights=config.random_weights)
        require_same_vocabulary(target, self._checkpoint)
        if config.quantize_draft and not backend.can_quantize:
            raise InputError(
                f"--quantize-draft needs the compiled CPU kernels, and the back end here is {backend.name}. "
                "Leave it out."
            )
        self._quantize = bool(config.quantize_draft)
        if config.quantize_draft is None and backend.can_quantize and config.draft != config.target:
            self._quantize = self._checkpoint.skeleton.num_parameters() >= QUANTIZE_FROM
        self._backend, self._max_depth = backend, config.max_depth
        self.weight_bytes = held_bytes(self._checkpoint, backend, quantize=self._quantize)

    def load(self, max_length: int) -> None:
        self._model = load_model(self._checkpoint, self._backend, max_length, quantize=self._quantize)
        self.page_bytes = self._model.page_bytes

    def attach(self, target: Runner, sampler: Sampler) -> None:
        self.runner = runner_for(self._model, target.texts, target.pages.pool.num_pages, rows_per_sequence=1)
        self._texts, self._link, self._pages = target.texts, target.link, self.runner.pages
        self._sampler = sampler
        # Embedding tables are often padded to different sizes.
        self._vocab = min(self._model.shape.vocab_size, target.model.shape.vocab_size)
        # By slot: survival so far, floor, least confidence, chance at confidence 0, its rise to each knot.
        self._stops = Mirror(self._link, (self._texts.num_slots + 1, 3 + len(KNOTS)), np.float32)
        self._knots, self._gaps = (
            self._link.operand(self._link.upload(x.astype(np.float32))) for x in (KNOTS[:-1], np.diff(KNOTS))
        )
        self._tails = {
            (is_greedy, may_stop): partial(self._end_round, is_greedy=is_greedy, may_stop=may_stop)
            for is_greedy, may_stop in product((True, False), repeat=2)
        }

    def guess_cost(self) -> PassCost:
        return guess_pass(self._model)

    def timer(self, max_batch_size: int) -> PassTimer:
        return PassTimer(self.runner, max_batch_size, 1, self._tails[True, self._model.capturable])

    def warm_up(self) -> None:
        self.runner.warm_up(self._tails[True, True], self._tails[False, True], only_rows)

    def prepare_to_serve(self) -> None:
        """A measurement that repeats prompts must pay for their prefill each time."""
        self._pages.share_prefixes = True

    def admit(self, slot: int) -> None:
        self._pages.start(slot, self._pages.find_prefix(self._texts.of(slot)))

    def release(self, slot: int) -> None:
        self._pages.release(slot)

    def outlook(self, slots: Ints) -> Outlook:
        read = self._texts.lengths[slots] - 1
        room = np.maximum(self._model.shape.max_length - read, 0)  # the last draft token is never fed
        return Outlook(room, read - self._pages.cached.host[slots], 0 * read)

    def keep(self, slots: Ints) -> None:
        self._pages.roll_back(slots)

    def propose(self, order: Order) -> Proposal:
        read = self._texts.lengths[order.slots] - 1
        depths = np.minimum(order.depths, self._pages.reserve(order.slots, read + order.depths) - read)
        may_stop = bool(order.min_confidence or np.count_nonzero(order.floors))
        if may_stop:
            self._set_stops(order)
        active = (depths > 0).nonzero()[0]
        slots, ones, last_rounds = order.slots[active], np.ones(len(active), np.int64), set(depths.tolist())
        run_round, segments = self._round_of(slots, may_stop), Segments(slots, self._catch_up(slots), ones)
        rounds: list[tuple[Ints, Download]] = []
        while len(active):
            confidence, *above_floors = run_round(segments)
            rounds.append((active, Download(self._link, confidence)))
            if may_stop or len(rounds) in last_rounds:
                stays = depths[active] > len(rounds)
                if may_stop and np.count_nonzero(stays):
                    stays &= Download(self._link, above_floors[0]).wait()
                    depths[active[~stays]] = len(rounds)
                active, slots = active[stays], slots[stays]
                ones = ones[: len(active)]
            segments = Segments(slots, ones, ones)

        def signals() -> Floats:
            confidences = np.zeros((len(depths), len(rounds)))
            for position, (drafting, download) in enumerate(rounds):
                confidences[drafting, position] = download.wait()
            return confidences

        return Proposal(np.maximum(depths, 0), signals)

    def _set_stops(self, order: Order) -> None:
        stops = np.ones((len(order.slots), self._stops.host.shape[1]))
        stops[:, 1], stops[:, 2] = order.floors, order.min_confidence
        stops[:, 3:] = chances = order.chances.by_confidence(order.bands)
        stops[:, 4:] -= chances[:, :-1]
        self._stops.put(order.slots, stops)

    def _catch_up(self, slots: Ints) -> Ints:
        """Read lags, packed together, until the rest can ride in the first round; returns its counts.

        The lag that one step leaves always can.
        """
        counts: Ints = self._texts.lengths[slots] - self._pages.cached.host[slots]
        limit = max(PASS_TOKENS[self._link.device.type], len(slots) * (self._max_depth + 2))
        while counts.sum() > limit:
            read = np.diff(np.minimum((counts - 1).cumsum(), limit), prepend=0)
            reading = read.nonzero()[0]
            self.runner.run(Segments(slots[reading], read[reading], 0 * reading), self._read_only)
            counts = counts - read
        return counts

    @staticmethod
    def _read_only(rows: Rows) -> tuple[Tensor, ...]:
        return ()

    def _round_of(self, slots: Ints, may_stop: bool) -> Callable[[Segments], tuple[Tensor, ...]]:
        """One graph replay. Adjustments have no fixed shape, so they come after one."""
        sampler, runner = self._sampler, self.runner
        # Always working out the stops halves the graphs.
        tail = self._tails[sampler.is_greedy(slots), may_stop or self._model.capturable]
        if sampler.adjustments.concern(slots):
            return lambda segments: tail(sampler.adjustments.apply(runner.forward(segments), segments.slots))
        return lambda segments: runner.run(segments, tail)

    def _in_vocabulary(self, rows: Rows) -> Rows:
        return (
            rows._replace(logits=rows.logits[:, : self._vocab])
            if rows.logits.shape[1] > self._vocab
            else rows
        )

    def _end_round(self, rows: Rows, *, is_greedy: bool, may_stop: bool) -> tuple[Tensor, ...]:
        """Each row's confidence; and with `may_stop`, whether its draft is still above its floors."""
        tokens, confidence = self._sampler.draw(self._in_vocabulary(rows), is_greedy=is_greedy)
        self._texts.write_after(rows.slots, rows.positions, tokens)
        if not may_stop:
            return (confidence,)
        table, slots, level = map(self._link.operand, (self._stops.device, rows.slots, confidence))
        stops = table[slots]
        climbed = ((level[:, None] - self._knots) / self._gaps).clip(0, 1)
        table[slots, 0] = survival = stops[:, 0] * (stops[:, 3] + (climbed * stops[:, 4:]).sum(1))
        return confidence, torch.as_tensor((survival >= stops[:, 1]) & (level >= stops[:, 2]))

    def trace(self, slot: int, recording: Recording) -> None:
        """Positions past the model's context stay unknown."""
        text, slots, first = self._texts.of(slot).copy(), np.array([slot]), recording.prompt_tokens
        end = min(len(text), self._model.shape.max_length - AFTER_MISS)
        try:
            if end <= first or self._pages.reserve(slots, np.array([end + AFTER_MISS])) < end + AFTER_MISS:
                return
            guesses = []
            for start in range(0, end - 1, TRACE_TOKENS):
                stop = min(start + TRACE_TOKENS, end - 1)
                guesses.append(self._guess(slot, stop - start, max(0, stop - max(start, first - 1))))
            picks, recording.confidence[: end - first] = map(np.concatenate, zip(*guesses, strict=True))
            recording.hits[: end - first] = picks == text[first:end]
            self._follow_misses(slot, recording, picks)
        finally:
            self._pages.shrink(slot, 0)

    def _guess(self, slot: int, count: int, num_logits: int) -> tuple[Ints, Floats]:
        rows = self.runner.forward(Segments(*np.array([[slot], [count], [num_logits]])))
        if not num_logits:
            return np.zeros(0, np.int64), np.zeros(0)
        drawn = self._sampler.sample(self._in_vocabulary(rows), np.full(num_logits, slot))
        tokens, confidence = [Download(self._link, x) for x in drawn]
        return tokens.wait(), confidence.wait()

    def _follow_misses(self, slot: int, recording: Recording, picks: Ints) -> None:
        """Lets the model run on from each wrong pick, as it does live.

        From the last miss to the first, so that each run overwrites only what is no longer needed.
        """
        for offset in (recording.hits == 0).nonzero()[0][::-1].tolist():
            position, pick = recording.prompt_tokens + offset, picks[offset]
            likelihood = float(recording.confidence[offset])
            self._pages.cached.put(slot, position)
            for step in range(AFTER_MISS):
                if likelihood < TRACE_FLOOR:
                    break
                self._texts.tokens.put((slot, position + step), pick)
                (pick,), (confidence,) = self._guess(slot, 1, 1)
                recording.after_miss[offset, step] = confidence
                likelihood *= confidence
