"""How far the CPU engine's default logits lie from float32's, beside transformers' own in bfloat16."""

import argparse
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from specrl import LLM
from specrl.engine.config import DEFAULT_TARGET
from specrl.engine.models.runner import Segments
from specrl.inputs.requests import prompts_or_bundled

TOKENS = 256


def own_logits(llm: LLM, text: list[int]) -> torch.Tensor:
    runner, slot = llm.engine.target, np.zeros(1, np.int64)
    runner.texts.start(0, np.array(text))
    runner.pages.reserve(slot, slot + len(text))
    return runner.forward(Segments(slot, slot + len(text), slot + len(text))).logits.clone()


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default=DEFAULT_TARGET)
    parser.add_argument("--prompts", type=Path)
    options = parser.parse_args()
    llm = LLM("off", target=options.target, draft="ngram", device="cpu", max_model_len=2 * TOKENS)
    texts = [
        p.messages[-1]["content"] if p.messages else p.text for p in prompts_or_bundled(options.prompts, None)
    ]
    text = llm.engine.tokenizer.encode_prompt("\n".join(texts[:50]))[:TOKENS]
    ours, model = (
        own_logits(llm, text),
        AutoModelForCausalLM.from_pretrained(options.target, dtype="bfloat16"),
    )
    theirs, truth = model(torch.tensor([text])).logits[0], model.float()(torch.tensor([text])).logits[0]
    for name, logits in ((llm.engine.describe()["backend"], ours), ("transformers in bfloat16", theirs)):
        print(f"{name}: {(logits - truth).norm() / truth.norm():.2%} of the logits' norm")


if __name__ == "__main__":
    main()
