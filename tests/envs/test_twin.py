from dataclasses import replace

import numpy as np
import pytest

from specrl.agents.measure import follow_arrivals, hold_concurrency
from specrl.agents.rehearsal import blank_policy
from specrl.engine.control.actions import Actions
from specrl.engine.control.calibration import KNOTS, Calibration, Curves
from specrl.engine.control.chances import Chances
from specrl.engine.control.observation import Priors
from specrl.engine.control.plan import Plan
from specrl.engine.control.rules import OFF, Rule, Setting
from specrl.engine.costs import Costs
from specrl.engine.errors import InputError
from specrl.engine.interface import Traits
from specrl.engine.recordings import UNKNOWN, RecordingSet
from specrl.engine.requests import Request, SamplingParams
from specrl.envs.hardware import on_hardware
from specrl.envs.progress import steps_saved
from specrl.envs.replay import replay_of
from specrl.envs.rewards import credit_prices, measured_credit, prices
from specrl.envs.twin import Machine, Twin, replay_request
from specrl.envs.workloads import Traffic, resized
from specrl.envs.worlds import TwinWorld, twin_worlds
from tests.synthetic import KNEE, easy_and_hard, machine_and_requests, recording
from tests.tiny import Scripted, open_tiny, run


def fixed(depth):
    return Rule({1: Setting(depth)})


@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize("setting", [Setting(4), Setting(3, lookup_from=1, lookup_depth=5)], ids=str)
def test_the_twin_takes_the_live_engines_steps(tiny_target, tiny_draft, temperature, setting):
    engine = open_tiny(tiny_target, tiny_draft, max_batch_size=2)
    params = SamplingParams(40, temperature, seed=3)
    requests = [Request(engine.tokenizer.encode_prompt("so it goes " * count), params) for count in (1, 2, 3)]
    recordings = engine.record(requests).values()
    twin = Twin(Machine(engine.priors, 2))
    engine.share_prompts(False)
    # With deadlines and a budget, the order does not depend on either clock.
    rule = Scripted(lambda seen: replace(setting.plan(seen), prefill_budget=9))
    replays = [resized(replay_request(r), None, 40) for r in recordings]
    live, simulated = (
        run(each, [replace(r, slo_ttft=1e4 * (3 - i)) for i, r in enumerate(texts)], rule, texts=False)[1]
        for each, texts in ((engine, requests), (twin, replays))
    )

    def steps(records):
        return [
            (r.used.tolist(), r.delivered.tolist(), r.observation.draft_lag.tolist(), r.prefill)
            for r in records
        ]

    assert steps(simulated) == steps(live) and sum(r.accepted.sum() for r in live) > 20
    assert any(r.prefill.tokens and r.used.any() for r in live)


def test_throughput_follows_from_the_costs():
    twin, perfect = (
        Twin(Machine(Priors(KNEE))),
        [replay_request(recording(1.0, length=100, prompt_tokens=51))],
    )
    assert hold_concurrency(twin, OFF, perfect, 4, 400).tokens_per_second == pytest.approx(40)
    # 20 steps of four draft rounds; the drafter reads the prompt, and then one token that it did not draft.
    seconds = 20 * (0.1 + 4 * 0.008) + 0.001 * (50 + 19)
    assert hold_concurrency(twin, fixed(4), perfect, 1, 100).decode_seconds == pytest.approx(seconds)


def test_an_unfinished_answer_pays_only_its_share_of_the_drafts_prefill():
    twin = Twin(Machine(Priors(KNEE)))
    long_prompt = [resized(replay_request(recording(1.0)), 2000, 100)]
    whole, part = (
        hold_concurrency(twin, fixed(4), long_prompt, 1, tokens).tokens_per_second for tokens in (100, 20)
    )
    assert part == pytest.approx(whole, rel=0.01)


def test_latencies_count_the_queue_and_the_prefill():
    twin = Twin(Machine(Priors(KNEE), max_batch_size=1))
    request = replace(resized(replay_request(recording(0.5)), 81, 11), slo_ttft=2.0, arrival=5.0)
    result = follow_arrivals(twin, OFF, [request, request])
    assert [(done.ttft, done.tpot) for done in result.finished] == [
        pytest.approx((1.1, 0.1)),
        pytest.approx((3.2, 0.1)),
    ]
    assert result.share_met == 0.5 and result.idle_seconds == 5


def test_unknown_positions_are_drawn_from_the_known_ones():
    partly = recording(0.9, length=600)
    partly.hits[::2] = UNKNOWN
    twin = Twin(Machine(Priors(KNEE)))
    _, records = run(twin, [replay_request(partly)], fixed(1), texts=False)
    assert np.mean([record.accepted[0] for record in records]) == pytest.approx(0.9, abs=0.05)


