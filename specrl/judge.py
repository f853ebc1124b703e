"""`specrl.evaluate`, which is `specrl eval` as a function."""

import logging
import math
import os
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from specrl.agents.comparison import Evaluation
from specrl.agents.evaluation import measure_for_tuning, score_controllers, tune_rules, with_costs_of
from specrl.agents.loads import is_held_out
from specrl.agents.run_folder import RunFolder
from specrl.agents.scenario import PATTERNS, Scenario
from specrl.api import check_fit, config_for, read_controller, with_whole_paths
from specrl.engine.config import EngineConfig
from specrl.engine.control.plan import DEPTH_LIMIT, Controller
from specrl.engine.control.policy import Policy
from specrl.engine.control.rules import RuleSpec, is_rule, parse_rule
from specrl.engine.errors import InputError
from specrl.engine.files import write_atomically
from specrl.engine.interface import Engine, LiveEngine
from specrl.engine.recordings import RecordingSet
from specrl.engine.requests import Request, SamplingParams
from specrl.envs.hardware import on_hardware
from specrl.envs.rewards import check_objective
from specrl.envs.twin import Machine, Twin, replay_request
from specrl.envs.workloads import Targets
from specrl.inputs.arrivals import read_arrivals
from specrl.inputs.prompts import Prompt
from specrl.inputs.requests import prompts_or_bundled, usable_requests
from specrl.reports.evaluation import evaluation_page
from specrl.simulating import require_simulable

logger = logging.getLogger(__name__)

Place = str | os.PathLike[str]
MEASURING_SECONDS = 60.0  # for tuning, when no run has recordings of this pair
MAX_PROMPTS = 2000


def evaluate(controllers: Sequence[str], **options: Any) -> dict[str, Any]:
    """What `specrl eval --json` prints. The keywords are its flags: see `run_evaluation`."""
    return run_evaluation(controllers, **options).to_json()


def run_evaluation(
    controllers: Sequence[str],
    *,
    concurrency: Sequence[int] = (),
    arrivals: Place | None = None,
    rate: Sequence[float] = (),
    num_requests: int | None = None,
    time_scale: float = 1.0,
    input_scale: float = 1.0,
    output_scale: float = 1.0,
    rounds: int = 2,
    objective: str = "throughput",
    slo_ttft: Sequence[float] = (),
    slo_tpot: Sequence[float] = (),
    prompts: Place | None = None,
    prompt_field: str | None = None,
    params: SamplingParams | None = None,
    simulate: bool = False,
    recordings: Place | None = None,
    hardware: str | None = None,
    html: Place | None = None,
    on_status: Callable[[str], None] = lambda _: None,
    **settings: Any,
) -> Evaluation:
    """`settings` are the engine flags. The first controller is the one that the verdict is about."""
    check_objective(objective)
    params = params or SamplingParams()
    if prompt_field and not prompts:
        raise InputError("--prompt-field names a field of --prompts. Give that file, or leave it out.")
    names = list(dict.fromkeys(map(str, controllers)))
    policies = {
        name: p
        for name in names
        if not is_rule(name) and isinstance(p := read_controller(name, DEPTH_LIMIT), Policy)
    }
    folder = Path(recordings) if recordings else _folder_with_recordings(list(policies))
    recorded = RecordingSet.load(folder) if folder else None
    trained_on = next((policy.about for policy in policies.values()), recorded.about if recorded else None)
    if simulate and "max_batch_size" not in settings:
        settings["max_batch_size"] = max([EngineConfig.max_batch_size, *concurrency])
    config = config_for(settings, trained_on)
    specs = {name: parse_rule(name, config.max_depth) for name in names if is_rule(name)}
    scenario = Scenario(
        concurrency or sorted({1, min(4, config.max_batch_size)}),
        str(arrivals) if arrivals in PATTERNS else None,
        read_arrivals(Path(arrivals)) if arrivals and arrivals not in PATTERNS else (),
        *(rate, num_requests, time_scale, input_scale, output_scale, objective),
        Targets(tuple(slo_ttft), tuple(slo_tpot)),
        *(rounds, (params.seed or 0) % 2**63, config.max_batch_size),
    )
    _check(scenario, names, specs, has_concurrency=bool(concurrency), simulate=simulate, hardware=hardware)

    engine: Engine
    if simulate:
        if folder is None or recorded is None or prompts:
            raise InputError(
                "--simulate replays recordings, not --prompts. "
                "Give --recordings DIR, or a policy in its run folder."
            )
        require_simulable(recorded, with_whole_paths(settings), params)
        recorded, scored = _split_recordings(on_hardware(recorded, hardware), RunFolder(folder))
        machine = Machine.of(recorded, config.max_batch_size, config.max_depth)
        engine, about = Twin(machine), recorded.about
    else:
        scored_prompts, tuning_prompts = _split_prompts(Path(prompts) if prompts else None, prompt_field)
        from specrl.engine.load import open_engine

        on_status("Loading the models")
        engine = open_engine(config)
        about, seeded = engine.describe(), replace(params, seed=params.seed or 0)
        for policy in policies.values():
            check_fit(policy, engine)
        scored = usable_requests(scored_prompts, engine, seeded)
        scenario = replace(scenario, max_model_len=engine.max_model_len)
        on_status("Measuring the engine")
        needs_tuning = any(spec.complete() is None for spec in specs.values())
        tuning = usable_requests(tuning_prompts, engine, seeded) if needs_tuning else scored[:1]
        recorded = _live_measurements(engine, recorded, tuning, needs_tuning)
        machine = Machine.of(recorded, config.max_batch_size, config.max_depth)
    own_targets = any(min(r.slo_ttft, r.slo_tpot) < math.inf for r in scored)
    own_targets |= any(row.slo_ttft or row.slo_tpot for row in scenario.trace)
    if objective == "goodput" and not (slo_ttft or slo_tpot or own_targets):
        raise InputError("--objective goodput needs latency targets. Give --slo-tpot or --slo-ttft.")

    replays = [replay_request(recording) for recording in recorded.recordings]
    ready: dict[str, Controller] = {name: with_costs_of(policy, machine) for name, policy in policies.items()}
    ready |= tune_rules(specs, machine, replays, scored, scenario, on_status=on_status)
    result = score_controllers(
        engine, {name: ready[name] for name in names}, scored, scenario, about, on_status
    )
    if html:
        write_atomically(Path(html), evaluation_page([result]))
    return result


