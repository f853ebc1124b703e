"""An agent as an ONNX graph, which onnxruntime runs. docs/policy-file.md gives its inputs and outputs."""

import os
from collections.abc import Mapping, Sequence
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from specrl.engine.config import BATCH_LIMIT
from specrl.engine.errors import InputError
from specrl.engine.policy import features, price_features
from specrl.engine.policy.actions import Actions
from specrl.engine.policy.agent import ACTION_KINDS, Agent, Stateful
from specrl.engine.policy.features import Arrays
from specrl.engine.policy.prices import Prices

STATE, NEXT_STATE, ACTION = "state", "next_state", "action"
Features = Mapping[str, Sequence[str]]  # the names under "batch" and under "sequence"


class Graph(Stateful):
    """`reads` names the features of its inputs, out of those that are `known` today.

    Raises ValueError for a `model` that onnxruntime cannot load.
    """

    def __init__(self, model: bytes, reads: Features, known: Features) -> None:
        self.model, self.reads, self._known, self._session = model, reads, known, _open_session(model)
        if unknown := [name for part in known for name in reads[part] if name not in known[part]]:
            raise InputError(
                f"This policy reads features that this specrl cannot supply: {', '.join(unknown)}. "
                "Use the specrl that saved it, or train it again."
            )
        self._batch, self._sequence = (
            np.array([known[part].index(name) for name in reads[part]], np.int64)
            for part in ("batch", "sequence")
        )
        self._shapes = {each.name: each.shape for each in self._session.get_inputs()}
        self._outputs = [ACTION, NEXT_STATE] if STATE in self._shapes else [ACTION]

    def __reduce__(self) -> tuple[Any, ...]:
        return Graph, (self.model, self.reads, self._known)  # a session cannot be copied

    def step(self, arrays: Arrays, state: Any) -> tuple[Any, Any]:
        if state is None:
            state = np.zeros(self._shapes.get(STATE, 0), np.float32)
        rows = arrays["sequences"].reshape(len(arrays["mask"]), -1)
        read = {"batch": arrays["batch"][self._batch], "sequences": rows[:, self._sequence].ravel()}
        given = arrays | read | {STATE: state}
        inputs = {name: given[name] for name in self._shapes}  # it has no input for what it never reads
        action, *next_state = self._session.run(self._outputs, inputs)
        return action, next_state[0] if next_state else state


def features_of(actions: Actions | Prices) -> Features:
    """Those in the observation that goes with these actions."""
    module = price_features if isinstance(actions, Prices) else features
    return {"batch": module.BATCH_FEATURES, "sequence": module.SEQUENCE_FEATURES}


def stored_agent(agent: Agent) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its part of a policy file's header, and its tensors."""
    graph = agent.actor
    assert isinstance(graph, Graph)
    kind = next(name for name, kind in ACTION_KINDS.items() if isinstance(agent.actions, kind))
    described = {"actions": kind, "slots": agent.slots, "features": graph.reads, **agent.actions.to_json()}
    return described, {"graph": np.frombuffer(graph.model, np.uint8)}


def agent_from_stored(stored: dict[str, Any], arrays: dict[str, Any]) -> Agent:
    """It takes one step, so that a graph that cannot act is found now, and not while serving."""
    actions, slots = ACTION_KINDS[stored["actions"]].from_json(stored), int(stored["slots"])
    if not 0 < slots <= BATCH_LIMIT:
        raise ValueError("its slots are out of range")
    graph = Graph(arrays["graph"].tobytes(), stored["features"], features_of(actions))
    try:
        actions.checked(graph.step(actions.blank(slots), None)[0], slots)
    except Exception as error:
        raise ValueError(f"its graph cannot act: {error}") from error
    return Agent(graph, actions, slots)


def _open_session(model: bytes) -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # else it reports to its maker; read on import
    try:
        import onnxruntime  # type: ignore[import-untyped]
    except ImportError as error:
        raise InputError("This policy is an ONNX graph. Run `pip install onnxruntime` to use it.") from error

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1  # the others are the engine's
    options.log_severity_level = 4  # its errors are raised too
    options.add_session_config_entry("session.load_model_format", "ONNX")
    # A graph may name files of weights, but only within this folder. Custom operators are never registered.
    with TemporaryDirectory() as empty:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", empty)
        try:
            return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=0)
        except Exception as error:  # its errors have no base class of their own
            raise ValueError(f"onnxruntime refuses its graph: {error}") from error
