"""Made this folder: a target and heads trained on the toy language, and what `speculators` drafts with them.

    python -m tests.samples.heads.make    # in an environment with speculators 0.9.0

The heads are that library's own classes, trained with its own losses and saved by it.
"""

import json
import os
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
import transformers
from speculators import models
from speculators.config import SpeculatorsConfig, VerifierConfig
from speculators.losses import resolve_loss_config
from speculators.proposals.greedy import GreedyTokenProposalConfig

from tests.tiny import build_model, save_model
from tests.toy_language import WORDS, chant, prose

TAPS, LENGTH, TEXTS, DEPTH, BLOCK = [1, 2, 3], 72, 4, 4, 5
LOSS = resolve_loss_config("kl_div", "eager")
BLOCK_SETTINGS = {"block_size": BLOCK, "aux_hidden_state_layer_ids": TAPS, "mask_token_id": 255}
EAGLE_SETTINGS = {"eagle_aux_hidden_state_layer_ids": TAPS}
WINDOW = {
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 512,
    "use_sliding_window": True,
}
# By name: its kind, its layers' family and settings, its own settings, and steps of training. Those with few
# steps are variants, there for parity alone.
HEADS = {
    "eagle3": ("eagle3", "llama", {}, EAGLE_SETTINGS, 300),
    "dflash": ("dflash", "qwen3", {}, BLOCK_SETTINGS, 700),
    "dspark": ("dspark", "qwen3", {}, BLOCK_SETTINGS | {"markov_rank": 16}, 500),
    "eagle3-normed": (
        *("eagle3", "qwen3", {"num_hidden_layers": 2}),
        EAGLE_SETTINGS | dict.fromkeys(("norm_before_residual", "fc_norm", "norm_output"), True),
        20,
    ),
    "dspark-gated": (
        "dspark",
        "qwen3",
        {"num_hidden_layers": 2} | WINDOW,
        BLOCK_SETTINGS | {"markov_rank": 8, "markov_head_type": "gated"},
        20,
    ),
    "dspark-rnn": (
        "dspark",
        "qwen3",
        {},
        BLOCK_SETTINGS | {"markov_rank": 8, "markov_head_type": "rnn", "sample_from_anchor": False},
        20,
    ),
}
CLASSES = {
    "eagle3": (models.Eagle3SpeculatorConfig, models.Eagle3DraftModel),
    "dflash": (models.DFlashSpeculatorConfig, models.DFlashDraftModel),
    "dspark": (models.DSparkSpeculatorConfig, models.DSparkDraftModel),
}
SHAPE = {
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
rng = np.random.default_rng(0)


def train(model, loss_of, steps):
    """Ends with weights that 16 bits hold exactly."""
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 8e-3, weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 8e-3, total_steps=steps)
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := loss_of()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().float()
    print(type(model).__name__, float(loss.detach()))


def make_target():
    target = build_model(
        "qwen3", num_hidden_layers=4, initializer_range=0.05, tie_word_embeddings=True, **SHAPE
    )

    def loss():
        texts = torch.tensor(
            [*(prose(rng, LENGTH, 0.05) for _ in range(10)), chant(rng, LENGTH), chant(rng, LENGTH)]
        )
        return target(texts, labels=texts).loss

    train(target, loss, 400)
    save_model(target.bfloat16(), Path("target"))
    return transformers.AutoModelForCausalLM.from_pretrained("target", dtype=torch.float32)


@torch.no_grad()
def inputs_for(target, texts, shift):
    """The texts end to end, as the heads take them. EAGLE-3 pairs each token with the feature before it."""
    last = []
    hook = target.model.norm.register_forward_pre_hook(lambda _, given: last.append(given[0]))
    states = target(texts, output_hidden_states=True).hidden_states
    hook.remove()
    taps, length = torch.cat([states[layer] for layer in TAPS], -1), texts.shape[1] - shift
    parts = {
        "hidden_states": taps[:, :length],
        "input_ids": texts[:, shift:],
        "verifier_last_hidden_states": last[0][:, shift:],
        "document_ids": torch.arange(len(texts))[:, None].expand(-1, length),
        "position_ids": torch.arange(shift, texts.shape[1]).expand(len(texts), -1),
        "loss_mask": (torch.arange(length) < length - BLOCK).expand(len(texts), -1),
    }
    return {name: part.flatten(0, 1)[None].clone() for name, part in parts.items()}


