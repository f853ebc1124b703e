"""Saves random weights at one of the shapes of `--random-weights`, so that other engines can load them too.

python -m benchmarks.random_checkpoint qwen3.5-0.8b FOLDER
"""

import sys

import torch
from transformers import AutoTokenizer

from specrl.engine.config import DEFAULT_DRAFT
from specrl.engine.models.checkpoints import load_config, random_model

if __name__ == "__main__":
    shape, folder = sys.argv[1:]
    torch.manual_seed(0)
    random_model(load_config(shape, random_weights=True), torch.device("cpu")).save_pretrained(folder)
    AutoTokenizer.from_pretrained(DEFAULT_DRAFT).save_pretrained(folder)
