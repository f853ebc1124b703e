"""Thresholds and the trim on the device choose what the host's would, and leave the caches as those do."""

import numpy as np
import pytest

from specrl.engine.core.observation import Priors
from specrl.engine.core.plan import Plan
from specrl.engine.core.sequences import LOOKUP, MAIN
from specrl.engine.costs.model import Costs, PassCost
from tests.engine.test_heads import SAMPLES, TARGET, requests_of
from tests.tiny import GraphBackend, open_tiny

COSTS = Costs(PassCost((1, 6, 12, 64), (1.0, 1.05, 2.0, 12.0)), PassCost((1, 2), (0.1, 0.1)))


@pytest.mark.parametrize("draft", ["model", "eagle3", "dspark"])
def test_the_device_cuts_as_the_host_does(draft, tiny_target, tiny_draft, monkeypatch):
    pair, runs = (tiny_target, tiny_draft) if draft == "model" else (TARGET, str(SAMPLES / draft)), []
    for is_on_device in (False, True):
        (backend := GraphBackend()).skips_padding = is_on_device
        engine, rng, steps = open_tiny(*pair, backend, max_depth=4), np.random.default_rng(0), []
        engine.adopt(Priors(COSTS))
        for request in requests_of(4, noise=0.5, temperature=1, max_tokens=99, ignore_eos=True):
            engine.submit(request)
        engine.fill()
        for index in range(7):  # fewer than the fit of costs waits for
            seen = engine.observe()
            seen.arrays.batch["rate"] = 4.0  # which would follow the clock
            weights = rng.uniform(0.5, 3, 4) if index % 3 else None
            drafters = rng.choice([MAIN, MAIN, MAIN, LOOKUP], 4)
            step = engine.step(seen, Plan(rng.integers(2, 5, 4), drafters, rng.uniform(0, 0.9, 4), weights))
            lag = engine.observe().draft_lag
            steps.append([step.plan.depths, step.drafted, step.used, step.accepted, lag])
        runs.append(np.array(steps))
    assert np.array_equal(*runs)
    planned, drafted, used, *_ = runs[0].sum((0, 2))
    assert planned > drafted > used > 0
