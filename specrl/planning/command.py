"""The `vllm serve` command for a row of a plan, with the limits under which it was simulated."""

import json
import os
import shlex

from specrl.engine.config import BATCH_LIMIT, NGRAM
from specrl.engine.costs.deployment import MEMORY_SHARE, NONE
from specrl.engine.costs.gpus import ENGINES
from specrl.engine.costs.shapes import PRECISIONS
from specrl.engine.policy.rules import Rule
from specrl.engine.vllm.command import SCHEDULER, WORKER, speculative_config, steered_config
from specrl.planning.answer import Row
from specrl.planning.question import Model, Question
from specrl.planning.sizing import MAX_DEPTH, rule_named

PLACEHOLDER = "YOUR_MODEL"


def _model_words(model: Model) -> tuple[list[str], list[str]]:
    """The checkpoint and its precision, and notes on them."""
    shape, published = model.shape, model.published
    is_requantised = (shape.dense, shape.experts) != (published.dense, published.experts)
    was_whole = min(published.dense.precision.bits, published.experts.precision.bits) >= 16
    on_loading = is_requantised and was_whole and shape.dense.precision == PRECISIONS["fp8"]
    words, notes = [os.path.expanduser(model.name)], []
    if is_requantised and not on_loading:
        words = [PLACEHOLDER]
        notes = [f"Replace {PLACEHOLDER} with a checkpoint in {shape.dense.precision.bits:.0f}-bit weights."]
    elif shape.is_guessed or os.path.isfile(words[0]):
        words, notes = [PLACEHOLDER], [f"Replace {PLACEHOLDER} with the model's hub name or folder."]
    words += ["--quantization", "fp8"] if on_loading else []
    return words + (["--kv-cache-dtype", "fp8"] if shape.cache_bits < 16 else []), notes


def serve_command(question: Question, row: Row) -> tuple[str, list[str]]:
    """For one replica, and notes on using it."""
    words, notes = _model_words(question.model)
    limits = {
        "--tensor-parallel-size": row.tensor_parallel,
        "--gpu-memory-utilization": MEMORY_SHARE,
        "--max-model-len": question.longest_request,
        "--max-num-seqs": BATCH_LIMIT,
        "--max-num-batched-tokens": ENGINES[question.engine],
    }
    words += [str(word) for pair in limits.items() for word in pair]
    notes.append("--max-model-len is the load's longest request. Raise it to admit longer ones.")
    if row.drafter != NONE:
        head = f"YOUR_{row.drafter.upper()}_HEAD"
        draft = {NGRAM: NGRAM, "mtp": words[0]}.get(row.drafter, head)
        about = {"target": words[0], "draft": draft, "draft_method": row.drafter}
        if not isinstance(rule := rule_named(row.controller), Rule):
            config = steered_config(about, MAX_DEPTH, BATCH_LIMIT)
        else:
            setting = rule.setting(1)
            config = speculative_config(about, {1: setting.depth or setting.lookup_depth})
            config |= {"prompt_lookup_min": setting.lookup_from} if setting.lookup_from else {}
        words += ["--speculative-config", json.dumps(config)]
        notes += [f"Replace {head} with a head that was trained for this model."] if draft == head else []
    variables = []
    if row.controller == "auto":
        words += ["--scheduler-cls", SCHEDULER]
        words += [] if row.drafter in (NONE, NGRAM) else ["--worker-cls", WORKER]
        targets = question.scenario.targets
        variables = [f"SPECRL_SLO_TTFT={s:g}" for s in targets.ttft]
        variables += [f"SPECRL_SLO_TPOT={s:g}" for s in targets.tpot]
        notes.append("Install specrl beside vLLM.")
        if any(each.slo_ttft or each.slo_tpot for each in question.scenario.trace):
            notes.append("Send each request's own targets in vllm_xargs, as slo_ttft and slo_tpot.")
    if row.replicas > 1:
        notes.append(f"Run {row.replicas:,} of these behind a load balancer.")
    return " ".join([*variables, shlex.join(["vllm", "serve", *words])]), notes
