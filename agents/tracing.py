"""A stable-baselines3 model with its wrappers as one torch module, and that module as an ONNX graph."""

import io
import warnings
from collections.abc import Callable
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from specrl.engine.policy.features import Arrays
from specrl.engine.policy.graph import ACTION, NEXT_STATE, STATE
from specrl.engine.policy.model import Model
from specrl.engine.policy.wrappers import Normalise, Select, Stack

OPSET = 17
Observed = Any  # a tensor [1, width], or a dict of them


class _State:
    """Deals out one flat state in pieces, and gathers what each becomes. With None, all are zeros."""

    def __init__(self, flat: Tensor | None, device: torch.device) -> None:
        self._flat, self._device, self._used = flat, device, 0
        self.next: list[Tensor] = []

    def take(self, *shape: int) -> Tensor:
        if self._flat is None:
            return torch.zeros(shape, device=self._device)
        start, self._used = self._used, self._used + torch.Size(shape).numel()
        return self._flat[start : self._used].reshape(shape)


class _Pipeline(nn.Module):
    """From the envs' observation and the state, to what `predict` gives and the next state."""

    def __init__(self, model: Model, keys: list[str]) -> None:
        super().__init__()
        self.policy, self._steps, self._keys = getattr(model.model, "policy", model.model), model.steps, keys

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        seen: Observed = {key: tensor[None] for key, tensor in zip(self._keys, inputs, strict=False)}
        state = _State(inputs[-1] if len(inputs) > len(self._keys) else None, self.policy.device)
        for step in self._steps:
            if isinstance(step, Select):
                seen = {key: seen[key] for key in step.keys}
                seen = torch.cat(list(seen.values()), 1) if step.is_flat else seen
            elif isinstance(step, Normalise):
                seen = _normalised(seen, step)
            else:
                seen = _stacked(seen, step, state)
        action = self._predict(seen, state)
        return (action, torch.cat([each.flatten() for each in state.next])) if state.next else (action,)

    def _predict(self, seen: Observed, state: _State) -> Tensor:
        policy, space = self.policy, self.policy.action_space
        if shape := getattr(policy, "lstm_hidden_state_shape", None):
            memory, is_start = (state.take(*shape), state.take(*shape)), torch.zeros(1, device=policy.device)
            action, memory = policy._predict(seen, memory, is_start, deterministic=True)
            state.next += memory
        else:
            action = policy._predict(seen, deterministic=True)
        action = action.reshape(-1)
        # Our Box is [-1, 1], so a squashed action needs no rescaling.
        return action.clamp(-1, 1) if isinstance(space, spaces.Box) else action  # type: ignore[no-any-return]


def _each(seen: Observed, change: Callable[[Any, Tensor], Tensor]) -> Observed:
    return {key: change(key, seen[key]) for key in seen} if isinstance(seen, dict) else change(None, seen)


def _normalised(seen: Observed, step: Normalise) -> Observed:
    by_key, wrapper = step.moments, step.wrapper

    def normalise(key: str | None, values: Tensor) -> Tensor:
        if key not in by_key:
            return values
        # In double precision, as VecNormalize does: a feature that hardly varies is divided by almost 0.
        mean, variance = (torch.tensor(x, device=values.device) for x in (by_key[key].mean, by_key[key].var))
        scaled = (values.double() - mean) / (variance + wrapper.epsilon).sqrt()
        return torch.clamp(scaled.float(), -wrapper.clip_obs, wrapper.clip_obs)

    return _each(seen, normalise)


def _stacked(seen: Observed, step: Stack, state: _State) -> Observed:
    def stack(_: str | None, values: Tensor) -> Tensor:
        width = int(values.shape[1])
        stacked = torch.cat([state.take(1, width * step.frames)[:, width:], values], 1)
        state.next.append(stacked)
        return stacked

    return _each(seen, stack)


def trace(model: Model, example: Arrays) -> bytes:
    """A branch on the values of `example` is frozen into the graph, so check it against the model."""
    pipeline, names = _Pipeline(model, list(example)).eval(), list(example)
    inputs = [torch.tensor(array, device=pipeline.policy.device) for array in example.values()]
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        _, *state = pipeline(*inputs)
        # The newer exporter cannot follow the branches on values in torch's distributions and in the LSTM.
        torch.onnx.export(
            pipeline,
            (*inputs, *state),
            file := io.BytesIO(),  # type: ignore[arg-type]
            input_names=names + [STATE] * len(state),
            output_names=[ACTION] + [NEXT_STATE] * len(state),
            opset_version=OPSET,
            dynamo=False,
        )
    return file.getvalue()
