"""Confidence thresholds applied on the device, so that drafting never waits for it."""

import numpy as np
import torch

from specrl.engine.core.acceptance import FIRST_MATCH
from specrl.engine.core.arrays import Ints
from specrl.engine.core.calibration import KNOTS
from specrl.engine.drafters.base import DeviceDrafts, Order
from specrl.engine.models.device_state import DeviceState


class Floors:
    """The main drafter writes its confidences into `signals` [N, deepest]."""

    def __init__(self, device_state: DeviceState, order: Order, depths: Ints) -> None:
        curves = order.acceptance["fitted"][order.bands, :FIRST_MATCH]
        rows = np.column_stack([order.thresholds, depths, curves[:, 0], np.diff(curves)])
        self._thresholds, self._depths, self._first, self._rises = device_state.upload(
            rows.astype(np.float32)
        ).tensor_split([1, 2, 3], dim=1)
        self._knots, self._gaps = device_state.upload(np.array([KNOTS[:-1], np.diff(KNOTS)], np.float32))
        self._min_confidence = order.min_confidence
        self.signals = self._first.new_zeros(len(depths), int(depths.max()))

    def drafts(self) -> DeviceDrafts:
        """By the signals so far. A draft keeps its first doubtful token, which is already paid for."""
        shares = ((self.signals[..., None] - self._knots) / self._gaps).clamp(0, 1)
        survival = (self._first + (shares * self._rises[:, None]).sum(2)).cumprod(1)
        is_likely = (survival >= self._thresholds) & (self.signals >= self._min_confidence)
        drafted = torch.minimum(is_likely.cumprod(1).sum(1) + 1, self._depths[:, 0])
        return DeviceDrafts(drafted.int(), survival)
