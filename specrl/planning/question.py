"""What `specrl plan` is asked: a model, the GPUs to consider, a load and its latency targets."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from specrl.engine.config import BATCH_LIMIT, NGRAM
from specrl.engine.costs.deployment import DEFAULT_ENGINE, DRAFTERS, HEADS, NONE
from specrl.engine.costs.gpus import ENGINES, GPUS
from specrl.engine.costs.hardware import MODEL_FORMS, read_model, split_suffixes
from specrl.engine.costs.shapes import Shape
from specrl.engine.errors import InputError, refuse_first
from specrl.envs.simulator.recordings import check_acceptance
from specrl.envs.workload.capacity import ATTAINMENT
from specrl.envs.workload.requests import Targets
from specrl.envs.workload.scenario import Scenario
from specrl.scenarios import Place, read_lengths, scenario_for

DEFAULT_LENGTHS = (1024, 256)
TENSOR_PARALLEL = (1, 2, 4, 8)  # within one node, where the cost model was fitted
LARGEST_FIGURE = 1e9  # for a rate, users, seconds or a price


class Model(NamedTuple):
    name: str  # as the user wrote it, less the suffixes
    shape: Shape  # as it is served
    published: Shape  # before the suffixes changed it


@dataclass(frozen=True)
class Question:
    model: Model
    gpus: Sequence[str]
    tensor_parallel: Sequence[int]
    drafters: Sequence[str]  # NONE is always first, as the baseline
    scenario: Scenario  # the lengths, the targets and the pattern of arrivals
    rate: float | None  # requests a second over all replicas; None for `users`
    users: int | None
    think_time: float
    attainment: float
    acceptance: float | None
    prices: Mapping[str, float]  # dollars for a GPU-hour; empty, or of every GPU
    engine: str

    @property
    def longest_request(self) -> int:
        lengths = self.scenario.lengths
        return (
            sum(lengths) if lengths else max(r.prompt_tokens + r.output_tokens for r in self.scenario.trace)
        )

    def __str__(self) -> str:
        scenario, targets = self.scenario, self.scenario.targets
        load = f"{self.users:,} users" if self.rate is None else f"{self.rate:,.4g} requests a second"
        lengths = "{}:{} tokens".format(*scenario.lengths) if scenario.lengths else "the trace's lengths"
        limits = [f"TTFT {s:g} s" for s in targets.ttft] + [f"TPOT {s:g} s" for s in targets.tpot]
        within = " and ".join(limits) or "the trace's targets"
        return f"{load} at {lengths}, {100 * self.attainment:g}% of requests within {within}"


def read_question(
    model: str,
    gpus: str,
    *,
    rate: float | None = None,
    users: int | None = None,
    think_time: float | None = None,
    arrivals: Place | None = None,
    lengths: str | None = None,
    slo_ttft: float | None = None,
    slo_tpot: float | None = None,
    attainment: float | None = None,
    price: str | None = None,
    drafters: str | None = None,
    tensor_parallel: str | None = None,
    acceptance: float | None = None,
    engine: str | None = None,
    **trace_flags: Any,
) -> Question:
    """The arguments are the command's flags."""
    for flag, value in {"rate": rate, "users": users, "slo-ttft": slo_ttft, "slo-tpot": slo_tpot}.items():
        if value is not None and not 1 / LARGEST_FIGURE <= value <= LARGEST_FIGURE:
            raise InputError(f"--{flag} must be above 0 and at most a billion, not {value}.")
    names = _choices(gpus, "--gpus", list(GPUS))
    targets = Targets((slo_ttft,) if slo_ttft else (), (slo_tpot,) if slo_tpot else ())
    scenario = scenario_for(
        arrivals or "poisson",
        lengths=read_lengths(lengths),
        objective="goodput",
        targets=targets,
        max_batch_size=BATCH_LIMIT,
        **trace_flags,
    )
    scenario.check(needs_rate=False)
    trace = scenario.trace
    refuse_first(
        {
            "--rate and --users are two kinds of load. Choose one.": rate and users,
            "Give a load: --rate in requests a second, --users, or a trace in --arrivals.": not (
                rate or users or trace
            ),
            "--think-time goes with --users.": think_time is not None and not users,
            "--think-time is the seconds from an answer to that user's next request, 0 or more.": not (
                0 <= (think_time or 0) <= LARGEST_FIGURE
            ),
            "A plan needs latency targets. Give --slo-ttft, --slo-tpot or both, in seconds.": (
                not scenario.has_targets([])
            ),
            "--attainment is a share of requests, above 0 and at most 1.": attainment is not None
            and not 0 < attainment <= 1,
            "This trace's requests all come at once, so it has no rate. Give another, or --lengths.": (
                trace and trace[-1].time == trace[0].time
            ),
            f"--engine is one of {', '.join(ENGINES)}, not {engine!r}.": engine not in (None, *ENGINES),
        }
    )
    if not trace:
        scenario = replace(scenario, lengths=scenario.lengths or DEFAULT_LENGTHS)
    elif not (rate or users):
        rate = len(trace) / (trace[-1].time - trace[0].time)
    sizes = list(map(str, TENSOR_PARALLEL))
    sizes = sizes if tensor_parallel is None else _choices(tensor_parallel, "--tensor-parallel", sizes)
    prices, served = _prices(price, names), _model(model)
    return Question(
        served,
        names,
        sorted(map(int, sizes)),
        _drafters(drafters, served.shape, acceptance),
        scenario,
        rate,
        users,
        think_time or 0.0,
        attainment or ATTAINMENT,
        acceptance,
        prices,
        engine or DEFAULT_ENGINE,
    )


