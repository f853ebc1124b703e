"""Drafting one token for each sequence in a round, until its depth or its thresholds is reached."""

from collections.abc import Callable
from functools import partial
from itertools import product

import numpy as np
import torch
from torch import Tensor

from specrl.engine.builtin.sampling import Sampler
from specrl.engine.core.arrays import Floats, Ints
from specrl.engine.core.calibration import KNOTS
from specrl.engine.costs.profiling import PassTimer
from specrl.engine.drafters.base import Order, Proposal
from specrl.engine.drafters.cached import CachedDrafter
from specrl.engine.models.base import Rows
from specrl.engine.models.device_state import Download, Mirror
from specrl.engine.models.runner import Runner, Segments, only_rows


class RoundDrafter(CachedDrafter):
    _unread_tokens = 0  # at the start of a text, which its cache has no entry for

    def attach(self, target: Runner, sampler: Sampler) -> None:
        super().attach(target, sampler)
        # Embedding tables are often padded to different sizes.
        self._vocab = min(self._model.shape.vocab_size, target.model.shape.vocab_size)
        # By slot: survival so far, threshold, least confidence, probability at 0, its rise to each knot.
        self._stops = Mirror(self._device_state, (self._texts.num_slots + 1, 3 + len(KNOTS)), np.float32)
        self._knots, self._gaps = (
            self._device_state.operand(self._device_state.upload(x.astype(np.float32)))
            for x in (KNOTS[:-1], np.diff(KNOTS))
        )
        self._tails = {
            (is_greedy, may_stop): partial(self._end_round, is_greedy=is_greedy, may_stop=may_stop)
            for is_greedy, may_stop in product((True, False), repeat=2)
        }

    def timer(self, max_batch_size: int) -> PassTimer:
        return PassTimer(self.runner, max_batch_size, 1, self._tails[True, self._model.capturable])

    def warm_up(self) -> None:
        self.runner.warm_up(self._tails[True, True], self._tails[False, True], only_rows)

    def propose(self, order: Order) -> Proposal:
        read = self._texts.lengths[order.slots] - 1
        depths = np.minimum(order.depths, self._pages.reserve(order.slots, read + order.depths) - read)
        may_stop = bool(order.min_confidence or np.count_nonzero(order.thresholds))
        if may_stop:
            self._set_stops(order)
        active = (depths > 0).nonzero()[0]
        slots, ones, last_rounds = order.slots[active], np.ones(len(active), np.int64), set(depths.tolist())
        counts = self._catch_up(slots, self._texts.lengths[slots] - self._unread_tokens)
        run_round, segments = self._round_of(slots, may_stop), Segments(slots, counts, ones)
        rounds: list[tuple[Ints, Download]] = []
        while len(active):
            confidence, *above_thresholds = run_round(segments)
            rounds.append((active, Download(self._device_state, confidence)))
            if may_stop or len(rounds) in last_rounds:
                stays = depths[active] > len(rounds)
                if may_stop and np.count_nonzero(stays):
                    stays &= Download(self._device_state, above_thresholds[0]).wait()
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
        stops[:, 1], stops[:, 2] = order.thresholds, order.min_confidence
        stops[:, 3:] = probabilities = order.acceptance["fitted"][order.bands, : len(KNOTS)]
        stops[:, 4:] -= probabilities[:, :-1]
        self._stops.put(order.slots, stops)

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
        """Each row's confidence; and with `may_stop`, whether its draft is still above its thresholds."""
        tokens, confidence = self._sampler.draw(self._in_vocabulary(rows), is_greedy=is_greedy)
        self._texts.write_after(rows.slots, rows.positions, tokens)
        if not may_stop:
            return (confidence,)
        table, slots, level = map(self._device_state.operand, (self._stops.device, rows.slots, confidence))
        stops = table[slots]
        climbed = ((level[:, None] - self._knots) / self._gaps).clip(0, 1)
        table[slots, 0] = survival = stops[:, 0] * (stops[:, 3] + (climbed * stops[:, 4:]).sum(1))
        return confidence, torch.as_tensor((survival >= stops[:, 1]) & (level >= stops[:, 2]))
