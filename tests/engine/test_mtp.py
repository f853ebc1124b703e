"""Qwen3.5's prediction head, on the checkpoint and vLLM's drafts in samples/qwen3_5."""

import json
from pathlib import Path

import numpy as np
import pytest

from specrl import LLM
from specrl.engine.policy.rules import OFF
from tests.cli import specrl
from tests.engine.test_heads import BACKENDS, DEEP, first_drafts, requests_of
from tests.serving import serving_in_a_process
from tests.tiny import open_tiny, run

SAMPLES = Path(__file__).parents[1] / "samples" / "qwen3_5"
TARGET = str(SAMPLES / "target")


@pytest.mark.parametrize("backend", BACKENDS)
def test_drafts_are_vllms(backend):
    """vLLM ran in bfloat16, so a few near-ties fall the other way."""
    cases = json.loads((SAMPLES / "reference.json").read_text())["cases"]
    engine = open_tiny(TARGET, "mtp", BACKENDS[backend](), max_depth=3, max_batch_size=len(cases))
    ours = first_drafts(engine, [case["text"] for case in cases])
    same = [draft.tokens.tolist() == case["draft"] for draft, case in zip(ours, cases, strict=True)]
    assert np.mean(same) > 0.95 and len({tuple(case["draft"]) for case in cases}) > 30


def test_a_trained_head_is_accepted_and_changes_no_text():
    engine, requests = open_tiny(TARGET, "mtp"), requests_of(4, max_tokens=12)
    (plain, _), (drafted, records) = (run(engine, requests, rule) for rule in (OFF, DEEP))
    assert [out.token_ids for out in drafted] == [out.token_ids for out in plain]
    assert sum(r.accepted.sum() for r in records) > 0.7 * sum(r.used.sum() for r in records) > 0


def test_images_are_refused():
    parts = [{"type": "image"}, {"type": "text", "text": "What is this?"}]
    (answer,) = LLM(target=TARGET, draft="mtp").generate([[{"role": "user", "content": parts}]])
    assert "no images" in answer.error


def test_train_and_then_serve(tmp_path):
    pair = ["--target", TARGET, "--draft", "mtp", "--max-batch-size", 2, "--max-depth", 3, "--max-tokens", 12]
    trained = specrl("train", *pair, "--minutes", 0.04, "--out", tmp_path / "run")
    assert trained.code == 0, trained.err
    request = requests_of(1, max_tokens=12)[0]
    plain = run(open_tiny(TARGET, "ngram"), [request])[0][0].text
    with serving_in_a_process(tmp_path / "log", "--controller", tmp_path / "run") as server:
        answer = server.client.completions.create(
            model=TARGET, prompt=request.prompt_ids, max_tokens=12, temperature=0
        )
    assert answer.choices[0].text == plain
