"""`specrl.evaluate`, which is `specrl eval` as a function."""

import logging
import os
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from specrl.agents.checkpoint import RunFolder
from specrl.agents.preparation import measure_for_tuning, tuning_task
from specrl.agents.tuning import Tuner
from specrl.api import agent_limits, check_fit, config_for, read_controller, with_whole_paths
from specrl.engine.config import SUFFIX, EngineConfig
from specrl.engine.core.observation import Priors
from specrl.engine.core.plan import DEPTH_LIMIT, Controller
from specrl.engine.errors import InputError
from specrl.engine.files import write_atomically
from specrl.engine.interface import Engine, LiveEngine
from specrl.engine.policy.agent import agent_for
from specrl.engine.policy.file import Policy
from specrl.engine.policy.rules import is_rule, parse_rule
from specrl.engine.recording.recordings import Recording, RecordingSet
from specrl.engine.requests import Request, SamplingParams
from specrl.envs.simulator.engine import Machine, Simulator, replay_request
from specrl.envs.simulator.episode import simulated_episode
from specrl.envs.simulator.recordings import BUNDLED, bundled_recordings, is_redrawn
from specrl.envs.workload.capacity import ATTAINMENT
from specrl.envs.workload.requests import Targets, split_held_out
from specrl.envs.workload.scenario import Scenario
from specrl.evaluation.comparison import compare, compare_capacities
from specrl.evaluation.verdict import Evaluation
from specrl.inputs.prompts import Prompt
from specrl.inputs.requests import prompts_or_bundled, usable_requests
from specrl.reports.evaluation import evaluation_page
from specrl.scenarios import Place, scenario_for, sheets_for
from specrl.simulating import require_simulable, simulation_of

logger = logging.getLogger(__name__)

MEASURING_SECONDS = 60.0  # for tuning, when no run has recordings of this pair
MAX_PROMPTS = 2000
EARLIER_ANSWERS = 50


def evaluate(controllers: Sequence[Any], **options: Any) -> dict[str, Any]:
    """What `specrl eval --json` prints. The keywords are its flags: see `run_evaluation`."""
    return run_evaluation(controllers, **options).to_json()


