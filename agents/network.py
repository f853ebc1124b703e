"""The policy's network in PyTorch, for stable-baselines3. engine/policy/network.py runs it in serving."""

import math
from typing import Any, Self

import numpy as np
import torch
from stable_baselines3.common.distributions import MultiCategoricalDistribution
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import Tensor, nn

from specrl.engine.policy.actions import Actions
from specrl.engine.policy.features import BATCH_FEATURES, SEQUENCE_FEATURES
from specrl.engine.policy.network import layer_shapes

CRITIC_WIDTH = 64


class _Networks(nn.Module):
    """The actor and the critic. Their input is the batch's features, then one sequence's."""

    def __init__(self, actions: Actions) -> None:
        super().__init__()
        shapes = layer_shapes(actions)
        self.actor = nn.ModuleDict(
            {name: nn.Linear(inputs, outputs) for name, (outputs, inputs) in shapes.items()}
        )
        inputs = len(BATCH_FEATURES) + len(SEQUENCE_FEATURES)
        self.critic = nn.Sequential(
            nn.Linear(inputs, CRITIC_WIDTH), nn.Tanh(), nn.Linear(CRITIC_WIDTH, CRITIC_WIDTH), nn.Tanh()
        )
        self.latent_dim_pi, self.latent_dim_vf = 1, CRITIC_WIDTH

    def forward_actor(self, features: Tensor) -> Tensor:
        """The logits."""
        layers, batch, sequence = (
            self.actor,
            features[:, : len(BATCH_FEATURES)],
            features[:, len(BATCH_FEATURES) :],
        )
        trunk = layers["trunk_out"](layers["trunk_in"](batch).tanh()).tanh()
        hidden = (layers["from_sequence"](sequence) + layers["from_trunk"](trunk)).tanh()
        return torch.cat([layers["batch_head"](trunk), layers["sequence_head"](hidden)], 1)

    def forward_critic(self, features: Tensor) -> Tensor:
        latent: Tensor = self.critic(features)
        return latent

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        return self.forward_actor(features), self.forward_critic(features)


class _PaddedMultiCategorical(MultiCategoricalDistribution):
    """A multi-categorical in one padded tensor. SB3's object for each part is slower than an env step."""

    def __init__(self, sizes: list[int]) -> None:
        super().__init__(sizes)
        counts, choices = torch.tensor(sizes)[:, None], torch.arange(max(sizes))
        self._places = counts.cumsum(0) - counts + torch.minimum(choices, counts - 1)
        self._padding = -1e9 * (choices >= counts)

    def proba_distribution(self, action_logits: Tensor) -> Self:
        self._logs = (action_logits[:, self._places] + self._padding).log_softmax(2)  # [rows, parts, choices]
        return self

    def log_prob(self, actions: Tensor) -> Tensor:
        return self._logs.gather(2, actions.long()[..., None]).sum((1, 2))

    def entropy(self) -> Tensor:
        return -(self._logs.exp() * self._logs).sum((1, 2))

    def sample(self) -> Tensor:
        return (self._logs - torch.empty_like(self._logs).exponential_().log()).argmax(2)

    def mode(self) -> Tensor:
        return self._logs.argmax(2)


class TwoHeadPolicy(ActorCriticPolicy):
    """A head for the batch's actions and one for a sequence's.

    As a warm start, each part of an action is at first left to the rule with probability `rule_share`.
    """

    mlp_extractor: Any

    def __init__(self, *arguments: Any, actions: Actions, rule_share: float | None, **settings: Any) -> None:
        self._actions = actions
        super().__init__(*arguments, **settings)
        self.action_net = nn.Identity()  # the heads give the logits
        self.action_dist = _PaddedMultiCategorical(actions.sizes(1).tolist())
        for name, sizes in (("batch_head", actions.batch_sizes), ("sequence_head", actions.sequence_sizes)):
            head = self.mlp_extractor.actor[name]
            self.init_weights(head, gain=0.01)
            for end, size in zip(np.cumsum(sizes), sizes, strict=True):
                head.bias.data[end - 1] = (
                    math.log((size - 1) * rule_share / (1 - rule_share)) if rule_share else 0
                )

    def _build_mlp_extractor(self) -> None:
        self.mlp_extractor = _Networks(self._actions)
