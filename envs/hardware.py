"""Costs of a machine that is not at hand: a saved profile, or a roofline for a named GPU."""

import json
import re
from pathlib import Path

from specrl.engine.costs import Costs, PassCost, roofline
from specrl.engine.errors import InputError
from specrl.engine.recordings import RecordingSet

# Data-sheet memory bandwidth (bytes/s), dense 16-bit compute (FLOP/s) and memory (GB).
GPUS = {
    "a100": (2.039e12, 312e12, 80),
    "h100": (3.35e12, 989e12, 80),
    "h200": (4.8e12, 989e12, 141),
    "l40s": (0.864e12, 362e12, 48),
    "rtx4090": (1.008e12, 165e12, 24),
}
BANDWIDTH_SHARE, COMPUTE_SHARE = 0.8, 0.6  # assumed: what good kernels reach
DRAFT_SHARE = 1 / 12  # of the target's size, when none is named; about that of 135M to 1.7B
PROFILE_VERSION = 1


def _gpu_pass(gpu: str, billions: float) -> PassCost:
    bandwidth, flops, _ = GPUS[gpu]
    kv_bytes = 131_072 * (billions / 8) ** 0.42  # through Llama 3's 8B and 70B
    return roofline(
        billions * 1e9, billions * 2e9, kv_bytes, BANDWIDTH_SHARE * bandwidth, COMPUTE_SHARE * flops
    )


def _saved_costs(path: Path) -> Costs:
    if path.is_dir():
        return RecordingSet.load(path).costs
    try:
        saved = json.loads(path.read_bytes())
        if saved["kind"] != "profile" or saved["version"] > PROFILE_VERSION:
            raise ValueError("it is of another kind, or from a newer specrl")
        return Costs.from_json(saved["costs"])
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise InputError(
            f"{path} is not a readable profile ({error}). `specrl profile --save` writes one."
        ) from error


def on_hardware(recorded: RecordingSet, hardware: str | None) -> RecordingSet:
    """The same texts at the costs of GPU:TARGET[:DRAFT] (as in h100:27b), a saved profile or a run."""
    if hardware is None:
        return recorded
    named = re.fullmatch(r"(\w+):(\d{1,4}(?:\.\d+)?)b(?::(\d{1,4}(?:\.\d+)?)b)?", hardware.lower())
    if Path(hardware).exists():
        costs = _saved_costs(Path(hardware))
    elif named and named[1] in GPUS and float(named[2]) > 0 and float(named[3] or 1) > 0:
        gpu, target = named[1], float(named[2])
        draft = float(named[3] or DRAFT_SHARE * target)
        needed, memory = 2 * (target + draft * bool(recorded.costs.draft)), GPUS[gpu][2]
        if needed >= memory:
            raise InputError(
                f"--hardware {hardware} needs {needed:.0f} GB for 16-bit weights, and that GPU has {memory}. "
                "Choose smaller models or a larger GPU."
            )
        costs = Costs(_gpu_pass(gpu, target), _gpu_pass(gpu, draft))
    else:
        raise InputError(
            f"--hardware takes a saved profile, or GPU:SIZE[:DRAFT_SIZE] such as h100:27b, not {hardware!r}. "
            f"The GPUs are {', '.join(GPUS)}."
        )
    if recorded.costs.draft is None:  # nothing is known of a draft model's hits
        costs = Costs(costs.target, None)
    elif costs.draft is None:
        raise InputError(
            f"The profile {hardware} has no draft model, and the recordings do. Profile with --draft."
        )
    return RecordingSet(recorded.recordings, costs, recorded.about | {"hardware": f"{hardware} (simulated)"})
