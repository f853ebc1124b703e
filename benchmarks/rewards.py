"""A reward that the planner does not know, for `specrl train --reward benchmarks.rewards:p99_tpot`."""

import numpy as np

_tpots = []


def p99_tpot(info):
    """Paid at an episode's end: minus the logarithm of the 99th percentile of time per output token."""
    _tpots.extend(info["tpot"])
    if not info["is_last"]:
        return 0.0
    p99 = np.quantile(_tpots, 0.99)
    _tpots.clear()
    return -float(np.log(p99))
