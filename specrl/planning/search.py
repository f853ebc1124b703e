"""Tries every GPU, split and drafter of a question, and ranks those that meet the targets."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import product

from specrl.engine.config import BATCH_LIMIT, NGRAM
from specrl.engine.costs.assumptions import assumed
from specrl.engine.costs.deployment import HEADS, NONE, Deployment
from specrl.engine.costs.gpus import ENGINES
from specrl.engine.recording.recordings import RecordingSet
from specrl.envs.simulator.recordings import bundled_recordings
from specrl.kernels.paging import PAGE_SIZE
from specrl.planning.answer import Answer, Rejected, Row
from specrl.planning.command import serve_command
from specrl.planning.question import Question
from specrl.planning.sizing import MAX_DEPTH, SEARCH_REQUESTS, Replica
from specrl.simulating import simulation_of

MOST_THREADS = 8  # past these they only wait for the interpreter
KINDS = {"off": "Plain decoding", "fixed": "A fixed depth", "auto": "specrl's controller"}
Sizes = dict[Row | Rejected, Replica]  # each with the replica that gave it


def plan(question: Question, on_status: Callable[[str], None] = lambda _: None) -> Answer:
    recorded = simulation_of(bundled_recordings(), None, question.acceptance, None)
    deployments, rejected = _candidates(question)
    replicas = [Replica(question, deployment, recorded) for deployment in deployments]
    sizes = _confirmed(_sizes(replicas, on_status), on_status)
    rejected += [size for size in sizes if isinstance(size, Rejected)]
    rows = [_with_savings(_ranked(sizes), row) for row in _ranked(sizes)]
    if rows:
        chosen = _deployment(question, rows[0].gpu, rows[0].tensor_parallel, rows[0].drafter)
    else:
        chosen = _deployment(question, question.gpus[0], question.tensor_parallel[-1], NONE)
        chosen = deployments[-1] if deployments else chosen
    context = question.scenario.mean_context
    answer = Answer(
        question.model.name,
        str(question),
        _verdict(question, rows) if rows else _remedy(rejected),
        rows,
        rejected,
        [*chosen.assumptions(context), *_assumptions(question, recorded)] if deployments else [],
        chosen.error,
        chosen.extrapolations(context),
    )
    if not rows or question.engine != "vllm":
        return answer
    command, notes = serve_command(question, rows[0])
    return replace(answer, command=command, command_notes=notes)


def _sizes(replicas: Sequence[Replica], on_status: Callable[[str], None]) -> Sizes:
    sizes: Sizes = {}
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_THREADS))
    try:
        results = pool.map(Replica.sizes, replicas)
        for number, replica in enumerate(replicas, 1):
            split = replica.deployment
            detail = f"drafter {split.drafter}, {number} of {len(replicas)}"
            on_status(f"Simulating {split.count} x {split.gpu}: {detail}")
            sizes |= dict.fromkeys(next(results), replica)
    finally:
        pool.shutdown(cancel_futures=True)  # so that an interrupt need not wait for the rest
    return sizes


def _ranked(sizes: Sizes) -> list[Row]:
    """Of rows that cost the same, the one with the most room for growth comes first."""
    rows = [size for size in sizes if isinstance(size, Row)]
    return sorted(rows, key=lambda row: (row.cost, -row.replicas * row.load_per_replica))


def _confirmed(sizes: Sizes, on_status: Callable[[str], None]) -> Sizes:
    """Sizes the best row of each kind again, by long runs, until the best are those that passed them."""
    sizes = dict(sizes)
    for kind in KINDS:
        while (
            best := next((row for row in _ranked(sizes) if row.kind == kind), None)
        ) and not best.confirmed:
            on_status(f"Confirming the best: {best.gpus:,} {best.gpu}, controller {best.controller}")
            replica = sizes.pop(best)
            sizes[replica.size(best.controller, confirm=True)] = replica
    return sizes


def _deployment(question: Question, gpu: str, count: int, drafter: str) -> Deployment:
    target = question.model.shape
    head = HEADS[drafter](target) if drafter in HEADS else None
    return Deployment(gpu, count, target, head, drafter, question.engine)


def _misfit(deployment: Deployment, longest_request: int) -> str | None:
    """Why it cannot run at all."""
    target, count = deployment.target, deployment.count
    if target.query_heads % count:
        return f"{count} GPUs do not divide its {target.query_heads} attention heads."
    if target.cache_heads % count and count % target.cache_heads:
        return f"{count} GPUs cannot share its {target.cache_heads} cache heads evenly."
    usable, spare = deployment.usable_bytes / 1e9, deployment.spare_bytes / 1e9
    if spare <= 0:
        return (
            f"The weights need {deployment.weight_bytes / 1e9:,.0f} GB, and there are {usable:,.0f} to use."
        )
    tokens = longest_request + 2 * PAGE_SIZE  # a sequence keeps a spare page, and the cache is of whole ones
    if (needed := deployment.sequence_bytes(tokens, MAX_DEPTH) / 1e9) > spare:
        return f"The longest request needs {needed:,.1f} GB of cache, and the weights leave {spare:,.1f}."
    return None


def _candidates(question: Question) -> tuple[list[Deployment], list[Rejected]]:
    """The deployments that fit, and the others."""
    fitting, rejected, longest = [], [], question.longest_request
    for gpu, count in product(question.gpus, question.tensor_parallel):
        for drafter in question.drafters:
            deployment = _deployment(question, gpu, count, drafter)
            if not (reason := _misfit(deployment, longest)):
                fitting.append(deployment)
                continue
            rejected.append(Rejected(gpu, count, None if drafter == NONE else drafter, None, reason))
            if drafter == NONE:  # then none fits with a drafter either
                break
    return fitting, rejected


def _with_savings(rows: Sequence[Row], row: Row) -> Row:
    """What a split saves is the same for any load, until it is rounded to whole replicas."""
    without_us = {
        other.drafter: other.load_per_replica
        for other in rows
        if (other.gpu, other.tensor_parallel) == (row.gpu, row.tensor_parallel) and other.controller != "auto"
    }
    plain, fixed = without_us.get(NONE), without_us.get(row.drafter)
    return replace(
        row,
        speculation_saves=1 - plain / fixed if plain and fixed and row.drafter != NONE else None,
        controller_saves=1 - fixed / row.load_per_replica if fixed and row.controller == "auto" else None,
    )


def _fleet(row: Row) -> str:
    hourly = f" (${row.cost_per_hour:,.2f} an hour)" if row.cost_per_hour else ""
    return f"{row.gpus:,} {row.gpu}{hourly}"


def _verdict(question: Question, rows: Sequence[Row]) -> str:
    best = rows[0]
    replicas = f"{best.replicas:,} replica{'s' * (best.replicas > 1)}"
    drafter = "no drafter" if best.drafter == NONE else best.drafter
    sentences = [
        f"Best, in simulation: {_fleet(best)}, as {replicas} at tensor parallel {best.tensor_parallel}, with "
        f"{drafter} and the controller {best.controller}."
    ]
    was_tried = {"off": True, "fixed": len(question.drafters) > 1, "auto": question.engine == "vllm"}
    for kind, name in KINDS.items():
        if was_tried[kind] and kind != best.kind:
            rival = next((row for row in rows if row.kind == kind), None)
            sentences.append(f"{name} needs {_fleet(rival)}." if rival else f"{name} misses the targets.")
    return " ".join(sentences)


def _remedy(rejected: Sequence[Rejected]) -> str:
    if any(each.fits for each in rejected):
        return (
            "No split meets these targets, with any number of replicas. Raise --slo-ttft or --slo-tpot, "
            "lower --attainment, add a faster GPU to --gpus, or narrow the weights (MODEL@fp8)."
        )
    return (
        "No split fits this model and its longest request. Add a larger GPU to --gpus, allow another "
        "--tensor-parallel, narrow the weights or the cache (@fp8, @4bit, @kv8), or shorten the requests."
    )


def _assumptions(question: Question, recorded: RecordingSet) -> list[str]:
    """Those that hold for every row."""
    scenario, heads = question.scenario, [name for name in question.drafters if name in HEADS]
    sentences = assumed(recorded.about, "texts") if len(question.drafters) > 1 else []
    if heads:
        sentences += assumed(recorded.about, "acceptance")
        sentences.append(
            f"That acceptance is assumed for {' and '.join(heads)}, and was not measured on your model or "
            "traffic. What speculation saves depends on it."
        )
    if NGRAM in question.drafters:
        sentences.append("N-gram lookup finds as much in your texts as it did in those recordings.")
    if scenario.trace:
        rows = len(scenario.trace)
        stretch = f"{min(rows, SEARCH_REQUESTS):,} consecutive requests of the trace's {rows:,}"
        sentences.append(f"Each replica gets the lengths and bursts of {stretch}, at its share of the rate.")
    else:
        prompt, output = scenario.lengths or (0, 0)
        sentences.append(
            f"Every prompt has {prompt:,} tokens and every answer {output:,} (see --lengths). "
            f"Each replica gets an equal share of {scenario.pattern} arrivals."
        )
    if question.users:
        sentences.append(
            f"Each user waits for an answer, and then thinks for {question.think_time:g} s (see "
            "--think-time). They are simulated as open arrivals at the rate that results, which overstates "
            "the queues of a few users."
        )
    sentences.append(
        f"A batch has at most {BATCH_LIMIT:,} sequences. Without specrl's controller each pass is filled to "
        f"{ENGINES[question.engine]:,} tokens, first come, first served. No prefix is shared, and no "
        "replica is spare."
    )
    if question.engine != "vllm":
        sentences.append("specrl's controller and the serving command are for vLLM, so both are left out.")
    return sentences
