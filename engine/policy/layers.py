"""The layers that every network is made of, compiled."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np

from specrl.engine.core.arrays import Float32s
from specrl.engine.core.compiler import allocating, vectorised

TANH_TERMS, TANH_LIMIT = 16, 9.0  # enough for single precision, in which tanh is 1 past the limit

Matrix = Annotated[Float32s, 2]


def widened(weight: Float32s, reads: Sequence[str], known: Sequence[str]) -> Float32s:
    """A layer that `reads` some features, as one over all that are `known`. The others get weights of 0."""
    if unknown := set(reads) - set(known):
        raise ValueError(f"it reads unknown features: {', '.join(sorted(unknown))}")
    wide = np.zeros((len(weight), len(known)), np.float32)
    wide[:, [known.index(name) for name in reads]] = weight
    return wide


def packed_layer(weight: Float32s, bias: Float32s) -> Float32s:
    if not (np.isfinite(weight).all() and np.isfinite(bias).all()):
        raise ValueError("its weights are not finite")
    return np.ascontiguousarray(np.vstack([weight.T, bias]), np.float32)


@vectorised
def _add_layer(outputs: Matrix, inputs: Matrix, layer: Matrix) -> None:
    for row in range(len(inputs)):
        for place in range(len(layer)):
            value = inputs[row, place] if place < len(layer) - 1 else np.float32(1)
            for column in range(layer.shape[1]):
                outputs[row, column] += value * layer[place, column]


@allocating
def linear(inputs: Matrix, layer: Matrix) -> Float32s:
    outputs = np.zeros((len(inputs), layer.shape[1]), np.float32)
    _add_layer(outputs, inputs, layer)
    return outputs


@vectorised
def tanh_in_place(values: Float32s) -> None:
    """In place, by Lambert's continued fraction. The C library's tanh has no SIMD, and is far slower."""
    for index in range(len(values)):
        value = min(max(values[index], -TANH_LIMIT), TANH_LIMIT)
        above, below = 1.0, 2.0 * TANH_TERMS + 1
        for term in range(TANH_TERMS, 0, -1):
            above, below = below, (2 * term - 1) * below + value * value * above
        values[index] = value * above / below


@allocating
def tanh(values: Matrix) -> Float32s:
    tanh_in_place(values.reshape(values.size))
    return values
