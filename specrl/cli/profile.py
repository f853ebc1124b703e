"""`specrl profile`."""

import json
import logging
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from specrl.api import config_for
from specrl.cli.file_flags import Sheet
from specrl.cli.options import (
    HARDWARE_FORMS,
    AsJson,
    PromptField,
    PromptFile,
    engine_flags,
    sampling_flags,
    with_flags,
)
from specrl.engine.errors import InputError
from specrl.engine.files import unused_path, write_atomically
from specrl.engine.requests import SamplingParams
from specrl.inputs.requests import prompts_or_bundled, usable_requests

if TYPE_CHECKING:
    from specrl.engine.costs.model import Costs
    from specrl.reports.profile import Profile

logger = logging.getLogger(__name__)

MAX_RECORDED = 32  # prompts
DEFAULT_SECONDS = 30.0
THIN_PROFILE = "Too few timings agreed to trust this profile."
_FORECAST_FLAGS = ("max_batch_size", "max_depth")


@with_flags(settings=engine_flags, params=sampling_flags)
def profile(
    settings: dict[str, Any],
    params: SamplingParams,
    prompt_file: PromptFile = None,
    prompt_field: PromptField = None,
    sheet: Sheet = None,
    seconds: Annotated[
        float | None,
        typer.Option(help="About how long to measure: half costs, half acceptance. Default: 30."),
    ] = None,
    hardware: Annotated[
        str | None, typer.Option(help=f"Load no model, and simulate {HARDWARE_FORMS}")
    ] = None,
    acceptance: Annotated[
        float | None,
        typer.Option(
            help="With --hardware: the probability that a draft token is accepted. "
            "Default: as in the bundled recordings."
        ),
    ] = None,
    context: Annotated[
        int | None, typer.Option(help="With --hardware: tokens in each sequence's cache. Default: 1000.")
    ] = None,
    html: Annotated[
        Path | None,
        typer.Option(help="Where to write the page. Default: profile.html, with a number if that exists."),
    ] = None,
    save: Annotated[Path | None, typer.Option(help="Write the costs here, for `eval --hardware`.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show when speculation pays: measured on this machine, or simulated for another.

    Example: specrl profile --hardware h100:27b:0.5b --acceptance 0.8 --context 2000 --max-batch-size 256
    """
    from specrl.engine.costs.assumptions import assuming
    from specrl.engine.costs.hardware import save_costs
    from specrl.forecast import forecast
    from specrl.reports.profile_tables import print_profile
    from specrl.simulating import given_flags, split_engine

    for path in (html, save):
        if path and path.is_dir():
            raise InputError(f"{path} is a folder. Name a file to write.")
    if html and save and html.resolve() == save.resolve():
        raise InputError(f"--html and --save both name {save}. Give each its own file.")
    if hardware is None:
        if (acceptance, context) != (None, None):
            raise InputError(
                "--acceptance and --context are measured on this machine. "
                "Leave them out, or add --hardware, such as h100:27b, to assume them."
            )
        seconds = DEFAULT_SECONDS if seconds is None else seconds
        result, costs = _measure(settings, params, prompt_file, prompt_field, sheet, seconds)
    else:
        own = {"prompts": prompt_file, "prompt_field": prompt_field, "sheet": sheet, "seconds": seconds}
        engine, settings = split_engine(settings, hardware)
        _refuse_measuring_flags(given_flags(settings | own, params))
        config = config_for(settings)
        result, costs = forecast(
            hardware,
            acceptance=acceptance,
            context=context,
            max_batch_size=settings.get("max_batch_size"),
            max_depth=config.max_depth,
            engine=engine,
        )
    if as_json:
        print(json.dumps(result.to_json()))
    else:
        print_profile(result)
    if save:
        save_costs(
            save, costs, assuming(result.about, "costs", THIN_PROFILE) if costs.is_thin else result.about
        )
    html = html or unused_path(Path("profile.html"))
    write_atomically(html, result.to_html())
    logger.info("Wrote %s.", html)


def _refuse_measuring_flags(given: dict[str, Any]) -> None:
    from specrl.simulating import flag_of

    for name in given:
        if name not in _FORECAST_FLAGS:
            is_model = name in ("target", "draft", "dtype", "quantize", "quantize_draft")
            remedy = "Name the models there, as in h100:TARGET@8bit:DRAFT." if is_model else "Leave it out."
            raise InputError(f"--hardware runs no model, so {flag_of(name)} would have no effect. {remedy}")


def _measure(
    settings: dict[str, Any],
    params: SamplingParams,
    prompt_file: Path | None,
    prompt_field: str | None,
    sheet: str | None,
    seconds: float,
) -> tuple["Profile", "Costs"]:
    if not 0 < seconds <= 3600:
        raise InputError(f"--seconds must be above 0 and at most 3600, not {seconds}.")
    config = config_for(settings)
    prompts = prompts_or_bundled(prompt_file, prompt_field, sheet)

    from specrl.engine.core.observation import Priors
    from specrl.engine.costs.peak_rates import PeakRates, measure_peak_rates
    from specrl.engine.load import open_engine
    from specrl.engine.models.device import choose_device
    from specrl.reports.profile import analyse

    engine = open_engine(config)
    requests = usable_requests(prompts, engine, params)[:MAX_RECORDED]
    logger.info("Measuring bandwidth, compute and step times.")
    device = choose_device(config.device)
    peak = measure_peak_rates(device)
    costs = engine.profile(seconds / 2)
    engine.adopt(Priors(costs))
    logger.info("Measuring acceptance.")
    recordings = list(engine.record(requests, seconds / 2).values())
    again = measure_peak_rates(device)  # either may have been disturbed
    peak = PeakRates(max(peak.bandwidth, again.bandwidth), max(peak.flops, again.flops))
    if costs.is_thin:
        logger.warning("%s Raise --seconds, or stop other work.", THIN_PROFILE)
    if config.random_weights:
        logger.warning("The weights are random: the times hold, but acceptance and speed-ups mean nothing.")
    result = analyse(
        costs,
        recordings,
        about=engine.describe(),
        **asdict(peak),
        max_batch_size=engine.max_batch_size,
        max_depth=engine.max_depth,
    )
    return result, costs
