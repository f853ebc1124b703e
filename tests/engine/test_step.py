"""One step: what it may touch, what it waits for, and what it accounts for."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from specrl.engine import drafters
from specrl.engine.builtin.detokenizer import TextStream
from specrl.engine.core import acceptance
from specrl.engine.core.plan import Plan
from specrl.engine.core.sequences import LOOKUP, MAIN
from specrl.engine.core.settings import Setting
from specrl.engine.costs.curve import DEPTH_LIMIT
from specrl.engine.costs.model import PassCost
from specrl.engine.drafters.base import MainDrafter, Proposal
from specrl.engine.models.graphs import GraphRunner
from specrl.engine.models.runner import Runner
from specrl.engine.policy.rules import OFF, Rule
from specrl.engine.requests import Request, SamplingParams
from specrl.envs.simulator.engine import Simulator
from specrl.envs.simulator.machine import Machine, replay_request
from tests.tiny import GraphBackend, Scripted, open_tiny, run

LONG = SamplingParams(200, ignore_eos=True)


def decoding(engine, count, params=LONG, prompt_tokens=5):
    engine.reset()
    for index in range(count):
        engine.submit(Request([index % 256] * prompt_tokens, params))
    engine.fill()
    return engine


@pytest.fixture(scope="module")
def on_cpu(tiny_target, tiny_draft):
    return open_tiny(tiny_target, tiny_draft, max_batch_size=300, max_model_len=256)


@pytest.fixture(scope="module")
def as_on_gpu(tiny_target, tiny_draft):
    return open_tiny(tiny_target, tiny_draft, GraphBackend(), max_model_len=256)


class HostCalls(TorchDispatchMode):
    """Collects the operations that would wait for a GPU, or carry a value from the host into a graph."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        is_masked = (
            name.startswith("index")
            and isinstance(args[1], list)
            and any(index is not None and index.dtype == torch.bool for index in args[1])
        )
        if is_masked or name in (
            "item",
            "_local_scalar_dense",
            "is_nonzero",
            "nonzero",
            "lift_fresh",
            "sort",
        ):
            self.names.append(name)
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("batch", [1, 32, 300])
@pytest.mark.parametrize(
    ("setting", "most_read_backs"),
    [
        (Setting(1), 1),
        (Setting(4), 1),
        (Setting(4, trim=True), 2),
        (Setting(4, threshold=0.01, trim=True), 5),
    ],
    ids=str,
)
def test_passes_and_read_backs_do_not_grow_with_the_batch(on_cpu, batch, setting, most_read_backs):
    engine, rule = decoding(on_cpu, batch), Rule({1: setting})
    engine.advance(rule)
    for controller in (rule, OFF, rule, rule):  # a pause leaves every sequence lagging
        before = np.array(
            [engine.target.passes, engine.drafter.runner.passes, engine.target.device_state.read_backs]
        )
        engine.advance(controller)
        after = np.array(
            [engine.target.passes, engine.drafter.runner.passes, engine.target.device_state.read_backs]
        )
        target, draft, read_backs = after - before
        assert target == 1 and 1 <= read_backs <= most_read_backs
        assert draft == 0 if controller is OFF else 1 <= draft <= setting.depth


def test_long_lags_catch_up_together(on_cpu):
    engine = decoding(on_cpu, 64, prompt_tokens=40)
    before = engine.drafter.runner.passes
    assert engine.advance(Rule({1: Setting(1)})).drafted.all()
    assert engine.drafter.runner.passes - before == 4  # 2,560 tokens, 640 to a pass


@pytest.mark.parametrize("params", [LONG, replace(LONG, temperature=0.8, top_p=0.9, seed=0)])
def test_a_draft_round_is_one_replay_that_never_calls_on_the_host(as_on_gpu, params, monkeypatch):
    engine, rule = decoding(as_on_gpu, 3, params), Rule({1: Setting(3, threshold=1e-6)})
    backend, host_calls, replays, replay_of = (
        engine.target.model.backend,
        HostCalls(),
        [],
        GraphRunner._replay_of,
    )
    # These two stand in for kernels, and are not written to be captured.
    monkeypatch.setattr(backend, "attention", lambda q, *_: q)
    monkeypatch.setattr(backend, "keep_likeliest", lambda *_: None)
    monkeypatch.setattr(
        backend, "sample", lambda *x, sample=backend.sample: replays.append("sample") or sample(*x)
    )

    def watched(runner, *key):
        def replay(inner=replay_of(runner, *key)):  # noqa: B008
            replays.append("(")
            with host_calls:
                inner()
            replays.append(")")

        return replay

    monkeypatch.setattr(GraphRunner, "_replay_of", watched)
    engine.advance(rule)
    assert replays == ["(", "sample", ")"] * 3 + ["(", ")", "sample"] and not host_calls.names
    with host_calls:
        bool(torch.ones(1))
    assert host_calls.names


def test_a_profile_times_the_graphs_that_steps_replay(as_on_gpu, monkeypatch):
    as_on_gpu.reset()
    monkeypatch.setattr(Runner, "_launch", None)  # the eager path
    assert 32 in as_on_gpu.profile(0).target.tokens


def test_what_a_step_sends_does_not_grow_with_the_context(as_on_gpu, monkeypatch):
    device_state, sent = as_on_gpu.target.device_state, []
    monkeypatch.setattr(
        device_state,
        "staged",
        lambda array, staged=device_state.staged: sent.append(array.size) or staged(array),
    )
    totals = []
    for prompt_tokens in (3, 3, 3 + 16 * 12):  # the first also sets up its graph
        engine = decoding(as_on_gpu, 4, replace(LONG, temperature=1), prompt_tokens)
        sent.clear()
        engine.advance(OFF)
        totals.append(sum(sent))
    assert 0 < totals[1] == totals[2] < 32


