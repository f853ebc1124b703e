"""Tiny seeded float32 models, saved as ordinary model folders, and ways to run them."""

import copy
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers

from specrl.engine.builtin.sampling import Sampler
from specrl.engine.config import EngineConfig
from specrl.engine.core.plan import Plan
from specrl.engine.load import load_engine
from specrl.engine.models.checkpoints import byte_tokenizer
from specrl.engine.models.device_state import DeviceState
from specrl.engine.models.runner import Rows, Runner, Segments
from specrl.engine.models.texts import Texts
from specrl.engine.policy.rules import OFF
from specrl.engine.requests import Output
from specrl.kernels.noise import noise_keys, noise_stream
from specrl.kernels.reference import Backend

CHAT_TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}<assistant>"
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
HYBRID = {
    "num_hidden_layers": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25},
}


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
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings | overrides))
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # it forgets slowly, so that a wrong state shows in the text
            parameter.data.uniform_(-4, -2)
    return model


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


class GraphBackend(Backend):
    """The reference's arithmetic on the GPU's path: state apart from the host's, and padded passes."""

    capturable = skips_padding = True

    def __init__(self):
        super().__init__(torch.device("cpu"), torch.float32)


def all_pages_are_free(engine):
    pools = [runner.pages.pool for runner in (engine.target, engine.drafter.runner)]
    return all(pool.num_free == pool.num_pages for pool in pools)


class Segment(NamedTuple):
    start: int  # tokens already in the cache
    length: int
    pages: list[int]
    num_logits: int


def bare_runner(model, num_pages, kind=Runner, *more):
    return kind(model, Texts(DeviceState(model.backend), 4, model.shape.max_length), num_pages, *more)


@torch.inference_mode()
def forward(runner, tokens, segments):
    """The logits of a pass over pages of the caller's choosing. Tokens past the last segment are ignored."""
    tokens, first = np.asarray(tokens), 0
    for slot, (start, length, pages, _) in enumerate(segments):
        pages = pages[: runner.pages.table.host.shape[1]]
        runner.texts.tokens.put((slot, slice(start, start + length)), tokens[first : first + length])
        runner.pages.table.put((slot, slice(len(pages))), pages)
        runner.pages.cached.put(slot, start)
        first += length
    counts, num_logits = np.array([(segment.length, segment.num_logits) for segment in segments]).T
    return runner.forward(Segments(np.arange(len(segments)), counts, num_logits)).logits.clone()


def noise_key(seed, choice, position):
    return int(noise_keys(torch.tensor(noise_stream(seed, choice)), torch.tensor(position)))


def sample_rows(backend, logits, params, seed):
    """Tokens and confidences, as if row j came after j + 1 tokens of one text."""
    sampler, positions = (
        Sampler(backend, Texts(DeviceState(backend), 1, 1)),
        torch.arange(len(logits), device=logits.device),
    )
    sampler.admit(0, params, seed, 0, 0)
    return sampler.sample(Rows(logits, 0 * positions, positions, positions), np.zeros(len(logits), int))


class Scripted:
    """A controller from a function of the observation that returns depths or a Plan."""

    priors = None

    def __init__(self, choose):
        self.choose = choose

    def decide(self, observation):
        plan = self.choose(observation)
        return plan if isinstance(plan, Plan) else Plan.of_depths(plan)


def run(engine, requests, controller=OFF, texts=True, fill=False):
    """Each request's whole Output, in order, and the record of every step that decoded."""
    pieces = {engine.submit(request): [] for request in requests}
    records = []
    while engine.num_requests:
        if fill:
            engine.fill()
        if (record := engine.advance(controller)).observation:
            records.append(record)
            for output in record.outputs:
                pieces[output.id].append(output)
    if not texts:  # the simulator has none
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
