"""Made-up recordings and costs with a known right answer, and ways to build on them."""

from dataclasses import replace

import numpy as np

from specrl.agents.rehearsal import blank_policy
from specrl.engine.control.features import FEATURES
from specrl.engine.costs import Costs, PassCost
from specrl.engine.recordings import Recording, RecordingSet
from specrl.envs.twin import Machine, replay_request

# Free up to 8 tokens, then compute-bound; a draft round costs 8% of a plain step.
KNEE = Costs(
    PassCost((1, 8, 16, 64), (0.1, 0.1, 0.2, 0.8), per_prefill_token=0.0125, flops_per_token=1e9),
    PassCost((1, 8, 16, 64), (0.008, 0.008, 0.016, 0.064), per_prefill_token=0.001, flops_per_token=8e7),
)
ABOUT = {"engine": "builtin", "target": "big", "draft": "small", "hardware": "made up"}


def recording(hit_rate, length=96, seed=0, prompt_tokens=8):
    """Confidence says nothing and lookup never matches, so only history can tell easy from hard."""
    blank = Recording.of_text(range(prompt_tokens), range(1000, 1000 + length), 0.0)
    blank.hits[:] = np.random.default_rng(seed).random(length) < hit_rate
    blank.confidence[:] = blank.after_miss[:] = blank.target_confidence[:] = 0.5
    return blank


def easy_and_hard(count=24):
    return RecordingSet([recording((0.95, 0.3)[i % 2], seed=i) for i in range(count)], KNEE, dict(ABOUT))


def machine_and_requests(max_batch_size=16):
    recorded = easy_and_hard()
    return Machine.of(recorded, max_batch_size, 8), [replay_request(r) for r in recorded.recordings]


def pinned_policy(machine, actions, choice):
    """It always makes this choice of depth, and the first of every other part."""
    bias = np.zeros(sum(actions.sizes), np.float32)
    bias[choice] = 1
    layer = np.zeros((len(bias), len(FEATURES)), np.float32), bias
    return replace(blank_policy(machine, "throughput"), layers=[layer], actions=actions)
