"""The built-in engine's requests: their slots, and their share of the target's cache."""

import copy
import secrets
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from specrl.engine.builtin.detokenizer import TextStream
from specrl.engine.builtin.grammars import Compiler, Parse
from specrl.engine.builtin.outputs import Streams
from specrl.engine.builtin.sampling import Sampler
from specrl.engine.core.arrays import Ints, with_row
from specrl.engine.core.scheduler import footprint
from specrl.engine.drafters.base import Drafter
from specrl.engine.models.runner import Runner
from specrl.engine.models.tokenizer import Tokenizer
from specrl.engine.requests import Request
from specrl.kernels.paging import PAGE_SIZE


@dataclass(slots=True)
class _Entry:
    request: Request
    seed: int
    stream: TextStream
    tokens: Ints  # prompt and output, as of when it last had no slot
    parse: Parse | None


class RunningSequences:
    """Admits requests to slots and the cache. The cache always lacks a text's last token: a step feeds it."""

    def __init__(
        self, target: Runner, drafters: Sequence[Drafter], sampler: Sampler, tokenizer: Tokenizer
    ) -> None:
        self.streams = Streams(target.texts.num_slots)
        self.slot_of = np.zeros(0, np.int64)  # by row of the sequence table
        self._texts, self._pages = target.texts, target.pages
        self._drafters, self._sampler, self._tokenizer = drafters, sampler, tokenizer
        self.compiler = Compiler(tokenizer, target.model.shape.vocab_size)
        self._entries: dict[int, _Entry] = {}  # by row of the sequence table
        self.spare_slot = self._texts.num_slots - 1  # for texts that are not being generated
        self._free_slots = list(reversed(range(self.spare_slot)))

    def sharing_cache(self) -> "RunningSequences":
        """An empty one for another sequence table, which shares the slots and the cache with this."""
        others = copy.copy(self)
        others.slot_of, others._entries = np.zeros(0, np.int64), {}
        return others

    def add(self, row: int, request: Request) -> None:
        params = request.params
        seed = secrets.randbits(63) if params.seed is None else params.seed
        stream = TextStream(
            self._tokenizer, params.stop, request.prompt_ids, params.min_tokens, params.skip_special_tokens
        )
        self._entries[row] = _Entry(
            request, seed, stream, np.array(request.prompt_ids, np.int32), self.parse_of(request)
        )
        self.slot_of = with_row(self.slot_of, row)

    def parse_of(self, request: Request) -> Parse | None:
        if not (grammar := request.params.structured_outputs):
            return None
        return self.compiler.parse(grammar, len(request.prompt_ids))

    def awaits_sibling(self, row: int, reading: Sequence[int]) -> bool:
        """Whether one of the rows whose prompts are being read will soon have this one's in the cache."""
        request = self._entries[row].request
        if not (request.group and self._pages.share_prefixes and len(request.prompt_ids) > PAGE_SIZE):
            return False
        pages, cached = (len(request.prompt_ids) - 1) // PAGE_SIZE, self._pages.cached.host
        siblings = (other for other in reading if self._entries[other].request.group is request.group)
        is_scored = request.params.prompt_logprobs
        return not is_scored and any(cached[self.slot_of[other]] < pages * PAGE_SIZE for other in siblings)

    def forget(self, row: int) -> None:
        self._entries.pop(row, None)

    def clear(self, keeping: Collection[int]) -> list[int]:
        """Empty every slot and cache. Returns those of the rows in `keeping` whose requests it has."""
        self._entries = {row: self._entries[row] for row in keeping if row in self._entries}
        self._free_slots[:] = reversed(range(self.spare_slot))
        self._pages.clear()
        self._sampler.grammars.parses.clear()
        for drafter in self._drafters:
            drafter.clear()
        return list(self._entries)

    @property
    def capacity(self) -> int:
        return self._pages.pool.num_pages * PAGE_SIZE

    @property
    def vacancy(self) -> int:
        """The largest footprint that fits. Each sequence keeps a spare page, against early preemption."""
        admitted = self.spare_slot - len(self._free_slots)
        return (self._pages.pool.num_free - admitted + 1) * PAGE_SIZE

    def admit(self, row: int) -> int | None:
        """How many of its tokens are cached already; None if there is no room."""
        entry, pages = self._entries[row], self._pages
        salt = entry.request.cache_salt
        # The cache keeps no logits, so a prompt that is to be scored is read whole.
        is_scored = entry.request.params.prompt_logprobs and len(entry.tokens) == len(
            entry.request.prompt_ids
        )
        prefix = [] if is_scored else pages.find_prefix(entry.tokens, salt)
        if footprint(len(entry.tokens)) - PAGE_SIZE * pages.pool.num_held(prefix) > self.vacancy:
            return None
        slot = self.slot_of[row] = self._free_slots.pop()
        self.seat(slot, entry.request, entry.seed, entry.tokens, entry.parse)
        self.streams.admit(
            slot, entry.request.params, entry.stream, self._ending_ids(entry.request), is_scored
        )
        pages.start(slot, prefix, salt)
        pages.reserve(np.array([slot]), np.array([len(entry.tokens)]))
        for drafter in self._drafters:
            drafter.admit(slot, entry.request)
        return len(prefix) * PAGE_SIZE

    def seat(self, slot: int, request: Request, seed: int, tokens: Ints, parse: Parse | None) -> None:
        """Give a slot its text and its sampling settings."""
        self._texts.start(slot, tokens)
        if parse:
            self._sampler.grammars.parses[slot] = parse
        prompt_length = len(request.prompt_ids)
        self._sampler.admit(
            slot, request.params, seed, request.choice, prompt_length, self._ending_ids(request)
        )

    def _ending_ids(self, request: Request) -> set[int]:
        params = request.params
        return {*params.stop_token_ids, *(() if params.ignore_eos else self._tokenizer.eos_ids)}

    def release(self, row: int) -> None:
        slot = int(self.slot_of[row])
        self._entries[row].tokens = self._texts.of(slot).copy()
        self._pages.release(slot)
        self._sampler.grammars.parses.pop(slot, None)
        for drafter in self._drafters:
            drafter.release(slot)
        self._free_slots.append(slot)
