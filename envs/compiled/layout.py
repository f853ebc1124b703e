"""The compiled twin's memory. Its C structs, enums and constants are written from the Python ones."""

from collections.abc import Iterable
from dataclasses import fields
from typing import Any

import numpy as np

from specrl.engine import stepping
from specrl.engine.core import acceptance as chances
from specrl.engine.core import drafting, monitor, plan, scheduler
from specrl.engine.core import planner as slack
from specrl.engine.core import sequences as ledger
from specrl.engine.core.calibration import KNOTS
from specrl.engine.core.ngram import MAX_MATCH
from specrl.engine.core.observation import EngineTraits, MovingAverages
from specrl.engine.costs.model import RATES
from specrl.engine.policy import actions, features
from specrl.engine.policy.rules import Setting
from specrl.envs.reward import Tally
from specrl.envs.simulator import engine as twin
from specrl.envs.workload.loads import Totals

SLOTS = 1024  # the largest --max-batch-size
CHANCE_KNOTS = chances.NUM_BANDS * (len(KNOTS) + MAX_MATCH + 1)


def _floats(names: Iterable[str]) -> np.dtype[Any]:
    return np.dtype([(name, float) for name in names])


def _names(kind: Any) -> list[str]:
    return [field.name for field in fields(kind)]


def _pointers(**targets: str) -> list[tuple[str, np.dtype[Any]]]:
    return [(name, np.dtype(np.uint64, metadata={"to": target})) for name, target in targets.items()]


# `seconds` has an entry for each count of tokens up to `last`; past it, the curve goes on straight.
CURVE = np.dtype(
    [
        *_pointers(seconds="double"),
        ("last", np.int64),
        *(
            (name, float)
            for name in (*RATES, "flops_per_token", "knee_tokens", "per_prompt_token", "block", "rereads")
        ),
    ]
)
# Absent values (None in Python) are negative; an absent `ema_lead` is NaN.
SETTING = _floats(["from_batch_size", "is_oracle", *_names(Setting)])
CONSTANTS = _floats(_names(slack.Constants))
PLAN = np.dtype(
    [
        *((name, np.int64, (SLOTS,)) for name in ("depths", "drafters")),
        *((name, float, (SLOTS,)) for name in ("floors", "worths")),
        *((name, np.int64) for name in ("trims", "prefill_budget", "max_rounds")),
        *((name, float) for name in ("min_confidence", "length_penalty")),
    ]
)
_STRUCTS = {
    "State": ledger.STATE,
    "Hidden": twin.HIDDEN,
    "Curve": CURVE,
    "Setting": SETTING,
    "Constants": CONSTANTS,
    "Plan": PLAN,
    "MovingAverages": _floats(MovingAverages._fields),
    "EngineTraits": _floats(_names(EngineTraits)),
    "Drift": _floats(_names(twin.Drift)),
    "Totals": _floats(_names(Totals)),
    "Tally": _floats(Tally._fields),
}
# All that Python sets or reads. The rest of a world is C's own, and lies after it.
SHARED = np.dtype(
    [
        *((name, CURVE) for name in ("target", "draft")),
        *(
            (name.lower().removeprefix("moving").removeprefix("engine"), _STRUCTS[name])
            for name in ("Constants", "MovingAverages", "EngineTraits", "Drift", "Totals", "Tally")
        ),
        *((name, np.int64) for name in ("has_draft", "slots", "max_depth", "concurrency", "held_tokens")),
        *((name, np.int64) for name in ("count", "seed", "size", "num_waiting")),
        *((name, float) for name in ("capacity", "shown_capacity", "recorded_hit_rate", "now", "kv_use")),
        *_pointers(states="State", hidden="Hidden", first_catch_up="double", waiting="int64_t"),
        *_pointers(signals="double", runs="int64_t", matches="int64_t", target_confidence="double"),
        *_pointers(batch_features="float", mask="float", sequence_features="float", by_slot="int64_t"),
        *_pointers(luck="double"),
        *((name, float, (CHANCE_KNOTS,)) for name in ("recorded_chances", "chances")),
        ("running", np.int64, (SLOTS,)),
    ]
)
_STRUCTS["Shared"] = SHARED

_TAKEN = {
    actions: ("BUDGET_KNEES", "UNTRIMMED"),
    chances: ("PRIOR_TRIALS", "REMEMBERED_TRIALS", "FOLD_STEPS", "FADE"),
    drafting: ("CUTOFFS", "HIGHEST_FLOOR", "PAYBACK_TOKENS", "LAG_IN_USE", "OWN_RATE_TRIALS"),
    features: ("FEATURE_BOUND", "USUAL_RATES", "LEEWAY_EDGES", "URGENCY_EDGES", "ENDING_TOKENS"),
    ledger: ("MAIN", "LOOKUP", "NUM_DRAFTERS", "HISTORY_KEPT"),
    monitor: ("PACE_WEIGHT", "HIT_WEIGHT", "HIT_RECOVERY", "HIT_RANGE"),
    plan: ("DEPTH_LIMIT", "LEAST_BUDGET", "IDLE_BUDGETS"),
    scheduler: ("SLOWDOWN", "PATIENCE_SECONDS"),
    slack: ("LEAST_KNEE", "BEST_SPEEDUP"),
    stepping: ("FILL_BUDGET",),
    twin: ("PAGE_TOKENS",),
}


def _struct(name: str, layout: np.dtype[Any]) -> str:
    members = []
    for member in layout.names or ():
        kind = layout[member].base
        if kind.names:
            declared = next(struct for struct, known in _STRUCTS.items() if known == kind)
        else:
            declared = (
                f"{kind.metadata['to']} *" if kind.metadata else "double" if kind.kind == "f" else "int64_t"
            )
        members.append(f"{declared} {member}{''.join(f'[{size}]' for size in layout[member].shape)};")
    return f"typedef struct {{ {' '.join(members)} }} {name};"


def _constant(name: str, value: Any) -> str:
    if not np.ndim(value):
        return f"#define {name} {value!r}"
    return f"static const double {name}[] = {{{', '.join(repr(float(x)) for x in value)}}};"


def _enum(prefix: str, names: Iterable[str]) -> str:
    return f"enum {{ {', '.join(f'{prefix}_{name}'.upper() for name in (*names, 'count'))} }};"


def prelude() -> str:
    constants = {name: getattr(module, name) for module, names in _TAKEN.items() for name in names}
    constants |= {"SLOTS": SLOTS, "CHANCE_KNOTS": CHANCE_KNOTS, "KNOTS": KNOTS, "MAX_MATCH": MAX_MATCH}
    constants |= {f"{name}_factors".upper(): factors for name, factors in actions.FACTORS.items()}
    return "\n".join(
        [
            "#include <stdint.h>",
            *(_constant(name, value) for name, value in constants.items()),
            *(_struct(name, layout) for name, layout in _STRUCTS.items()),
            _enum("history", ledger.Acceptance._fields),
            _enum("part", actions.BATCH_PARTS),
            _enum("sequence", features.SEQUENCE_FEATURES),
            _enum("batch", features.BATCH_FEATURES),
        ]
    )
