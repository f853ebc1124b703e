from dataclasses import replace

import numpy as np
import pytest

from specrl.engine.core.observation import EngineTraits, Priors
from specrl.engine.core.plan import Plan
from specrl.engine.core.settings import Setting
from specrl.engine.costs.hardware import on_hardware
from specrl.engine.costs.model import Costs
from specrl.engine.errors import InputError
from specrl.engine.policy.rules import OFF, Rule
from specrl.engine.recording.recordings import UNKNOWN, RecordingSet
from specrl.engine.requests import Request, SamplingParams
from specrl.envs.simulator.engine import Simulator
from specrl.envs.simulator.machine import Machine, replay_request
from specrl.envs.workload.loads import Load
from specrl.envs.workload.requests import resized
from specrl.evaluation.runs import run_alone
from tests.synthetic import KNEE, easy_and_hard, recording
from tests.tiny import Scripted, open_tiny, run


def fixed(depth):
    return Rule({1: Setting(depth)})


@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize("setting", [Setting(4), Setting(3, lookup_from=1, lookup_depth=5)], ids=str)
def test_the_simulator_takes_the_live_engines_steps(tiny_target, tiny_draft, temperature, setting):
    engine = open_tiny(tiny_target, tiny_draft, max_batch_size=2)
    params = SamplingParams(40, temperature, seed=3)
    requests = [Request(engine.tokenizer.encode_prompt("so it goes " * count), params) for count in (1, 2, 3)]
    recordings = engine.record(requests).values()
    simulator = Simulator(Machine(engine.priors, 2))
    engine.share_prompts(False)
    # With deadlines and a budget, the order does not depend on either clock.
    rule = Scripted(lambda seen: replace(Rule({1: setting}).decide(seen), prefill_budget=9))
    replays = [resized(replay_request(r), None, 40) for r in recordings]
    live, simulated = (
        run(each, [replace(r, slo_ttft=1e4 * (3 - i)) for i, r in enumerate(texts)], rule, texts=False)[1]
        for each, texts in ((engine, requests), (simulator, replays))
    )

    def steps(records):
        return [
            (r.used.tolist(), r.delivered.tolist(), r.observation.draft_lag.tolist(), r.prefill)
            for r in records
        ]

    assert steps(simulated) == steps(live) and sum(r.accepted.sum() for r in live) > 20
    assert any(r.prefill.tokens and r.used.any() for r in live)


def test_throughput_follows_from_the_costs():
    simulator, perfect = (
        Simulator(Machine(Priors(KNEE))),
        [replay_request(recording(1.0, length=100, prompt_tokens=51))],
    )
    assert run_alone(simulator, OFF, Load(perfect, 4, 400)).tokens_per_second == pytest.approx(40)
    # 20 steps of four draft rounds; the drafter reads the prompt, and then one token that it did not draft.
    seconds = 20 * (0.1 + 4 * 0.008) + 0.001 * (50 + 19)
    assert run_alone(simulator, fixed(4), Load(perfect, 1, 100)).decode_seconds == pytest.approx(seconds)


def test_an_unfinished_answer_pays_only_its_share_of_the_drafts_prefill():
    simulator = Simulator(Machine(Priors(KNEE)))
    long_prompt = [resized(replay_request(recording(1.0)), 2000, 100)]
    whole, part = (
        run_alone(simulator, fixed(4), Load(long_prompt, 1, tokens)).tokens_per_second for tokens in (100, 20)
    )
    assert part == pytest.approx(whole, rel=0.01)


def test_latencies_count_the_queue_and_the_prefill():
    simulator = Simulator(Machine(Priors(KNEE), max_batch_size=1))
    request = replace(resized(replay_request(recording(0.5)), 81, 11), slo_ttft=2.0, arrival=5.0)
    result = run_alone(simulator, OFF, Load([request, request], 1))
    assert [(done.ttft, done.tpot) for done in result.requests] == [
        pytest.approx((1.1, 0.1)),
        pytest.approx((3.2, 0.1)),
    ]
    assert result.share_met == 0.5 and result.idle_seconds == 5


