"""What a vLLM server's flags leave on the table, to be said as it starts."""

import json
from collections.abc import Iterator
from typing import Any

from specrl.engine.vllm.command import TABLE_KEY, WORKER, drafts_in_rounds, graph_table, table_rows
from specrl.engine.vllm.setup import Setup, has_second_runner


def _has_graphs_for_all(table: list[list[int]], setup: Setup) -> bool:
    """Whether each depth is listed for a batch that is nearly the largest."""
    rows = sorted(row for row in table if row[0] <= setup.max_batch_size)
    listed = {depth for _, end, depth in rows if end >= setup.max_batch_size - setup.max_depth}
    return listed | {rows[-1][2]} >= set(range(setup.max_depth + 1))


def start_up_warnings(vllm_config: Any, setup: Setup) -> Iterator[str]:
    if (speculation := vllm_config.speculative_config) is None:
        yield "Without --speculative-config there are no drafts, so specrl schedules only prompts."
        return
    if vllm_config.parallel_config.data_parallel_size > 1:
        yield "Data-parallel ranks that share experts pad to the largest, so all drafts stay whole."
        return
    if not setup.shortens:
        yield "This vLLM goes wrong on shortened drafts for this model, so all stay whole."
        return
    table, in_rounds = getattr(speculation, TABLE_KEY), drafts_in_rounds(speculation.method or "")
    # The first model runner gives up its full graphs for a table, and some of its drafters refuse one.
    needs_table = setup.needs_one_depth and has_second_runner(vllm_config)
    if needs_table and setup.max_batch_size <= setup.max_depth:
        yield f"Only with --max-num-seqs {setup.max_depth + 1} or more can each depth have a full CUDA graph."
    elif needs_table and not (table and _has_graphs_for_all(table, setup)):
        rows = table_rows(graph_table(setup.max_depth, setup.max_batch_size, falls=in_rounds))
        yield (
            "Some depths will have no full CUDA graph, and be slow. "
            f'Put "{TABLE_KEY}": {json.dumps(rows)} in --speculative-config.'
        )
    if speculation.method == "draft_model" and setup.has_table and not setup.varies_rounds:
        yield "This vLLM runs all rounds of a draft model. Use 0.36, or set VLLM_USE_V2_MODEL_RUNNER=0."
    if speculation.method == "draft_model" and not setup.skips:
        yield f"The draft model runs even at depth 0. To let specrl skip it, add --worker-cls {WORKER}."
