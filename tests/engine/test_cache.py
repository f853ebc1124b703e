"""A full cache preempts, and no page is lost."""

import numpy as np
import pytest

from specrl.engine.errors import InputError
from specrl.engine.requests import Request, SamplingParams
from tests.engine.answers import depth
from tests.tiny import Scripted, all_pages_are_free, build_model, open_tiny, run, save_model


def test_a_full_cache_preempts(pair, tiny_target, tiny_draft):
    engine = open_tiny(tiny_target, tiny_draft, kv_cache_tokens=256)
    with pytest.raises(InputError, match="300 tokens of cache"):
        engine.submit(Request([1] * 240, SamplingParams(60)))
    requests = [Request(list(range(n, n + 30)), SamplingParams(60)) for n in range(8)]
    outputs, plain = run(engine, requests, depth(8))[0], run(pair, requests)[0]
    assert [(o.token_ids, o.text) for o in outputs] == [(o.token_ids, o.text) for o in plain]
    assert engine.scheduler.preemptions > 0


def test_every_page_comes_back(tiny_target, tmp_path):
    engine = open_tiny(tiny_target, save_model(build_model(seed=5), tmp_path), kv_cache_tokens=512)
    engine.tokenizer.eos_ids = frozenset(range(16))
    rng, reasons = np.random.default_rng(0), set()
    for _ in range(200):
        engine.submit(Request(rng.integers(256, size=rng.integers(1, 30)).tolist(), SamplingParams(12)))
    while engine.num_requests:
        record = engine.advance(Scripted(lambda seen: rng.integers(9, size=len(seen))))
        reasons |= {output.finish_reason for output in record.outputs}
        if record.outputs and record.outputs[0].id % 3 == 0:  # the others run to their end
            engine.abort(record.outputs[0].id)
    assert reasons == {None, "stop", "length"}
    assert all_pages_are_free(engine)
