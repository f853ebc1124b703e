"""Sizing a GPU's cache. The engine runs on a CPU, and the GPU's memory counters are mocked."""

from pathlib import Path

import pytest
import torch

from specrl.engine import load
from specrl.engine.builtin import cache_size
from specrl.engine.builtin.engine import BuiltinEngine
from specrl.engine.core.settings import Setting
from specrl.engine.errors import InputError
from specrl.engine.models.runner import Runner
from specrl.engine.policy.rules import Rule
from specrl.engine.requests import Request, SamplingParams
from tests.tiny import GraphBackend, open_tiny, run

HEADS = Path(__file__).parents[1] / "samples" / "heads"
MB, PAGE_BYTES = 10**6, 8192  # the tiny target's page


class Gpu:
    """Caches and graphs stay; a pass takes memory by its tokens and its rows of logits, and returns it."""

    def __init__(self):
        self.total, self.graphs, self.per_token, self.per_row = 60 * MB, 2 * MB, 1000, 2000
        self.held = self.peak = 0
        self.passes = []  # the runner, its tokens and its rows

    def take(self, passing):
        if self.held + passing > self.total:
            raise torch.OutOfMemoryError
        self.peak = max(self.peak, self.held + passing)


@pytest.fixture
def gpu(monkeypatch):
    gpu, real_run = Gpu(), Runner.run

    def cache_pages(config, _, slots, unit, max_length, assemble):
        def trial(pages, batch_size):
            gpu.held += unit.bytes_for(pages)
            return assemble(pages, batch_size)

        gpu.held = 0
        return cache_size.cache_pages(config, torch.device("cuda"), slots, unit, max_length, trial)

    def run_pass(runner, segments, tail):
        gpu.passes.append((runner, tokens := segments.counts.sum(), rows := segments.num_logits.sum()))
        gpu.take(tokens * gpu.per_token + rows * gpu.per_row)
        return real_run(runner, segments, tail)

    def collect():
        gpu.held = 0

    monkeypatch.setattr(load, "cache_pages", cache_pages)
    monkeypatch.setattr(Runner, "run", run_pass)
    monkeypatch.setattr(BuiltinEngine, "warm_up", lambda _: setattr(gpu, "held", gpu.held + gpu.graphs))
    monkeypatch.setattr(cache_size.gc, "collect", collect)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: None)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (gpu.total - gpu.held, gpu.total))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: gpu.held)
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda _: gpu.peak)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda _: setattr(gpu, "peak", gpu.held))
    return gpu


@pytest.mark.parametrize(("per_row", "graphs"), [(2000, 2 * MB), (7000, 2 * MB), (2000, 20 * MB)])
def test_the_cache_takes_what_the_graphs_and_the_largest_pass_leave(gpu, per_row, graphs, tiny_target):
    gpu.per_row, gpu.graphs = per_row, graphs
    pages = open_tiny(tiny_target, "ngram", max_batch_size=64).target.pages.pool.num_pages
    largest = (64 * 9 + cache_size.GPU_PREFILL_TOKENS) * (gpu.per_token + per_row)
    assert pages == int(0.95 * (gpu.total - graphs - largest)) // PAGE_BYTES


@pytest.mark.parametrize("draft", ["target", "eagle3", "dflash", "dspark", "suffix"])
@pytest.mark.parametrize("backend", [lambda: None, GraphBackend], ids=["cpu", "graphs"])
def test_the_drafter_is_measured_too_and_then_drafts_as_ever(gpu, draft, backend):
    pair = str(HEADS / "target"), draft if draft == "suffix" else str(HEADS / draft)
    settings = {"max_batch_size": 2, "max_depth": 4, "max_model_len": 100}
    measured = open_tiny(*pair, backend(), **settings)
    target = gpu.passes[0][0]
    assert draft == "suffix" or max(n for runner, n, _ in gpu.passes if runner is not target) > 150
    given = open_tiny(*pair, backend(), kv_cache_tokens=224, **settings)
    requests, results = [Request(list(b"the cat and the"), SamplingParams(12))], []
    for engine in (measured, given):
        outputs, records = run(engine, requests, Rule({1: Setting(4)}))
        results.append((outputs[0].token_ids, [record.accepted.tolist() for record in records]))
    assert results[0] == results[1]


def test_the_shortest_context_can_be_measured(gpu, tiny_target, tiny_draft):
    assert open_tiny(tiny_target, tiny_draft, max_model_len=2).target.pages.pool.num_pages == 32


def test_a_pass_that_cannot_fit_is_refused_at_load_unless_the_size_is_given(gpu, tiny_target):
    gpu.per_row = 10**5
    with pytest.raises(InputError, match=r"largest pass of 32 sequences.*--max-batch-size"):
        open_tiny(tiny_target, "ngram")
    assert open_tiny(tiny_target, "ngram", kv_cache_tokens=1600).target.pages.pool.num_pages == 100
