"""Lookup across requests."""

from dataclasses import replace

import numpy as np
import pytest

from specrl.engine.core.settings import Setting
from specrl.engine.drafters import suffix, suffix_store
from specrl.engine.drafters.suffix_store import SuffixStore, contexts_of
from specrl.engine.policy.rules import Rule
from specrl.engine.requests import Request, SamplingParams
from specrl.envs.workload.loads import Load
from specrl.envs.workload.requests import resized
from specrl.evaluation.runs import run_alone
from tests.engine.test_heads import TARGET
from tests.tiny import GraphBackend, open_tiny, run
from tests.toy_language import KEYS

DEEP = Rule({1: Setting(6)})
FIRST, SECOND = (Request([KEYS[0], word], SamplingParams(48)) for word in (70, 100))


def accepted(engine, request):
    return sum(int(record.accepted.sum()) for record in run(engine, [request], DEEP)[1])


def guess(store, *context):
    tokens, chances = store.guess(contexts_of(np.array([context]), np.array([0]), np.array([len(context)])))
    return int(tokens[0]), float(chances[0])


def test_the_majority_wins_and_a_longer_context_overrules_it():
    store = SuffixStore()
    for text in [[1, 5, 6]] * 3 + [[2, 5, 6]] * 3 + [[7, 8, 9, 5, 3]] * 3:
        store.add(np.array(text), len(text) - 1)
    assert [guess(store, *context)[0] for context in ((4, 5), (7, 8, 9, 5))] == [6, 3]
    assert guess(store, 5, 4)[1] == 0


def test_chances_are_calibrated():
    rng, store, trials = np.random.default_rng(0), SuffixStore(), []
    for round_ in range(120):
        text = [0]
        for _ in range(60):  # even tokens have one usual successor, odd ones have none
            text.append(
                (text[-1] * 7 + 3) % 40 if text[-1] % 2 == 0 and rng.random() < 0.9 else rng.integers(40)
            )
        for end in range(1, len(text)) if round_ >= 80 else ():
            token, chance = guess(store, *text[:end])
            trials.append((chance, token == text[end]))
        store.add(np.array(text), 1)
    chances, hits = np.array(trials).T
    for part in (chances < 0.5, chances >= 0.5):
        assert part.mean() > 0.2 and chances[part].mean() == pytest.approx(hits[part].mean(), abs=0.12)


def test_memory_is_bounded_and_the_newest_answers_stay(monkeypatch):
    monkeypatch.setattr(suffix_store, "TABLE_BITS", 10)
    rng, store = np.random.default_rng(0), SuffixStore()
    for text in rng.integers(10_000, size=(200, 30)):
        store.add(text, 1)
    assert len(store._table) == 1024 and guess(store, *text[:20])[0] == text[20]


@pytest.mark.parametrize("backend", [lambda: None, GraphBackend])
@pytest.mark.parametrize("shares", [False, True])
def test_a_served_answer_helps_the_next_only_if_it_may(shares, backend):
    engine = open_tiny(TARGET, "suffix", backend(), share_suffix=shares)
    engine.prepare_to_serve()
    run(engine, [FIRST])
    assert (accepted(engine, SECOND) > 15) == shares
    for request in (SECOND, replace(SECOND, params=SamplingParams(48, 1.2, seed=1))):
        assert run(engine, [request], DEEP)[0][0].token_ids == run(engine, [request])[0][0].token_ids


def test_a_measurement_never_drafts_from_a_scored_prompts_own_answer():
    engine = open_tiny(TARGET, "suffix")

    def steps(request):
        return len(run_alone(engine, DEEP, Load([request], 1, 96)).steps)

    assert steps(FIRST) == steps(FIRST) == 96  # though each of these runs answers it twice
    first, second = (engine.record([request])[0] for request in (FIRST, SECOND))
    assert first.hits.mean() == 0 < 0.4 < second.hits.mean()
    assert steps(FIRST) > 1.5 * steps(replace(FIRST, prompt_ids=[KEYS[0], 71, 70]))


def test_nor_from_one_that_was_repeated_resized_or_evicted(monkeypatch):
    engine = open_tiny(TARGET, "suffix", max_batch_size=1)
    assert [made.hits.mean() for made in engine.record([FIRST, FIRST]).values()] == [0, 0]
    engine.hold_out([SECOND])
    assert accepted(engine, FIRST) > 30
    engine.hold_out([resized(FIRST, 9)])
    assert accepted(engine, FIRST) == 0
    monkeypatch.setattr(suffix, "RECORDED_ANSWERS", 0)
    engine.record([FIRST])
    engine.hold_out([FIRST])
    assert accepted(engine, FIRST) == 0
