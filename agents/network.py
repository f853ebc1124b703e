"""The network in PyTorch, as a stable-baselines3 policy. engine/policy/network.py runs it in serving."""

from operator import attrgetter
from typing import Any

import torch
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import Tensor, nn
from torch.distributions import Normal

from specrl.agents.search import effective_constants
from specrl.engine.core.arrays import Float32s
from specrl.engine.core.settings import RANGES
from specrl.engine.policy.network import BRANCHES, NUM_OUTPUTS, Network, output_names
from specrl.engine.policy.price_features import HAS_TARGETS, SEQUENCE_FEATURES

OUTPUTS = output_names(RANGES, SEQUENCE_FEATURES)
HIDDEN_SCALE = 4  # a hidden weight's effect is damped by the small ones after it
OF_TARGETS = ("tightness", "lateness")  # the sequence features that are 0 without one


def _effective_outputs(schedules_prompts: bool) -> Tensor:
    """[without targets or with them, outputs]: those that can change an episode's score."""
    slopes = OUTPUTS[len(RANGES) :]
    without = [
        *effective_constants(False, schedules_prompts),
        *(s for s in slopes if not s.endswith(OF_TARGETS)),
    ]
    return torch.tensor(
        [
            [name in names for name in OUTPUTS]
            for names in (without, [*effective_constants(True, True), *slopes])
        ]
    )


class _Linear(nn.Module):
    """Its weights are stored over `scale`, so that Adam moves them that much as far as the bias."""

    def __init__(self, weight: Float32s, bias: Float32s, scale: float) -> None:
        super().__init__()
        self.scale, self.bias = scale, nn.Parameter(torch.tensor(bias))
        self.unscaled = nn.Parameter(torch.tensor(weight) / scale)

    @property
    def weight(self) -> Tensor:
        return self.unscaled * self.scale

    def forward(self, inputs: Tensor) -> Tensor:
        return nn.functional.linear(inputs, self.weight, self.bias)


class _Branch(nn.Module):
    def __init__(self, network: Network, name: str, scale: float) -> None:
        super().__init__()
        weights = network.wide_weights
        self.hidden, self.output = (
            _Linear(weights[f"{name}.{layer}.weight"], weights[f"{name}.{layer}.bias"], own_scale)
            for layer, own_scale in (("hidden", HIDDEN_SCALE * scale), ("output", scale))
        )

    def forward(self, features: Tensor) -> Tensor:
        outputs: Tensor = self.output(torch.cat([self.hidden(features).tanh(), features], 1))
        return outputs


class PricePolicy(ActorCriticPolicy):
    """A Gaussian around the network's outputs. It has no critic: a group of episodes is its own baseline."""

    def __init__(
        self,
        *arguments: Any,
        start: Network,
        schedules_prompts: bool,
        weight_scale: float,
        **settings: Any,
    ) -> None:
        self._start, self._explored = start, _effective_outputs(schedules_prompts)
        self.noise = torch.ones(2)  # the standard deviation, without targets and with them
        self._weight_scale = weight_scale
        super().__init__(*arguments, **settings)

    def _build(self, lr_schedule: Any) -> None:
        self.layers = nn.ModuleDict(
            {name: _Branch(self._start, name, self._weight_scale) for name in BRANCHES}
        )
        self.optimizer = torch.optim.AdamW(self.parameters(), lr_schedule(1), **self.optimizer_kwargs)

    @property
    def network(self) -> Network:
        weights = {
            name: attrgetter(name)(self.layers).detach().numpy().copy() for name in self._start.weights
        }
        return Network(weights, self._start.prices)

    @property
    def deviations(self) -> Tensor:
        """[without targets or with them, outputs]"""
        return self.noise[:, None] * self._explored

    def _around(self, features: Tensor) -> tuple[Normal, Tensor]:
        """The distribution, and which of its entries are explored."""
        has_targets, (base, targeted) = (
            (features[:, HAS_TARGETS] > 0).long(),
            (self.layers[b](features) for b in BRANCHES),
        )
        mean = torch.where(has_targets[:, None] > 0, base.detach() + targeted, base)
        return Normal(mean, self.noise[has_targets, None]), self._explored[has_targets]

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
