"""`specrl train`."""

import logging
import random
import shlex
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from specrl.api import config_for, policy_file, with_whole_paths
from specrl.cli.file_flags import Sheets, column_flags
from specrl.cli.options import (
    Acceptance,
    Hardware,
    HideLengths,
    InputScale,
    Objective,
    OutputScale,
    PromptField,
    PromptFile,
    RaggedCharge,
    Recordings,
    SloTpot,
    SloTtft,
    engine_flags,
    numbers,
    sampling_flags,
    with_flags,
)
from specrl.cli.progress import show_progress
from specrl.engine.errors import InputError, refuse_first
from specrl.engine.files import write_atomically
from specrl.engine.functions import import_function
from specrl.engine.policy.agent import Agent
from specrl.engine.policy.file import Policy
from specrl.engine.recording.recordings import RecordingSet
from specrl.engine.requests import SamplingParams
from specrl.inputs.requests import prompts_or_bundled, usable_requests

if TYPE_CHECKING:
    from specrl.agents.checkpoint import Checkpoint, RunFolder
    from specrl.export.trained import Result

logger = logging.getLogger(__name__)

DEFAULT_MINUTES, ATTACHED_MINUTES = 5.0, 60.0
MAX_PROMPTS = 5000  # more than a run records; tokenising the rest would only spend the budget
_DEFAULTS: dict[str, Any] = asdict(SamplingParams()) | {"stop": []}


@with_flags(settings=engine_flags, params=sampling_flags, columns=column_flags)
def train(
    settings: dict[str, Any],
    params: SamplingParams,
    columns: dict[str, Any],
    out: Annotated[Path | None, typer.Option(help="The run folder. Default: a new one under runs/.")] = None,
    minutes: Annotated[
        float | None,
        typer.Option(help="The time budget, after loading. Default: 5, or 60 with --attach."),
    ] = None,
    objective: Objective = None,
    reward: Annotated[
        str | None,
        typer.Option(metavar="MODULE:FUNCTION", help="Train for this function of a step's info instead."),
    ] = None,
    slo_ttft: SloTtft = None,
    slo_tpot: SloTpot = None,
    arrivals: Annotated[
        Path | None, typer.Option(help="A trace: train on its lengths and bursts, at rates around capacity.")
    ] = None,
    rate: Annotated[
        float | None, typer.Option(help="With --reward: requests a second, in place of the trace's own.")
    ] = None,
    input_scale: InputScale = 1.0,
    output_scale: OutputScale = 1.0,
    prompt_file: PromptFile = None,
    prompt_field: PromptField = None,
    sheet: Sheets = None,
    recordings: Recordings = None,
    start: Annotated[
        Path | None, typer.Option("--from", help="Adapt this policy to the pair or machine.")
    ] = None,
    live_only: Annotated[bool, typer.Option("--live-only", help="Skip recording and the simulator.")] = False,
    simulate: Annotated[
        bool, typer.Option("--simulate", help="Load no model: train only in the simulator, on recordings.")
    ] = False,
    attach: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Load no model: learn on the servers that use this control folder."),
    ] = None,
    hardware: Hardware = None,
    acceptance: Acceptance = None,
    hide_lengths: HideLengths = False,
    ragged_charge: RaggedCharge = None,
    decisions: Annotated[
        int | None, typer.Option(min=1, help="Pre-train for this many decisions, however long it takes.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with the run in --out, or the latest.")
    ] = False,
) -> None:
    """Train a policy against the running engine.

    Example: specrl train --minutes 10 --out runs/first
    """
    from specrl.agents.checkpoint import Checkpoint, RunFolder

    paths = {"prompts": prompt_file, "recordings": recordings, "from": start, "arrivals": arrivals}
    paths["attach"] = attach
    flags = {
        "objective": objective,
        "reward": reward,
        "slo_ttft": list(numbers(slo_ttft, "--slo-ttft")),
        "slo_tpot": list(numbers(slo_tpot, "--slo-tpot")),
        "prompt_field": prompt_field,
        "sheet": sheet,
        **columns,
        "live_only": live_only,
        "simulate": simulate,
        "hardware": hardware,
        "hide_lengths": hide_lengths,
        **{name: path and str(path.resolve()) for name, path in paths.items()},
    }
    may_be_zero = {"acceptance": acceptance, "ragged_charge": ragged_charge, "rate": rate}
    options = {
        "flags": {name: value for name, value in flags.items() if value}
        | {name: x for name, x in (("input_scale", input_scale), ("output_scale", output_scale)) if x != 1}
        | {name: x for name, x in may_be_zero.items() if x is not None},
        "engine": with_whole_paths(settings),
        "sampling": {
            k: v for k, v in (asdict(params) | {"stop": list(params.stop)}).items() if v != _DEFAULTS[k]
        },
    }
    folder = RunFolder.to_resume(out) if resume else RunFolder.unused(out)
    with folder.locked():
        if resume:
            state = folder.load_checkpoint()
            # Some stored runs hold relative model paths.
            state.options["engine"] = with_whole_paths(state.options["engine"])
            _require_same_options(options, state.options, folder.path)
        else:
            state = Checkpoint(options | {"minutes": ATTACHED_MINUTES if attach else DEFAULT_MINUTES})
            state.options["seed"] = random.randrange(2**31) if params.seed is None else params.seed % 2**63
        for name, amount in (("minutes", minutes), ("decisions", decisions)):
            if amount is not None:
                state.set_budget(name, amount)
        if not 0 < state.options["minutes"] < 1e6:
            raise InputError(f"--minutes must be a number above 0, not {state.options['minutes']}.")
        try:
            if "attach" in state.options["flags"]:
                from specrl.cli.attach import train_attached

                return train_attached(folder, state)
            result = _run(folder, state)
        except KeyboardInterrupt:
            if folder.checkpoint.exists():
                logger.info(
                    "Stopped. Go on with: specrl train --resume --out %s", shlex.quote(str(folder.path))
                )
            raise typer.Exit(130) from None
        _report(result, folder)


