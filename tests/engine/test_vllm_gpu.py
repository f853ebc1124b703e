"""How the adapter meets vLLM's ways on a GPU, on stand-ins."""

import itertools
import json
import random
import re
import runpy
import sys
from dataclasses import replace
from types import SimpleNamespace as Bag

import numpy as np
import pytest
from prometheus_client import CollectorRegistry

from specrl.engine.core.observation import Priors
from specrl.engine.core.plan import Plan
from specrl.engine.errors import InputError
from specrl.engine.vllm import report
from specrl.engine.vllm.advice import start_up_warnings
from specrl.engine.vllm.command import TABLE_KEY, WORKER, graph_table, table_rows
from specrl.engine.vllm.environment import Environment
from specrl.engine.vllm.serving import Serving
from specrl.engine.vllm.setup import Setup
from specrl.engine.vllm.skipping import SKIP_ATTRIBUTE
from tests.tiny import Scripted
from tests.vllm_fakes import FakeScheduler, fake_config, fake_setup, play

OLD, NEW = "0.32.0", "0.36.0"
TABLE = {TABLE_KEY: table_rows(graph_table(4, 64, falls=True))}


def start(choose, draft="draft", **settings):
    """A scheduler that keeps its settled `steps`, and whose clock moves only by `clock.now`."""
    clock, setup = Bag(now=0.0), fake_setup(draft, **settings)
    serving, controller = Serving(setup, Environment.read({}), lambda: clock.now), Scripted(choose)
    controller.priors = Priors(setup.guess)
    serving.install(controller, "scripted")
    scheduler, settle = FakeScheduler(serving, asynchronous=setup.asynchronous), serving.tracker.settle
    scheduler.clock, scheduler.steps = clock, []
    serving.tracker.settle = lambda step, *rest: scheduler.steps.append(step) or settle(step, *rest)
    return scheduler


def run(scheduler, before_update=lambda output, result: None, **options):
    update = scheduler.update_from_output
    scheduler.update_from_output = lambda *both: (before_update(*both), update(*both))
    depths = play(scheduler, asynchronous=scheduler.asynchronous, **options)
    assert not scheduler.serving.is_bypassed
    return depths


def whole(seen):
    return [4] * len(seen)


def test_full_graphs_get_one_depth_a_step_but_not_beside_a_prompt():
    scheduler = start(lambda seen: [3, 1, 1][: len(seen)], needs_one_depth=True)
    scheduler.add("a", 4, 40), scheduler.add("b", 4, 40)
    depths = run(scheduler, before_step=lambda index: index == 3 and scheduler.add("prompt", 8, 1))
    assert depths[3] == {"a": 3, "b": 1}
    assert all(1 <= step["a"] == step["b"] <= 3 for step in depths[1:3] + depths[4:7])


def fitted_round_seconds(**settings):
    """A round takes 0.2 ms, twice the guess, and shows in the time of the next output."""
    rng, rounds = random.Random(0), [0]
    scheduler = start(
        lambda seen: replace(Plan.of_depths([1]), max_rounds=rng.randint(1, 4)),
        varies_rounds=True,
        **settings,
    )
    scheduler.serving._monitor.start_from_fit(1.0)
    scheduler.add("a", 4, 1200)

    def elapse(output, _):
        scheduler.clock.now += 0.001 + 0.0002 * max(rounds[-1] - 1, 0)
        rounds.append(output.num_spec_tokens_to_schedule)

    run(scheduler, elapse)
    return scheduler.serving._monitor.costs.draft.seconds[0]


def test_late_drafting_is_charged_to_the_rounds_that_took_the_time():
    assert fitted_round_seconds(drafts_after_output=True) == pytest.approx(0.0002, rel=0.25)
    assert fitted_round_seconds(drafts_after_output=False) < 0.0001


def test_true_times_find_their_steps_though_late_with_gaps_and_among_dummies():
    depths, fitted, pending, count = itertools.cycle([1, 2, 3]), [], [], itertools.count(1)
    scheduler = start(lambda seen: [next(depths)], has_true_times=True, drafts_after_output=True)
    scheduler.serving._monitor.fit_late = lambda record, seconds: fitted.append((record, seconds))
    scheduler.add("a", 8, 40)

    def send_times(output, result):
        result.iteration_records, index = pending[:], next(count)
        timed = {"num_ctx_tokens": 0, "num_generation_tokens": output.total_num_scheduled_tokens}
        pending[:] = [Bag(**timed, elapsed_ms=999.0, is_dummy=True)]
        pending.extend([Bag(**timed, elapsed_ms=index, is_dummy=False)] * (index != 4))
        scheduler.clock.now += 1

    before = scheduler.serving._monitor.costs
    run(scheduler, send_times)
    place = {id(step.record): index for index, step in enumerate(scheduler.steps, 1)}
    found = {place[id(record)]: round(1e3 * seconds) for record, seconds in fitted}
    assert found == {index: index for index in range(1, len(place) + 1) if index != 4}
    assert scheduler.serving._monitor.costs == before  # the scheduler's own clock taught it nothing


