"""`specrl profile --hardware`: when speculation would pay on simulated hardware."""

from dataclasses import replace

from specrl.engine.costs.assumptions import assumed, assuming
from specrl.engine.costs.hardware import Roofline, read_hardware
from specrl.engine.costs.model import Costs
from specrl.engine.errors import InputError
from specrl.envs.simulator.recordings import acceptance_assumption, bundled_recordings, check_acceptance
from specrl.reports.profile import Profile, analyse

DEFAULT_CONTEXT, LONGEST_CONTEXT = 1000, 10**8


def forecast(
    hardware: str, *, acceptance: float | None, context: int | None, max_batch_size: int, max_depth: int
) -> tuple[Profile, Costs]:
    context = DEFAULT_CONTEXT if context is None else context
    if not 1 <= context <= LONGEST_CONTEXT:
        raise InputError(f"--context must be from 1 to {LONGEST_CONTEXT:,} tokens, not {context}.")
    if acceptance is not None:
        check_acceptance(acceptance)
    machine = read_hardware(hardware)
    costs = machine.costs(context)
    if acceptance is not None and costs.draft is None:
        raise InputError(
            f"--acceptance is a draft model's, and {hardware} has none. Leave it out, or profile with one."
        )

    if isinstance(machine, Roofline):
        target, draft = (model.name for model in machine.models)
        bandwidth, flops, fitting = machine.bandwidth, machine.flops, machine.sequences_that_fit(context)
        # A guess at the cache is too weak a reason to withhold figures: those are shown, and marked.
        if not machine.target.is_guessed:
            max_batch_size = min(max_batch_size, fitting)
    else:
        target, draft = (str(machine.about.get(role)) for role in ("target", "draft"))
        bandwidth, flops, fitting = None, 0.0, None
    about = {"engine": "none", "target": target, "draft": draft, "hardware": f"{hardware} (simulated)"}
    about = assuming(about, "costs", *machine.assumptions(context))
    load = f"Every sequence has {context:,} tokens of context and the same depth. Prefill is left out."
    about = assuming(about, "load", load)
    if acceptance is None:
        bundled = bundled_recordings()
        recordings, about = bundled.recordings, assuming(about, "texts", *assumed(bundled.about, "texts"))
        about = assuming(about, "acceptance", "Drafts are accepted as they were there (see --acceptance).")
    else:
        recordings, about = [], assuming(about, "acceptance", acceptance_assumption(acceptance))
    result = analyse(
        costs,
        recordings,
        about=about,
        bandwidth=bandwidth,
        flops=flops,
        max_batch_size=max_batch_size,
        max_depth=max_depth,
        acceptance=acceptance,
        context=context,
    )
    return replace(result, simulated=True, largest_batch_in_memory=fitting), costs
