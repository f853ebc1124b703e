"""Steady rounds, skipping the drafter, and the control folder, on a stand-in for vLLM."""

from itertools import count, pairwise

import numpy as np
import pytest

from specrl.engine.control.fleet import Fleet
from specrl.engine.control.state import Choice
from specrl.engine.control.stretches import Arm
from specrl.engine.core.settings import Constants
from specrl.engine.policy.guard import Guard
from specrl.engine.policy.rules import Rule
from specrl.engine.vllm import rounds
from specrl.engine.vllm.environment import Environment
from specrl.engine.vllm.serving import Serving
from specrl.engine.vllm.skipping import SKIP_ATTRIBUTE
from tests.serving import wait_for
from tests.vllm_fakes import FakeScheduler, fake_setup, play


def is_skipped(output):
    return getattr(output, SKIP_ATTRIBUTE, False)


class Server:
    """Each of the drafter's passes takes 0.3 of the target's, which has its knee at 8 tokens."""

    def __init__(self, folder=None, noise=0.03, **setup):
        self.now, self.rng, self.noise, self.names = 0.0, np.random.default_rng(0), noise, map(str, count())
        setup = fake_setup(**{"varies_rounds": True} | setup)
        self.serving = Serving(setup, Environment(control_folder=folder), lambda: self.now)
        self.scheduler = FakeScheduler(self.serving, asynchronous=False, tokens=4096)
        update = self.scheduler.update_from_output
        self.scheduler.update_from_output = lambda output, result: (self.take(output), update(output, result))

    def take(self, output):
        passes = 0 if is_skipped(output) else max(output.num_spec_tokens_to_schedule, 1)
        seconds = 0.001 * max(1, output.total_num_scheduled_tokens / 8) * (1 + 0.3 * min(passes, 1))
        self.now += (seconds + 0.0003 * max(passes - 1, 0)) * self.rng.lognormal(0, self.noise)

    def run(self, concurrency, steps):
        """The scheduler's outputs."""
        scheduler, first = self.scheduler, len(self.scheduler.outputs)

        def feed(step):
            for _ in range((concurrency - len(scheduler.requests)) * (step < steps)):
                scheduler.add(next(self.names), 4, int(self.rng.integers(60, 120)))
            for name in list(scheduler.requests) * (step >= steps):
                scheduler.abort(name)

        feed(0)
        play(scheduler, asynchronous=False, hits=lambda: self.rng.geometric(0.25) - 1, before_step=feed)
        assert not self.serving.is_bypassed
        return scheduler.outputs[first : first + steps]


def test_noisy_step_times_do_not_make_the_rounds_waver(monkeypatch):
    def changes():
        outputs = Server(noise=0.25).run(2, 900)[300:]
        return sum(a != b for a, b in pairwise(output.num_spec_tokens_to_schedule for output in outputs))

    steady = changes()
    monkeypatch.setattr(rounds, "MEMORY", 1)
    assert steady < 0.6 * changes()


def test_the_drafter_is_skipped_under_load_and_runs_again_when_that_falls():
    server = Server(skips=True, leaves_gaps=True)
    assert not any(map(is_skipped, server.run(1, 600)))
    loaded = server.run(32, 400)[200:]
    assert all(is_skipped(output) and not output.num_spec_tokens_to_schedule for output in loaded)
    light = server.run(1, 100)[5:]
    assert not any(map(is_skipped, light)) and any(output.scheduled_spec_decode_tokens for output in light)
    assert not server.serving._drafts.stale


def test_without_the_worker_class_nothing_is_skipped():
    assert not any(map(is_skipped, Server().run(32, 300)))


def test_a_pass_that_reads_a_prompt_which_others_may_share_runs_the_drafter():
    outputs = Server(skips=True, leaves_gaps=True, shares_prompts=True).run(32, 400)[200:]
    reads = [max(output.num_scheduled_tokens.values()) == 4 for output in outputs]
    assert any(reads) and [not is_skipped(output) for output in outputs] == reads


@pytest.mark.parametrize("leaves_gaps", [False, True])
def test_a_request_with_a_gap_in_the_drafters_cache_drafts_no_more(leaves_gaps):
    server = Server(skips=True, leaves_gaps=leaves_gaps)
    scheduler = server.scheduler
    server.run(32, 200)
    for index in range(32):
        scheduler.add(f"short {index}", 4, 20)
    scheduler.add("long", 4, 200)
    events = {40: lambda: scheduler.add("fresh", 4, 50)}
    depths = play(scheduler, asynchronous=False, before_step=lambda step: events.get(step, list)())
    assert any("fresh" in step for step in depths)
    assert any("long" in step for step in depths) != leaves_gaps


def test_the_folder_sets_a_rule_or_vllms_own_behaviour_and_rolls_back(tmp_path):
    server = Server(tmp_path, skips=True, leaves_gaps=True)
    fleet = Fleet(tmp_path)

    def depths_after(edit, name):
        fleet.change(edit)
        wait_for(lambda: [beat.controller for beat in fleet.servers()] == [name])
        outputs = server.run(1, 80)[60:]
        drafts = [draft for output in outputs for draft in output.scheduled_spec_decode_tokens.values()]
        return max(map(len, drafts), default=0), all(map(is_skipped, outputs))

    try:
        for name, wanted in (("fixed:2", (2, False)), ("engine", (4, False)), ("off", (0, True))):
            assert depths_after(lambda state, name=name: state.with_baseline(Choice(name)), name) == wanted
        assert depths_after(lambda state: state.rolled_back(), "engine") == (4, False)
    finally:
        server.serving.close()
    assert not fleet.servers()


def test_arms_that_take_turns_keep_their_own_rounds():
    server = Server()
    switchback, seen = server.serving.switchback, []
    for _ in range(12):
        for price in (0.3, 12):
            if len(seen) < 2:
                seen.append((Arm(str(price), Guard(Rule.by_cost(Constants(draft_price=price)))), []))
            switchback.own, counts = seen[price > 1]
            counts += [output.num_spec_tokens_to_schedule for output in server.run(1, 24)[3:]]
    assert np.median(seen[0][1][100:]) == 4 and np.median(seen[1][1][100:]) == 1


def test_a_server_that_specrl_no_longer_steers_says_so(tmp_path):
    server = Server(tmp_path)
    server.serving.tracker.settle = None
    server.scheduler.add("a", 4, 8)
    play(server.scheduler, asynchronous=False)
    state = Fleet(tmp_path).change(lambda state: state.with_baseline(Choice("off")))
    (beat,) = wait_for(lambda: [beat for beat in Fleet(tmp_path).servers() if beat.problems])
    server.serving.close()
    assert "no longer steers" in beat.problems[0] and beat.revision != state.revision