@pytest.mark.parametrize("offers_filler", [False, True])
def test_an_offer_of_filler_is_no_match(offers_filler):
    scheduler = start(whole, "ngram", offers_filler=offers_filler)
    scheduler.add("unmatched", 1, 9), scheduler.add("repeating", 15, 9)  # the model then samples a 1
    assert run(scheduler)[1] == {"repeating": 4} | ({} if offers_filler else {"unmatched": 4})


def test_adaptive_verification_gets_whole_rows_and_what_it_trims_is_no_miss():
    scheduler = start(lambda seen: [3, 1][: len(seen)], trims=True)
    scheduler.add("a", 4, 20), scheduler.add("b", 4, 20)

    def trim(_, result):  # in the model runner's own order
        result.req_ids.reverse(), result.sampled_token_ids.reverse()
        result.num_verified_tokens_per_req = [{"a": 2, "b": 1}[name] for name in result.req_ids]

    assert run(scheduler, trim, hits=1)[1] == {"a": 3, "b": 3}
    step = scheduler.steps[1]
    assert step.record.used.tolist() == [2, 1] and step.is_accounted
    assert step.record.arrays.batch[0].verifying.passes[0] == 5


def test_barred_tokens_cost_time_and_are_no_misses():
    scheduler = start(whole)
    scheduler.add("a", 4, 20)
    run(scheduler, lambda output, _: setattr(output, "num_invalid_spec_tokens", {"a": 3}), hits=1)
    step = scheduler.steps[1]
    assert step.record.used.tolist() == [1] and step.is_accounted
    assert step.record.arrays.batch[0].verifying.passes[0] == 5


@pytest.mark.parametrize(("shares_prompts", "unread"), [(True, 4), (False, 100)])
def test_a_cached_prefix_is_not_counted_as_unread(shares_prompts, unread):
    scheduler = start(whole, shares_prompts=shares_prompts)
    scheduler.kv_cache_manager = Bag(get_computed_blocks=lambda request: ((), 96, 0))
    request, tracker = scheduler.add("cached", 100, 2, slo_ttft=1), scheduler.serving.tracker
    tracker.observe(scheduler, [], 0.0)
    assert tracker.monitor.table["unread"][tracker.row_of[request]] == unread


@pytest.mark.parametrize("holds_blocks", [False, True])
def test_a_request_that_holds_blocks_is_ranked_first(holds_blocks):
    scheduler = start(lambda seen: replace(Plan.of_depths(whole(seen)), prefill_budget=8))
    scheduler.add("decoding", 2, 60)

    def arrive(index):
        if index == 2:
            scheduler.kv_holding_waiting = [scheduler.add("patient", 8, 1, slo_ttft=100)] * holds_blocks
            scheduler.add("urgent", 8, 1, slo_ttft=5)

    run(scheduler, before_step=arrive)
    assert list(scheduler.outputs[2].num_scheduled_tokens)[1] == ("patient" if holds_blocks else "urgent")


def test_rounds_that_vllm_skips_itself_are_not_charged():
    scheduler = start(whole, varies_rounds=True)
    schedule = scheduler._schedule
    scheduler._schedule = lambda: Bag(**vars(schedule()), skip_drafts=scheduler.current_step == 3)
    scheduler.add("a", 4, 30)
    run(scheduler)
    assert [step.rounds for step in scheduler.steps[1:4]] == [4, 0, 4]


def test_a_table_that_is_only_for_graphs_caps_no_draft():
    scheduler = start(whole, "ngram", has_table=True)
    scheduler.dynamic_sd_lookup = [1] * 65
    scheduler.add("a", 15, 30)
    assert run(scheduler)[1] == {"a": 4}


def test_gauges_carry_the_rank(monkeypatch):
    monkeypatch.setattr(report, "REGISTRY", registry := CollectorRegistry())
    monkeypatch.setattr(report, "_metrics", report._Metrics)  # a process has one rank
    scheduler = start(whole, rank=3)
    scheduler.add("a", 4, 20)
    run(scheduler)
    assert registry.get_sample_value("specrl_draft_rounds", {"engine": "3"}) == 4


