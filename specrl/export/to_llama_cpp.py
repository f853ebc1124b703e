"""A `llama-server` command."""

import shlex
from pathlib import PurePath

from specrl.export.format import Format, Rendered
from specrl.export.pair import Pair
from specrl.export.static_settings import Static


def _express(static: Static, _: Pair) -> Static:
    # Its lookup drafts nothing, silently, if the n-gram is longer than the draft.
    return static.single().changed(lambda draft: draft._replace(min_match=min(draft.min_match, draft.depth)))


def _render(static: Static, pair: Pair) -> Rendered:
    draft = static.at(1)
    target_file, draft_file = (f"{PurePath(name).name}.gguf" for name in (pair.target, pair.draft))
    notes = ["Put the paths of your own GGUF files in place of these."]
    flags: dict[str, object]
    if static.is_off:
        flags = {"type": "none"}
    elif static.is_lookup:
        flags = {
            "type": "ngram-simple",
            "ngram-simple-size-n": draft.min_match,
            "ngram-simple-size-m": draft.depth,
        }
    else:
        kind = "draft-simple" if pair.method == "draft_model" else f"draft-{pair.method}"
        flags = {"type": kind} | ({} if pair.method == "mtp" else {"draft-model": draft_file})
        flags |= {"draft-n-min": 0, "draft-p-min": draft.min_confidence}
    if not static.is_off:
        flags["draft-n-max"] = draft.depth
    if draft.min_confidence:
        notes.append("llama.cpp drops the token that falls below p-min, which the simulator still verifies.")
    words = [word for name, value in flags.items() for word in (f"--spec-{name}", str(value))]
    return shlex.join(["llama-server", "-m", target_file, *words]), notes


FORMAT = Format(_express, _render, ("draft_model", "eagle3", "mtp"), batch_1_only=True)
