"""A tiny model with an end token, tokens of several characters, and chat templates that know tools."""

import json

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tests.tiny import CHAT_TEMPLATE, blurred, build_model, save_model

VOCAB = 384  # the tokenizer has fewer, as with a padded embedding table
PERSON = {
    "type": "object",
    "properties": {
        "given_name": {"type": "string", "maxLength": 6},
        "age_in_years": {"type": "integer", "minimum": 0, "maximum": 120},
        "colours": {"type": "array", "items": {"enum": ["crimson", "türkis"]}, "maxItems": 3},
    },
    "required": ["given_name", "age_in_years", "colours"],
    "additionalProperties": False,
}
_TURNS = (
    "{% for t in tools or [] %}{{ t.function.name }}{% endfor %}{% for m in messages %}<{{ m.role }}>"
    "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.arguments | tojson }}{% endfor %}\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
# specrl tells a format by the markers that its template spells.
TEMPLATES = {
    "qwen": "{# <tool_call> <think> #}" + _TURNS,
    "qwen-xml": "{# <tool_call> <function= <think> #}" + _TURNS,
    "llama": "{# <|start_header_id|> #}" + _TURNS,
    "no tools": CHAT_TEMPLATE,
}


def chat_tokenizer(template="qwen"):
    raw = Tokenizer(models.BPE())
    raw.pre_tokenizer, raw.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=330, initial_alphabet=alphabet, show_progress=False)
    raw.train_from_iterator([json.dumps(PERSON)], trainer)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=raw, eos_token="<|end|>")
    if template.startswith("qwen"):
        tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>"])
    tokenizer.chat_template = TEMPLATES[template]
    return tokenizer


def chat_pair(folder, template="qwen"):
    """The folders of a target and its draft model."""
    model, tokenizer = build_model(vocab_size=VOCAB), chat_tokenizer(template)
    return save_model(model, folder / "target", tokenizer), save_model(
        blurred(model), folder / "draft", tokenizer
    )
