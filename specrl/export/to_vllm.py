"""A `vllm serve` command: for a policy itself, or for its best static setting."""

import json
import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from specrl.engine.config import NGRAM, SUFFIX
from specrl.engine.errors import InputError
from specrl.engine.policy.agent import Agent
from specrl.engine.policy.file import Policy
from specrl.engine.vllm.command import (
    BLOCK_METHODS,
    SUFFIX_CACHE_KEY,
    release_of,
    serve_command,
    server_program,
    speculative_config,
)
from specrl.export.format import Format, Rendered
from specrl.export.pair import Pair
from specrl.export.static_settings import Draft, Static

MIXED_VOCABULARY_KEY = "use_heterogeneous_vocab"
ROUND_METHODS = ("draft_model", "eagle", "eagle3", "mtp")
NEEDS_TARGETS = (
    "It needs latency targets: set SPECRL_SLO_TTFT and SPECRL_SLO_TPOT, or send them with requests."
)
HOW_TO_SHARE = (
    f"With {SUFFIX_CACHE_KEY} above 0, suffix drafts from earlier answers too. "
    "That is faster, but lets one client time what another was sent."
)
VERIFIES_FILLER = (
    "On a GPU, vLLM fills and verifies the whole draft of a request that has no match. So lookup costs more "
    "than was simulated, a higher prompt_lookup_min saves nothing, and less of the gain is kept."
)


@dataclass(frozen=True)
class Release:
    version: str
    other: str  # the `--to` for whatever this one lacks
    lacks_methods: tuple[str, ...]
    lacks_keys: tuple[str, ...]  # vLLM does not start with a key that it does not know
    has_first_runner: bool  # only that runner maps between vocabularies, or runs EAGLE in parallel

    @property
    def format(self) -> Format:
        return Format(_express, self._render, None)

    def serve_policy(self, policy: Policy, path: Path, pair: Pair) -> Rendered:
        about, notes = self._servable(pair)
        return serve_command(replace(policy, about=about), path, release_of(self.version)), [
            "This runs the policy itself, in vLLM's scheduler. Install specrl beside vLLM.",
            *_agent_notes(policy),
            *([NEEDS_TARGETS] if policy.objective == "goodput" else []),
            *notes,
        ]

    def _render(self, static: Static, pair: Pair) -> Rendered:
        words = [*server_program(), pair.target]
        if static.is_off:
            return shlex.join(words), []
        about, notes = ({"draft": NGRAM}, [VERIFIES_FILLER]) if static.is_lookup else self._servable(pair)
        config = speculative_config(about, static.depths)
        if static.is_lookup:
            config["prompt_lookup_min"] = min(static.first.min_match, config["prompt_lookup_max"])
        if len(static.depths) > 1:
            notes += _table_notes(static, pair)
        elif not static.is_lookup and not _takes_table(pair):
            notes.append(f"This is one depth, since a table stops vLLM 0.32 when {pair.method} drafts.")
        notes.append("To run a policy itself inside vLLM, train it with `specrl train --engine vllm`.")
        return shlex.join([*words, "--speculative-config", json.dumps(config)]), notes

    def _servable(self, pair: Pair) -> tuple[dict[str, Any], list[str]]:
        """The pair's description as this release serves it, and notes on that."""
        self._require_settings(pair)
        about, notes = pair.about, []
        if pair.method == SUFFIX:
            notes += [HOW_TO_SHARE, "On vLLM 0.32, suffix needs the package arctic-inference."]
        if pair.speculation.get(MIXED_VOCABULARY_KEY):
            return about, notes
        if unequal := pair.unequal_vocabularies:
            if not self.has_first_runner:
                raise InputError(
                    f"{unequal}, and vLLM {self.version} refuses such a pair. Train with a draft model whose "
                    f"vocab_size is the target's, or with --draft ngram; or use --to {self.other}."
                )
            given = (about.get("engine_args") or {}) | {f"speculative_config.{MIXED_VOCABULARY_KEY}": True}
            about = about | {"engine_args": given}
            notes.append(f"{unequal}. {MIXED_VOCABULARY_KEY} allows that, on vLLM's first model runner.")
        return about, notes + pair.unchecked_vocabularies(
            "vLLM does not start: export again where they are."
            if self.has_first_runner
            else f"vLLM {self.version} cannot serve the pair."
        )

    def _require_settings(self, pair: Pair) -> None:
        lacking = [f"the method {pair.method}"] if pair.method in self.lacks_methods else []
        lacking += [f"the setting {key}" for key in self.lacks_keys if key in pair.speculation]
        if _drafts_rounds_at_once(pair) and not self.has_first_runner:
            lacking.append(f"parallel_drafting for {pair.method}")
        if lacking:
            raise InputError(
                f"This policy was trained with {' and '.join(lacking)}, which vLLM {self.version} does not "
                f"have. Train one without, or use --to {self.other}."
            )


RELEASES = {
    "vllm": Release(
        "0.36",
        "vllm-0.32",
        ("medusa", "mlp_speculator", "custom_class"),
        (MIXED_VOCABULARY_KEY, "disable_eagle_block_drop", "disable_padded_drafter_batch"),
        has_first_runner=False,
    ),
    "vllm-0.32": Release(
        "0.32",
        "vllm",
        ("dfly", "single_forward", "double_forward"),
        (
            *("subfolder", "speculator_options", "suffix_decoding_corpus_tokens", "xpress_topc"),
            *("draft_decode_context_parallel_size", "draft_enable_eplb"),
            *("draft_lm_head_quantization", "draft_temperature_scale"),
            *("fly_entropy_threshold", "fly_entropy_top_k", "fly_window_size"),
            *("prefill_context_kv_only", "prefill_skip_draft_verification"),
        ),
        has_first_runner=True,
    ),
}


def _drafts_rounds_at_once(pair: Pair) -> bool:
    return pair.method in ROUND_METHODS and bool(pair.speculation.get("parallel_drafting"))


def _takes_table(pair: Pair) -> bool:
    """On 0.32 the other drafters assert that their depth stays, or size their buffers by it."""
    return pair.method in (*ROUND_METHODS, *BLOCK_METHODS) and not _drafts_rounds_at_once(pair)


def _express(static: Static, pair: Pair) -> Static:
    static = static if static.is_lookup or _takes_table(pair) else static.single()
    deepest, min_match = max(static.depths.values()), static.first.min_match
    if not static.is_lookup and (layers := pair.prediction_layers) and deepest > layers:
        deepest -= deepest % layers  # beyond the layers, vLLM takes only multiples of their number
    return static.changed(lambda draft: Draft(min(draft.depth, deepest), min_match))


def _table_notes(static: Static, pair: Pair) -> list[str]:
    notes = [
        "Under data parallelism vLLM drops the table and always drafts its greatest depth: "
        "0.36 for a mixture of experts, and 0.32 for any model."
    ]
    if not static.is_lookup and pair.method == "draft_model":
        notes.append(
            "With its default runner on a GPU, vLLM 0.32 runs a draft model to the greatest depth at every "
            "batch size, so the table saves only verification. 0.36 saves the drafting too."
        )
    elif not static.is_lookup and (pair.prediction_layers or 1) > 1:
        notes.append("With several prediction layers, vLLM's table saves verification but no drafting.")
    return notes


def _agent_notes(policy: Policy) -> list[str]:
    if not isinstance(agent := policy.controller, Agent):
        return []
    return [f"It needs onnxruntime there too. `planner` decides a batch beyond its {agent.slots} slots."]
