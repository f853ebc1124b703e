"""Tokenizers, templates and configurations as published models have them."""

import pytest
import torch
import transformers

from specrl import LLM, InputError, SamplingParams
from specrl.engine.builtin.detokenizer import TextStream
from specrl.engine.models.checkpoints import byte_tokenizer, load_tokenizer
from specrl.engine.models.tokenizer import Tokenizer
from specrl.engine.requests import Request
from tests.tiny import build_model, open_tiny, run, save_model

PIECES = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
PIECES += ["▁", "i", "s", "t", "▁i", "▁it", "▁is", "▁blue", "."]


@pytest.fixture(scope="module")
def sentencepiece():
    vocab = {piece: index for index, piece in enumerate(PIECES)}
    merges = [("▁", "i"), ("▁i", "t"), ("▁i", "s")]
    source = transformers.LlamaTokenizer(vocab=vocab, merges=merges, add_bos_token=True)
    source.add_tokens(["<|user|>"], special_tokens=True)
    return Tokenizer(source)


def streamed(tokenizer, prompt, answer, stop=(), min_tokens=0):
    prompt, answer = (tokenizer.source.convert_tokens_to_ids(text.split()) for text in (prompt, answer))
    stream, text = TextStream(tokenizer, stop, prompt, min_tokens), ""
    for count, token in enumerate(answer, 1):
        if not stream.stopped:
            text += stream.push([token], is_last=count == len(answer))[0]
    return text


@pytest.mark.parametrize("prompt", ["<s> ▁it ▁is", "<s>", "<s> ▁it <|user|>", "▁it <0xC3> <0xA9>"])
@pytest.mark.parametrize("answer", ["▁blue .", "▁ ▁ ▁it", "s ▁is", "<0xC3> <0xA9> ▁it", "<|user|> ▁it"])
def test_prompt_and_answer_join_as_all_their_ids_decode(sentencepiece, prompt, answer):
    def decode(pieces):
        return sentencepiece.decode(sentencepiece.source.convert_tokens_to_ids(pieces.split()))

    assert decode(prompt) + streamed(sentencepiece, prompt, answer) == decode(f"{prompt} {answer}")


@pytest.mark.parametrize(
    ("stop", "min_tokens", "wanted"),
    [
        ([" blue"], 0, ""),
        ([" blue"], 1, " blue it."),
        (["<|user|>"], 0, " blue"),
        (["<|user|>"], 2, " blue it."),
        ([".<|user|>", "never"], 0, " blue it"),
        (["never<|user|>"], 0, " blue it. blue"),
        (["<|"], 0, " blue it. blue"),
    ],
)
def test_stops_see_first_spaces_and_special_tokens(sentencepiece, stop, min_tokens, wanted):
    assert streamed(sentencepiece, "▁is", "▁blue <|user|> ▁it . <|user|> ▁blue", stop, min_tokens) == wanted


def test_both_the_tokenizers_eos_and_the_configurations_end_a_text(tmp_path):
    source = byte_tokenizer()
    source.add_special_tokens({"eos_token": "<|end|>"})
    model = build_model(eos_token_id=7)
    assert load_tokenizer(save_model(model, tmp_path, source), model.config).eos_ids == {7, 256}


def test_a_chat_that_breaks_the_template_fails_alone(tmp_path):
    source = byte_tokenizer()
    source.chat_template = (
        "{% for m in messages %}{{ m.content + (1 if m.role == 'system' else '') }}{% endfor %}"
    )
    llm = LLM(target=save_model(build_model(), tmp_path, source), draft="ngram", device="cpu")
    good, bad = llm.generate(["Hi", [{"role": "system", "content": "Be brief."}]], SamplingParams(3))
    assert len(good.token_ids) == 3
    assert "chat template refuses" in bad.error


def rope(kind, **more):
    return {"rope_type": kind, "rope_theta": 1e4, "factor": 4.0, **more}


LONGROPE = rope(
    "longrope", original_max_position_embeddings=32, short_factor=[1.0] * 8, long_factor=[3.0] * 8
)


@pytest.mark.parametrize(
    ("family", "parameters", "stated", "default"),
    [
        ("llama", rope("yarn", original_max_position_embeddings=32), 32, 128),
        ("llama", rope("yarn", original_max_position_embeddings=32), 128, 128),
        ("llama", rope("linear"), 32, 32),
        ("llama", LONGROPE, 128, 32),
        ("phi3", LONGROPE, 128, 32),
    ],
)
def test_scaled_rotations_reach_their_scaled_length(tmp_path, family, parameters, stated, default):
    more = {"original_max_position_embeddings": 32} if family == "phi3" else {}
    model = build_model(family, rope_parameters=dict(parameters), max_position_embeddings=stated, **more)
    folder, prompt = save_model(model, tmp_path), list(range(100))
    assert open_tiny(folder, "ngram").max_model_len == default
    with pytest.raises(InputError, match="reaches only 128"):
        open_tiny(folder, "ngram", max_model_len=129)
    engine = open_tiny(folder, "ngram", max_model_len=128)
    request, short = Request(prompt, SamplingParams(8)), Request([1, 2, 3], SamplingParams(20))
    wanted = list(prompt)
    for _ in range(8):
        wanted.append(int(model(torch.tensor([wanted])).logits[0, -1].argmax()))
    together = run(engine, [request, short])[0]
    assert together[0].token_ids == wanted[100:]
    assert together[1].token_ids == run(engine, [short])[0][0].token_ids


def test_a_tokenizer_loads_without_either_configuration(tmp_path):
    byte_tokenizer().save_pretrained(tmp_path)
    assert load_tokenizer(str(tmp_path), revision=None, trust_remote_code=False).eos_ids == set()
