"""Writes the scored prompts of docs/results.md: a seeded sample of Spec-Bench and HumanEval.

    python -m benchmarks.held_out_prompts SPEC_BENCH.jsonl HUMANEVAL.jsonl.gz > held-out.jsonl

Every run of seven holds one prompt of each kind, so that any prefix is a fair mix.
"""

import argparse
import json
import random
from pathlib import Path

from specrl.inputs.prompts import read_prompts

SPEC_BENCH_TASKS = ("translation", "summarization", "qa", "math_reasoning", "rag")  # the rest is MT-Bench


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("spec_bench", type=Path)
    parser.add_argument("humaneval", type=Path)
    parser.add_argument("--each", type=int, default=7, help="prompts of each kind")
    args = parser.parse_args()
    kinds: dict[str, list[str]] = {}
    for record in map(json.loads, args.spec_bench.read_text().splitlines()):
        kind = record["category"] if record["category"] in SPEC_BENCH_TASKS else "mt_bench"
        kinds.setdefault(kind, []).append(record["turns"][0])
    kinds["humaneval"] = [
        f"Complete this function.\n\n{prompt.text}" for prompt in read_prompts(args.humaneval)
    ]
    rng = random.Random(0)
    samples = {kind: rng.sample(texts, args.each) for kind, texts in kinds.items()}
    for index in range(args.each):
        for kind, texts in samples.items():
            print(json.dumps({"category": kind, "prompt": texts[index]}))


if __name__ == "__main__":
    main()
