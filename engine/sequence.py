"""A request inside the built-in engine."""

import secrets

from specrl.engine.control.observation import SequenceState
from specrl.engine.lookup import LookupIndex
from specrl.engine.pages import PageTable
from specrl.engine.requests import FinishReason, Request
from specrl.engine.sampling import Rows, Sampling
from specrl.engine.tokenizer import TextStream, Tokenizer


class LiveSequence:
    """The target's cache always lacks the last token: a step feeds it, followed by the draft."""

    def __init__(
        self,
        request: Request,
        state: SequenceState,
        tokenizer: Tokenizer,
        target: PageTable,
        draft: PageTable,
    ) -> None:
        params = request.params
        self.state = state
        self.tokens = list(request.prompt_ids)
        seed = secrets.randbits(63) if params.seed is None else params.seed
        self.sampling = Sampling(params, seed, request.choice, len(self.tokens))
        self.target_pages = target
        self.draft_pages = draft
        self.lookup = LookupIndex()
        self._indexed = 0
        self._eos_ids = frozenset() if params.ignore_eos else tokenizer.eos_ids
        self._text = TextStream(tokenizer, params.stop)

    @property
    def unread(self) -> int:
        """Tokens that the target must prefill before this sequence can take part in a step."""
        return len(self.tokens) - 1 - self.target_pages.filled

    def update_lookup(self) -> None:
        self.lookup.extend(self.tokens[self._indexed :])
        self._indexed = len(self.tokens)
        self.state.lookup_match = self.lookup.match

    def rows(self, offset: int, size: int, draft: list[int]) -> Rows:
        """For sampling `size` positions, from `offset` past the end of the text."""
        history = self.tokens + draft if self.sampling.params.has_penalties else ()
        return Rows(self.sampling, len(self.tokens) + offset, size, history)

    def append(self, candidates: list[int]) -> tuple[list[int], str, FinishReason | None]:
        """Take tokens up to the end of the text, checking each as plain decoding would."""
        text = ""
        for count, token in enumerate(candidates, 1):
            self.tokens.append(token)
            is_eos = token in self._eos_ids
            if not is_eos:
                text += self._text.push(token)
            if is_eos or self._text.stopped or count == self.state.tokens_left:
                text += self._text.flush()
                return candidates[:count], text, "stop" if is_eos or self._text.stopped else "length"
        return candidates, text, None

    def release(self) -> None:
        for table in (self.target_pages, self.draft_pages):
            table.publish(self.tokens)
            table.keep(0)
