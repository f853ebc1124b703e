"""The tokens that each sequence's grammar allows, for the drafter and the target alike.

A mask depends only on the text before it, so drafts cannot change which token is sampled.
"""

import math
import threading
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.hf import from_tokenizer
from numpy.typing import NDArray
from torch import Tensor

from specrl.engine.core.arrays import Ints
from specrl.engine.costs.curve import DEPTH_LIMIT
from specrl.engine.models.device_state import Download
from specrl.engine.models.runner import Rows
from specrl.engine.models.texts import Texts
from specrl.engine.models.tokenizer import Tokenizer
from specrl.engine.structured import GrammarError, StructuredOutputsParams

Mask = NDArray[np.uint8]  # a bit for each token, the lowest first
FREE = -1  # of a position where more than one token is allowed
LEAST_LOGIT = -1e4  # for a token that is allowed, and that a drafter's vocabulary lacks
# What a mask costs depends on what the lexer has cached, and so on drafts. So that answers stay clear
# of the limits, a grammar is tried under far lower ones before it is accepted.
TRIAL_LIMITS = {"max_items_in_row": 5_000, "step_lexer_fuel": 200_000, "step_max_items": 100_000}
SERVING_FACTOR, TRIAL_TOKENS = 10, 24


class Compiler:
    """Any thread may call it, and it lets go of the GIL while it compiles."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size, self._lock = tokenizer, vocab_size, threading.Lock()
        self._vocabulary: LLTokenizer | None = None
        self._compiled: WeakKeyDictionary[StructuredOutputsParams, LLMatcher] = WeakKeyDictionary()

    def _read_vocabulary(self) -> LLTokenizer:
        source, ends = self._tokenizer.source, sorted(self._tokenizer.eos_ids)
        if not (ends and source.is_fast):
            raise GrammarError(
                "Structured output needs a tokenizer.json and an end token. Use another model."
            )
        with self._lock:
            if self._vocabulary is None:
                self._vocabulary = from_tokenizer(source, max(self._vocab_size, len(source)), ends)
            return self._vocabulary

    def _build(self, grammar: StructuredOutputsParams, factor: int) -> LLMatcher:
        vocabulary, lark = self._read_vocabulary(), grammar.lark
        # llguidance would force such a token for its spelling, and then refuse it.
        if any(text in lark for text in self._tokenizer.source.get_added_vocab() if text.strip()):
            lark = '%llguidance {"no_forcing": true}\n' + lark
        limits: dict[str, Any] = {name: factor * limit for name, limit in TRIAL_LIMITS.items()}
        return LLMatcher(vocabulary, lark, log_level=0, limits=LLParserLimits(**limits, verbose_errors=False))

    def check(self, grammar: StructuredOutputsParams) -> None:
        """Compiles it, and follows it for a few tokens, the same ones each time."""
        if grammar in self._compiled:
            return
        trial, rng = self._build(grammar, 1), np.random.default_rng(0)
        for _ in range(TRIAL_TOKENS):
            allowed = np.unpackbits(np.frombuffer(trial.compute_bitmask(), np.uint8), bitorder="little")
            if trial.is_stopped() or not trial.try_consume_tokens([int(rng.choice(allowed.nonzero()[0]))]):
                break
        if trial.is_error():
            cause = trial.get_error().strip().partition("\n")[0][:300]
            cause = "no text can follow it" if cause == "NoExtensionBias" else cause
            raise GrammarError(f"The schema or grammar cannot be used. Change what this names: {cause}")
        self._compiled[grammar] = self._build(grammar, SERVING_FACTOR)

    def parse(self, grammar: StructuredOutputsParams, prompt_length: int) -> "Parse":
        self.check(grammar)
        rebuild = partial(self._build, grammar, SERVING_FACTOR)
        return Parse(self._compiled[grammar].deep_copy(), rebuild, prompt_length, self._tokenizer.eos_ids)


class Parse:
    """One answer's way through its grammar. It follows drafts too, and goes back when they are rejected."""

    def __init__(
        self,
        matcher: LLMatcher,
        rebuild: Callable[[], LLMatcher],
        prompt_length: int,
        ending_ids: frozenset[int],
    ) -> None:
        self._rebuild, self._prompt_length, self._ending_ids = rebuild, prompt_length, ending_ids
        self._start(matcher)
        self._path: list[int] = []  # the tokens that the next two go by; it may be ahead of `_read`
        self._masks: dict[int, Mask] = {}  # by position in the answer, for the latest few
        self._only: dict[int, int] = {}  # the one token allowed there, or FREE
        self._failed_at = math.inf

    def _start(self, matcher: LLMatcher) -> None:
        self._matcher, self._spare, self._spare_length = matcher.deep_copy(), matcher, 0
        self._read: list[int] = []  # by the matcher; the spare has read the first of them

    def _go_back(self, length: int) -> None:
        """By a copy of the spare, which makes no masks.

        llguidance caches its last mask through a rollback, and can give it again where it is wrong.
        """
        if length < self._spare_length:
            self._spare.rollback(self._spare_length - length)
        self._spare.consume_tokens(self._read[self._spare_length : length])
        self._matcher, self._spare_length = self._spare.deep_copy(), length
        del self._read[length:]

    def _follow(self, tokens: list[int]) -> None:
        if (kept := _shared(self._path, tokens)) < len(tokens):
            for position in range(kept + 1, len(self._path) + 1):
                self._masks.pop(position, None), self._only.pop(position, None)
            self._path, self._failed_at = tokens, self._failed_at if self._failed_at <= kept else math.inf

    def mask(self, text: Ints) -> Mask | None:
        """For the token after `text`, or None if that has ended. If the grammar cannot go on, it ends."""
        self._follow(tokens := text[self._prompt_length :].tolist())
        if (position := len(tokens)) in self._masks:
            return self._masks[position]
        if not self._ending_ids.isdisjoint(tokens[_shared(self._read, tokens) :]):
            return None
        if (mask := self._compute(tokens)) is None and self._matcher.is_error():
            # An error is for good, and may be a draft's, or that of a copy with which it shares its lexer.
            self._start(self._rebuild())
            mask = self._compute(tokens)
        if mask is None:
            self._failed_at = min(self._failed_at, position)
            mask = np.packbits(
                np.arange(min(self._ending_ids) + 1) == min(self._ending_ids), bitorder="little"
            )
        self._masks[position], self._only[position] = mask, _only_token(mask)
        self._masks.pop(position - 2 * DEPTH_LIMIT, None)
        return mask

    def _compute(self, tokens: list[int]) -> Mask | None:
        if (kept := _shared(self._read, tokens)) < len(self._read):
            self._go_back(kept)
        self._read += tokens[kept : kept + self._matcher.try_consume_tokens(tokens[kept:])]
        if len(self._read) < len(tokens):
            return None
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        return None if self._matcher.is_error() else mask

    def allows(self, text: Ints, token: int) -> bool:
        mask = self.mask(text)
        return mask is not None and token >> 3 < len(mask) and bool(mask[token >> 3] >> (token & 7) & 1)

    def extend(self, row: Ints, length: int, most: int) -> int:
        """Write the tokens that are forced after `row[:length]`, at most `most`. Returns how many."""
        for end in range(length, length + most):
            if self.mask(row[:end]) is None or (token := self._only[end - self._prompt_length]) == FREE:
                return end - length
            row[end] = token
        return most

    def was_forced(self, count: int) -> list[bool]:
        """For each token of the answer, once it has ended."""
        return [self._only.get(position, FREE) != FREE for position in range(count)]

    def has_failed(self, count: int) -> bool:
        """Whether this answer of `count` tokens was ended because its grammar could not go on."""
        return self._failed_at < count


