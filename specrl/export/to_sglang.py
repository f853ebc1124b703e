"""An `sglang serve` command."""

import json
import shlex

from specrl.engine.errors import InputError
from specrl.engine.vllm.command import BLOCK_METHODS
from specrl.export.format import Format, Rendered
from specrl.export.pair import Pair
from specrl.export.static_settings import Draft, Static

ALGORITHMS = {
    "draft_model": "STANDALONE",
    "eagle": "EAGLE",
    "eagle3": "EAGLE3",
    "mtp": "NEXTN",
    "dflash": "DFLASH",
    "dspark": "DSPARK",
}
TABLE_METHODS = ("eagle", "eagle3", "mtp")
TABLE_FILE = "specrl-adaptive.json"
RUNNING_REQUESTS = 256  # SGLang lowers this itself to what its cache can hold
SHARES_LOOKUP = (
    "SGLang's lookup drafts from all requests' texts, which lets one client time what another sent or was "
    "sent. Use it only for clients that trust each other."
)


def _takes_table(static: Static, pair: Pair) -> bool:
    return not static.is_lookup and pair.method in TABLE_METHODS


def _express(static: Static, pair: Pair) -> Static:
    return (static if _takes_table(static, pair) else static.single()).changed(lambda d: Draft(d.depth))


def _render(static: Static, pair: Pair) -> Rendered:
    words = ["sglang", "serve", "--model-path", pair.target]
    if static.is_off:
        return shlex.join(words), []
    notes = [SHARES_LOOKUP] if static.is_lookup else _require_loadable(pair)
    running = max(RUNNING_REQUESTS, *static.depths)
    words += ["--max-running-requests", str(running)]
    notes.append("Without --max-running-requests, speculation limits SGLang to 48. Set it for your load.")
    for name, value in _flags(static, pair).items():
        words += [f"--speculative-{name}", str(value)]
    if not _takes_table(static, pair):
        notes.append("SGLang has a table of depths only for EAGLE and MTP, so this is one depth.")
    if len(static.depths) == 1:
        return shlex.join(words), notes
    table = json.dumps({size: {"candidate_steps": [steps]} for size, steps in static.depths.items()})
    words += ["--speculative-adaptive", "--speculative-adaptive-config", TABLE_FILE]
    notes.append("SGLang looks a batch up in the table after padding it to a CUDA graph's size.")
    return f"echo {shlex.quote(table)} > {TABLE_FILE}\n{shlex.join(words)}", notes


def _flags(static: Static, pair: Pair) -> dict[str, object]:
    depth = static.first.depth
    tokens = {"num-draft-tokens": depth + 1}  # SGLang counts the token that the draft follows
    if static.is_lookup:
        return {"algorithm": "NGRAM", "ngram-max-bfs-breadth": 1, **tokens}
    flags: dict[str, object] = {"algorithm": ALGORITHMS[pair.method]}
    if not pair.is_bundled:
        flags["draft-model-path"] = pair.draft
    if pair.method == "dspark":  # a count of tokens alone is refused unless it is the checkpoint's
        flags["dspark-block-size"] = depth
    if pair.method not in BLOCK_METHODS:  # a block is one step, and any other number is refused
        flags |= {"num-steps": depth, "eagle-topk": 1}
    return flags | tokens


def _require_loadable(pair: Pair) -> list[str]:
    """Refuses a drafter that SGLang is known not to load. Returns notes on what remains in doubt."""
    if unequal := pair.unequal_vocabularies:
        raise InputError(
            f"{unequal}, and SGLang refuses such a pair. Train with a draft model whose vocab_size is the "
            "target's, or with --draft ngram; or use --to vllm-0.32."
        )
    notes = pair.unchecked_vocabularies("SGLang cannot serve the pair.")
    if pair.is_speculators_format:
        layers = pair.draft_group("transformer_layer_config")
        is_whole = pair.draft_config.get("draft_vocab_size") in (None, layers.get("vocab_size"))
        if not (pair.method == "dspark" and layers.get("model_type") == "qwen3" and is_whole):
            raise InputError(
                f"{pair.draft} is in the `speculators` format. In that format SGLang reads only a DSpark "
                "head with Qwen3 layers and the whole vocabulary. Use a head in its authors' format, "
                "or --to vllm."
            )
        notes.append("A head in the `speculators` format needs SGLang 1.0.1 or later.")
    if pair.block_depth:
        notes.append("SGLang shortens the head's block to the depth, which can change its acceptance.")
    return notes


FORMAT = Format(_express, _render, tuple(ALGORITHMS))
