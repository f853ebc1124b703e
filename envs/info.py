"""The `info` of an env's step, which the live engines and the simulator fill in alike."""

from typing import Annotated, Any, NamedTuple

import numpy as np

from specrl.engine.core.arrays import Array, Floats, Ints, dtype_of, zeros
from specrl.engine.core.compiler import compiled
from specrl.engine.core.observation import ObservationArrays
from specrl.engine.core.plan import PlanArrays
from specrl.engine.core.record import StepArrays
from specrl.envs.workload.loads import Totals


class StepInfo:
    """What happened from one observation to the next: a step, and any that only read prompts."""

    batch_size: int
    tokens: int
    finished: int
    lost: int  # requests that can no longer meet a target, less those that recovered
    busy_seconds: float
    step_seconds: float  # of decoding: the drafter's prefill counts, and the target's does not
    draft_seconds: float
    verify_seconds: float
    flops: float
    wasted_flops: float


_NAMES = dtype_of(StepInfo).names or ()


class InfoArrays(NamedTuple):
    step: Array[StepInfo]
    so_far: Array[StepInfo]  # the sums of `finished`, `lost` and `busy_seconds`
    counts: Annotated[Ints, 2]  # [3, slots]: draft tokens verified and accepted, and tokens delivered
    luck: Floats  # [slots]
    latencies: Annotated[Floats, 2]  # [2, slots]: the TTFT and the TPOT of each request that finished

    @classmethod
    def blank(cls, slots: int) -> "InfoArrays":
        counts, latencies = np.zeros((3, slots), np.int64), np.zeros((2, slots))
        return cls(zeros(StepInfo), zeros(StepInfo), counts, np.zeros(slots), latencies)

    def to_dict(self) -> dict[str, Any]:
        info, counts = dict(zip(_NAMES, self.step.item(), strict=False)), self.counts.copy()
        info["depths"], info["accepted"], info["delivered"] = counts[0], counts[1], counts[2]
        info["luck"] = self.luck.copy()
        # Lists, since Gymnasium's vector envs cannot stack arrays whose lengths vary.
        info["ttft"], info["tpot"] = self.latencies[:, : info["finished"]].tolist()
        return info


@compiled
def describe_step(info: InfoArrays, step: StepArrays) -> None:
    out, batch = info.step[0], step.batch[0]
    out.batch_size, out.tokens, out.flops, out.wasted_flops = (
        len(step.sequences),
        batch.tokens,
        batch.flops,
        batch.wasted_flops,
    )
    out.step_seconds, out.draft_seconds, out.verify_seconds = (
        batch.decode_seconds,
        batch.draft_seconds,
        batch.verify_seconds,
    )
    for slot in range(len(step.sequences), len(info.luck)):
        info.counts[0, slot] = info.counts[1, slot] = info.counts[2, slot] = info.luck[slot] = 0
    for slot, own in enumerate(step.sequences):
        info.counts[0, slot], info.counts[1, slot], info.counts[2, slot] = (
            own.used,
            own.accepted,
            own.delivered,
        )
        info.luck[slot] = own.luck


@compiled
def describe_progress(
    info: InfoArrays, totals: Array[Totals], seen: ObservationArrays, plan: PlanArrays
) -> None:
    """At the next observation, for which the planner has made `plan`."""
    out, so_far, total = info.step[0], info.so_far[0], totals[0]
    lost, busy_seconds = total.finished - total.met, total.wall_seconds - total.idle_seconds
    for prompt in seen.waiting:
        lost += prompt.is_hopeless
    for own in plan.sequences:
        lost += own.is_lost
    out.finished, so_far.finished = total.finished - so_far.finished, total.finished
    out.lost, so_far.lost = lost - so_far.lost, lost
    out.busy_seconds, so_far.busy_seconds = busy_seconds - so_far.busy_seconds, busy_seconds
