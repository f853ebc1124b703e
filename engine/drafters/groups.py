"""Lookup among the answers to one prompt, which often share whole phrases."""

from weakref import WeakKeyDictionary

import numpy as np

from specrl.engine.core.arrays import Ints
from specrl.engine.core.compiler import compiled
from specrl.engine.core.ngram import MAX_MATCH, Texts, find_match_in
from specrl.engine.requests import Group, Request

MOST_SEARCHED = 16  # other answers, since each step scans them


@compiled
def _search(
    tokens: Texts,
    lengths: Ints,
    forced: Ints,
    members: Ints,
    first: int,
    answers: Texts,
    answer_lengths: Ints,
    matches: Ints,
    rooms: Ints,
    guesses: Texts,
) -> None:
    """`members` has each answer's slot, or -1. `answers` keep the texts from `first` on, even once ended."""
    for own, slot in enumerate(members):
        if slot >= 0:
            for place in range(answer_lengths[own], lengths[slot] - first):
                answers[own, place] = tokens[slot, first + place]
            answer_lengths[own] = lengths[slot] - first
    for own, slot in enumerate(members):
        for step in range(1, min(len(members), MOST_SEARCHED + 1) * (slot >= 0)):
            other = (own + step) % len(members)
            source, match = find_match_in(
                tokens[slot], lengths[slot] + forced[slot], answers[other], answer_lengths[other]
            )
            if match > matches[slot]:
                matches[slot], rooms[slot] = match, min(answer_lengths[other] - source, guesses.shape[1])
                for place in range(rooms[slot]):
                    guesses[slot, place] = answers[other, source + place]


class _Answers:
    def __init__(self, request: Request, size: int, max_length: int) -> None:
        prompt_length = len(request.prompt_ids)
        self.first = max(prompt_length - MAX_MATCH, 0)  # so that an answer's start has something to match
        width = min(prompt_length + request.params.max_tokens, max_length) - self.first
        self.tokens, self.lengths = np.zeros((size, width), np.int32), np.zeros(size, np.int64)
        self.members = np.full(size, -1)


class Groups:
    """A group's answers are kept as long as any of its requests is."""

    def __init__(self, tokens: Texts, lengths: Ints) -> None:
        self._tokens, self._lengths = tokens, lengths
        self._answers: WeakKeyDictionary[Group, _Answers] = WeakKeyDictionary()
        self._of_slot: dict[int, tuple[_Answers, int]] = {}

    def admit(self, slot: int, request: Request) -> None:
        if group := request.group:
            if group not in self._answers:
                self._answers[group] = _Answers(request, group.size, self._tokens.shape[1])
            self._of_slot[slot] = self._answers[group], request.choice
            self._answers[group].members[request.choice] = slot

    def release(self, slot: int) -> None:
        if slot in self._of_slot:
            answers, own = self._of_slot.pop(slot)
            text = self._tokens[slot, answers.first : self._lengths[slot]]
            answers.tokens[own, : len(text)], answers.lengths[own], answers.members[own] = text, len(text), -1

    def clear(self) -> None:
        self._answers.clear()
        self._of_slot.clear()

    def improve(self, forced: Ints, matches: Ints, rooms: Ints, guesses: Texts) -> None:
        """By slot: replace a guess where another answer has a longer match."""
        for each in {answers for answers, _ in self._of_slot.values()}:
            known = self._tokens, self._lengths, forced, each.members, each.first, each.tokens, each.lengths
            _search(*known, matches, rooms, guesses)