def run_evaluation(
    controllers: Sequence[Any],
    *,
    concurrency: Sequence[int] = (),
    arrivals: Place | None = None,
    rate: Sequence[float] = (),
    num_requests: int | None = None,
    time_scale: float = 1.0,
    input_scale: float = 1.0,
    output_scale: float = 1.0,
    rounds: int = 2,
    capacity: bool = False,
    attainment: float | None = None,
    objective: str | None = None,
    slo_ttft: Sequence[float] = (),
    slo_tpot: Sequence[float] = (),
    prompts: Place | None = None,
    prompt_field: str | None = None,
    sheet: str | Sequence[str] | None = None,
    time_column: str | None = None,
    input_column: str | None = None,
    output_column: str | None = None,
    time_unit: str | None = None,
    params: SamplingParams | None = None,
    simulate: bool = False,
    recordings: Place | None = None,
    hardware: str | None = None,
    acceptance: float | None = None,
    hide_lengths: bool = False,
    ragged_charge: float | None = None,
    html: Place | None = None,
    on_status: Callable[[str], None] = lambda _: None,
    **settings: Any,
) -> Evaluation:
    """`settings` are the engine flags. The first controller is the one on trial."""
    params = params or SamplingParams()
    if prompt_field and not prompts:
        raise InputError("--prompt-field names a field of --prompts. Give that file, or leave it out.")
    given = _by_name(controllers)
    policies = {
        name: p
        for name, c in given.items()
        if isinstance(
            p := read_controller(c, DEPTH_LIMIT) if isinstance(c, str) and not is_rule(c) else c, Policy
        )
    }
    for controller in given.values():
        settings = agent_limits(controller) | settings
    folder = (
        Path(recordings)
        if recordings
        else _folder_with_recordings([n for n in policies if isinstance(given[n], str)])
    )
    recorded = RecordingSet.load(folder) if folder else bundled_recordings() if simulate else None
    trained_on = next((policy.about for policy in policies.values()), recorded.about if recorded else None)
    if simulate and "max_batch_size" not in settings:
        settings["max_batch_size"] = max([EngineConfig.max_batch_size, *concurrency])
    config = config_for(settings, trained_on)
    specs = {
        name: parse_rule(c, config.max_depth)
        for name, c in given.items()
        if isinstance(c, str) and is_rule(c)
    }
    ready: dict[str, Controller] = {
        name: agent_for(controller, config.max_batch_size, config.max_depth)
        for name, controller in given.items()
        if name not in policies and name not in specs
    }
    arrivals = arrivals or ("poisson" if capacity else None)
    needs_tuning = any(spec.complete() is None for spec in specs.values())
    prompt_sheet, trace_sheet = sheets_for(sheet, prompts, arrivals)
    scenario = scenario_for(
        arrivals,
        sheet=trace_sheet,
        time_column=time_column,
        input_column=input_column,
        output_column=output_column,
        time_unit=time_unit,
        concurrency=concurrency or (() if arrivals else sorted({1, min(4, config.max_batch_size)})),
        rates=rate,
        num_requests=num_requests,
        time_scale=time_scale,
        input_scale=input_scale,
        output_scale=output_scale,
        hide_lengths=hide_lengths,
        objective=objective or ("goodput" if capacity else "throughput"),
        targets=Targets(tuple(slo_ttft), tuple(slo_tpot)),
        rounds=rounds,
        seed=(params.seed or 0) % 2**63,
        max_batch_size=config.max_batch_size,
    )
    twin_flags = {
        "hardware": hardware,
        "acceptance": acceptance is not None,
        "hide-lengths": hide_lengths,
        "ragged-charge": ragged_charge is not None,
    }
    _check(scenario, given, twin_flags, simulate=simulate, capacity=capacity, attainment=attainment)
    scenario.check(needs_rate=not capacity)
    attainment = (attainment or ATTAINMENT) if capacity else None

    engine: Engine
    if simulate:
        assert recorded is not None
        if prompts:
            raise InputError("--simulate replays recordings, not --prompts. Leave one of them out.")
        require_simulable(recorded, with_whole_paths(settings), params)
        tuned_on, held_out = _split_recordings(recorded, RunFolder(folder or BUNDLED))
        # Changed as one set, so that the calibration fitted to one part holds for the other.
        recorded = simulation_of(
            replace(recorded, recordings=tuned_on + held_out), hardware, acceptance, config.kv_cache_tokens
        )
        scored = [replay_request(recording) for recording in recorded.recordings[len(tuned_on) :]]
        recorded = replace(recorded, recordings=recorded.recordings[: len(tuned_on)])
        machine = Machine.of(
            recorded, config.max_batch_size, config.max_depth, config.kv_cache_tokens, ragged_charge
        )
        engine, about = Simulator(machine), recorded.about
    else:
        scored_prompts, tuning_prompts = _split_prompts(
            Path(prompts) if prompts else None, prompt_field, prompt_sheet
        )
        from specrl.engine.load import open_engine

        on_status("Loading the models")
        engine = open_engine(
            config, slots=len(given) * max(scenario.concurrency, default=config.max_batch_size)
        )
        about, seeded = engine.describe(), replace(params, seed=params.seed or 0)
        for policy in policies.values():
            check_fit(policy, engine)
        scored = usable_requests(scored_prompts, engine, seeded)
        scenario = scenario.within(engine.max_model_len)
        on_status("Measuring the engine")
        tuning = usable_requests(tuning_prompts, engine, seeded) if needs_tuning else scored[:1]
        recorded = _live_measurements(engine, recorded, tuning, needs_tuning)
        if config.draft == SUFFIX and config.engine == "builtin":
            on_status("Giving suffix earlier answers")
            engine.record(
                usable_requests(tuning_prompts, engine, seeded)[:EARLIER_ANSWERS], MEASURING_SECONDS
            )
        machine = Machine.of(recorded, config.max_batch_size, config.max_depth)
        engine.adopt(machine.priors)
    if scenario.objective == "goodput" and not scenario.has_targets(scored):
        flag = "--capacity" if capacity else "--objective goodput"
        raise InputError(f"{flag} needs latency targets. Give --slo-tpot or --slo-ttft.")

    # Every controller knows the same profile. A policy keeps its own calibration, unless hits were redrawn.
    for name, policy in policies.items():
        calibration = (policy if acceptance is None else machine).priors.calibration
        ready[name] = replace(policy, priors=Priors(machine.priors.costs, calibration))
    count, texts = scenario.arrivals_for(simulate), [replay_request(r) for r in recorded.recordings]
    scored_rows = count if needs_tuning else 0
    tuner = Tuner(tuning_task(machine, texts, scored, scenario, scored_rows, attainment))
    for name, spec in specs.items():
        on_status(f"Tuning in the twin: {name}")
        ready[name] = tuner.tune(spec)
    ready = {name: ready[name] for name in given}

    def on_run(run: str) -> None:
        on_status(f"Scoring {run}")

    if attainment:
        load, scout = scenario.open_load(scored, 1.0, count), simulated_episode(machine) if simulate else None
        comparisons = [compare_capacities(engine, ready, load, attainment, scout, on_run)]
    else:
        loads = scenario.loads(scored, simulate)
        comparisons = [compare(engine, ready, label, parts, on_run=on_run) for label, parts in loads.items()]
    result = Evaluation(comparisons, ready, about, scenario.objective)
    if html:
        write_atomically(Path(html), evaluation_page([result]))
    return result


