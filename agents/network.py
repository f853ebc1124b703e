"""The network in PyTorch, as a stable-baselines3 policy. engine/policy/network.py runs it in serving."""

from typing import Any

import numpy as np
import torch
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import Tensor, nn
from torch.distributions import Normal

from specrl.engine.core.arrays import Bools
from specrl.engine.core.settings import RANGES
from specrl.engine.policy.network import NUM_OUTPUTS, WIDTH, Network, output_names
from specrl.engine.policy.price_features import BATCH_FEATURES, BATCH_WIDTH, SEQUENCE_FEATURES

OUTPUTS = output_names(RANGES, SEQUENCE_FEATURES)
HAS_TARGETS = BATCH_FEATURES.index("has_targets")
_OF_DRAFTS = ("token_weight", "streak", "threshold_scale", "catch_up_margin", "draft_price", "ragged_factor")
_OF_PROMPTS = ("untargeted_budget", "length_penalty")


def effective_outputs(*, schedules_prompts: bool) -> Bools:
    """[without targets or with them, outputs]: those that can change an episode's score.

    Noise in the others would only make them wander.
    """
    untargeted = (*_OF_DRAFTS, *_OF_PROMPTS) if schedules_prompts else _OF_DRAFTS
    is_slope = [" by " in name and not name.endswith(("tightness", "lateness")) for name in OUTPUTS]
    return np.array([np.isin(OUTPUTS, untargeted) | is_slope, np.not_equal(OUTPUTS, "untargeted_budget")])


class PricePolicy(ActorCriticPolicy):
    """A Gaussian around the network's outputs. It has no critic: a group of episodes is its own baseline."""

    def __init__(
        self, *arguments: Any, start: Network, explored: Bools, noise: tuple[float, float], **settings: Any
    ) -> None:
        """`noise` is the first standard deviation, without targets and with them."""
        self._start, self._explored, self._noise = start, torch.tensor(explored), noise
        super().__init__(*arguments, **settings)

    def _build(self, lr_schedule: Any) -> None:
        self.layers = nn.ModuleDict(
            {"hidden": nn.Linear(BATCH_WIDTH, WIDTH), "output": nn.Linear(WIDTH + BATCH_WIDTH, NUM_OUTPUTS)}
        )
        self.layers.load_state_dict({k: torch.tensor(v) for k, v in self._start.wide_weights.items()})
        self.log_std = nn.Parameter(torch.tensor(self._noise).log()[:, None].repeat(1, NUM_OUTPUTS))
        self.optimizer = torch.optim.AdamW(self.parameters(), lr_schedule(1), **self.optimizer_kwargs)

    @property
    def network(self) -> Network:
        weights = {name: value.numpy().copy() for name, value in self.layers.state_dict().items()}
        return Network(weights, self._start.prices)

    def _around(self, features: Tensor) -> tuple[Normal, Tensor]:
        """The distribution, and which of its entries are explored."""
        mean = self.layers["output"](torch.cat([self.layers["hidden"](features).tanh(), features], 1))
        has_targets = (features[:, HAS_TARGETS] > 0).long()
        return Normal(mean, self.log_std[has_targets].exp()), self._explored[has_targets]

    def forward(self, obs: Tensor, deterministic: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        """Neighbours get opposite noise, which cancels all of its effect but the gradient's."""
        normal, explored = self._around(obs)
        noise = torch.randn(len(obs) // 2, 1, NUM_OUTPUTS) * torch.tensor([[1.0], [-1.0]])
        actions = normal.loc + normal.scale * noise.flatten(0, 1) * explored * (not deterministic)
        return actions, *self.evaluate_actions(obs, actions)[:2]

    def evaluate_actions(self, obs: Any, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        normal, explored = self._around(obs)
        log_probs, entropies = normal.log_prob(actions) * explored, normal.entropy() * explored
        return self.predict_values(obs), log_probs.sum(1), entropies.sum(1)

    def predict_values(self, obs: Any) -> Tensor:
        return torch.zeros(len(obs), 1)