def _shared(one: list[int], other: list[int]) -> int:
    """The length of their common start. They mostly differ only in a draft's tokens."""
    count = min(len(one), len(other))
    first = max(count - DEPTH_LIMIT - 1, 0)
    first *= one[:first] == other[:first]
    return next((index for index in range(first, count) if one[index] != other[index]), count)


def _only_token(mask: Mask) -> int:
    if np.count_nonzero(mask) != 1 or (byte := int(mask[place := int(mask.argmax())])).bit_count() > 1:
        return FREE
    return 8 * place + byte.bit_length() - 1


class Grammars:
    """The `Parse` of each slot that has one."""

    def __init__(self, texts: Texts) -> None:
        self._texts, self._device_state = texts, texts.device_state
        self.parses: dict[int, Parse] = {}

    def among(self, slots: Ints) -> list[tuple[int, Parse]]:
        """By index in `slots`."""
        if not self.parses:
            return []
        return [
            (index, self.parses[slot]) for index, slot in enumerate(slots.tolist()) if slot in self.parses
        ]

    def prepare(self, slots: Ints, depths: Ints) -> None:
        """Make the masks for drafts that the host has, while the device runs their pass."""
        for index, parse in self.among(slots):
            row, length = self._texts.tokens.host[slots[index]], self._texts.lengths[slots[index]]
            for end in range(length, length + depths[index] + 1):
                if parse.mask(row[:end]) is None:
                    break

    def apply(self, scores: Tensor, rows: Rows, slots: Ints) -> None:
        """In place. `slots` is `rows.slots` on the host."""
        download = Download(self._device_state, rows.positions)
        self._texts.read_drafts(slots)
        positions, host = download.wait(), self._texts.tokens.host
        masks = {i: parse.mask(host[slots[i], : positions[i] + 1]) for i, parse in self.among(slots)}
        masked = {index: mask for index, mask in masks.items() if mask is not None}
        if not masked:
            return
        bits, vocab = np.zeros((len(masked), -(-scores.shape[1] // 8)), np.uint8), scores.shape[1]
        for row, mask in zip(bits, masked.values(), strict=True):
            row[: len(mask)] = mask[: len(row)]  # a drafter's vocabulary may have another size
        upload = self._device_state.upload
        index, places = upload(np.array(list(masked))), upload(1 << np.arange(8, dtype=np.uint8))
        is_banned = (upload(bits)[:, :, None] & places).flatten(1)[:, :vocab] == 0
        scores[index] = scores[index].clamp_(min=LEAST_LOGIT).masked_fill_(is_banned, -torch.inf)
