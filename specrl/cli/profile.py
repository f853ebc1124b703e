"""`specrl profile`."""

import json
import logging
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from specrl.api import config_for
from specrl.cli.options import AsJson, PromptField, PromptFile, engine_flags, sampling_flags, with_flags
from specrl.engine.errors import InputError
from specrl.engine.files import write_atomically
from specrl.engine.requests import SamplingParams
from specrl.inputs.requests import prompts_or_bundled, usable_requests

if TYPE_CHECKING:
    from specrl.reports.profile import Profile

logger = logging.getLogger(__name__)

MAX_RECORDED = 32  # prompts


@with_flags(settings=engine_flags, params=sampling_flags)
def profile(
    settings: dict[str, Any],
    params: SamplingParams,
    prompt_file: PromptFile = None,
    prompt_field: PromptField = None,
    seconds: Annotated[
        float, typer.Option(help="About how long to measure: half costs, half acceptance.")
    ] = 30,
    html: Annotated[Path, typer.Option(help="Where to write the page.")] = Path("profile.html"),
    save: Annotated[Path | None, typer.Option(help="Write the costs here, for `eval --hardware`.")] = None,
    as_json: AsJson = False,
) -> None:
    """Measure this machine, and show when speculation pays on it."""
    if not 0 < seconds <= 3600:
        raise InputError(f"--seconds must be above 0 and at most 3600, not {seconds}.")
    for path in (html, save):
        if path and path.is_dir():
            raise InputError(f"{path} is a folder. Name a file to write.")
    config = config_for(settings)
    prompts = prompts_or_bundled(prompt_file, prompt_field)

    from specrl.engine.control.observation import Priors
    from specrl.engine.hardware import choose_device
    from specrl.engine.load import open_engine
    from specrl.engine.peak_rates import PeakRates, measure_peak_rates
    from specrl.envs.hardware import PROFILE_VERSION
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
    again = measure_peak_rates(device)  # either may have met a slow spell
    peak = PeakRates(max(peak.bandwidth, again.bandwidth), max(peak.flops, again.flops))
    if costs.is_thin:
        logger.warning("Too few timings agreed to trust these figures. Raise --seconds, or stop other work.")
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
    if as_json:
        print(json.dumps(result.to_json()))
    else:
        _print_tables(result)
    if save:
        saved = {
            "kind": "profile",
            "version": PROFILE_VERSION,
            "about": engine.describe(),
            "costs": costs.to_json(),
        }
        write_atomically(save, json.dumps(saved, indent=2))
    write_atomically(html, result.to_html())
    logger.info("Wrote %s.", html)


def _table(title: str, headers: list[str], rows: list[list[str]]) -> Table:
    table = Table(title=f"\n{title}", title_justify="left", box=None, pad_edge=False, min_width=len(title))
    for header in headers:
        table.add_column(header, justify="right")
    for row in rows:
        table.add_row(*row)
    return table


def _print_tables(result: "Profile") -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(f"{result.about['target']} with {result.about['draft']}")
    console.print(
        f"{result.about['hardware']}: {result.bandwidth_gb_per_second:.1f} GB/s, "
        f"{result.peak_gflops:.0f} GFLOP/s"
    )
    steps = [
        [
            f"knee: {tokens}" if tokens == result.knee_tokens else str(tokens),
            f"{ms:.1f}",
            f"{result.draft_ms[tokens]:.1f}" if tokens in result.draft_ms else "",
            f"{result.target_gflops[tokens] / result.peak_gflops:.0%}",
        ]
        for tokens, ms in result.target_ms.items()
        if tokens.bit_count() == 1 or tokens == result.knee_tokens
    ]
    console.print(_table("Step time", ["tokens", "target ms", "draft ms", "of peak compute"], steps))
    depths = [
        [
            str(row.depth),
            f"{row.tokens_per_step:.2f}",
            f"{row.flops_per_token / 1e9:.3g}",
            f"{row.wasted_share:.0%}",
            *(f"{speedup:.2f}" for speedup in row.speedup.values()),
        ]
        for row in result.depths
    ]
    headers = [
        "depth",
        "tokens\na step",
        "GFLOPs\na token",
        "wasted",
        *(f"batch\n{n}" for n in result.batch_sizes),
    ]
    console.print(
        _table(f"Work, and speed-up over plain decoding ({result.drafter} drafts)", headers, depths)
    )
    budgets = [
        [*map(str, (r.budget, r.sequences, r.depth)), f"{r.tokens_per_second:.1f}", f"{r.per_sequence:.1f}"]
        for r in result.budgets
    ]
    headers = ["tokens", "sequences", "depth", "tokens/s in all", "tokens/s each"]
    console.print(_table("Breadth against depth", headers, budgets))
    console.print(f"\n{result.verdict}")
