"""Made-up recordings and costs with a known right answer, and ways to build on them."""

import numpy as np

from specrl.engine.costs.model import Costs, PassCost
from specrl.engine.recording.recordings import Recording, RecordingSet
from specrl.envs.simulator.machine import Machine, replay_request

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


def lifelike(count=8, length=60):
    """Texts that repeat themselves, and a drafter whose confidence means something."""
    rng, recordings = np.random.default_rng(0), []
    for _ in range(count):
        phrases = rng.integers(1000, size=(12, 5))
        text = phrases[rng.integers(12, size=length)].ravel()[: 20 + length].tolist()
        made = Recording.of_text(text[:20], text[20:], 0.0)
        made.confidence[:], made.target_confidence[:] = rng.random((2, length)) ** 0.5
        made.hits[:], made.after_miss[:] = rng.random(length) < made.confidence, rng.random((length, 4))
        recordings.append(made)
    return recordings