def _require_same_options(given: dict[str, Any], stored: dict[str, Any], path: Path) -> None:
    from specrl.simulating import flag_of

    for group, values in given.items():
        for name, value in values.items():
            if stored[group].get(name) != value:
                raise InputError(
                    f"The run in {path} was started with another {flag_of(name)}. "
                    "Leave it out, or start a new run."
                )


def _given_recordings(folder: "RunFolder", state: "Checkpoint", context: int | None) -> RecordingSet | None:
    """The recordings that the flags name, or None for a run that makes its own."""
    from specrl.envs.simulator.recordings import bundled_recordings, is_redrawn
    from specrl.simulating import require_simulable, simulation_of, split_engine

    options, flags = state.options, state.options["flags"]
    if not flags.keys() & {"recordings", "simulate"}:
        return None
    if "record" in state.finished_stages and folder.recordings.exists():
        return RecordingSet.load(folder.recordings)  # its own copy, which the flags have already changed
    given = RecordingSet.load(Path(flags["recordings"])) if "recordings" in flags else bundled_recordings()
    if "simulate" not in flags:
        if is_redrawn(given):
            raise InputError(
                "These recordings were redrawn by --acceptance, and hold for no real pair. "
                "Add --simulate, or leave out --recordings."
            )
        return given
    if flags.keys() & {"prompts", "prompt_field"}:
        raise InputError("--simulate replays recordings. Leave out --prompts and --prompt-field.")
    engine, settings = split_engine(options["engine"], flags.get("hardware"))
    require_simulable(given, settings, SamplingParams(**options["sampling"]))
    cache_tokens = options["engine"].get("kv_cache_tokens")
    return simulation_of(given, flags.get("hardware"), flags.get("acceptance"), cache_tokens, engine, context)


