"""What training exports: the controller that won, with what it was trained on; and its file."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from specrl.engine.core.calibration import Calibration
from specrl.engine.core.observation import Observation, Priors
from specrl.engine.core.plan import Controller, Plan
from specrl.engine.core.settings import Constants
from specrl.engine.costs.curve import DEPTH_LIMIT
from specrl.engine.costs.model import Costs
from specrl.engine.policy.actions import Actions
from specrl.engine.policy.agent import Agent
from specrl.engine.policy.auto import auto
from specrl.engine.policy.graph import agent_from_stored, stored_agent
from specrl.engine.policy.network import Network
from specrl.engine.policy.rules import Rule, at_batch_size, planner_of
from specrl.engine.policy.version1 import DepthActions, DepthNetwork
from specrl.engine.policy.version2 import ChoiceNetwork
from specrl.engine.storage import Arrays, checked_about, open_arrays, save_arrays

FORMAT_VERSION = 3
Exported = Network | ChoiceNetwork | DepthNetwork | Rule | Agent
# What the actions of every version 2 network meant. Later files say it themselves.
_VERSION_2_ACTIONS = {
    "budget_knees": (0.0, 0.25, 0.45, 0.65, 0.9, 1.5, 3.0, 8.0),
    "factors": {
        "token_worth": (0.5, 0.75, 1.4, 1.0),
        "pressed_worth": (0.5, 2.0, 1.0),
        "floor_scale": (0.6, 1.5, 1.0),
        "length_penalty": (0.0, 8.0, 1.0),
    },
}


@dataclass(frozen=True, eq=False)
class Policy:
    controller: Exported
    priors: Priors | None  # None for a user's agent, which goes by the costs of whatever engine runs it
    max_depth: int = 8
    needs_logits: bool = True
    objective: str = "throughput"
    about: dict[str, Any] = field(default_factory=dict)  # `Engine.describe()` where it was trained
    summary: dict[str, Any] = field(default_factory=dict)
    is_plain: dict[int, bool] = field(default_factory=dict)  # from each batch size up: drafting lost there

    def __post_init__(self) -> None:
        if not 0 <= self.max_depth <= DEPTH_LIMIT:
            raise ValueError(f"depths must lie from 0 to {DEPTH_LIMIT}")

    def controller_for(self, observation: Observation) -> Exported:
        """What `specrl train` made for goodput has learned nothing of a load without targets."""
        if self.objective == "goodput" and not observation.has_targets:
            return self.controller if isinstance(self.controller, DepthNetwork | Agent) else auto()
        return self.controller

    def decide(self, observation: Observation) -> Plan:
        size, controller = len(observation), self.controller_for(observation)
        plan = controller.decide(observation)
        if isinstance(controller, DepthNetwork) and observation.traits.drafts_ahead and self.draft_table:
            plan = replace(plan, max_rounds=at_batch_size(self.draft_table, size))  # as it was trained
        return plan.without_drafts(observation) if self.is_plain_at(size) else plan

    def is_plain_at(self, batch_size: int) -> bool:
        return at_batch_size(self.is_plain, batch_size) if self.is_plain else False

    @property
    def planner(self) -> Controller:
        return planner_of(self.controller)

    @cached_property
    def draft_table(self) -> dict[int, int]:
        """Rounds from each batch size up; only a version 1 network for vLLM goes by them."""
        return {int(size): int(depth) for size, depth in (self.summary.get("draft_table") or {}).items()}

    def with_doubts(self, doubts: Sequence[str]) -> "Policy":
        """`doubts` say why its training reached no verdict."""
        return replace(self, summary=self.summary | {"no_verdict": "; ".join(doubts)}) if doubts else self

    @property
    def caveat(self) -> str | None:
        """To be shown wherever a policy is used whose training reached no verdict."""
        if not (doubts := self.summary.get("no_verdict")):
            return None
        return f"This policy's training reached no verdict: {doubts}. Train for longer, or on more prompts."

    def differences(self, about: dict[str, Any]) -> list[str]:
        """How the engine that `about` describes differs from the one it was trained on."""
        return [
            f"{key} is {about.get(key)}, but the policy was trained with {self.about.get(key)}"
            for key in ("target", "draft", "engine", "hardware")
            if self.about and self.about.get(key) != about.get(key)
        ]

    def save(self, path: str | os.PathLike[str]) -> None:
        controller, arrays = stored_form(self.controller)
        header = {
            "controller": controller,
            "max_depth": self.max_depth,
            "needs_logits": self.needs_logits,
            "is_plain": self.is_plain,
            "objective": self.objective,
            "costs": self.priors and self.priors.costs.to_json(),
            "calibration": self.priors and asdict(self.priors.calibration),
            "about": self.about,
            "summary": self.summary,
        }
        save_arrays(Path(path), "policy", FORMAT_VERSION, header, arrays)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Policy":
        """Raises InputError for a missing, damaged or foreign file."""
        with open_arrays(Path(path), "policy", FORMAT_VERSION) as (header, arrays):
            controller: Exported
            if header["version"] == 1:
                controller = _depth_network(header, arrays)
                header |= {"max_depth": controller.actions.max_depth, "needs_logits": controller.needs_logits}
            else:
                controller = from_stored_form(header["controller"], arrays)
            return cls(
                controller,
                None if isinstance(controller, Agent) else _priors(header),
                int(header["max_depth"]),
                bool(header["needs_logits"]),
                str(header["objective"]),
                checked_about(header["about"]),
                dict(header["summary"]),
                {int(size): bool(is_plain) for size, is_plain in header.get("is_plain", {}).items()},
            )


def _priors(header: dict[str, Any]) -> Priors:
    return Priors(Costs.from_json(header["costs"]), Calibration.from_json(header["calibration"]))


def stored_form(controller: Exported) -> tuple[dict[str, Any], Arrays]:
    if isinstance(controller, Rule) and controller.constants:
        return {"kind": "slack", "constants": controller.constants.to_json()}, {}
    if isinstance(controller, Rule):
        return {"kind": "table", "settings": controller.to_json()}, {}
    if isinstance(controller, Agent):
        described, arrays = stored_agent(controller)
        return {"kind": "onnx", **described}, arrays
    if isinstance(controller, Network):
        return {"kind": "prices", **controller.to_json()}, controller.weights
    if isinstance(controller, ChoiceNetwork):
        features = {"sequence": controller.sequence_features, "batch": controller.batch_features}
        return {"kind": "network", "features": features, **controller.actions.to_json()}, controller.weights
    arrays = {
        f"layers.{index}.{part}": array
        for index, layer in enumerate(controller.layers)
        for part, array in zip(("weight", "bias"), layer, strict=True)
    }
    described = {"features": controller.feature_names, "actions": controller.actions.to_json()}
    return {"kind": "depth-network", **described}, arrays


def from_stored_form(stored: dict[str, Any], arrays: Arrays) -> Exported:
    if stored["kind"] == "table":
        return Rule.from_json(stored["settings"])
    if stored["kind"] == "slack":
        return Rule.by_cost(Constants.from_json(stored["constants"]))
    if stored["kind"] == "depth-network":
        return _depth_network(stored, arrays)
    if stored["kind"] == "prices":
        return Network.from_json(stored, arrays)
    if stored["kind"] == "onnx":
        return agent_from_stored(stored, arrays)
    if stored["kind"] != "network":
        raise ValueError("its kind of controller is unknown")
    features = (tuple(stored["features"][kind]) for kind in ("batch", "sequence"))
    return ChoiceNetwork(arrays, Actions.from_json(_VERSION_2_ACTIONS | stored), *features)


def _depth_network(stored: dict[str, Any], arrays: Arrays) -> DepthNetwork:
    layers = [(arrays[f"layers.{i}.weight"], arrays[f"layers.{i}.bias"]) for i in range(len(arrays) // 2)]
    return DepthNetwork(layers, tuple(stored["features"]), DepthActions.from_json(stored["actions"]))