def make_head(target, name, kind, family, layer_settings, settings, steps):
    torch.manual_seed(0)
    layers = transformers.AutoConfig.for_model(
        family,
        **{"vocab_size": 256, "num_hidden_layers": 1, "initializer_range": 0.08, **SHAPE} | layer_settings,
    )
    layers._attn_implementation = "eager"
    about = SpeculatorsConfig(
        algorithm=kind,
        proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=DEPTH)],
        default_proposal_method="greedy",
        verifier=VerifierConfig.from_pretrained("target"),
    )
    vocabulary = torch.arange(256) if kind == "dflash" else torch.tensor(WORDS)
    config_class, model_class = CLASSES[kind]
    head = model_class(
        config_class(
            transformer_layer_config=layers,
            draft_vocab_size=len(vocabulary),
            speculators_config=about,
            **settings,
        )
    )
    head.load_vocab_mappings(
        torch.isin(torch.arange(256), vocabulary), vocabulary - torch.arange(len(vocabulary))
    )
    head.load_verifier_weights()
    more = {"ttt_steps": 3} if kind == "eagle3" else {"max_anchors": 48}
    more |= {"tv_loss_fn": resolve_loss_config("tv", "eager")["tv"][0]} if kind == "dspark" else {}

    def loss():
        texts = torch.tensor([prose(rng, LENGTH, 0.05) for _ in range(TEXTS)])
        return head(**inputs_for(target, texts, kind == "eagle3"), loss_config=LOSS, **more)[1]

    train(head.float(), loss, steps)
    draft = eagle3_draft if kind == "eagle3" else block_draft
    with torch.no_grad():
        drafts = [draft(target, head.eval(), vocabulary, prompt) for prompt in PROMPTS]
    head.bfloat16().save_pretrained(name)
    Path(name, "config.py").unlink()  # a copy of the library's own source
    return drafts


def eagle3_draft(target, head, vocabulary, prompt):
    """Its forward pass is given the true next tokens, so its own are appended one by one."""
    tokens = []
    for step in range(DEPTH):
        given = inputs_for(target, torch.tensor([prompt + tokens + [0] * (DEPTH - step)]), 1)
        rounds = head(**given | {"verifier_last_hidden_states": None}, ttt_steps=step + 1)
        tokens.append(int(vocabulary[rounds[step][0, len(prompt) - 2]]))
    return {"tokens": tokens}


def block_draft(target, head, vocabulary, prompt):
    given = inputs_for(target, torch.tensor([prompt + [0] * 2 * BLOCK]), 0)
    given["loss_mask"] = torch.arange(len(prompt) + 2 * BLOCK)[None] == len(prompt) - 1
    hidden, logits, *_ = head._backbone_forward(**given, max_anchors=1)
    first = 0 if head.config.sample_from_anchor else 1
    hidden, logits, markov = hidden[:, first:], logits[:, first:], getattr(head, "markov_head", None)
    if markov is None:
        return {"tokens": vocabulary[logits[0, :DEPTH].argmax(-1)].tolist()}
    before = [prompt[-1]]
    for step in range(DEPTH):
        bias = markov.block_bias(prev_token_ids=torch.tensor([before]), hidden_states=hidden[:, : step + 1])
        before.append(int(vocabulary[(logits[0, step] + bias[0, step]).argmax()]))
    evidence = torch.cat([hidden[0, :DEPTH], markov.prev_embeddings(torch.tensor(before[:-1]))], -1)
    return {"tokens": before[1:], "confidence": head.confidence_head(evidence).sigmoid().tolist()}


# Random ids too, on which a head is unsure, so that any slip in the arithmetic changes its tokens.
PROMPTS = [prose(rng, length, 0.1) for length in (2, 3, 16, 17, 40)]
PROMPTS += [rng.integers(255, size=length).tolist() for length in (2, 5, 15, 33, 50, 64, 300)]

if __name__ == "__main__":
    os.chdir(Path(__file__).parent)
    target = make_target()
    drafts = {name: make_head(target, name, *recipe) for name, recipe in HEADS.items()}
    made = {"speculators": version("speculators"), "prompts": PROMPTS, "drafts": drafts}
    Path("reference.json").write_text(json.dumps(made) + "\n")