def test_on_vllm_a_short_depth_saves_no_drafting_and_feedback_is_late():
    twin = Twin(Machine(Priors(KNEE), traits=Traits(sees_logits=False, drafts_ahead=True, feedback_delay=1)))
    twin.submit(replay_request(recording(1.0, prompt_tokens=1)))
    twin.fill()

    def ahead(depth, rounds):
        return Scripted(lambda seen: replace(Plan.of_depths([depth]), max_rounds=rounds))

    first = twin.advance(ahead(2, 5))
    assert (first.used[0], first.draft_seconds) == (2, pytest.approx(5 * 0.008))
    assert twin.observe().acceptance.hits.sum() == 0
    twin.advance(ahead(8, 5))
    assert twin.observe().acceptance.hits.sum() == 2
    assert twin.advance(ahead(8, 0)).used.tolist() == [0]
    assert twin.advance(fixed(3)).draft_seconds == pytest.approx(3 * 0.008 + 2 * 0.001)


def test_stacked_what_ifs_equal_single_ones_and_credit_is_their_difference():
    machine, requests = machine_and_requests(6)
    actions, rng = Actions(), np.random.default_rng(0)
    world = TwinWorld(
        Twin(machine), Traffic(requests, 3, 6, rng), blank_policy(machine, "throughput"), fixed(1), rng
    )
    for _ in range(30):
        world.observe()
        world.engine.fill()
        size = len(world.observe())
        if world.seen.queue_length:  # a prompt would ride in the step, and not in these what-ifs
            continue
        choices, expected = rng.integers(actions.sizes, size=(size, 4)), []

        def value(choices):
            return world.values(world.engine.what_if(world.seen, actions.to_plan(choices)))

        for index in range(size):
            other = choices.copy()
            other[index] = world.reference_choices()[index]
            expected.append(value(choices) - value(other))
        assert world.step(choices)[1] == pytest.approx(expected, abs=1e-9)


def test_a_token_in_an_easy_stretch_saves_fewer_steps():
    text = recording(0.5, length=120)
    text.hits[:60], text.confidence[:60], text.confidence[60:] = 1, 1.0, 0.0
    curves = Curves(model=tuple(KNOTS))
    saved = steps_saved(replay_of(text, curves, 8), 0, Chances.of(Calibration((curves,))), 0.0)[:, 0]
    # Sure drafts deliver five tokens a step, and hopeless ones a single token.
    assert saved[:40].mean() == pytest.approx(1 / 5) and saved[70:110] == pytest.approx(1)


def test_a_long_context_makes_a_token_worth_more():
    costs = replace(KNEE, target=replace(KNEE.target, per_context=1e-4))
    twin = Twin(Machine(Priors(costs)))
    for length in (10, 1000):
        twin.submit(replay_request(recording(0.5, prompt_tokens=length)))
    twin.fill()
    worths = credit_prices(twin.observe(), "throughput").worths
    # Each pays for half of the weights, and for its own context.
    assert worths == pytest.approx(np.array([0.05 + 0.001, 0.05 + 0.1]) / (0.201 / 2))


def test_live_credit_falls_with_measured_time():
    twin = Twin(Machine(Priors(KNEE)))
    for _ in range(2):
        twin.submit(replay_request(recording(1.0, prompt_tokens=1)))
    twin.fill()
    at = prices(twin.observe(), "throughput")
    record = twin.step(twin.observe(), Plan.of_depths([3, 0]))
    owed = 20 * 0.001  # each leaves the drafter one token to read later
    assert measured_credit(record, at) == pytest.approx([3 - 20 * 3 * 0.008 - owed, -owed])
    record.draft_seconds *= 2
    assert measured_credit(record, at) == pytest.approx([3 - 20 * 6 * 0.008 - owed, -owed])


def test_objectives_value_the_sequences_at_stake():
    twin = Twin(Machine(Priors(KNEE)))
    for length, target in ((20, 0.08), (100, 1.0), (20, 0.001)):
        twin.submit(replace(resized(replay_request(recording(0.5)), None, length), slo_tpot=target))
    twin.fill()
    twin.advance(OFF)
    pressed, safe, lost = prices(twin.observe(), "goodput").worths
    assert pressed > 5 * max(safe, lost)
    short, longest, _ = prices(twin.observe(), "makespan").worths
    assert longest > 5 * short


def test_fault_21_worlds_see_different_workloads():
    machine, requests = machine_and_requests(1)

    def workload(index):
        world, seen = (
            twin_worlds(machine, requests, blank_policy(machine, "throughput"), OFF, seed=3)[index],
            [],
        )
        for _ in range(200):
            world.observe()
            seen.append((world.seen.context.tolist(), world.seen.tokens_left.tolist()))
            world.step(world.reference_choices())
        return seen

    assert workload(0) == workload(0) != workload(1)


def test_hardware_swaps_the_costs_and_nothing_else(tmp_path):
    recorded = easy_and_hard()
    swapped = on_hardware(recorded, "H100:27B")
    assert swapped.recordings == recorded.recordings and "simulated" in swapped.about["hardware"]
    assert swapped.costs.target.seconds[0] == pytest.approx(54e9 / (0.8 * 3.35e12))
    assert (
        on_hardware(RecordingSet(recorded.recordings, Costs(KNEE.target, None)), "a100:8b").costs.draft
        is None
    )
    (tmp_path / "other.json").write_text("[]")
    for wrong in ("h100", "z80:1b", "h100:0b", str(tmp_path / "other.json")):
        with pytest.raises(InputError, match="profile"):
            on_hardware(recorded, wrong)