def _run(folder: "RunFolder", state: "Checkpoint") -> "Result":
    from specrl.agents.run import Recipe, TrainingRun
    from specrl.agents.train import Training
    from specrl.envs.reward import UserReward
    from specrl.envs.workload.requests import Targets
    from specrl.evaluation.final_check import LIVE_CONTROLLERS
    from specrl.export.trained import check_and_export
    from specrl.scenarios import COLUMN_FLAGS, scenario_for, sheets_for
    from specrl.simulating import refuse_simulator_flags, split_engine

    options, flags = state.options, state.options["flags"]
    if "simulate" not in flags:
        refuse_simulator_flags(flags)
    if "live_only" in flags and (flags.keys() & {"recordings", "simulate"} or "decisions" in options):
        raise InputError(
            "--live-only skips the simulator. Leave out --recordings, --simulate and --decisions."
        )
    start = Policy.load(policy_file(Path(flags["from"]))) if "from" in flags else None
    refuse_first(
        {
            "--from takes a policy of `specrl train`, and this is an agent of your own. "
            "Train it on in its own library, or leave --from out.": start
            and isinstance(start.controller, Agent),
            "--reward takes the place of --objective. Leave one out.": flags.keys()
            >= {"reward", "objective"},
            "--rate goes with --reward and --arrivals. For goodput, training finds the rates by itself.": (
                "rate" in flags and not flags.keys() >= {"reward", "arrivals"}
            ),
            "With --reward, latency targets need a load to act on. Give a trace in --arrivals.": (
                "reward" in flags and "arrivals" not in flags and flags.keys() & {"slo_ttft", "slo_tpot"}
            ),
        }
    )
    reward = (
        UserReward(flags["reward"], import_function(flags["reward"], "--reward"))
        if "reward" in flags
        else None
    )
    objective = flags.get("objective") or (
        "goodput" if "arrivals" in flags else start.objective if start else "throughput"
    )
    prompt_sheet, trace_sheet = sheets_for(flags.get("sheet"), flags.get("prompts"), flags.get("arrivals"))
    scenario = scenario_for(
        flags.get("arrivals"),
        **{name: flags[name] for name in ("input_scale", "output_scale", "hide_lengths") if name in flags},
        **{name: flags.get(name) for name in COLUMN_FLAGS},
        sheet=trace_sheet,
        objective=objective,
        targets=Targets(tuple(flags.get("slo_ttft", ())), tuple(flags.get("slo_tpot", ()))),
        seed=options["seed"],
        rates=[flags["rate"]] if "rate" in flags else [],
    )
    if reward:  # no targets are made up for it, since the policy will be served without them
        scenario = replace(scenario, objective="goodput" if scenario.has_targets([]) else "throughput")
    given = _given_recordings(folder, state, scenario.mean_context)
    settings = split_engine(options["engine"], flags.get("hardware"))[1]
    config = config_for(settings, given.about if given else start.about if start else None)
    engine_name = given.about.get("engine") if given and "simulate" in flags else config.engine
    if start and (start.needs_logits, start.max_depth) != (
        engine_name != "vllm",
        config.max_depth,
    ):
        raise InputError(
            "The --from policy was trained with another --engine or --max-depth. Use the same ones."
        )
    prompts = prompts_or_bundled(
        Path(flags["prompts"]) if "prompts" in flags else None, flags.get("prompt_field"), prompt_sheet
    )
    if "prompts" in flags:
        random.Random(0).shuffle(prompts)  # files are often grouped by kind, and only the first get recorded
    scenario = replace(scenario, max_batch_size=config.max_batch_size)
    scenario.check()
    recipe = Recipe(
        minutes=options["minutes"],
        first_minutes=options.get("first_minutes"),
        seed=options["seed"],
        live_only="live_only" in flags,
        decisions=options.get("decisions"),
        max_depth=config.max_depth,
        scenario=scenario,
        cache_tokens=config.kv_cache_tokens if "simulate" in flags else None,
        ragged_charge=flags.get("ragged_charge"),
        start=start,
        reward=reward,
    )
    with show_progress(60 * recipe.minutes, state.spent_seconds) as status:
        engine, requests = None, []
        if "simulate" not in flags:
            from specrl.engine.load import open_engine

            status("Loading the models")
            engine = open_engine(config, slots=LIVE_CONTROLLERS * config.max_batch_size)
            recipe = replace(recipe, scenario=scenario.within(engine.max_model_len))
            params = SamplingParams(**options["sampling"] | {"seed": options["seed"]})
            requests = usable_requests(prompts[:MAX_PROMPTS], engine, params)
            if given and (given.about.get("target"), given.about.get("draft")) != (
                config.target,
                config.draft,
            ):
                raise InputError(
                    f"The recordings are of {given.about.get('target')} with {given.about.get('draft')}, "
                    "and hold for no other pair. Leave out --target and --draft, or --recordings."
                )
        training = Training(TrainingRun(recipe, folder, state, status), engine, requests, given)
        with training.started():
            training.learn()
            return check_and_export(training)


def _report(result: "Result", folder: "RunFolder") -> None:
    from specrl.reports.evaluation import evaluation_page
    from specrl.reports.outcome import outcome_lines
    from specrl.reports.tables import print_evaluation

    checks = [check for check in (result.simulated, result.live) if check]
    outcome = outcome_lines(result.policy, checks)
    write_atomically(folder.report, evaluation_page(checks, result.burst, outcome))
    print(*outcome, sep="\n", end="\n\n")
    for check in checks:
        print_evaluation(check, brief=True)
    policy = shlex.quote(str(folder.policy))
    print(f"Policy: {folder.policy}")
    if result.policy.caveat:
        print(result.policy.caveat)
    if plain := [str(size) for size, is_plain in result.policy.is_plain.items() if is_plain]:
        print(f"It decodes plainly at batch {', '.join(plain)}, where drafting lost.")
    print(f"Report: {folder.report}")
    print(f"Try it: specrl generate --controller {policy} --prompt 'Why is the sky blue?'")
    print(f"Curves: tensorboard --logdir {shlex.quote(str(folder.tensorboard))}")
