"""`specrl eval`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from specrl.cli.file_flags import Sheets, column_flags
from specrl.cli.options import (
    Acceptance,
    AsJson,
    Hardware,
    HideLengths,
    InputScale,
    Lengths,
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
from specrl.engine.policy.names import RULE_FORMS
from specrl.engine.requests import SamplingParams


@with_flags(settings=engine_flags, params=sampling_flags, columns=column_flags)
def evaluate(
    settings: dict[str, Any],
    params: SamplingParams,
    columns: dict[str, Any],
    controller: Annotated[
        list[str] | None,
        Option(help=f"A policy file, MODULE:FUNCTION, or {RULE_FORMS}. Repeatable.".replace("[", "\\[")),
    ] = None,
    concurrency: Annotated[str | None, Option(help="Fixed concurrencies to run. Default: 1,4.")] = None,
    arrivals: Annotated[
        str | None, Option(help="poisson, bursty, or a trace file (Azure CSV, Mooncake JSONL).")
    ] = None,
    rate: Annotated[
        str | None, Option(help="Requests a second, or a list. It rescales a trace's times.")
    ] = None,
    lengths: Lengths = None,
    num_requests: Annotated[int | None, Option(help="Requests under each load.")] = None,
    time_scale: Annotated[float, Option(help="Multiplies a trace's times.")] = 1.0,
    input_scale: InputScale = 1.0,
    output_scale: OutputScale = 1.0,
    rounds: Annotated[int, Option(help="How often each load is run, live.")] = 2,
    capacity: Annotated[
        bool,
        Option("--capacity", help="Find the arrival rate at which each controller still meets the targets."),
    ] = False,
    attainment: Annotated[
        float | None, Option(help="The share of requests that must meet them. Default: 0.9.")
    ] = None,
    objective: Objective = None,
    slo_ttft: SloTtft = None,
    slo_tpot: SloTpot = None,
    prompt_file: PromptFile = None,
    prompt_field: PromptField = None,
    sheet: Sheets = None,
    simulate: Annotated[
        bool, Option("--simulate", help="Load no model: replay recordings in the simulator.")
    ] = False,
    recordings: Recordings = None,
    hardware: Hardware = None,
    acceptance: Acceptance = None,
    hide_lengths: HideLengths = False,
    ragged_charge: RaggedCharge = None,
    html: Annotated[Path | None, Option(help="Also write a report to this file.")] = None,
    as_json: AsJson = False,
) -> None:
    """Compare policies and rules on the same prompts. The verdict says which to deploy.

    Example: specrl eval --simulate --hardware h100:27b --controller auto --controller off
    """
    from specrl.evaluation.evaluate import run_evaluation
    from specrl.reports.tables import print_evaluation

    with show_progress() as status:
        result = run_evaluation(
            controller or (),
            concurrency=numbers(concurrency, "--concurrency", int),
            arrivals=arrivals,
            rate=numbers(rate, "--rate"),
            lengths=lengths,
            num_requests=num_requests,
            time_scale=time_scale,
            input_scale=input_scale,
            output_scale=output_scale,
            rounds=rounds,
            capacity=capacity,
            attainment=attainment,
            objective=objective,
            slo_ttft=numbers(slo_ttft, "--slo-ttft"),
            slo_tpot=numbers(slo_tpot, "--slo-tpot"),
            prompts=prompt_file,
            prompt_field=prompt_field,
            sheet=sheet,
            params=params,
            simulate=simulate,
            recordings=recordings,
            hardware=hardware,
            acceptance=acceptance,
            hide_lengths=hide_lengths,
            ragged_charge=ragged_charge,
            html=html,
            on_status=status,
            **columns,
            **settings,
        )
    if as_json:
        print(json.dumps(result.to_json()))
    else:
        print_evaluation(result)
    if differing := sorted({row["controller"] for row in result.rows if row["differing_texts"]}):
        typer.echo(
            f"warning: the text of {', '.join(differing)} differed from that of {result.baseline}. "
            "Near-ties do that where the arithmetic is not exact: see docs/gpu.md.",
            err=True,
        )
