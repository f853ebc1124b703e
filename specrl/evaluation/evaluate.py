"""`specrl.evaluate`, which is `specrl eval` as a function."""

import logging
import os
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from specrl.agents.checkpoint import RunFolder
from specrl.agents.preparation import measure_for_tuning, tuning_task
from specrl.agents.tuning import Tuner
from specrl.api import agent_for, agent_limits, check_fit, config_for, read_controller, with_whole_paths
from specrl.engine.config import BATCH_LIMIT, SUFFIX, EngineConfig
from specrl.engine.core.observation import Priors
from specrl.engine.core.plan import Controller
from specrl.engine.costs.assumptions import assumed, assuming
from specrl.engine.costs.curve import DEPTH_LIMIT
from specrl.engine.errors import InputError, refuse_first
from specrl.engine.files import write_atomically
from specrl.engine.interface import Engine, LiveEngine
from specrl.engine.policy.agent import Agent
from specrl.engine.policy.file import Policy
from specrl.engine.policy.names import RuleSpec, is_rule, parse_rule
from specrl.engine.recording.recordings import Recording, RecordingSet
from specrl.engine.requests import Request, SamplingParams
from specrl.envs.simulator.engine import Simulator
from specrl.envs.simulator.episode import SimulatedEpisode
from specrl.envs.simulator.machine import Machine, replay_request
from specrl.envs.simulator.recordings import BUNDLED, bundled_recordings, is_redrawn
from specrl.envs.workload.capacity import ATTAINMENT
from specrl.envs.workload.requests import Targets, split_held_out
from specrl.envs.workload.scenario import Scenario
from specrl.evaluation.comparison import Comparison, compare, compare_capacities
from specrl.evaluation.verdict import Evaluation
from specrl.inputs.prompts import Prompt
from specrl.inputs.requests import prompts_or_bundled, usable_requests
from specrl.reports.evaluation import evaluation_page
from specrl.scenarios import Place, read_lengths, scenario_for, sheets_for
from specrl.simulating import refuse_simulator_flags, require_simulable, simulation_of, split_engine

logger = logging.getLogger(__name__)

MEASURING_SECONDS = 60.0  # for tuning, when no run has recordings of this pair
MAX_PROMPTS = 2000
EARLIER_ANSWERS = 50  # that fill the suffix drafter's cache before scoring
Entry = Policy | Agent | RuleSpec  # a controller, or a rule that may still need tuning


class _Setup(NamedTuple):
    """What controllers are scored on, and what rules are tuned on."""

    engine: Engine
    about: dict[str, Any]
    scenario: Scenario
    scored: list[Request]
    machine: Machine  # the simulator's model of `engine`
    tuning: Sequence[Recording]


def evaluate(controllers: Sequence[Any], **options: Any) -> dict[str, Any]:
    """What `specrl eval --json` prints. The keywords are its flags: see `run_evaluation`."""
    return run_evaluation(controllers, **options).to_json()


