"""The token ids of the admitted sequences, by slot."""

from typing import Annotated

import numpy as np
from torch import Tensor

from specrl.engine.core.arrays import Int32s, Ints
from specrl.engine.core.compiler import compiled
from specrl.engine.costs.curve import DEPTH_LIMIT
from specrl.engine.models.device_state import DeviceState, Download, Mirror


@compiled
def _write_after(texts: Annotated[Int32s, 2], slots: Int32s, positions: Int32s, tokens: Ints) -> None:
    for index, token in enumerate(tokens):
        texts[slots[index], positions[index] + 1] = token


class Texts:
    """A row holds a sequence's text, and after it whatever has been drafted.

    Passes read their tokens here and write their samples back, so no token waits on the host between them.
    The slot after the last is scratch, for a graph's padding.
    """

    def __init__(self, device_state: DeviceState, num_slots: int, max_length: int) -> None:
        self.device_state = device_state
        self.num_slots = num_slots
        self.tokens = Mirror(device_state, (num_slots + 1, max_length + DEPTH_LIMIT + 1), np.int32)
        self.lengths = np.zeros(num_slots, np.int64)

    def start(self, slot: int, tokens: Ints) -> None:
        self.tokens.put((slot, slice(len(tokens))), tokens)
        self.lengths[slot] = len(tokens)

    def of(self, slot: int) -> Ints:
        return self.tokens.host[slot, : self.lengths[slot]]

    def after_ends(self, slots: Ints, width: int) -> tuple[Ints, Ints]:
        """The index of the next `width` tokens of each."""
        return slots[:, None], self.lengths[slots, None] + np.arange(width)

    def send_drafts(self, slots: Ints, width: int) -> None:
        """After the host has written them."""
        if not self.device_state.is_shared:
            self.tokens.send(self.after_ends(slots, width))

    def read_drafts(self, slots: Ints) -> None:
        """Wait for what the device has drafted."""
        if not self.device_state.is_shared:
            places = self.after_ends(np.unique(slots), DEPTH_LIMIT)
            drafts = self.tokens.device[tuple(map(self.device_state.upload, places))]
            self.tokens.host[places] = Download(self.device_state, drafts).wait()

    def write_after(self, slots: Tensor, positions: Tensor, tokens: Tensor) -> None:
        """On the device: the token sampled at each position."""
        if self.device_state.is_shared:
            _write_after(self.tokens.host, slots.numpy(), positions.numpy(), tokens.numpy())
        else:
            self.tokens.device[slots, positions + 1] = tokens.int()

    def extend(self, slots: Ints, tokens: Ints, counts: Ints) -> None:
        """By the first `counts` of `tokens` [N, width], which the device has sampled and so has already."""
        if not self.device_state.is_shared:
            self.tokens.host[self.after_ends(slots, tokens.shape[1])] = tokens
        self.lengths[slots] += counts
