"""Recordings that are redrawn at an acceptance."""

from dataclasses import replace

import numpy as np
import pytest

from specrl.engine.core.calibration import Calibration
from specrl.engine.core.settings import Setting
from specrl.engine.errors import InputError
from specrl.engine.policy.actions import Actions
from specrl.engine.policy.rules import Rule
from specrl.engine.recording.recordings import Recording
from specrl.envs.env import StepEnv
from specrl.envs.episode import EngineEpisode
from specrl.envs.simulator.engine import Simulator
from specrl.envs.simulator.episode import SimulatedEpisode
from specrl.envs.simulator.machine import Machine, replay_request
from specrl.envs.simulator.recordings import at_acceptance, bundled_recordings
from specrl.envs.workload.scenario import Scenario

DEPTH = 3


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("acceptance", [0, 0.4, 0.9, 1])
def test_the_simulator_accepts_each_position_at_that_rate(acceptance, is_compiled):
    recorded = at_acceptance(bundled_recordings(), acceptance)
    machine, rule = Machine.of(recorded, 32, DEPTH), Rule({1: Setting(DEPTH)})
    episode = SimulatedEpisode(machine) if is_compiled else EngineEpisode(Simulator(machine), Actions(DEPTH))
    env = StepEnv(episode, list(map(replay_request, recorded.recordings)), Scenario([32], num_requests=80))
    env.reset(seed=0)
    accepted, is_over = [], False
    while not is_over:
        _, _, terminated, truncated, info = env.step(rule.decide(episode.observe()))
        accepted += info["accepted"][info["depths"] == DEPTH].tolist()
        is_over = terminated or truncated
    survival = [np.mean(np.array(accepted) > position) for position in range(DEPTH)]
    assert survival == pytest.approx(acceptance ** np.arange(1, DEPTH + 1), abs=0.035)


@pytest.mark.parametrize("has_confidence", [True, False])
@pytest.mark.parametrize("acceptance", [0.4, 0.9])
def test_confidence_still_tells_and_is_calibrated(acceptance, has_confidence):
    recorded = bundled_recordings()
    if not has_confidence:
        recorded = replace(recorded, recordings=[Recording.of_text([1], range(100), 0) for _ in range(40)])
    texts = at_acceptance(recorded, acceptance).recordings
    hits, confidence = (
        np.concatenate([getattr(r, name) for r in texts[::2]]) for name in ("hits", "confidence")
    )
    chances = Calibration.fit(texts[1::2]).at(0).model_chance(confidence)
    is_sure = confidence > np.median(confidence)
    assert hits[is_sure].mean() > hits[~is_sure].mean() + 0.1
    for half in (is_sure, ~is_sure):
        assert chances[half].mean() == pytest.approx(hits[half].mean(), abs=0.04)


def test_lookup_alone_has_no_acceptance_to_set():
    recorded = bundled_recordings()
    with pytest.raises(InputError, match="lookup alone"):
        at_acceptance(replace(recorded, costs=replace(recorded.costs, draft=None)), 0.5)