def _check(
    scenario: Scenario,
    names: Sequence[str],
    specs: Mapping[str, RuleSpec],
    *,
    has_concurrency: bool,
    simulate: bool,
    hardware: str | None,
) -> None:
    counts = (
        scenario.rounds,
        1 if scenario.num_requests is None else scenario.num_requests,
        *scenario.concurrency,
    )
    scales = (scenario.time_scale, scenario.input_scale, scenario.output_scale, *scenario.rates)
    faults = {
        "Name at least one --controller: a policy file or a rule.": not names,
        "Counts, scales and rates must be above 0.": not all(0 < x < math.inf for x in (*counts, *scales)),
        f"--concurrency goes past --max-batch-size {scenario.max_batch_size}. Raise that, or lower this.": (
            max(scenario.concurrency) > scenario.max_batch_size
        ),
        "--concurrency and --arrivals are two kinds of load. Choose one.": has_concurrency
        and scenario.is_open,
        f"--arrivals {scenario.pattern} needs --rate, in requests a second.": scenario.pattern
        and not scenario.rates,
        "--rate goes with --arrivals poisson, bursty or a trace file.": scenario.rates
        and not scenario.is_open,
        "--time-scale, --input-scale and --output-scale act on a trace. Give one in --arrivals.": (
            not scenario.trace and scales[:3] != (1, 1, 1)
        ),
        "--rate sets the pace of a trace, and so does --time-scale. Choose one.": (
            scenario.rates and scenario.time_scale != 1
        ),
        "The twin has no slow spells to take turns against. Leave out --rounds.": (
            simulate and scenario.rounds > Scenario.rounds
        ),
        "The oracle exists only in the twin. Add --simulate.": "oracle" in specs and not simulate,
        "--hardware changes the twin's costs. Add --simulate.": hardware and not simulate,
    }
    for message, applies in faults.items():
        if applies:
            raise InputError(message)


def _folder_with_recordings(policy_names: Sequence[str]) -> Path | None:
    folders = (path if path.is_dir() else path.parent for path in map(Path, policy_names))
    return next((folder for folder in folders if RunFolder(folder).recordings.exists()), None)


def _split_recordings(recorded: RecordingSet, folder: RunFolder) -> tuple[RecordingSet, list[Request]]:
    """Those to tune on, and those to score."""
    if folder.held_out.exists():
        tuning, scored = recorded.recordings, RecordingSet.load(folder.held_out).recordings
    else:
        tuning, scored = (
            [r for i, r in enumerate(recorded.recordings) if is_held_out(i) == held] for held in (0, 1)
        )
    if not scored:
        raise InputError(f"{folder.path} has only one recording, so none is left to score. Record more.")
    return replace(recorded, recordings=tuning), [replay_request(recording) for recording in scored]


def _split_prompts(path: Path | None, field: str | None) -> tuple[list[Prompt], list[Prompt]]:
    """Those to score, and those to tune on. A file is scored whole, and tuning uses the bundled prompts."""
    bundled = prompts_or_bundled(None, None)
    held_out, tuning = (
        [p for i, p in enumerate(bundled) if is_held_out(i) == held] for held in (True, False)
    )
    if path is None:
        return held_out, tuning
    scored = prompts_or_bundled(path, field)
    random.Random(0).shuffle(scored)  # files are often grouped by kind, and a run reaches only the first
    texts = {prompt.text for prompt in scored}
    return scored[:MAX_PROMPTS], [prompt for prompt in tuning if prompt.text not in texts] or tuning


def _live_measurements(
    engine: LiveEngine, recorded: RecordingSet | None, tuning: Sequence[Request], needs_tuning: bool
) -> RecordingSet:
    """A run's recordings hold for its pair on any machine; its profile only on its own."""
    about = engine.describe()

    def same(*keys: str) -> bool:
        return recorded is not None and all(recorded.about.get(key) == about[key] for key in keys)

    if recorded is None or not same("target", "draft", "engine"):
        return measure_for_tuning(engine, tuning[:48], MEASURING_SECONDS if needs_tuning else 0.0)
    return recorded if same("hardware") else replace(recorded, costs=engine.profile(MEASURING_SECONDS / 4))
