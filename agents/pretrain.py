"""Makes `auto`: PPO in the simulator, with a new random deployment for each group of episodes.

python -m specrl.agents.pretrain --out first.safetensors
python -m specrl.agents.pretrain --out engine/policy/auto.safetensors --refine first.safetensors --updates 330
"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from specrl.agents import deployments
from specrl.agents.episodes import Draw, SimulatedSource
from specrl.agents.ppo import Learner, Settings, one_thread
from specrl.engine.policy.auto import load_network, save_network
from specrl.engine.policy.network import Network
from specrl.envs.simulator.recordings import BUNDLED

TRAINING_TEXTS = BUNDLED / "recordings.safetensors"
THROUGHPUT_SHARES = (0.45, 0.7)  # of the groups, at first and in refining; the others have latency targets
SETTINGS = Settings(
    groups=9, learning_rate=0.013, weight_scale=0.05, noise=0.27, weight_decay=0.02, trains_hidden_layers=True
)
REFINING = replace(SETTINGS, groups=12, learning_rate=0.006, noise=0.2, noise_without_targets=0.2)


def draw_deployment(throughput_share: float, network: Network, rng: np.random.Generator) -> Draw:
    texts = deployments.random_texts(TRAINING_TEXTS, rng)
    machine, _ = deployments.random_machine(texts, rng)
    if rng.random() < throughput_share:
        return SimulatedSource(deployments.throughput_task(machine, texts, rng), drifting_share=0.4)(
            network, rng
        )
    task = deployments.goodput_task(machine, texts, deployments.random_trace(rng), rng)
    return SimulatedSource(task)(network, rng)


def pretrain(
    out: Annotated[Path, typer.Option()],
    refine: Annotated[Path | None, typer.Option(help="Go on from this network, at a lower rate.")] = None,
    updates: int = 1000,
    seed: int = 0,
) -> None:
    start, settings = (load_network(refine), REFINING) if refine else (Network.untrained(seed), SETTINGS)
    source = partial(draw_deployment, THROUGHPUT_SHARES[bool(refine)])
    for acceptance in deployments.ACCEPTANCES:  # so that the threads find them cached
        deployments.texts_in(TRAINING_TEXTS, acceptance)
    with one_thread():
        learner = Learner(source, start, settings, 2 * seed + bool(refine))  # refining meets new deployments
        for update in range(1, updates + 1):
            learner.update(update / updates)
            done = {"deployments": update * settings.groups, "episodes": learner.played.episodes}
            save_network(out, learner.network, done | {"seed": seed})
            print(f"Update {update} of {updates}: {learner.played.steps:,} steps", flush=True)


if __name__ == "__main__":
    typer.run(pretrain)
