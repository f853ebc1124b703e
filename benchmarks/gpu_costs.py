"""Fits the GPU cost model to published runs, and checks it on models that the fit has not seen.

    python -m benchmarks.gpu_costs fit RUNS      writes the constants to engine/costs/fitted.json
    python -m benchmarks.gpu_costs check RUNS    simulates each run through `evaluate`, and writes the errors

RUNS is a folder with runs.csv and configs/; docs/hardware.md says where they come from.
"""

import argparse
import csv
import json
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from specrl import evaluate
from specrl.engine.core.arrays import Floats
from specrl.engine.costs.gpus import ENGINES, FITTED, GPUS, Constants, GpuGroup, constants_for, fitted
from specrl.engine.costs.hardware import Deployment, read_hardware
from specrl.engine.errors import InputError
from specrl.engine.files import write_atomically

# Where the fit starts, and what it is drawn back to: round figures for well-tuned kernels.
PRIOR = Constants(0.85, 0.7, 0.6, 200, 0.85, 0.5, 0.85, 0.6, 0.85, 10, 0.7, 4e-6, 4e-5, 3e-5, 1e-5, 0.03)
BY_ENGINE = ("launch", "all_reduce", "activation_copies", "per_sequence", "front_end")
# The H100 and the H200 ran different models, so a factor for either would stand for those models.
FACTORS = tuple(f"{name}.{engine}" for name in BY_ENGINE for engine in ENGINES)
SHRINKAGE = 1.0  # the residual, in log time, that moving a constant by a factor of e must save
OUTLIER = 0.1  # the residual past which the loss flattens
TTFT_WEIGHT = 0.3  # it depends on scheduler settings that the runs do not state
SUFFIXES = {"fp8": "@fp8", "fp4": "@4bit", "unstated": ""}
Table = Mapping[str, float]


@dataclass(frozen=True)
class Run:
    """A closed loop of clients. Times are in seconds."""

    model: str
    precision: str
    series: tuple[str, ...]  # runs that were set up alike
    hardware: str
    engine: str
    prompt: int
    output: int
    clients: int
    ttft: float
    tpot: float

    @property
    def deployment(self) -> Deployment:
        return _deployment(self.hardware)


@cache
def _deployment(hardware: str) -> Deployment:
    deployment = read_hardware(hardware)
    assert isinstance(deployment, Deployment)
    return deployment


def read_runs(folder: Path) -> list[Run]:
    """Those whose requests all fit the cache. The others queue, for as long as their benchmark lasts."""
    runs = []
    for row in csv.DictReader((folder / "runs.csv").read_text().splitlines()):
        model = f"{folder / 'configs' / row['model']}.json{SUFFIXES[row['precision']]}"
        run = Run(
            row["model"],
            row["precision"],
            (row["model"], row["precision"], row["engine"], row["engine_version"]),
            f"{row['gpus']}x{row['gpu']}:{model}:none",
            row["engine"],
            *(int(row[key]) for key in ("prompt_tokens", "output_tokens", "concurrency")),
            *(float(row[key]) / 1e3 for key in ("ttft_ms", "tpot_ms")),
        )
        try:
            if run.deployment.sequences_that_fit(run.prompt + run.output) >= run.clients:
                runs.append(run)
        except InputError:  # not even its weights fit
            continue
    return runs


def closed_form(runs: Sequence[Run], table: Table) -> Floats:
    """[2, runs]: the TPOT and TTFT of a steady closed loop, for runs of one deployment and engine.

    The simulator is too slow to fit through. Prompts are read in full passes, beside the decoding sequences.
    """
    deployment, engine = runs[0].deployment, runs[0].engine
    gpus = GpuGroup(GPUS[deployment.gpu], deployment.count, constants_for(engine, table))
    prompt, output, clients = np.array([(run.prompt, run.output, run.clients) for run in runs], float).T
    context = prompt + output / 2
    per_sequence, per_context, per_pair = gpus.rates(deployment.target, int(context.mean()))
    attention = clients * (per_sequence + context * per_context)
    chunk = np.minimum(clients * prompt, ENGINES[engine])
    plain = gpus.pass_seconds(deployment.target, clients) + attention
    mixed = gpus.pass_seconds(deployment.target, chunk + clients) + attention + chunk * prompt / 2 * per_pair
    others = clients * prompt / chunk - np.maximum(1, prompt / chunk)  # passes that read others' prompts
    tpot = plain + np.minimum(others / output, 1) * (mixed - plain)
    ttft = np.maximum(1, prompt / chunk) * mixed + np.where(others > 1, mixed, plain)
    return np.array([tpot, ttft + gpus.constants.front_end])


def log_errors(runs: Sequence[Run], table: Table) -> Floats:
    """[2, runs]: of the closed form's TPOT and TTFT."""
    groups: dict[tuple[str, str], list[int]] = {}
    for index, run in enumerate(runs):
        groups.setdefault((run.hardware, run.engine), []).append(index)
    predicted = np.empty((2, len(runs)))
    for members in groups.values():
        predicted[:, members] = closed_form([runs[index] for index in members], table)
    return np.log(predicted / np.array([(run.tpot, run.ttft) for run in runs]).T)