def test_unknown_positions_are_drawn_from_the_known_ones():
    partly = recording(0.9, length=600)
    partly.hits[::2] = UNKNOWN
    simulator = Simulator(Machine(Priors(KNEE)))
    _, records = run(simulator, [replay_request(partly)], fixed(1), texts=False)
    assert np.mean([record.accepted[0] for record in records]) == pytest.approx(0.9, abs=0.05)


def test_on_vllm_a_short_depth_saves_no_drafting_and_feedback_is_late():
    simulator = Simulator(
        Machine(Priors(KNEE), traits=EngineTraits(sees_logits=False, drafts_ahead=True, feedback_delay=1))
    )
    simulator.submit(replay_request(recording(1.0, prompt_tokens=1)))
    simulator.fill()

    def ahead(depth, rounds):
        return Scripted(lambda seen: replace(Plan.of_depths([depth]), max_rounds=rounds))

    first = simulator.advance(ahead(2, 5))
    assert (first.used[0], first.draft_seconds) == (2, pytest.approx(4 * 0.008))  # one is in the pass
    assert simulator.observe().history["hits"].sum() == 0
    simulator.advance(ahead(8, 5))
    assert simulator.observe().history["hits"].sum() == 2
    assert simulator.advance(ahead(8, 0)).used.tolist() == [0]
    assert simulator.advance(fixed(3)).draft_seconds == pytest.approx(2 * 0.008 + 3 * 0.001)


def test_a_full_cache_preempts_the_newest_which_is_read_again():
    simulator = Simulator(Machine(Priors(KNEE), cache_tokens=112))
    _, records = run(simulator, [resized(replay_request(recording(0.5)), 30, 40)] * 2, OFF, texts=False)
    assert simulator.preemptions == 1 and [done.id for r in records for done in r.finished] == [0, 1]
    assert simulator.now() > sum(r.seconds for r in records) + (2 * 29 + 48) * 0.0125 - 0.01
    assert sum(r.delivered.sum() for r in records) == 80
    with pytest.raises(InputError, match="kv-cache-tokens"):
        simulator.submit(resized(replay_request(recording(0.5)), 100, 40))


@pytest.mark.parametrize(("depths", "answer", "factor"), [([2, 2], 9, 1), ([2, 1], 9, 1.14), ([2, 2], 2, 1)])
def test_a_step_whose_depths_differ_is_charged(depths, answer, factor):
    simulator = Simulator(Machine(Priors(KNEE), traits=EngineTraits(ragged_charge=0.14)))
    for length in (9, answer):
        simulator.submit(resized(replay_request(recording(0.5)), 1, length))
    simulator.fill()
    assert simulator.step(simulator.observe(), Plan.of_depths(depths)).seconds == pytest.approx(
        factor * 0.116
    )


def test_a_recording_keeps_its_requests_cap_and_the_simulator_shows_that(tiny_target, tmp_path):
    engine = open_tiny(tiny_target, "ngram")
    made = engine.record([Request([1, 2], SamplingParams(200))], seconds=0)[0]
    RecordingSet([made], KNEE).save(tmp_path / "recordings.safetensors")
    simulator = Simulator(Machine(Priors(KNEE)))
    simulator.submit(replay_request(RecordingSet.load(tmp_path).recordings[0]))
    simulator.fill()
    assert len(made) < 100 and simulator.observe().tokens_left.tolist() == [200]


def test_hardware_swaps_the_costs_and_keeps_the_texts(tmp_path):
    recorded = easy_and_hard()
    swapped = on_hardware(recorded, "H100:27B")
    assert swapped.recordings == recorded.recordings and "simulated" in swapped.about["hardware"]
    assert 54e9 / 3.35e12 < swapped.costs.target.seconds[0] < 2 * 54e9 / 3.35e12
    assert (
        on_hardware(RecordingSet(recorded.recordings, Costs(KNEE.target, None)), "a100:8b").costs.draft
        is None
    )
    (tmp_path / "other.json").write_text("[]")
    for wrong in ("h100", "z80:1b", "h100:0b", str(tmp_path / "other.json")):
        with pytest.raises(InputError, match="profile"):
            on_hardware(recorded, wrong)
