"""stable-baselines3's PPO over slots, and the way in and out of its network."""

from collections.abc import Callable, Generator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import RolloutBufferSamples

from specrl.engine.control.policy import Weights
from specrl.envs.slots import SlotEnv

HIDDEN = (64, 64)
Loss = Callable[[Sequence[torch.Tensor], torch.Tensor], torch.Tensor]
Layers = list[tuple[Weights, Weights]]


class OccupiedSlots(RolloutBuffer):
    """Leaves empty slots out of the update, and splits the rest evenly: a tiny minibatch is all noise."""

    def get(self, batch_size: int | None = None) -> Generator[RolloutBufferSamples, None, None]:
        if not self.generator_ready:
            next(super().get(1))  # flattens the buffer
        rows = np.random.permutation(np.flatnonzero(self.observations.any(-1)))
        for part in np.array_split(rows, max(1, len(rows) // (batch_size or len(rows)))):
            yield self._get_samples(part)


class Learner:
    def __init__(self, env: SlotEnv, rollout_steps: int, seed: int, logger: Logger | None = None) -> None:
        self.env = env
        rollout_steps = max(rollout_steps, 2)
        self.ppo = PPO(
            "MlpPolicy",
            env,
            n_steps=rollout_steps,
            batch_size=rollout_steps * env.num_envs // _minibatches(rollout_steps * env.num_envs),
            n_epochs=4,
            gamma=0.0,  # see envs/rewards.py
            ent_coef=0.02,
            rollout_buffer_class=OccupiedSlots,
            policy_kwargs={"net_arch": list(HIDDEN)},
            seed=seed % 2**32,
            device="cpu",
        )
        self.ppo.set_logger(logger or Logger(None, []))

    def update(self, learning_rate: float, entropy_bonus: float) -> None:
        """One rollout, and PPO's epochs over it."""
        self.ppo.lr_schedule = lambda _: learning_rate
        self.ppo.ent_coef = entropy_bonus
        self.ppo.learn(1, reset_num_timesteps=False, log_interval=10**9)  # the caller dumps the log

    def fit(self, rows: NDArray[np.float32], loss: Loss, updates: int, learning_rate: float) -> None:
        """Supervised steps on the actor. `loss` gets each part's logits, and which rows they are for."""
        policy, inputs = self.ppo.policy, torch.from_numpy(rows)
        sizes = self.env.action_space.nvec.tolist()  # type: ignore[attr-defined]
        parameters = [parameter for module in self._actor() for parameter in module.parameters()]
        optimizer = torch.optim.AdamW(parameters, lr=learning_rate, weight_decay=0.05, fused=True)
        for batch in torch.randint(len(inputs), (updates, 512)):
            logits = policy.action_net(policy.mlp_extractor.forward_actor(inputs[batch]))
            optimizer.zero_grad()
            loss(logits.split(sizes, 1), batch).backward()
            optimizer.step()

    def _actor(self) -> list[Any]:
        policy = self.ppo.policy
        return [
            *(m for m in policy.mlp_extractor.policy_net if isinstance(m, torch.nn.Linear)),
            policy.action_net,
        ]

    def layers(self) -> Layers:
        return [(m.weight.detach().numpy().copy(), m.bias.detach().numpy().copy()) for m in self._actor()]

    def load_layers(self, layers: Sequence[tuple[Weights, Weights]]) -> None:
        for module, (weight, bias) in zip(self._actor(), layers, strict=True):
            module.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})

    def state(self) -> dict[str, Weights]:
        """The actor and the critic."""
        return {name: value.numpy().copy() for name, value in self.ppo.policy.state_dict().items()}

    def load_state(self, state: dict[str, Weights]) -> None:
        self.ppo.policy.load_state_dict({name: torch.tensor(value) for name, value in state.items()})


def _minibatches(rows: int) -> int:
    """A divisor of `rows`, for minibatches near 512."""
    return next(count for count in range(max(1, rows // 512), 0, -1) if rows % count == 0)