def _least_squares(runs: Sequence[Run]) -> dict[str, float]:
    names, prior = (*Constants._fields, *FACTORS), np.array([*PRIOR, *(1 for _ in FACTORS)])
    is_share = [name.endswith(("_share", "_exponent")) for name in names]

    def table_at(logs: Floats) -> dict[str, float]:
        return dict(zip(names, (prior * np.exp(logs)).tolist(), strict=True))

    def residuals(logs: Floats) -> Floats:
        errors = log_errors(runs, table_at(logs)) / OUTLIER
        cauchy = OUTLIER * np.sign(errors) * np.sqrt(np.log1p(errors**2))
        return np.concatenate([cauchy[0], TTFT_WEIGHT * cauchy[1], SHRINKAGE * logs])

    bounds = (-np.inf, np.where(is_share, -np.log(prior), np.inf))
    return table_at(least_squares(residuals, np.zeros(len(names)), bounds=bounds, ftol=1e-4).x)


def fit(runs: Sequence[Run]) -> dict[str, float]:
    """A series of unstated precision is taken as FP8 or 16-bit, whichever the stated runs support."""
    known = [run for run in runs if run.precision != "unstated"]
    table = _least_squares(known)
    for series in sorted({run.series for run in runs if run.precision == "unstated"}):
        wide = [run for run in runs if run.series == series]
        narrow = [replace(run, hardware=run.hardware.replace(":none", "@fp8:none")) for run in wide]
        known += min(wide, narrow, key=lambda each: float(np.median(abs(log_errors(each, table)[0]))))
    return _least_squares(known)


def simulate(run: Run, table: Table) -> tuple[float, float]:
    """Predicted over measured, for TPOT and TTFT."""
    fitted()["constants"] = table
    row = evaluate(
        ["off"],
        simulate=True,
        hardware=run.hardware,
        engine=run.engine,
        lengths=f"{run.prompt}:{run.output}",
        concurrency=[run.clients],
    )["rows"][0]
    return row["tpot_median"] / run.tpot, row["ttft_median"] / run.ttft


def summary(runs: Sequence[Run], ratios: Floats) -> dict[str, Any]:
    """Prints the errors of each group of runs, and returns those that answers quote."""
    groups = {
        "all": [True for _ in runs],
        "dense": [not run.deployment.target.experts.size for run in runs],
        "experts": [bool(run.deployment.target.experts.size) for run in runs],
    }
    groups["dense, stated"] = [
        d and r.precision != "unstated" for d, r in zip(groups["dense"], runs, strict=True)
    ]
    for key in (lambda r: r.model, lambda r: r.engine, lambda r: f"{r.deployment.count} GPUs"):
        groups |= {name: [key(run) == name for run in runs] for name in sorted(set(map(key, runs)))}
    errors = {}
    print(f"{'':22} runs  TPOT: error, 90th percentile, ratio  TTFT: error, ratio")
    for name, members in groups.items():
        (tpot, ttft), middle = abs(ratios[:, members] - 1), np.median(ratios[:, members], axis=1)
        own = {"tpot": np.median(tpot), "tpot_p90": np.quantile(tpot, 0.9), "ttft": np.median(ttft)}
        errors[name] = {key: round(float(value), 3) for key, value in own.items()}
        print(
            f"{name:22} {len(tpot):4} {own['tpot']:12.1%} {own['tpot_p90']:16.0%} {middle[0]:6.2f} "
            f"{own['ttft']:12.1%} {middle[1]:6.2f}"
        )
    return {name: errors[name] for name in ("dense", "experts")}


def range_of(runs: Sequence[Run]) -> dict[str, Any]:
    targets = [run.deployment.target for run in runs]
    return {
        "gpus": sorted({run.deployment.gpu for run in runs}),
        "count": max(run.deployment.count for run in runs),
        "billions": [
            math.floor(min(t.weights for t in targets) / 1e9),
            math.ceil(max(t.weights for t in targets) / 1e9),
        ],
        "context": max(run.prompt + run.output for run in runs),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=("fit", "check"))
    parser.add_argument("runs", type=Path)
    args = parser.parse_args()
    runs, stored = read_runs(args.runs), dict(fitted())
    models = sorted({run.model for run in runs})
    tables = {model: fit([run for run in runs if run.model != model]) for model in models}
    if args.action == "fit":
        print("In closed form, each model with constants fitted to the others:")
        summary(runs, np.exp(np.hstack([log_errors([run], tables[run.model]) for run in runs])))
        stored["constants"] = {name: float(f"{value:.4g}") for name, value in fit(runs).items()}
        stored["range"] = range_of(runs)
    else:
        with ProcessPoolExecutor() as pool:
            ratios = list(pool.map(simulate, runs, [tables[run.model] for run in runs], chunksize=4))
        print("Through `evaluate`, each model with constants fitted to the others:")
        stored["error"] = summary(runs, np.array(ratios).T)
    write_atomically(FITTED, json.dumps(stored, indent=2) + "\n")


if __name__ == "__main__":
    main()
