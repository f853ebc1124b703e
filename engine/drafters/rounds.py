"""Drafting one token for each sequence in a round, until it reaches its depth or its confidence threshold."""

from collections.abc import Callable
from functools import partial

import numpy as np
from torch import Tensor

from specrl.engine.builtin.sampling import Sampler
from specrl.engine.core.acceptance import AcceptanceModel, probability
from specrl.engine.core.arrays import Array, Float32s, Floats, Ints
from specrl.engine.core.compiler import compiled
from specrl.engine.core.ngram import FORCED
from specrl.engine.core.sequences import MAIN
from specrl.engine.costs.profiling import PassTimer
from specrl.engine.drafters.base import Order, Proposal
from specrl.engine.drafters.cached import CachedDrafter
from specrl.engine.drafters.floors import Floors
from specrl.engine.models.base import Rows
from specrl.engine.models.device_state import Download
from specrl.engine.models.runner import Runner, Segments, only_rows


@compiled
def _stop_doubtful(
    active: Ints,
    confidences: Float32s,
    drafted: int,
    depths: Ints,
    survival: Floats,
    thresholds: Floats,
    bands: Ints,
    min_confidence: float,
    acceptance: Array[AcceptanceModel],
) -> bool:
    """After a round, lower the depth of each draft that is now too unlikely. Returns whether any was."""
    has_stopped = False
    for place, index in enumerate(active):
        survival[index] *= probability(acceptance[bands[index]], MAIN, confidences[place])
        if not (survival[index] >= thresholds[index] and confidences[place] >= min_confidence):
            depths[index], has_stopped = drafted, True
    return has_stopped


class RoundDrafter(CachedDrafter):
    _unread_tokens = 0  # at the start of a text, which its cache has no entry for

    def attach(self, target: Runner, sampler: Sampler) -> None:
        super().attach(target, sampler)
        # Embedding tables are often padded to different sizes.
        self._vocab = min(self._model.shape.vocab_size, target.model.shape.vocab_size)
        self._tails = {
            is_greedy: partial(self._end_round, is_greedy=is_greedy) for is_greedy in (True, False)
        }

    def timer(self, max_batch_size: int) -> PassTimer:
        return PassTimer(self.runner, max_batch_size, 1, self._tails[True])

    def warm_up(self) -> None:
        self.runner.warm_up(*self._tails.values(), only_rows)

    def propose(self, order: Order) -> Proposal:
        lengths = self._texts.lengths[order.slots]
        read = lengths - 1
        depths = np.clip(self._pages.reserve(order.slots, read + order.depths) - read, 0, order.depths)
        if not self._unread_tokens and self._sampler.grammars.among(order.slots):
            return self._propose_around_forced(order, depths)
        active, last_rounds, survival = depths.nonzero()[0], set(depths.tolist()), np.ones(len(depths))
        slots, ones = order.slots[active], np.ones(len(active), np.int64)
        counts = self._catch_up(slots, lengths[active] - self._unread_tokens)
        run_round, segments = self._round_of(slots), Segments(slots, counts, ones)
        floors = Floors(self._device_state, order, depths) if order.stays_on_device else None
        rounds: list[tuple[Ints, Download]] = []
        may_stop = order.may_stop
        while len(active):
            (confidences,) = run_round(segments)
            rounds.append((active, download := Download(self._device_state, confidences)))
            has_stopped = len(rounds) in last_rounds
            if floors:
                floors.signals[self._device_state.upload(active), len(rounds) - 1] = confidences
            elif may_stop and len(rounds) < max(last_rounds):
                has_stopped |= _stop_doubtful(
                    active, download.wait(), len(rounds), depths, survival, *order[2:6]
                )
            if has_stopped:
                active = active[depths[active] > len(rounds)]
                slots, ones = order.slots[active], ones[: len(active)]
            if has_stopped or len(rounds) == 1:
                segments = Segments(slots, ones, ones)
            if floors and may_stop and len(active):
                drafted = floors.drafts().drafted[self._device_state.upload(active)]
                self._pages.limit_next_pass(slots, (drafted > len(rounds)).int())

        def signals() -> Floats:
            table = np.zeros((len(depths), len(rounds)))
            for position, (drafting, download) in enumerate(rounds):
                table[slice(None) if len(drafting) == len(depths) else drafting, position] = download.wait()
            return table

        return Proposal(depths, signals, floors.drafts() if floors else None)

    def _propose_around_forced(self, order: Order, depths: Ints) -> Proposal:
        """A forced token takes no round: the next one reads it. So each draft goes at its own pace."""
        texts, slots = self._texts, order.slots
        lengths, constrained = texts.lengths[slots], self._sampler.grammars.among(slots)
        drafted, signals = 0 * depths, np.zeros((len(slots), depths.max()))
        while True:
            for index, parse in constrained:
                first = drafted[index]
                drafted[index] += parse.extend(
                    texts.tokens.host[slots[index]], lengths[index] + first, depths[index] - first
                )
                signals[index, first : drafted[index]] = FORCED
            texts.send_drafts(slots, signals.shape[1])
            is_likely = (order.survival(MAIN, signals) >= order.thresholds[:, None]) & (
                signals >= order.min_confidence
            )
            if not len(
                active := ((drafted < depths) & (is_likely.cumprod(1).sum(1) >= drafted)).nonzero()[0]
            ):
                return Proposal(drafted, lambda: signals)
            counts = self._catch_up(slots[active], (lengths + drafted)[active])
            segments = Segments(slots[active], counts, np.ones_like(counts))
            download = Download(self._device_state, self._round_of(slots[active])(segments)[0])
            texts.read_drafts(slots)
            signals[active, drafted[active]] = download.wait()
            drafted[active] += 1

    def _round_of(self, slots: Ints) -> Callable[[Segments], tuple[Tensor, ...]]:
        """One graph replay. Adjustments have no fixed shape, so they come after one."""
        sampler, runner = self._sampler, self.runner
        tail = self._tails[sampler.is_greedy(slots)]
        if sampler.adjustments.concern(slots):
            return lambda segments: tail(sampler.adjustments.apply(runner.forward(segments), segments.slots))
        return lambda segments: runner.run(segments, tail)

    def _in_vocabulary(self, rows: Rows) -> Rows:
        return (
            rows._replace(logits=rows.logits[:, : self._vocab])
            if rows.logits.shape[1] > self._vocab
            else rows
        )

    def _end_round(self, rows: Rows, *, is_greedy: bool) -> tuple[Tensor, ...]:
        """Each row's confidence."""
        tokens, confidence = self._sampler.draw(self._in_vocabulary(rows), is_greedy=is_greedy)
        self._texts.write_after(rows.slots, rows.positions, tokens)
        return (confidence,)