def _choices(text: str, flag: str, known: Sequence[str]) -> list[str]:
    words = list(dict.fromkeys(word.strip().lower() for word in text.split(",")))
    if not set(words) <= set(known):
        raise InputError(f"{flag} takes some of {', '.join(known)}, with commas between them; not {text!r}.")
    return words


def _model(text: str) -> Model:
    malformed = InputError(f"--model cannot be {text!r}. {MODEL_FORMS}")
    shape, name = read_model(text, malformed), split_suffixes(text)[0]
    return Model(name, shape, shape if name == text else read_model(name, malformed))


def _drafters(text: str | None, target: Shape, acceptance: float | None) -> list[str]:
    usual = [NGRAM, "eagle3", *(["mtp"] if target.has_mtp else [])]
    names = usual if text is None else _choices(text, "--drafters", DRAFTERS)
    if "mtp" in names and not (target.has_mtp or target.is_guessed):
        raise InputError(f"{target.name} has no multi-token prediction head. Leave mtp out of --drafters.")
    if acceptance is not None:
        check_acceptance(acceptance)
        if not HEADS.keys() & names:
            raise InputError(
                f"--acceptance is a head's. Add one of {', '.join(HEADS)} to --drafters, or leave it out."
            )
    return list(dict.fromkeys([NONE, *names]))


def _prices(text: str | None, gpus: Sequence[str]) -> dict[str, float]:
    if text is None:
        return {}
    entries = text.split(",") if "=" in text else [f"{gpu}={text}" for gpu in gpus]
    prices = {}
    for gpu, _, dollars in (entry.partition("=") for entry in entries):
        try:
            prices[gpu.strip().lower()] = float(dollars)
        except ValueError:
            prices[gpu] = math.nan
    if not all(0 < dollars <= LARGEST_FIGURE for dollars in prices.values()):
        raise InputError(f"--price takes dollars for a GPU-hour, as 2.5 or h100=2.5,h200=3.5; not {text!r}.")
    if prices.keys() != set(gpus) or len(entries) != len(gpus):
        raise InputError(
            f"--price takes one price for all, or names each of --gpus ({', '.join(gpus)}) once and no other."
        )
    return prices