def _by_name(controllers: Sequence[Any]) -> dict[str, Any]:
    """A rule or a file goes by what was written, a function by its name, and a model by its class."""
    named: dict[str, Any] = {}
    for controller in controllers:
        if isinstance(controller, str | os.PathLike):
            named[str(controller)] = str(controller)
        else:
            name = str(getattr(controller, "__name__", type(controller).__name__))
            named[f"{name} {len(named) + 1}" if name in named or is_rule(name) else name] = controller
    return named


def _check(
    scenario: Scenario,
    given: Mapping[str, Any],
    twin_flags: Mapping[str, object],
    *,
    simulate: bool,
    capacity: bool,
    attainment: float | None,
) -> None:
    faults = {
        "Name at least one --controller: a policy file or a rule.": not given,
        "The twin has no slow spells to take turns against. Leave out --rounds.": (
            simulate and scenario.rounds > Scenario.rounds
        ),
        "The oracle exists only in the twin. Add --simulate.": "oracle" in given and not simulate,
        **{
            f"--{flag} changes the twin. Add --simulate.": value and not simulate
            for flag, value in twin_flags.items()
        },
        "--attainment goes with --capacity.": attainment is not None and not capacity,
        "--attainment is a share of requests, above 0 and at most 1.": attainment is not None
        and not 0 < attainment <= 1,
        "--capacity finds a rate for goodput. "
        "Leave out --rate, --time-scale, --concurrency, --rounds and --objective.": (
            capacity
            and (
                scenario.rates
                or scenario.concurrency
                or (scenario.time_scale, scenario.rounds, scenario.objective)
                != (1, Scenario.rounds, "goodput")
            )
        ),
        "This trace's requests all come at once, so it has no rate to scale. Give another.": (
            capacity and scenario.trace and not scenario.trace[scenario.arrivals_for(simulate) - 1].time
        ),
    }
    for message, applies in faults.items():
        if applies:
            raise InputError(message)


def _folder_with_recordings(policy_names: Sequence[str]) -> Path | None:
    folders = (path if path.is_dir() else path.parent for path in map(Path, policy_names))
    return next((folder for folder in folders if RunFolder(folder).recordings.exists()), None)


def _split_recordings(recorded: RecordingSet, folder: RunFolder) -> tuple[list[Recording], list[Recording]]:
    """Those to tune on, and those to score."""
    if folder.held_out.exists():
        tuning, scored = recorded.recordings, RecordingSet.load(folder.held_out).recordings
    else:
        tuning, scored = split_held_out(recorded.recordings)
    if not scored:
        raise InputError(f"{folder.path} has only one recording, so none is left to score. Record more.")
    return tuning, scored


def _split_prompts(
    path: Path | None, field: str | None, sheet: str | None
) -> tuple[list[Prompt], list[Prompt]]:
    """Those to score, and those to tune on. A file is scored whole, and tuning uses the bundled prompts."""
    tuning, held_out = split_held_out(prompts_or_bundled(None, None))
    if path is None:
        return held_out, tuning
    scored = prompts_or_bundled(path, field, sheet)
    random.Random(0).shuffle(scored)  # files are often grouped by kind, and a run reaches only the first
    texts = {prompt.text for prompt in scored}
    if not (tuning := [prompt for prompt in tuning if prompt.text not in texts]):
        logger.info(
            "%s holds the bundled prompts, so a fifth of it is scored and the rest is for tuning.", path
        )
        tuning, scored = split_held_out(scored)
    return scored[:MAX_PROMPTS], tuning


def _live_measurements(
    engine: LiveEngine, recorded: RecordingSet | None, tuning: Sequence[Request], needs_tuning: bool
) -> RecordingSet:
    """A run's recordings hold for its pair on any machine; its profile only on its own."""
    about = engine.describe()

    def same(*keys: str) -> bool:
        return recorded is not None and all(recorded.about.get(key) == about[key] for key in keys)

    if recorded is None or is_redrawn(recorded) or not same("target", "draft", "engine"):
        return measure_for_tuning(engine, tuning[:48], MEASURING_SECONDS if needs_tuning else 0.0)
    return recorded if same("hardware") else replace(recorded, costs=engine.profile(MEASURING_SECONDS / 4))
