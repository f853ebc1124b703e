"""Settings for transformers' `generate`."""

import json

from specrl.export.format import Format, Rendered
from specrl.export.pair import Pair
from specrl.export.static_settings import LONGEST_MATCH, Static

TOKENIZERS = "tokenizer=tokenizer, assistant_tokenizer=assistant_tokenizer"


def _express(static: Static, _: Pair) -> Static:
    return static.single().changed(lambda draft: draft._replace(min_match=1))


def _render(static: Static, pair: Pair) -> Rendered:
    draft = static.at(1)
    if static.is_off:
        return "{}", []
    if static.is_lookup:
        lookup = {"prompt_lookup_num_tokens": draft.depth, "max_matching_ngram_size": LONGEST_MATCH}
        return json.dumps(lookup, indent=2), ["Use it as `target.generate(**inputs, **config)`."]
    config = {
        "num_assistant_tokens": draft.depth,
        "num_assistant_tokens_schedule": "constant",
        "assistant_confidence_threshold": draft.min_confidence,  # even 0: the default is not
    }
    # transformers demands the tokenizers where the vocabularies' sizes differ, and refuses them elsewhere.
    tokenizers = f", {TOKENIZERS}" if pair.unequal_vocabularies else ""
    notes = [
        f"It belongs to the assistant, {pair.draft}: `assistant.generation_config.update(**config)`, then "
        f"`target.generate(**inputs, assistant_model=assistant{tokenizers})`.",
        *pair.unchecked_vocabularies(f"`generate` also needs `{TOKENIZERS}`."),
    ]
    if draft.min_confidence:
        notes.append("With scikit-learn installed, transformers refits the threshold as it runs.")
    return json.dumps(config, indent=2), notes


FORMAT = Format(_express, _render, ("draft_model",), batch_1_only=True)
