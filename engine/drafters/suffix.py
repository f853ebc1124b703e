"""Suffix decoding: lookup in earlier answers and in the text itself. The signal is a hit probability."""

from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from specrl.engine.builtin.sampling import Sampler
from specrl.engine.config import SUFFIX, EngineConfig
from specrl.engine.core.arrays import Floats, Ints
from specrl.engine.core.ngram import FORCED, find_matches
from specrl.engine.core.observation import Observation
from specrl.engine.core.sequences import LOOKUP, MAIN
from specrl.engine.costs.curve import DEPTH_LIMIT
from specrl.engine.costs.model import PassCost
from specrl.engine.drafters.base import MainDrafter, Order, Proposal
from specrl.engine.drafters.suffix_store import SuffixStore, contexts_of, owner_of
from specrl.engine.models.checkpoints import Checkpoint
from specrl.engine.models.runner import Runner
from specrl.engine.requests import Request
from specrl.kernels.reference import Backend

RECORDED_ANSWERS = 1024  # that are kept whole, so that the store can be built again without some
NO_GUESS = 1e-3  # the hit probability at or below which nothing is drafted


class SuffixDrafter(MainDrafter):
    """Until it serves, it learns only from recordings, so that it cannot memorise a benchmark's answers."""

    method = "suffix"

    @staticmethod
    def claims(name: str) -> bool:
        return name == SUFFIX

    def __init__(self, config: EngineConfig, target: Checkpoint, backend: Backend) -> None:
        self._store, self._may_share, self._learns_live = SuffixStore(), config.share_suffix, False
        self._recorded: dict[tuple[int, ...], Ints] = {}  # whole texts, by prompt
        self._repeated: set[tuple[int, ...]] = set()  # prompts whose answers must wait for the next load
        self._differs = False  # whether the store holds other answers than those recorded

    def attach(self, target: Runner, sampler: Sampler) -> None:
        self._texts, self._grammars = target.texts, sampler.grammars
        self._owners = np.zeros(target.texts.num_slots, np.int64)

    def admit(self, slot: int, request: Request) -> None:
        self._owners[slot] = owner_of(request.cache_salt) if self._learns_live else 0

    def guess_cost(self) -> PassCost:
        return PassCost((1, 256), (2e-4, 1e-3))

    def prepare_to_serve(self) -> None:
        self._learns_live = self._may_share

    def remember(self, text: Ints, prompt_length: int, slot: int | None) -> None:
        if slot is not None:
            if self._learns_live:
                self._store.add(text, prompt_length, int(self._owners[slot]))
            return
        prompt = tuple(text[:prompt_length].tolist())
        self._recorded[prompt] = text
        if len(self._recorded) > RECORDED_ANSWERS:
            del self._recorded[next(iter(self._recorded))]
            self._differs = True
        if prompt in self._repeated:
            self._differs = True
        else:
            self._store.add(text, prompt_length)

    def hold_out(self, prompts: Collection[Sequence[int]]) -> None:
        counts = Counter(map(tuple, prompts))
        self._repeated = {prompt for prompt, count in counts.items() if count > 1}
        held_out = self._recorded.keys() & counts.keys()
        if held_out or self._differs:
            self._store, self._differs = SuffixStore(), bool(held_out)
            for prompt, text in self._recorded.items():
                if prompt not in held_out:
                    self._store.add(text, len(prompt))

    def estimate(self, slots: Ints, observation: Observation) -> None:
        observation.main_room = DEPTH_LIMIT

    def keep(self, slots: Ints) -> None:
        """Nothing to roll back: it has no state for a running sequence."""

    def _guess(self, slots: Ints, lengths: Ints, order: Order) -> tuple[Ints, Floats]:
        texts = self._texts.tokens.host
        stored, stored_prob = self._store.guess(contexts_of(texts, slots, lengths), self._owners[slots])
        sources, matches = find_matches(texts, slots, lengths)
        own, own_prob = (
            texts[slots, sources],
            order.survival(LOOKUP, 1.0 * matches[:, None])[:, 0] * (matches > 0),
        )
        best, other = np.maximum(own_prob, stored_prob), np.minimum(own_prob, stored_prob)
        # The two are far from independent, so agreement adds only part of what it would.
        prob = np.where(own == stored, best + other * (1 - best) / 2, best * (1 - other / 2))
        return np.where(own_prob >= stored_prob, own, stored), prob

    def propose(self, order: Order) -> Proposal:
        texts, slots = self._texts, order.slots
        signals, survival = np.zeros((len(slots), order.depths.max())), np.ones(len(slots))
        drafted, active = np.zeros(len(slots), np.int64), np.arange(len(slots))
        for step in range(signals.shape[1]):
            ends, own = texts.lengths[slots[active]] + step, order._replace(bands=order.bands[active])
            texts.tokens.host[slots[active], ends], prob = self._guess(slots[active], ends, own)
            for index, parse in self._grammars.among(slots[active]):
                row, end = texts.tokens.host[slots[active[index]]], ends[index]
                is_forced = parse.extend(row, end, 1)
                prob[index] = FORCED if is_forced else prob[index] * parse.allows(row[:end], row[end])
            signals[active, step] = prob
            drafted[active] += prob > NO_GUESS
            survival[active] *= own.survival(MAIN, prob[:, None])[:, 0]
            goes_on = (survival[active] >= order.thresholds[active]) & (
                prob > max(NO_GUESS, order.min_confidence)
            )
            if not len(active := active[goes_on & (order.depths[active] > step + 1)]):
                break
        texts.send_drafts(slots, signals.shape[1])
        return Proposal(drafted, lambda: signals)
