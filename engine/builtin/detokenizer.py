"""An answer's text, token by token, up to its first stop string."""

from collections.abc import Callable, Sequence
from functools import partial

from tokenizers.decoders import DecodeStream

from specrl.engine.models.tokenizer import Tokenizer

_MAX_PENDING = 64  # tokens; many in a row can end inside a character, but not this many in valid text
_FIRST_MARK = 0xD800  # a surrogate, which no decoded text holds


class _PythonDecodeStream:
    """`DecodeStream`, for the few tokenizers that the tokenizers library does not run."""

    def __init__(self, ids: list[int]) -> None:
        self._ids = ids
        self._known = len(ids)  # how many of them have been given out

    def step(self, tokenizer: Tokenizer, token: int) -> str | None:
        self._ids.append(token)
        new = tokenizer.decode(self._ids)[len(tokenizer.decode(self._ids[: self._known])) :]
        if not new or new.endswith("\ufffd"):
            return None
        del self._ids[: self._known]  # a token's text can depend on the one before it
        self._known = len(self._ids)
        return new


class TextStream:
    """Decodes token by token, whatever a step delivers, and never lets out a piece of a stop string."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str],
        prompt_ids: Sequence[int] = (),
        min_tokens: int = 0,
        skips_special: bool = True,
    ) -> None:
        self._tokenizer, self._known_piece = tokenizer, tokenizer.known_pieces.__getitem__
        self._spelled = {} if skips_special else tokenizer.special_tokens
        self._pending: list[int] = []  # whose text is not yet certain
        self._held = ""
        self._grace = min_tokens  # tokens that cannot yet complete a stop string
        self.stopped = False
        self._mark_special_tokens(stop)
        self._restart(follows_text=any(token not in tokenizer.special_tokens for token in prompt_ids))

    def _mark_special_tokens(self, stop: Sequence[str]) -> None:
        """A special token has no text. One that a stop string spells leaves a mark, which is never sent."""
        self._marks: dict[int, str] = {}
        marked = list(stop)
        for token, text in self._tokenizer.special_tokens.items() if stop else ():
            if any(text in one for one in marked):
                self._marks[token] = chr(_FIRST_MARK + len(self._marks))
                marked = [one.replace(text, self._marks[token]) for one in marked]
        self._stop = {*stop, *marked}
        self._unmarking = dict.fromkeys(map(ord, self._marks.values()))

    def _restart(self, follows_text: bool) -> None:
        # SentencePiece drops the space before a text's first word. Any word will do to come before it.
        before = list(self._tokenizer.some_word) if follows_text else []
        backend = getattr(self._tokenizer.source, "backend_tokenizer", None)
        self._step: Callable[[int], str | None] = (
            partial(_PythonDecodeStream(before).step, self._tokenizer)
            if backend is None
            else partial(DecodeStream(before, skip_special_tokens=True).step, backend)
        )

    def text_of(self, tokens: Sequence[int], is_last: bool) -> str:
        """`push`, for a stream with no stop string."""
        if not (self._pending or self._spelled):
            try:
                return "".join(map(self._known_piece, tokens))
            except KeyError:
                pass
        return "".join(map(self._decode, tokens)) + (self._pending_text() if is_last else "")

    def push(self, tokens: Sequence[int], is_last: bool = False) -> tuple[str, int]:
        """The text that is now certain, and how many tokens it took: fewer if they reach a stop string."""
        if not self._stop:
            return self.text_of(tokens, is_last), len(tokens)
        text = self._held
        for count, token in enumerate(tokens, 1):
            searched, self._grace = len(text), self._grace - 1
            text += self._marks.get(token) or self._decode(token)
            seen = text + self._pending_text()
            cuts = [seen.find(stop, max(0, searched + 1 - len(stop))) for stop in self._stop]
            if self._grace < 0 and max(cuts) >= 0:
                self.stopped = True
                return seen[: min(cut for cut in cuts if cut >= 0)].translate(self._unmarking), count
        if is_last:
            return (text + self._pending_text()).translate(self._unmarking), len(tokens)
        starts = range(max(0, len(text) - max(map(len, self._stop))), len(text))
        cut = next((i for i in starts if any(s.startswith(text[i:]) for s in self._stop)), len(text))
        self._held = text[cut:]
        return text[:cut].translate(self._unmarking), len(tokens)

    def _decode(self, token: int) -> str:
        if token in self._spelled:
            return self._give_up() + self._spelled[token]
        try:
            piece = self._step(token)
        except Exception:  # the library's only class: a stray byte has changed text that is already out
            self._pending.append(token)
            return self._give_up()
        if piece is not None:
            if self._tokenizer.is_byte_level and not self._pending:
                self._tokenizer.known_pieces[token] = piece
            self._pending.clear()
            return piece
        self._pending.append(token)
        if len(self._pending) % _MAX_PENDING == 0 and self._pending_text():
            return self._give_up()
        return ""

    def _pending_text(self) -> str:
        """Broken characters and all."""
        return self._tokenizer.decode(self._pending) if self._pending else ""

    def _give_up(self) -> str:
        text = self._pending_text()
        self._pending.clear()
        self._restart(follows_text=True)
        return text
