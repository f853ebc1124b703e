"""Structured output with real models.

python -m benchmarks.structured schemas JSONSCHEMABENCH/data     # the same valid text under every controller
python -m benchmarks.structured extraction spec_bench_question.jsonl    # the speed-up, and what masks cost
"""

import argparse
import json
import random
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import jsonschema

from specrl import LLM, InputError, SamplingParams, StructuredOutputsParams
from specrl.api import complete
from specrl.engine.builtin.grammars import Grammars
from specrl.engine.core.plan import Controller
from specrl.engine.core.record import StepRecord
from specrl.engine.core.settings import Setting
from specrl.engine.drafters.lookup import LookupDrafter
from specrl.engine.policy.rules import OFF, Rule
from specrl.engine.requests import Request

SCHEMAS, ARTICLES, WORDS = 200, 10, 80


def _object(**properties: Any) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


_TEXT = {"type": "string"}
ARTICLE = _object(
    topic={"enum": ["politics", "sport", "crime", "business", "entertainment", "health", "other"]},
    location=_TEXT,
    people={"type": "array", "items": _object(name=_TEXT, role=_TEXT), "maxItems": 4},
    organisations={"type": "array", "items": _TEXT, "maxItems": 4},
    key_sentence=_TEXT,
)


def schemas(llm: LLM, folder: Path) -> None:
    """Drawn evenly from the set's parts. Those that are refused are counted, and replaced."""
    rng, refused, chosen = random.Random(0), Counter[str](), list[StructuredOutputsParams]()
    parts = [
        rng.sample(files, len(files))
        for part in sorted(folder.iterdir())
        if (files := sorted(part.glob("*.json")))
    ]
    prompt, slowest = llm.engine.tokenizer.encode_prompt("Give a short example, as JSON."), 0.0
    while len(chosen) < SCHEMAS:
        started = time.perf_counter()
        try:
            grammar = StructuredOutputsParams(
                json=parts[(len(chosen) + refused.total()) % len(parts)].pop().read_text()
            )
            llm.engine.check(Request(prompt, SamplingParams(structured_outputs=grammar)))
            chosen.append(grammar)
        except InputError as error:
            refused[str(error).rpartition("schema: ")[2][:24]] += 1
        slowest = max(slowest, time.perf_counter() - started)
    print(f"{refused.total()} refused: {refused.most_common()}. The slowest check took {slowest:.2f} s.")
    for heat in (0, 1):
        requests = [
            Request(prompt, SamplingParams(96, temperature=heat, seed=seed, structured_outputs=grammar))
            for seed, grammar in enumerate(chosen)
        ]
        plain, *others = (
            list(complete(llm.engine, c, requests)) for c in (OFF, Rule({1: Setting(4)}), llm.controller)
        )
        ended = [
            (one.text, json.loads(str(g.json)))
            for one, g in zip(plain, chosen, strict=True)
            if one.finish_reason == "stop"
        ]
        invalid = [text for text, schema in ended if not _is_valid(text, schema)]
        same = sum(a == b == c for a, b, c in zip(plain, *others, strict=True))
        print(f"Temperature {heat}: {same} alike, {len(ended)} finished, {len(invalid)} invalid {invalid}")


def _is_valid(text: str, schema: Any) -> bool:
    return bool(jsonschema.validators.validator_for(schema)(schema).is_valid(json.loads(text)))


def extraction(llm: LLM, questions: Path) -> None:
    """From the start of Spec-Bench's news articles. Reading the prompts is timed only for the drafter."""
    rows = map(json.loads, questions.read_text().splitlines())
    articles = [row["turns"][0].split()[1 : 1 + WORDS] for row in rows if row["category"] == "summarization"]
    params = SamplingParams(160, structured_outputs=StructuredOutputsParams(json=ARTICLE))
    task = f"Extract the {', '.join(ARTICLE['properties'])} from this article, as JSON.\n\n"
    requests = [
        Request(llm.engine.tokenizer.encode_prompt(task + " ".join(words)), params) for words in articles
    ]

    def decode(batch: list[Request], controller: Controller, most_steps: int = 10**6) -> list[StepRecord]:
        llm.engine.reset()
        for request in batch:
            llm.engine.submit(request)
        llm.engine.fill()
        return [llm.engine.advance(controller) for _ in range(most_steps) if llm.engine.num_requests]

    seconds, counts = [0.0, 0.0], Counter[str]()
    for request in requests[:ARTICLES]:
        for side, controller in enumerate((OFF, llm.controller)):
            steps = decode([request], controller, params.max_tokens)
            seconds[side] += sum(step.seconds for step in steps)
            counts[f"steps {side}"] += len(steps)
            if side:
                print(steps[-1].outputs[0].finish_reason, "".join(step.outputs[0].text for step in steps))
            counts["forced"] += sum(step.observation.forced[0] > 0 for step in steps) * (side == 0)
    tokens = counts["steps 0"]
    print(
        f"Batch 1: {seconds[0] / seconds[1]:.2f} times plain decoding's {tokens / seconds[0]:.1f} tokens/s; "
        f"{tokens / counts['steps 1']:.2f} tokens a step, {counts['forced'] / tokens:.0%} forced"
    )
    for name, controller in (("off", OFF), ("auto", llm.controller)):
        spent: list[float] = []
        with (
            patch.object(Grammars, "apply", _timed(Grammars.apply, spent)),
            patch.object(Grammars, "prepare", _timed(Grammars.prepare, spent)),
            patch.object(LookupDrafter, "keep", _timed(LookupDrafter.keep, spent)),  # it finds forced tokens
            patch.object(LookupDrafter, "propose", _timed(LookupDrafter.propose, spent)),
        ):
            steps = decode(requests[-32:], controller, 16)
        share = sum(spent) / sum(step.seconds for step in steps)
        print(f"Batch 32, {name}: masks take {1e3 * sum(spent) / len(steps):.1f} ms, {share:.1%} of a step")


def _timed(function: Callable[..., Any], spent: list[float]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        started, result = time.perf_counter(), function(*arguments)
        spent.append(time.perf_counter() - started)
        return result

    return call


if __name__ == "__main__":
    studies = {study.__name__: study for study in (schemas, extraction)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("data", type=Path)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    models = {"target": options.target, "draft": options.draft, "quantize_draft": True}
    studies[options.study](LLM("auto", max_model_len=512, **models), options.data)
