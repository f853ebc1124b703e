"""How much of each draft to verify, decided on the device. core/trim.py is the specification.

The host launches the target's pass for the whole drafts, and the device leaves out the rest. So the host
learns the depths only with the step's tokens, in its one wait.
"""

import numpy as np
import torch
from torch import Tensor

from specrl.engine.core.arrays import Floats, Ints
from specrl.engine.core.compiler import allocating
from specrl.engine.core.observation import ObservationArrays
from specrl.engine.core.plan import PlanArrays
from specrl.engine.core.record import StepArrays, StepRecord
from specrl.engine.core.trim import attention_price
from specrl.engine.costs.curve import TARGET, pass_seconds
from specrl.engine.drafters.base import DeviceDrafts, Proposal
from specrl.engine.models.device_state import DeviceState

Proposals = list[tuple[Ints, Proposal]]  # each with the indices of its sequences


@allocating
def _prices(seen: ObservationArrays, plan: PlanArrays, step: StepArrays, most: int) -> Floats:
    """Each sequence's weight; the price of its token's attention; and of a pass with 0 to `most` drafts."""
    size = len(step.sequences)
    prices, tokens = np.empty(2 * size + most + 1), size + step.batch[0].prefill.tokens
    for index in range(size):
        prices[index], prices[size + index] = plan.sequences[index].weight, attention_price(seen, index)
    for taken in range(most + 1):
        prices[2 * size + taken] = seen.batch[0].rate * pass_seconds(seen.costs[TARGET], tokens + taken)
    return prices


def gathered(device_state: DeviceState, record: StepRecord, proposals: Proposals) -> DeviceDrafts:
    """Of the whole batch. The record has what the host knows: its own drafts, and the most of the others."""
    upload, deepest = device_state.upload, int(record.drafted.max())
    drafted = upload(record.drafted.astype(np.int32))
    survival = upload(record.survival[:, :deepest].astype(np.float32))
    for index, proposal in proposals:
        if own := proposal.on_device:
            rows = upload(index)
            drafted[rows], survival[rows, : own.survival.shape[1]] = own
    return DeviceDrafts(drafted, survival)


def trimmed(device_state: DeviceState, record: StepRecord, drafts: DeviceDrafts) -> Tensor:
    """Each sequence's `used`."""
    size, deepest = drafts.survival.shape
    prices = _prices(record.observation.arrays, record.plan.arrays, record.arrays, size * deepest)
    weights, attention, passes = device_state.upload(prices).tensor_split([size, 2 * size])
    gains = drafts.survival * weights[:, None] - attention[:, None]
    is_drafted = torch.arange(deepest, device=gains.device) < drafts.drafted[:, None]
    # Survival never rises along a draft, so a stable sort keeps each draft's tokens in their order.
    gains, order = torch.where(is_drafted, gains, -torch.inf).flatten().sort(descending=True, stable=True)
    taken = (torch.cat([gains.new_zeros(1), gains]).cumsum(0) - passes).argmax()
    return (order.argsort() < taken).view(size, deepest).sum(1, dtype=torch.int32)
