"""Drafters that read the target's hidden states: EAGLE-3 and MTP in rounds, the others by the block."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from specrl.engine.builtin.sampling import Sampler
from specrl.engine.config import MTP, EngineConfig
from specrl.engine.core.arrays import Floats, Ints
from specrl.engine.core.observation import Observation
from specrl.engine.core.sequences import MAIN
from specrl.engine.costs.model import PassCost
from specrl.engine.costs.profiling import PassTimer
from specrl.engine.drafters.base import Order, Proposal
from specrl.engine.drafters.cached import CachedDrafter, wants_quantizing
from specrl.engine.drafters.floors import Floors
from specrl.engine.drafters.heads.base import Head
from specrl.engine.drafters.heads.block import BlockHead
from specrl.engine.drafters.heads.checkpoint import HeadCheckpoint
from specrl.engine.drafters.heads.eagle3 import Eagle3
from specrl.engine.drafters.heads.features import FeatureReader
from specrl.engine.drafters.heads.kinds import head_kind
from specrl.engine.drafters.heads.mtp import PredictionHead, count_parameters
from specrl.engine.drafters.rounds import RoundDrafter
from specrl.engine.errors import InputError
from specrl.engine.models.base import Rows
from specrl.engine.models.checkpoints import Checkpoint
from specrl.engine.models.device_state import Download
from specrl.engine.models.runner import Runner, Segments, only_rows
from specrl.kernels.reference import Backend


class HeadDrafter(CachedDrafter):
    """Base class of the drafters that run a head.

    Its cache shares no prefixes: catching up from the target's features is a small part of a prefill.

    So it can fill before the target's, and a sequence that does not fit has no room to draft.
    """

    _model: FeatureReader

    def attach(self, target: Runner, sampler: Sampler) -> None:
        self._model.attach(target)
        super().attach(target, sampler)

    def describe(self, cost: PassCost) -> PassCost:
        return replace(cost, rereads=True)

    def keep(self, slots: Ints) -> None:
        """Nothing to roll back: even accepted tokens are read again, with the target's features."""

    def propose(self, order: Order) -> Proposal:
        known = self._texts.lengths[order.slots] - 1
        self._model.known.put(order.slots, known)
        proposal = self._propose(order)
        self._pages.cached.put(
            order.slots, np.minimum(self._pages.cached.host[order.slots], self._kept(known))
        )
        return proposal

    def _kept(self, known: Ints) -> Ints:
        """The entries of its cache that the next draft starts from."""
        return known

    def _propose(self, order: Order) -> Proposal:
        raise NotImplementedError


