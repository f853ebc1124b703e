"""The latencies of one simulated replica under a load of arrivals."""

from typing import NamedTuple

import numpy as np

from specrl.engine.core.plan import Controller
from specrl.envs.simulator.episode import SimulatedEpisode
from specrl.envs.workload.loads import Load


class Latency(NamedTuple):
    """Times are in seconds."""

    share_met: float
    ttft_median: float
    ttft_p99: float
    tpot_median: float
    tpot_p99: float
    response_mean: float  # from sending a request to its last token


class TimedEpisode(SimulatedEpisode):
    def latency(self, controller: Controller, load: Load, margin: int = 0) -> Latency:
        """Leaves out `margin` requests at each end, where the replica is filling or draining."""
        self.play(controller, load)
        kept = slice(margin, len(load.requests) - margin)
        outcomes, sent = self._run.outcomes[kept], self._run.table["arrival"][kept]
        (ttft, tpot), last = (each[kept] for each in self.latencies()), outcomes["ended_at"]
        percentiles = np.percentile([ttft, tpot], [50, 99], axis=1).T.ravel().tolist()
        return Latency._make([float(outcomes["met"].mean()), *percentiles, float((last - sent).mean())])
