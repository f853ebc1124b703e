"""A draft model may differ in shape from its target, and does only the work that it should."""

import numpy as np
import pytest

from specrl.engine.requests import Request, SamplingParams
from tests.engine.answers import GREEDY, PROMPT, depth, one, tokens_of
from tests.tiny import Scripted, blurred, build_model, open_tiny, run, save_model


@pytest.mark.parametrize(("target_width", "draft_width"), [(320, 256), (256, 320)])
def test_embedding_tables_may_differ_in_size(target_width, draft_width, tmp_path):
    target = save_model(build_model(vocab_size=target_width), tmp_path / "target")
    engine = open_tiny(target, save_model(build_model(vocab_size=draft_width), tmp_path / "draft"))
    for temperature in (0, 1):
        params = SamplingParams(60, temperature, seed=1, repetition_penalty=1.1, frequency_penalty=0.1)
        plain = one(engine, params)
        assert one(engine, params, depth(4)) == plain
        assert (max(plain.token_ids) >= 256) == (target_width > 256)
        assert len(engine.record([Request(PROMPT, params)])[0]) == 60


def test_a_text_may_outgrow_the_draft_context(tiny_target, tmp_path):
    draft = save_model(blurred(build_model(max_position_embeddings=64)), tmp_path)
    engine = open_tiny(tiny_target, draft, max_model_len=256)
    requests = [Request(list(range(length)), SamplingParams(30)) for length in (5, 60, 100)]
    outputs, records = run(engine, requests, depth(4), fill=True)
    assert [output.token_ids for output in outputs] == tokens_of(engine, requests)
    assert records[0].used.tolist() == [4, 4, 0]
    assert not any(record.used[record.observation.context > 64].any() for record in records)
    assert len(engine.record(requests)) == 3


def test_the_draft_cache_catches_up_after_a_pause(own_draft):
    steps, pattern = iter(range(1000)), np.array([4, 0, 0, 0, 4, 0, 4])
    controller = Scripted(lambda seen: pattern[(next(steps) + np.arange(len(seen))) % 7])
    _, records = run(own_draft, [Request([n] * 20, SamplingParams(60)) for n in range(3)], controller)
    assert all((record.accepted == record.used).all() for record in records)
    assert max(record.observation.draft_lag[record.used > 0].max(initial=0) for record in records[4:]) == 4
    for record in records:
        lagging = (record.used > 0) & (record.observation.draft_lag > 0)
        assert ((record.catch_up_seconds > 0) == lagging).all()


def test_the_drafter_does_only_the_work_asked(pair, monkeypatch):
    fed, forward = [], pair.drafter.runner.run
    monkeypatch.setattr(
        pair.drafter.runner, "run", lambda parts, tail: fed.append(len(parts.slots)) or forward(parts, tail)
    )
    for _ in range(3):
        pair.submit(Request(PROMPT, GREEDY))
    pair.fill()
    pair.advance(Scripted(lambda _: [0, 0, 0]))
    assert fed == []
    record = pair.advance(Scripted(lambda _: [0, 1, 3]))
    pair.reset()
    assert fed == [2, 1, 1] and record.drafted.tolist() == [0, 1, 3]


def test_impossible_depths_are_clamped_and_recorded(own_draft):
    requests = [Request(PROMPT, SamplingParams(tokens)) for tokens in (1, 3, 30, 30)]
    _, records = run(own_draft, requests, Scripted(lambda seen: [8, 8, 99, -1][-len(seen) :]))
    assert records[0].used.tolist() == [0, 2, 8, 0]
    own_draft.submit(requests[0])
    own_draft.fill()
    with pytest.raises(ValueError, match="a depth for each"):
        own_draft.advance(Scripted(lambda _: [8, 8]))
    own_draft.reset()
