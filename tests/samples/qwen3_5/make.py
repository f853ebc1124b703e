"""Trains a tiny Qwen3.5 and its prediction head on the toy language, and notes what vLLM drafts with them.

python -m tests.samples.qwen3_5.make train
python -m tests.samples.qwen3_5.make drafts     in .venv-vllm, with a torchvision that imports
"""

import json
import os
import sys
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from tests.tiny import build_model
from tests.tiny_heads import HEAD_DIM, save_qwen3_5
from tests.toy_language import prose

FOLDER = Path(__file__).parent
STEPS, BATCH, LENGTH, DEPTH = 250, 16, 24, 3
SETTINGS = {
    "head_dim": HEAD_DIM,
    "linear_key_head_dim": 128,  # the only width that vLLM's CPU kernels take
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 0.5},
}


def train():
    kinds = ["linear_attention", "full_attention"]
    model = build_model("qwen3_5_text", num_hidden_layers=2, layer_types=kinds, **SETTINGS)
    layer = build_model("qwen3_5_text", num_hidden_layers=1, layer_types=kinds[1:], **SETTINGS).model
    width, norm = model.config.hidden_size, type(layer.norm)
    parts = {f"pre_fc_norm_{name}": norm(width) for name in ("embedding", "hidden")}
    parts |= {"fc": torch.nn.Linear(2 * width, width, bias=False), "layers": layer.layers, "norm": layer.norm}
    head, rng = torch.nn.ModuleDict(parts), np.random.default_rng(0)
    optimizer = torch.optim.Adam(torch.nn.ModuleList([model, head]).requires_grad_().parameters(), 3e-3)
    for _ in range(STEPS):
        text = torch.tensor([prose(rng, LENGTH, 0.1) for _ in range(BATCH)])
        states, loss = model.model(text[:, :-1], use_cache=False).last_hidden_state, 0
        for ahead in range(1, DEPTH + 1):
            loss += cross_entropy(model.lm_head(states).mT, text[:, ahead:])
            embedded = head.pre_fc_norm_embedding(model.model.embed_tokens(text[:, ahead:-1]))
            x = head.fc(torch.cat([embedded, head.pre_fc_norm_hidden(states[:, :-1])], -1))
            states = layer(inputs_embeds=x, use_cache=False).last_hidden_state
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"Loss: {loss.item() / DEPTH:.2f}")
    save_qwen3_5(model.bfloat16(), FOLDER / "target", head.state_dict())


def drafts():
    """Half of the prompts are noise, where a head that is wired wrongly would guess otherwise."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    import vllm

    llm = vllm.LLM(
        str(FOLDER / "target"),
        speculative_config={"method": "mtp", "num_speculative_tokens": DEPTH},
        dtype="bfloat16",
        enforce_eager=True,
        enable_prefix_caching=False,
        async_scheduling=False,
        max_model_len=128,
    )
    scheduler, rng, cases = llm.llm_engine.engine_core.engine_core.scheduler, np.random.default_rng(1), []
    update = scheduler.update_draft_token_ids

    def noting(made):
        update(made)
        for request in scheduler.running:
            cases.append({"text": list(request.all_token_ids), "draft": list(request.spec_token_ids)})

    scheduler.update_draft_token_ids = noting
    for index in range(24):
        prompt = rng.integers(250, size=8 + index).tolist() if index % 2 else prose(rng, 8 + index, 0.2)
        llm.generate({"prompt_token_ids": prompt}, vllm.SamplingParams(temperature=0, max_tokens=6))
    (FOLDER / "reference.json").write_text(json.dumps({"vllm": vllm.__version__, "cases": cases}) + "\n")


if __name__ == "__main__":
    {"train": train, "drafts": drafts}[sys.argv[1]]()