@pytest.mark.parametrize(
    ("version", "method", "settings", "expected"),
    [
        (NEW, "eagle3", {}, {"varies_rounds": False, "fixed_rounds": None, "needs_one_depth": True}),
        (NEW, "eagle3", TABLE, {"varies_rounds": True, "fixed_rounds": None, "drafts_after_output": True}),
        (NEW, "ngram", TABLE, {"fixed_rounds": 4, "offers_filler": True, "skips": False}),
        (OLD, "draft_model", TABLE, {"varies_rounds": False, "fixed_rounds": 4}),
        (OLD, "draft_model", TABLE | {"use_v2_model_runner": False}, {"varies_rounds": True}),
        (NEW, "draft_model", TABLE, {"varies_rounds": True, "skips": False}),
        (NEW, "draft_model", {"worker_cls": WORKER}, {"skips": True, "leaves_gaps": True}),
        (NEW, "mtp", TABLE, {"varies_rounds": True}),
        (NEW, "mtp", TABLE | {"use_multi_module_mtp": lambda: True}, {"varies_rounds": False}),
        (NEW, "dflash", TABLE, {"skips": True, "leaves_gaps": False}),
        (OLD, "dflash", TABLE, {"skips": False}),
        (NEW, "mtp", {"data_parallel_size": 2, "worker_cls": WORKER}, {"shortens": False, "skips": False}),
        (NEW, "mtp", {"data_parallel_index": 1}, {"shortens": True, "rank": 1}),
        (NEW, "dspark", {"enable_adaptive_verification": True}, {"trims": True, "needs_one_depth": False}),
        (NEW, None, {}, {"varies_rounds": False}),
    ],
)
def test_the_setup_follows_the_configuration(version, method, settings, expected):
    setup = Setup.of(fake_config(method, **settings), version)
    assert {name: getattr(setup, name) for name in expected} == expected


def test_both_names_of_lookup_are_judged_by_their_matches():
    assert Setup.of(fake_config("ngram_gpu"), OLD).guess.draft is None


def test_adaptive_verification_is_refused_where_its_trimming_is_not_reported():
    with pytest.raises(InputError, match=r"Upgrade to vLLM 0\.36"):
        Setup.of(fake_config("dspark", enable_adaptive_verification=True), OLD)


def test_feedback_is_as_late_as_the_steps_in_flight():
    assert Setup.of(fake_config("mtp", async_scheduling_depth=4), NEW).traits.feedback_delay == 3


def test_the_guess_heeds_the_gpu_its_number_and_quantisation():
    def seconds(gpu="NVIDIA H100", **settings):
        return Setup.of(fake_config("mtp", **settings), NEW, gpu).guess.target.seconds[0]

    assert max(seconds(tensor_parallel_size=2), seconds(quantization="fp8"), seconds("H200")) < seconds()


def warnings(method, version=NEW, **settings):
    config = fake_config(method, **settings)
    return " ".join(start_up_warnings(config, Setup.of(config, version)))


@pytest.mark.parametrize("table", [None, [[1, 8, 4], [9, 64, 0]], [*TABLE[TABLE_KEY][:-1], [65, 99, 0]]])
def test_the_table_that_a_warning_offers_ends_the_warning(table):
    offered = json.loads(re.search(r"\[\[.*\]\]", warnings("eagle3", **{TABLE_KEY: table}))[0])
    assert not warnings("eagle3", **{TABLE_KEY: offered})


def test_other_warnings_name_their_remedy_and_none_offers_the_first_runner_a_table():
    assert "VLLM_USE_V2_MODEL_RUNNER=0" in warnings("draft_model", OLD, **TABLE)
    assert WORKER in warnings("draft_model", **TABLE)
    assert "share experts" in warnings("mtp", data_parallel_size=2)
    assert "--max-num-seqs 5" in warnings("mtp", max_num_seqs=2)
    assert not warnings("draft_model", worker_cls=WORKER, **TABLE)
    assert not warnings("suffix", OLD, use_v2_model_runner=False)


@pytest.mark.parametrize(("method", "is_skipped"), [("eagle3", True), ("dflash", False)])
def test_the_worker_skips_no_dummy_run_and_no_drafter_that_must_stay_current(monkeypatch, method, is_skipped):
    proposals, batch = [], Bag(num_reqs=2)
    drafter = Bag(
        propose=lambda input_batch, **_: proposals.append(input_batch), draft_tokens=np.ones((8, 4))
    )

    class GpuWorker:
        vllm_config, model_runner = fake_config(method), Bag(speculator=drafter)

        def load_model(self):
            pass

        def execute_model(self, scheduler_output):
            drafter.propose(batch)

    platform = Bag(is_cpu=lambda: False, is_cuda_alike=lambda: True)
    monkeypatch.setitem(sys.modules, "vllm", Bag(__version__=NEW))
    monkeypatch.setitem(sys.modules, "vllm.platforms", Bag(current_platform=platform))
    monkeypatch.setitem(sys.modules, "vllm.v1.worker.gpu_worker", Bag(Worker=GpuWorker))
    worker = runpy.run_module("specrl.engine.vllm.worker")["Worker"]()
    worker.load_model()
    worker.execute_model(Bag(**{SKIP_ATTRIBUTE: True}))
    drafter.propose(input_batch=batch, dummy_run=True)
    worker.execute_model(Bag())
    assert len(proposals) == 3 - is_skipped
