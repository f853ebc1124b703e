"""`specrl profile --hardware`: when speculation would pay on simulated hardware."""

from dataclasses import replace

import numpy as np

from specrl.engine.config import BATCH_LIMIT, EngineConfig
from specrl.engine.costs.assumptions import assumed, assuming
from specrl.engine.costs.deployment import NONE, Deployment
from specrl.engine.costs.hardware import read_hardware, without_lookup
from specrl.engine.costs.model import Costs
from specrl.engine.errors import InputError
from specrl.envs.simulator.recordings import acceptance_assumption, bundled_recordings, check_acceptance
from specrl.reports.profile import Profile, analyse

DEFAULT_CONTEXT, LONGEST_CONTEXT = 1000, 10**8


def _plain_decoding_at_its_largest(costs: Costs, context: int, fitting: int, plain: int) -> str:
    with_drafter, without = (
        size / costs.verify_seconds(np.full(size, context), np.zeros(size, np.int64))
        for size in (min(fitting, BATCH_LIMIT), min(plain, BATCH_LIMIT))
    )
    return (
        f"With no drafter loaded, {plain:,} sequences fit and not {fitting:,}. Plain decoding is then "
        f"{without / with_drafter:.2f} times as fast at its largest batch, which speculation has to beat."
    )


def forecast(
    hardware: str,
    *,
    acceptance: float | None,
    context: int | None,
    max_batch_size: int | None,
    max_depth: int,
    engine: str | None = None,
) -> tuple[Profile, Costs]:
    context = DEFAULT_CONTEXT if context is None else context
    if not 1 <= context <= LONGEST_CONTEXT:
        raise InputError(f"--context must be from 1 to {LONGEST_CONTEXT:,} tokens, not {context}.")
    if acceptance is not None:
        check_acceptance(acceptance)
    machine = read_hardware(hardware, engine=engine)
    costs = machine.costs(context)
    if acceptance is not None and costs.draft is None:
        raise InputError(
            f"--acceptance is a draft model's, and {hardware} has none. Leave it out, or profile with one."
        )

    sentences = machine.assumptions(context)
    if isinstance(machine, Deployment):
        target, draft = machine.target.name, machine.draft.name if machine.draft else machine.drafter
        # The bandwidth is what a pass over one token reaches, with all of its overheads.
        bandwidth, flops = machine.target.bytes_for_a_token / costs.target.seconds[0], machine.gpus.flops
        fitting = machine.sequences_that_fit(context, max_depth)
        plain = machine.without_drafter.sequences_that_fit(context)
        max_batch_size = max_batch_size or min(fitting, BATCH_LIMIT)
        # A guess at the cache is too weak a reason to withhold figures: those are shown, and marked.
        if not machine.target.is_guessed:
            max_batch_size = min(max_batch_size, fitting)
        if plain > fitting:
            sentences.append(_plain_decoding_at_its_largest(costs, context, fitting, plain))
    else:
        target, draft = (str(machine.about.get(role)) for role in ("target", "draft"))
        bandwidth, flops, fitting, plain = None, 0.0, None, None
    about = {"engine": "none", "target": target, "draft": draft, "hardware": f"{hardware} (simulated)"}
    about = assuming(about, "costs", *sentences)
    load = f"Every sequence has {context:,} tokens of context and the same depth. Prefill is left out."
    about = assuming(about, "load", load)
    if acceptance is None:
        bundled = bundled_recordings()
        recordings, about = bundled.recordings, assuming(about, "texts", *assumed(bundled.about, "texts"))
        recordings = without_lookup(recordings) if draft == NONE else recordings
        about = assuming(about, "acceptance", "Drafts are accepted as they were there (see --acceptance).")
    else:
        recordings, about = [], assuming(about, "acceptance", acceptance_assumption(acceptance))
    result = analyse(
        costs,
        recordings,
        about=about,
        bandwidth=bandwidth,
        flops=flops,
        max_batch_size=max_batch_size or EngineConfig.max_batch_size,
        max_depth=max_depth,
        acceptance=acceptance,
        context=context,
    )
    return replace(
        result, simulated=True, largest_batch_in_memory=fitting, largest_plain_batch_in_memory=plain
    ), costs
