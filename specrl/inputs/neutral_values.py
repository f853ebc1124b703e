"""OpenAI's and vLLM's parameters that specrl lacks, with the values at which they have no effect.

Clients send these by default, so the server and the readers of prompt files both accept those values.
"""

NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("tools", "functions", "bad_words", "suffix"), ([], "")),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    **dict.fromkeys(("best_of", "length_penalty"), (1,)),
    **dict.fromkeys(("skip_special_tokens", "add_generation_prompt"), (True,)),
    **dict.fromkeys(
        ("echo", "use_beam_search", "include_stop_str_in_output", "continue_final_message"), (False,)
    ),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
}
