"""The CUDA path, with its graphs and transfers, on a stand-in device."""

import numpy as np
import pytest
import torch

from specrl.engine.core.settings import Setting
from specrl.engine.policy.rules import OFF, Rule
from specrl.engine.requests import Request, SamplingParams
from tests.engine.test_heads import SAMPLES, TARGET, requests_of
from tests.engine.test_mtp import TARGET as HYBRID
from tests.engine.traffic import texts
from tests.stand_in import CUDA, DeviceError, StandIn
from tests.tiny import open_tiny

PAIRS = {
    "draft model": (TARGET, TARGET),
    "eagle3": (TARGET, str(SAMPLES / "eagle3")),
    "dspark": (TARGET, str(SAMPLES / "dspark")),
    "mtp": (HYBRID, "mtp"),
}
SMALL = {"max_batch_size": 2, "max_depth": 4, "max_model_len": 64, "kv_cache_tokens": 256}
CUT = Rule({1: Setting(4, threshold=0.5, trim=True)})


@pytest.fixture
def device(monkeypatch):
    monkeypatch.setattr("specrl.engine.models.graphs.BUCKETS", (4, 16))
    monkeypatch.setattr("specrl.engine.models.graphs.WIDE_BUCKETS", (48,))
    monkeypatch.setattr("specrl.engine.models.graphs.SEQUENCE_BUCKETS", (16,))
    return StandIn()


@pytest.mark.parametrize("pair", PAIRS.values(), ids=PAIRS)
def test_a_step_waits_once_captures_nothing_and_gives_plain_text(pair, device, monkeypatch):
    requests = requests_of(1, max_tokens=14)
    requests += requests_of(2, max_tokens=8, temperature=1, top_p=0.9, presence_penalty=0.3, logprobs=1)
    wanted = texts(open_tiny(pair[0], "ngram", dtype="float32", **SMALL), requests)
    with device.installed(monkeypatch):
        engine = open_tiny(*pair, device.backend(), **SMALL)
        engine.warm_up()
        captures, device.waits, steps = device.captures, 0, []
        advance = engine.advance
        monkeypatch.setattr(engine, "advance", lambda rule: steps.append(advance(rule)) or steps[-1])
        assert texts(engine, requests, CUT) == wanted
    assert device.waits == len(steps) and device.captures == captures > 0
    assert any(step.accepted.any() for step in steps) and any((step.used < 4).any() for step in steps)


def test_launches_do_not_grow_with_the_batch(device, monkeypatch):
    launches = []
    with device.installed(monkeypatch):
        engine = open_tiny(TARGET, "ngram", device.backend(), **SMALL)
        engine.warm_up()
        for size in (1, 2):
            engine.reset()
            for _ in range(size):
                engine.submit(Request([1, 2, 3], SamplingParams(9, ignore_eos=True)))
            engine.fill()
            device.launches = 0
            engine.advance(OFF)
            launches.append(device.launches)
    assert 0 < launches[0] == launches[1] < 20


def test_a_pass_past_the_usual_buckets_is_one_replay_too(device, monkeypatch):
    request = Request(list(range(40)), SamplingParams(4, ignore_eos=True))
    wanted = texts(open_tiny(TARGET, "ngram", dtype="float32", **SMALL), [request])
    with device.installed(monkeypatch):
        engine = open_tiny(TARGET, "ngram", device.backend(), **SMALL)
        engine.warm_up()
        captures, device.launches = device.captures, 0
        engine.submit(request)
        engine.fill()
        assert device.launches < 60 and device.captures == captures
        engine.reset()
        assert texts(engine, [request]) == wanted


def captured(work):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work()
    return graph


def test_the_stand_in_fails_where_a_gpu_would(device, monkeypatch):
    with device.installed(monkeypatch):
        held = {"x": torch.ones(2, device=CUDA)}
        for wrong, cause in (
            (lambda: held["x"] + torch.ones(2), "both"),
            (lambda: np.asarray(held["x"]), "NumPy"),
            (lambda: captured(lambda: bool(held["x"].sum())), "inside a capture"),
            (lambda: captured(lambda: torch.ones(2).to(CUDA)), "holds a transfer"),
        ):
            with pytest.raises(DeviceError, match=cause):
                wrong()
        graph = captured(lambda: held["x"].add_(1))
        graph.replay()
        assert held["x"].tolist() == [3, 3] and device.waits == 1
        held["x"] = held["x"].clone()
        with pytest.raises(DeviceError, match="replaced"):
            graph.replay()
