"""`specrl workload`: show how a prompt or arrival file is read."""

import json
import statistics
from collections.abc import Sequence
from dataclasses import asdict
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, Any

import typer

from specrl.cli.file_flags import Sheet, column_flags
from specrl.cli.options import PromptField, with_flags
from specrl.engine.errors import InputError
from specrl.inputs.arrivals import Arrival, arrivals_from_records
from specrl.inputs.columns import COLUMN_ADVICE, Columns
from specrl.inputs.fields import Record, fold
from specrl.inputs.prompts import FIELD_ADVICE, Prompt, names_prompt, prompts_from_records
from specrl.inputs.records import read_records

_SHOWN_REQUESTS = 10
_SHOWN_CHARS = 80
_PEEKED_RECORDS = 1000  # among which to find one with named fields


@with_flags(columns=column_flags)
def workload(
    columns: dict[str, Any],
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A file of prompts or of arrivals.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print every request, in one JSON object.")] = False,
    prompt_field: PromptField = None,
    sheet: Sheet = None,
) -> None:
    """Show how a prompt or arrival file is read. Loads no model.

    Example: specrl workload prompts.jsonl
    """
    if columns and prompt_field is not None:
        raise InputError("--prompt-field is for prompts, and the flags for columns are for a trace. Choose.")
    trace = Columns(**columns)
    # The file is read once, so that it can be a pipe.
    records = read_records(
        file,
        lambda names: (not columns and names_prompt(names, prompt_field)) or trace.are_in(names),
        COLUMN_ADVICE if columns else f"{FIELD_ADVICE} {COLUMN_ADVICE}",
        sheet,
    )
    first = list(islice(records, _PEEKED_RECORDS))
    records = chain(first, records)
    if columns or (prompt_field is None and _holds_arrivals(first)):
        arrivals = arrivals_from_records(file, records, trace)
        typer.echo(_to_json("arrivals", arrivals) if as_json else _describe_arrivals(arrivals))
        return
    prompts = prompts_from_records(file, records, prompt_field)
    typer.echo(_to_json("prompts", prompts) if as_json else _describe_prompts(prompts))
    errors = [prompt.error for prompt in prompts if prompt.error]
    for error in errors:
        typer.echo(_printable(error), err=True)
    if errors:
        raise typer.Exit(2)


def _holds_arrivals(records: Sequence[Record]) -> bool:
    first = next((record.value for record in records if isinstance(record.value, dict)), {})
    names = {fold(name) for name in first}
    return Columns().are_in(names) and not names_prompt(names)


def _to_json(kind: str, requests: Sequence[Prompt] | Sequence[Arrival]) -> str:
    return json.dumps({"kind": kind, "requests": [asdict(request) for request in requests]})


def _describe_prompts(prompts: Sequence[Prompt]) -> str:
    num_bad = sum(prompt.error is not None for prompt in prompts)
    num_chats = sum(prompt.messages is not None for prompt in prompts)
    summary = f"Prompts: {len(prompts) - num_bad:,} (chats: {num_chats:,}). Bad records: {num_bad:,}."
    rows = [f"{prompt.line:>6}  {_describe_prompt(prompt)}" for prompt in prompts[:_SHOWN_REQUESTS]]
    return "\n".join([summary, "", f"{'line':>6}  prompt", *rows, *_remainder(len(prompts))])


def _describe_prompt(prompt: Prompt) -> str:
    if prompt.error:
        return "(bad record)"
    text = prompt.messages[-1]["content"] if prompt.messages else prompt.text or ""
    notes = [f"{name}={value!r}" for name, value in prompt.settings.items()]
    if prompt.raw:
        notes.insert(0, "no chat template")
    if prompt.messages:
        notes.insert(0, f"chat of {len(prompt.messages)}")
    if prompt.custom_id is not None:
        notes.insert(0, f"id {prompt.custom_id}")
    excerpt = text[:_SHOWN_CHARS] + ("..." if len(text) > _SHOWN_CHARS else "")
    return _printable(f"{excerpt}  ({', '.join(notes)})" if notes else excerpt)


def _describe_arrivals(arrivals: Sequence[Arrival]) -> str:
    span = arrivals[-1].time
    rate = f" ({(len(arrivals) - 1) / span:,.2f} a second)" if span > 0 else ""
    num_targets = sum(arrival.slo_ttft is not None or arrival.slo_tpot is not None for arrival in arrivals)
    rows = [
        f"{arrival.time:>12.3f}  {arrival.prompt_tokens:>13}  {arrival.output_tokens:>13}"
        for arrival in arrivals[:_SHOWN_REQUESTS]
    ]
    return "\n".join(
        [
            f"Arrivals: {len(arrivals):,} over {span:,.1f} s{rate}. With a latency target: {num_targets:,}.",
            f"Prompt tokens: {_spread([arrival.prompt_tokens for arrival in arrivals])}",
            f"Output tokens: {_spread([arrival.output_tokens for arrival in arrivals])}",
            "",
            f"{'time (s)':>12}  prompt tokens  output tokens",
            *rows,
            *_remainder(len(arrivals)),
        ]
    )


def _spread(counts: Sequence[int]) -> str:
    return f"min {min(counts):,}, median {statistics.median(counts):,.1f}, max {max(counts):,}"


def _remainder(num_requests: int) -> list[str]:
    num_hidden = num_requests - _SHOWN_REQUESTS
    return [f"... and {num_hidden:,} more; --json shows them all."] if num_hidden > 0 else []


def _printable(text: str) -> str:
    """Spell out whatever a terminal would act on: escapes, line ends, changes of direction."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
