"""A text ends where plain decoding's would, wherever in a step that is."""

from dataclasses import replace

import pytest

from specrl.engine.requests import Request, SamplingParams
from tests.engine.answers import GREEDY, PROMPT, depth, one
from tests.tiny import run


def test_an_eos_inside_a_step_ends_the_text(own_draft, monkeypatch):
    plain = one(own_draft).token_ids
    for eos in plain[:8]:
        monkeypatch.setattr(own_draft.tokenizer, "eos_ids", {eos})
        output = one(own_draft, controller=depth(5))
        assert (output.token_ids, output.finish_reason) == (plain[: plain.index(eos) + 1], "stop")
        assert output.text == own_draft.tokenizer.decode(output.token_ids[:-1])
        assert one(own_draft, replace(GREEDY, ignore_eos=True), depth(5)).token_ids == plain


@pytest.fixture(scope="module")
def stopping(own_draft):
    """Settings whose stop string is two whole tokens of the plain text, and the text before it."""
    plain = one(own_draft, SamplingParams(60))
    pieces = (own_draft.tokenizer.decode(plain.token_ids[i : i + 2]) for i in range(2, 58))
    stop = next(piece for piece in pieces if piece.isascii())
    return SamplingParams(60, stop=(stop,), logprobs=2), plain.text[: plain.text.index(stop)]


@pytest.mark.parametrize("tokens", range(9))
def test_a_stop_string_is_seen_inside_or_across_steps(own_draft, stopping, tokens):
    params, text = stopping
    output = one(own_draft, params, depth(tokens))
    assert (output.text, output.finish_reason) == (text, "stop")


def test_no_tokens_or_logprobs_follow_a_stop(own_draft, stopping):
    plain = one(own_draft, stopping[0])
    for tokens in range(1, 9):
        output = one(own_draft, stopping[0], depth(tokens))
        assert output.token_ids == plain.token_ids
        assert len(output.logprobs) == len(plain.token_ids)


def test_tokens_past_the_end_are_not_counted(own_draft, monkeypatch):
    monkeypatch.setattr(own_draft.tokenizer, "eos_ids", {one(own_draft).token_ids[2]})
    (output,), (record,) = run(own_draft, [Request(PROMPT, GREEDY)], depth(7))
    assert record.delivered[0] == record.accepted[0] == record.finished[0].generated == 3
    assert len(output.token_ids) == 3