class PublishedHeadDrafter(HeadDrafter):
    """One whose head has a checkpoint of its own."""

    _head_class: type[Head]

    def __init__(self, config: EngineConfig, target: Checkpoint, backend: Backend) -> None:
        if config.random_weights:
            raise InputError(
                "--random-weights does not cover heads. Leave it out, or choose another --draft."
            )
        self._checkpoint = HeadCheckpoint.open(config.draft, target)
        self.method, self._backend, self._max_depth = self._checkpoint.kind, backend, config.max_depth
        self.weight_bytes = sum(file.stat().st_size for file in self._checkpoint.files)
        self._quantize = wants_quantizing(config, backend, self.weight_bytes // 2)

    def load(self, max_length: int) -> None:
        self._model = self._head_class(self._checkpoint, self._backend, max_length, self._quantize)
        self.page_bytes = self._model.page_bytes


class RoundHeadDrafter(HeadDrafter, RoundDrafter):
    _unread_tokens = 1  # the first of a text has no feature before it

    def estimate(self, slots: Ints, observation: Observation) -> None:
        known = self._texts.lengths[slots] - 1
        fits = self._pages.could_reserve(
            slots, np.minimum(known + self._max_depth, self._model.shape.max_length)
        )
        observation.main_room = (self._model.shape.max_length - known) * (known > 0) * fits
        observation.draft_lag = np.maximum(known - 1 - self._pages.cached.host[slots], 0)

    def _kept(self, known: Ints) -> Ints:
        return known - 1  # so that it can draft twice from one text, as it does when it is recorded

    def _propose(self, order: Order) -> Proposal:
        return RoundDrafter.propose(self, order)


class Eagle3Drafter(PublishedHeadDrafter, RoundHeadDrafter):
    _head_class = Eagle3

    @staticmethod
    def claims(name: str) -> bool:
        return head_kind(name) == "eagle3"


class MtpDrafter(RoundHeadDrafter):
    method = MTP

    @staticmethod
    def claims(name: str) -> bool:
        return name == MTP

    def __init__(self, config: EngineConfig, target: Checkpoint, backend: Backend) -> None:
        self._target, self._backend, self._max_depth = target, backend, config.max_depth
        parameters = count_parameters(target)
        self._quantize = wants_quantizing(config, backend, parameters)
        self.weight_bytes = parameters * (target.config.dtype or torch.bfloat16).itemsize

    def load(self, max_length: int) -> None:
        self._model = PredictionHead(self._target, self._backend, max_length, self._quantize)
        self.page_bytes = self._model.page_bytes


class _BlockTimer(PassTimer):
    def __init__(
        self, runner: Runner, head: BlockHead, max_sequences: int, tail: partial[tuple[Tensor]]
    ) -> None:
        # Its sizes count blocks, so the runner's padding, which counts tokens, does not show as stairs.
        super().__init__(runner, max_sequences, 1, tail, has_stairs=False)
        self._head = head

    def _segments(self, slots: Ints, context: int, tokens: int, has_logits: bool) -> Segments:
        size = self._head.block_size * has_logits
        context = max(0, min(context, self._head.shape.max_length - tokens - size))
        self._head.known.put(slots, context + tokens)
        return super()._segments(slots, context, tokens + size, has_logits)


class BlockDrafter(PublishedHeadDrafter):
    _head_class = BlockHead
    _model: BlockHead

    @staticmethod
    def claims(name: str) -> bool:
        """Also claims unsupported kinds of head, so that loading can name the problem."""
        return head_kind(name) not in (None, "eagle3")

    def attach(self, target: Runner, sampler: Sampler) -> None:
        super().attach(target, sampler)
        self._depth = min(self._model.depth, self._max_depth)
        self._tails = {is_greedy: partial(self._draw, is_greedy=is_greedy) for is_greedy in (True, False)}

    def describe(self, cost: PassCost) -> PassCost:
        flops = cost.flops_per_token * self._model.block_size
        return replace(super().describe(cost), block=self._model.depth, flops_per_token=flops)

    def timer(self, max_batch_size: int) -> PassTimer:
        return _BlockTimer(self.runner, self._model, max_batch_size, self._tails[True])

    def warm_up(self) -> None:
        self.runner.warm_up(*self._tails.values(), only_rows)

    def estimate(self, slots: Ints, observation: Observation) -> None:
        known = self._texts.lengths[slots] - 1
        ends = known + self._model.block_size
        fits = (ends <= self._model.shape.max_length) & self._pages.could_reserve(slots, ends)
        observation.main_room, observation.draft_lag = (
            self._model.depth * fits,
            known - self._pages.cached.host[slots],
        )

    def _draw(self, blocks: Rows, *, is_greedy: bool, adjusted: Ints | None = None) -> tuple[Tensor]:
        """`adjusted` is the slots on the host, if any has adjustments."""

        def draw(rows: Rows) -> tuple[Tensor, Tensor]:
            rows = rows if adjusted is None else self._sampler.adjustments.apply(rows, adjusted)
            tokens, shares = self._sampler.draw(rows, is_greedy=is_greedy)
            self._texts.write_after(rows.slots, rows.positions, tokens)
            return tokens, shares

        return (self._model.draft(blocks, self._depth, draw),)

    def _propose(self, order: Order) -> Proposal:
        known, size = self._texts.lengths[order.slots] - 1, self._model.block_size
        has_room = self._pages.reserve(order.slots, known + size) >= known + size
        if not len(slots := order.slots[has_room]):
            return Proposal(0 * known, lambda: np.zeros((len(known), 0)))
        segments = Segments(
            slots, self._catch_up(slots, known[has_room]) + size, np.ones(len(slots), np.int64)
        )
        is_greedy = self._sampler.is_greedy(slots)
        if self._sampler.adjustments.concern(slots):  # they have no fixed shape, so they follow the graph
            (drawn,) = self._draw(self.runner.forward(segments), is_greedy=is_greedy, adjusted=slots)
        else:
            (drawn,) = self.runner.run(segments, self._tails[is_greedy])
        download = Download(self._device_state, drawn)

        def signals() -> Floats:
            table = np.zeros((len(known), self._depth))
            table[has_room] = download.wait()
            return table

        depths = order.depths * has_room
        if order.stays_on_device:
            floors = Floors(self._device_state, order, depths)
            rows = self._device_state.upload(has_room.nonzero()[0])
            floors.signals[rows] = drawn[:, : floors.signals.shape[1]]
            return Proposal(depths, signals, floors.drafts())
        if order.may_stop:  # cut where drafting in rounds would stop
            is_likely = order.survival(MAIN, signals()) >= order.thresholds[:, None]
            depths = np.minimum(
                depths, (is_likely & (signals() >= order.min_confidence)).cumprod(1).sum(1) + 1
            )
        return Proposal(depths, signals)