def run_evaluation(
    controllers: Sequence[Any],
    *,
    concurrency: Sequence[int] = (),
    arrivals: Place | None = None,
    rate: Sequence[float] = (),
    lengths: str | Sequence[int] | None = None,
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
    """Compares the first controller with the others. `settings` are the engine flags."""
    params = params or SamplingParams()
    if prompt_field and not prompts:
        raise InputError("--prompt-field names a field of --prompts. Give that file, or leave it out.")
    given = _by_name(controllers)
    simulated_engine, settings = split_engine(settings, hardware)
    read = {
        name: each if _names_rule(each) else read_controller(each, DEPTH_LIMIT)
        for name, each in given.items()
    }
    policies = {name: each for name, each in read.items() if isinstance(each, Policy)}
    folder = Path(recordings) if recordings else _folder_with_recordings([given[name] for name in policies])
    recorded = RecordingSet.load(folder) if folder else bundled_recordings() if simulate else None
    config = _engine_config(settings, read, policies, recorded, concurrency if simulate else ())
    entries = {name: policies.get(name) or _rule_or_agent(each, config) for name, each in read.items()}

    arrivals = arrivals or ("poisson" if capacity else None)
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
        lengths=read_lengths(lengths),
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
    if not simulate:
        flags = {"hardware": hardware, "acceptance": acceptance, "ragged_charge": ragged_charge}
        refuse_simulator_flags(flags | {"hide_lengths": hide_lengths or None})
    _check(scenario, given, simulate=simulate, capacity=capacity, attainment=attainment)
    attainment = (attainment or ATTAINMENT) if capacity else None

    if simulate:
        assert recorded is not None
        if prompts:
            raise InputError("--simulate replays recordings, not --prompts. Leave one of them out.")
        require_simulable(recorded, with_whole_paths(settings), params)
        change = partial(
            simulation_of,
            hardware=hardware,
            acceptance=acceptance,
            cache_tokens=config.kv_cache_tokens,
            engine=simulated_engine,
            context=scenario.mean_context,
        )
        is_capped = settings.get("max_batch_size") or any(map(agent_limits, read.values()))
        setup = _simulated_setup(recorded, folder, config, scenario, change, ragged_charge, bool(is_capped))
    else:
        split = _split_prompts(Path(prompts) if prompts else None, prompt_field, prompt_sheet)
        setup = _live_setup(recorded, config, scenario, entries, *split, params, on_status)
    if scenario.objective == "goodput" and not scenario.has_targets(setup.scored):
        flag = "--capacity" if capacity else "--objective goodput"
        raise InputError(f"{flag} needs latency targets. Give --slo-tpot or --slo-ttft.")

    ready = _ready_to_run(entries, setup, attainment, on_status, recalibrate=acceptance is not None)
    comparisons = _compare(ready, setup, attainment, lambda run: on_status(f"Scoring {run}"))
    result = Evaluation(comparisons, ready, setup.about, scenario.objective)
    if html:
        write_atomically(Path(html), evaluation_page([result]))
    return result


def _by_name(controllers: Sequence[Any]) -> dict[str, Any]:
    """Names each controller: a rule or a file as it was given, a function by name, a model by class."""
    named: dict[str, Any] = {}
    for controller in controllers:
        if isinstance(controller, str | os.PathLike):
            named[str(controller)] = str(controller)
        else:
            name = str(getattr(controller, "__name__", type(controller).__name__))
            named[f"{name} {len(named) + 1}" if name in named or is_rule(name) else name] = controller
    return named


def _names_rule(controller: Any) -> bool:
    return isinstance(controller, str) and is_rule(controller)


def _engine_config(
    settings: Mapping[str, Any],
    given: Mapping[str, Any],
    policies: Mapping[str, Policy],
    recorded: RecordingSet | None,
    simulated_concurrency: Sequence[int],
) -> EngineConfig:
    """The flags, with defaults from the user's models, and from the first policy or else the recordings."""
    for controller in given.values():
        settings = {**agent_limits(controller), **settings}
    if simulated_concurrency:
        settings = {"max_batch_size": max(EngineConfig.max_batch_size, *simulated_concurrency), **settings}
    trained_on = next((policy.about for policy in policies.values()), recorded.about if recorded else None)
    return config_for(settings, trained_on)


def _rule_or_agent(controller: Any, config: EngineConfig) -> Entry:
    if isinstance(controller, str):
        return parse_rule(controller, config.max_depth)
    return agent_for(controller, config.max_batch_size, config.max_depth)


def _needs_tuning(entries: Mapping[str, Entry]) -> bool:
    return any(isinstance(entry, RuleSpec) and entry.complete() is None for entry in entries.values())


def _check(
    scenario: Scenario,
    given: Mapping[str, Any],
    *,
    simulate: bool,
    capacity: bool,
    attainment: float | None,
) -> None:
    faults = {
        "Name at least one --controller: a policy file, a rule or MODULE:FUNCTION.": not given,
        "Every round in the simulator gives the same result. Leave out --rounds.": (
            simulate and scenario.rounds > Scenario.rounds
        ),
        "The oracle exists only in the simulator. Add --simulate.": "oracle" in given and not simulate,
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
    refuse_first(faults)
    scenario.check(needs_rate=not capacity)


def _simulated_setup(
    recorded: RecordingSet,
    folder: Path | None,
    config: EngineConfig,
    scenario: Scenario,
    change: Callable[[RecordingSet], RecordingSet],
    ragged_charge: float | None,
    is_capped: bool,
) -> _Setup:
    """Builds the simulator, and holds out the recordings to score. `is_capped` if the user set the batch."""
    tuning, held_out = _split_recordings(recorded, RunFolder(folder or BUNDLED))
    # Changed as one set, so that the calibration fitted to one part holds for the other.
    recorded = change(replace(recorded, recordings=tuning + held_out))
    scored = scenario.at_lengths([replay_request(each) for each in recorded.recordings[len(tuning) :]])
    recorded = replace(recorded, recordings=recorded.recordings[: len(tuning)])
    if recorded.about.get("deployment") and scenario.is_open and not is_capped:
        scenario = replace(scenario, max_batch_size=BATCH_LIMIT)  # the cache then decides
    machine = Machine.of(
        recorded, scenario.max_batch_size, config.max_depth, config.kv_cache_tokens, ragged_charge
    )
    about = recorded.about
    if scenario.is_open:
        cap = f"A batch has at most {scenario.max_batch_size:,} sequences (see --max-batch-size)."
        about = assuming(about, "load", *assumed(about, "load"), cap)
    return _Setup(Simulator(machine), about, scenario, scored, machine, recorded.recordings)


def _live_setup(
    recorded: RecordingSet | None,
    config: EngineConfig,
    scenario: Scenario,
    entries: Mapping[str, Entry],
    scored_prompts: Sequence[Prompt],
    tuning_prompts: Sequence[Prompt],
    params: SamplingParams,
    on_status: Callable[[str], None],
) -> _Setup:
    """Loads the models, and measures what the recordings do not already give."""
    from specrl.engine.load import open_engine

    on_status("Loading the models")
    slots = len(entries) * max(scenario.concurrency, default=config.max_batch_size)
    engine, needs_tuning = open_engine(config, slots=slots), _needs_tuning(entries)
    about, seeded = engine.describe(), replace(params, seed=params.seed or 0)
    for entry in entries.values():
        if isinstance(entry, Policy):
            check_fit(entry, engine)
    scored = scenario.at_lengths(usable_requests(scored_prompts, engine, seeded))
    scenario = scenario.within(engine.max_model_len)
    on_status("Measuring the engine")
    tuning = usable_requests(tuning_prompts, engine, seeded) if needs_tuning else scored[:1]
    recorded = _live_measurements(engine, recorded, tuning, needs_tuning)
    if config.draft == SUFFIX and config.engine == "builtin":
        on_status("Giving suffix earlier answers")
        engine.record(usable_requests(tuning_prompts, engine, seeded)[:EARLIER_ANSWERS], MEASURING_SECONDS)
    machine = Machine.of(recorded, config.max_batch_size, config.max_depth)
    engine.adopt(machine.priors)
    return _Setup(engine, about, scenario, scored, machine, recorded.recordings)


def _ready_to_run(
    entries: Mapping[str, Entry],
    setup: _Setup,
    attainment: float | None,
    on_status: Callable[[str], None],
    *,
    recalibrate: bool,
) -> dict[str, Controller]:
    """Tunes the rules, and gives the others one cost profile; with `recalibrate`, the calibration too."""
    machine, scenario = setup.machine, setup.scenario
    texts = [replay_request(recording) for recording in setup.tuning]
    scored_rows = scenario.arrivals_for(setup.engine.simulated) if _needs_tuning(entries) else 0
    tuner = Tuner(tuning_task(machine, texts, setup.scored, scenario, scored_rows, attainment))
    ready: dict[str, Controller] = {}
    for name, entry in entries.items():
        if isinstance(entry, RuleSpec):
            on_status(f"Tuning in the simulator: {name}")
            ready[name] = tuner.tune(entry)
        else:
            calibration = (machine.priors if recalibrate else entry.priors or machine.priors).calibration
            ready[name] = replace(entry, priors=Priors(machine.priors.costs, calibration))
    return ready


def _compare(
    ready: Mapping[str, Controller], setup: _Setup, attainment: float | None, on_run: Callable[[str], None]
) -> list[Comparison]:
    """One comparison for each load; or with an `attainment`, one of capacities."""
    engine, scenario = setup.engine, setup.scenario
    if attainment:
        load = scenario.open_load(setup.scored, 1.0, scenario.arrivals_for(engine.simulated))
        episode = SimulatedEpisode(setup.machine) if engine.simulated else None
        return [compare_capacities(engine, ready, load, attainment, episode, on_run)]
    loads = scenario.loads(setup.scored, engine.simulated)
    return [compare(engine, ready, label, rounds, on_run=on_run) for label, rounds in loads.items()]


def _folder_with_recordings(policies: Sequence[str | Policy]) -> Path | None:
    """The first run folder, of the policies given as paths, that has recordings."""
    paths = (Path(policy) for policy in policies if isinstance(policy, str))
    folders = (path if path.is_dir() else path.parent for path in paths)
    return next((folder for folder in folders if RunFolder(folder).recordings.exists()), None)


def _split_recordings(recorded: RecordingSet, folder: RunFolder) -> tuple[list[Recording], list[Recording]]:
    """The recordings to tune on, and those to score."""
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
    """The prompts to score, and those to tune on: all of a file, and the bundled prompts."""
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
    """Reuses a run's recordings if the models are the same, and its profile if the hardware is too."""
    about = engine.describe()

    def same(*keys: str) -> bool:
        return recorded is not None and all(recorded.about.get(key) == about[key] for key in keys)

    if recorded is None or is_redrawn(recorded) or not same("target", "draft", "engine"):
        return measure_for_tuning(engine, tuning[:48], MEASURING_SECONDS if needs_tuning else 0.0)
    if same("hardware"):
        return recorded
    costs = engine.profile(MEASURING_SECONDS / 4)
    return replace(recorded, costs=costs, about=recorded.about | {"deployment": None})
