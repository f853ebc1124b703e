"""Tiny seeded float32 models, saved as ordinary model folders, and ways to run them."""

import copy
from pathlib import Path

import torch
import transformers

from specrl.engine.config import EngineConfig
from specrl.engine.control.plan import Plan
from specrl.engine.control.rules import OFF
from specrl.engine.load import load_engine
from specrl.engine.models.checkpoints import byte_tokenizer
from specrl.engine.requests import Output

CHAT_TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}<assistant>"


def build_model(model_type="llama", seed=0, **overrides):
    settings = {
        "vocab_size": 256,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 2048,
        "initializer_range": 0.15,  # large enough that the text depends on its context
        "bos_token_id": None,
        "eos_token_id": None,
        "pad_token_id": None,
    }
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **settings | overrides)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def blurred(model, amount=0.01):
    """A copy that agrees with `model` on roughly two tokens in three."""
    other = copy.deepcopy(model)
    torch.manual_seed(1)
    with torch.no_grad():
        for parameter in other.parameters():
            parameter += amount * torch.randn_like(parameter)
    return other


def save_model(model, folder: Path, tokenizer=None) -> str:
    if tokenizer is None:
        tokenizer = byte_tokenizer()
        tokenizer.chat_template = CHAT_TEMPLATE
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def open_tiny(target, draft, backend=None, **settings):
    return load_engine(EngineConfig(target=target, draft=draft, **{"device": "cpu"} | settings), backend)


class Scripted:
    """A controller from a function of the observation that returns depths or a Plan."""

    priors = None

    def __init__(self, choose):
        self.choose = choose

    def decide(self, observation):
        plan = self.choose(observation)
        return plan if isinstance(plan, Plan) else Plan.of_depths(plan)


def run(engine, requests, controller=OFF, texts=True):
    """Each request's whole Output, in order, and every step's record."""
    pieces = {engine.submit(request): [] for request in requests}
    records = []
    while engine.num_requests:
        if record := engine.advance(controller):
            records.append(record)
            for output in record.outputs:
                pieces[output.id].append(output)
    if not texts:  # the twin has none
        return [], records
    outputs = [
        Output(
            request_id,
            [token for part in parts for token in part.token_ids],
            "".join(part.text for part in parts),
            [entry for part in parts for entry in part.logprobs or ()],
            parts[-1].finish_reason,
        )
        for request_id, parts in pieces.items()
    ]
    return outputs, records