def test_text_and_the_callers_work_wait_for_the_next_pass(as_on_gpu, monkeypatch):
    engine, events = decoding(as_on_gpu, 1), []
    engine.advance(OFF).outputs  # noqa: B018
    for owner, name in (
        (TextStream, "text_of"),
        (engine.target, "run"),
        (engine.target.device_state, "wait"),
    ):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *x, real=real, name=name: events.append(name) or real(*x))
    for _ in range(2):
        engine.advance(OFF, lambda: events.append("stream"))
    assert events == ["run", "stream", "wait", "run", "text_of", "stream", "wait"]


def test_observing_changes_nothing_and_a_snapshot_never_changes(on_cpu):
    engine, rule = decoding(on_cpu, 2), Rule({1: Setting(2)})
    engine.submit(Request([1] * 100, LONG, slo_ttft=50))

    def contents(seen):
        return b"".join(array.tobytes() for array in seen.arrays[:3])

    passes, first = engine.target.passes, engine.observe()
    before, engine.now = contents(first), lambda: first.now
    assert contents(engine.observe()) == before and engine.target.passes == passes
    assert first.arrays.waiting["unread"].tolist() == [99]
    for _ in range(20):
        engine.advance(rule)
    assert contents(first) == before != contents(engine.observe())
    del engine.now
    with pytest.raises(ValueError, match="fresh observation"):
        engine.step(first, Plan.of_depths([0, 0]))
    for field in ("priors", "averages", "max_batch_size", "max_depth"):
        with pytest.raises(AttributeError):
            setattr(engine, field, None)


def test_step_times_add_up_to_wall_time(tiny_target, tiny_draft, monkeypatch):
    engine, ticks = open_tiny(tiny_target, tiny_draft, kv_cache_tokens=128), itertools.count()
    monkeypatch.setattr("time.perf_counter", lambda: float(next(ticks)))
    pages = engine.target.pages
    for name in ("reserve", "release", "publish"):  # so that making room and freeing take time too
        real = getattr(pages, name)
        monkeypatch.setattr(pages, name, lambda *x, real=real: (next(ticks), real(*x))[1])
    for index in range(4):
        engine.submit(Request([index] * 30, SamplingParams(40)))
    while engine.num_requests:
        before = next(ticks)
        record = engine.advance(Rule({1: Setting(3)}))
        assert record.seconds == next(ticks) - before - 2
    assert engine.scheduler.preemptions


def test_a_plan_caps_the_main_drafters_rounds_and_not_lookup(on_cpu):
    engine = decoding(on_cpu, 2)
    plan = Plan(np.array([8, 8]), np.array([MAIN, LOOKUP]), np.zeros(2), max_rounds=2)
    assert engine.step(engine.observe(), plan).drafted.tolist() == [2, 8]


def test_a_threshold_on_the_device_stops_where_the_calibration_says(as_on_gpu):
    engine, stops = decoding(as_on_gpu, 8, replace(LONG, temperature=1, seed=1)), set()
    for _ in range(5):
        record = engine.advance(Rule({1: Setting(8, threshold=0.1)}))
        seen = record.observation
        survival = acceptance.survival(seen.arrays.acceptance, seen.bands, MAIN, record.signals[:, :8].copy())
        assert record.drafted.tolist() == np.minimum((survival >= 0.1).sum(1) + 1, 8).tolist()
        stops |= set(record.drafted.tolist())
    assert len(stops) > 1


class Echo(MainDrafter):
    """Guesses that the last token repeats."""

    can_trace = True

    @staticmethod
    def claims(name):
        return name == "echo"

    def attach(self, target, sampler):
        self.texts = target.texts

    def guess_cost(self):
        return PassCost((1, 2), (1e-6, 1e-6))

    def estimate(self, slots, observation):
        observation.main_room = DEPTH_LIMIT

    def propose(self, order):
        texts, deepest = self.texts, order.depths.max()
        last = texts.tokens.host[order.slots, texts.lengths[order.slots] - 1]
        texts.tokens.put(texts.after_ends(order.slots, deepest), last[:, None])
        return Proposal(order.depths, lambda: np.full((len(last), deepest), 0.5))

    def keep(self, slots):
        pass

    def trace(self, slot, recording):
        recording.hits[:] = np.diff(self.texts.of(slot))[recording.prompt_tokens - 1 :] == 0
        recording.confidence[:] = 0.5


def test_a_new_drafter_needs_its_own_class_and_one_registration(tiny_target, on_cpu, request):
    drafters.MAIN_DRAFTERS.insert(0, Echo)
    request.addfinalizer(lambda: drafters.MAIN_DRAFTERS.remove(Echo))
    engine = open_tiny(tiny_target, "echo")
    stutter = Request([1, 2, 3], SamplingParams(40, frequency_penalty=-0.5))
    on_cpu.reset()
    rule = Scripted(lambda _: [1])
    (output,), live = run(engine, [stutter], rule)
    assert output.token_ids == run(on_cpu, [stutter])[0][0].token_ids and 20 < len(live) < 40
    assert engine.profile(0).draft == Echo.guess_cost(None)
    replay = replace(replay_request(engine.record([stutter])[0]), params=stutter.params)
    simulated = run(Simulator(Machine(engine.priors)), [replay], rule, texts=False)[1]
    assert [r.delivered[0] for r in simulated] == [r.delivered[0] for r in live]
