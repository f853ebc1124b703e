"""The two drafters. Each fills in its own sequences' rows of a step's drafts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from specrl.engine.control.calibration import Calibration
from specrl.engine.control.plan import Plan
from specrl.engine.costs import Floats, Ints
from specrl.engine.interface import PREFILL_CHUNK
from specrl.engine.models.runner import Runner, Segment, to_device
from specrl.engine.sampling import Rows, sample
from specrl.engine.sequence import LiveSequence


@dataclass
class Drafts:
    tokens: list[list[int]]
    confidence: Floats  # [N, max depth]; 0 where the draft model proposed nothing
    survival: Floats  # the chance that the draft is accepted up to and including each token

    @classmethod
    def empty(cls, size: int, max_depth: int) -> "Drafts":
        return cls([[] for _ in range(size)], np.zeros((size, max_depth)), np.zeros((size, max_depth)))


def draft_by_lookup(
    sequences: Sequence[LiveSequence], depths: Ints, plan: Plan, calibration: Calibration, drafts: Drafts
) -> None:
    for index in depths.nonzero()[0].tolist():
        sequence = sequences[index]
        survival = calibration.at(sequence.state.temperature).lookup_survival(
            sequence.lookup.match, depths[index]
        )
        drafts.survival[index, : len(survival)] = survival
        drafts.tokens[index] = sequence.lookup.propose(int((survival >= plan.floors[index]).sum()))


class ModelDrafter:
    def __init__(self, runner: Runner, target_vocab_size: int) -> None:
        self.runner = runner
        self.passes = 0  # decode passes so far, catching up aside
        # Embedding tables are often padded to different sizes.
        self._own_vocab = runner.model.shape.vocab_size
        self._shared_vocab = min(self._own_vocab, target_vocab_size)

    def room(self, length: int) -> int:
        """How deep a text of this length can be drafted: the last draft token is never fed."""
        return max(0, self.runner.model.shape.max_length - length + 1)

    def to_device(self, tokens: Sequence[int]) -> Tensor:
        """An id that only the target has becomes 0, which costs acceptance at worst."""
        return to_device([token if token < self._own_vocab else 0 for token in tokens], self.runner.device)

    def guess(
        self, tokens: Tensor, segments: Sequence[Segment], rows: Sequence[Rows]
    ) -> tuple[Tensor, Tensor]:
        logits = self.runner.forward(tokens, segments)
        return sample(self.runner.model.backend, logits[:, : self._shared_vocab], rows)

    def catch_up(self, sequence: LiveSequence, length: int) -> None:
        """Read the first `length` tokens, in chunks that bound the activations' memory."""
        table = sequence.draft_pages
        while table.filled < length:
            chunk = sequence.tokens[table.filled : min(length, table.filled + PREFILL_CHUNK)]
            self.runner.forward(self.to_device(chunk), [Segment(table.filled, len(chunk), table.pages, 0)])
            table.filled += len(chunk)

    def _first_round(self, sequences: Sequence[LiveSequence]) -> tuple[Tensor, list[Segment]]:
        """Short lags ride along with the first round, where they are nearly free."""
        tokens: list[int] = []
        segments = []
        for sequence in sequences:
            table = sequence.draft_pages
            if len(tokens) + len(sequence.tokens) - table.filled > PREFILL_CHUNK:
                self.catch_up(sequence, len(sequence.tokens) - 1)
            segments.append(Segment(table.filled, len(sequence.tokens) - table.filled, table.pages, 1))
            tokens += sequence.tokens[table.filled :]
        return self.to_device(tokens), segments

    def draft(
        self,
        sequences: Sequence[LiveSequence],
        depths: Ints,
        plan: Plan,
        calibration: Calibration,
        drafts: Drafts,
    ) -> None:
        """Tokens stay on the device between rounds, unless a floor or a penalty must see them."""
        wanted = {}
        for index in depths.nonzero()[0].tolist():
            length, table = len(sequences[index].tokens), sequences[index].draft_pages
            if (depth := min(depths[index], table.reserve(length + depths[index] - 1) - length + 1)) > 0:
                wanted[index] = depth
            else:
                table.keep(table.filled)
        if not (active := list(wanted)):
            return
        must_look = plan.min_confidence > 0 or any(
            plan.floors[i] > 0 or sequences[i].sampling.params.has_penalties for i in active
        )
        unseen: list[tuple[list[int], Tensor, Tensor]] = []

        def look() -> None:
            tokens = torch.cat([tokens for _, tokens, _ in unseen]).tolist()
            confidences = torch.cat([confidence for _, _, confidence in unseen]).tolist()
            owners = [index for indices, _, _ in unseen for index in indices]
            for index, token, confidence in zip(owners, tokens, confidences, strict=True):
                position = len(drafts.tokens[index])
                chance = calibration.at(sequences[index].state.temperature).model_chance(confidence)
                drafts.tokens[index].append(token)
                drafts.confidence[index, position] = confidence
                drafts.survival[index, position] = chance * (
                    drafts.survival[index, position - 1] if position else 1
                )
            unseen.clear()

        def goes_on(index: int, done: int) -> bool:
            return done < wanted[index] and not (
                must_look
                and (
                    drafts.survival[index, done - 1] < plan.floors[index]
                    or drafts.confidence[index, done - 1] < plan.min_confidence
                )
            )

        fed, segments = self._first_round([sequences[index] for index in active])
        for done in range(1, max(wanted.values()) + 1):
            rows = [sequences[index].rows(done - 1, 1, drafts.tokens[index]) for index in active]
            fed, confidence = self.guess(fed, segments, rows)
            self.passes += 1
            unseen.append((active, fed, confidence))
            if must_look:
                look()
            staying = [slot for slot, index in enumerate(active) if goes_on(index, done)]
            if not staying:
                break
            if len(staying) < len(active):
                active, fed = [active[slot] for slot in staying], fed[to_device(staying, fed.device)]
            segments = [
                Segment(len(sequences[index].tokens) + done - 1, 1, sequences[index].draft_pages.pages, 1)
                for index in active
            ]
        if unseen:
            look()
