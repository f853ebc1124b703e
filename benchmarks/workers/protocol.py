"""How `peers.py` and a worker talk: one JSON line each way for every run.

A worker runs in its peer's environment, so it imports only that peer and its neighbours here.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

SCORE = "score"  # a mode: nothing is generated, and the result has the prompts' surprise
Tokens = list[int]
Span = tuple[float, float]  # on `time.monotonic`, which all processes share


@dataclass(frozen=True)
class Setup:
    target: str  # a folder
    draft: str
    threads: int
    max_batch_size: int
    max_length: int  # of a prompt with its answer
    cache: str  # a folder for converted models
    dtype: str  # of the arithmetic, where the engine offers a choice
    policy: str | None = None
    llama_server: str | None = None
    quantize: str | None = None


@dataclass(frozen=True)
class Job:
    """Greedily add `max_tokens` to every prompt, all in one batch, going on past the end of the text.

    With one token, reading the prompts is what is timed. Otherwise the target's reading is left out.
    """

    mode: str
    setting: dict[str, Any]
    prompts: list[Tokens]
    max_tokens: int


@dataclass(frozen=True)
class Result:
    outputs: list[Tokens]
    timed_tokens: int  # those decoded within `spans`
    spans: list[Span]
    surprise: float = 0.0  # in nats, over all but each prompt's first token


def surprise_of(logits: Any, prompt: Tokens) -> float:
    """`logits` is a NumPy array with a row for each of the prompt's tokens."""
    shifted = logits[:-1] - logits[:-1].max(1, keepdims=True)
    return float((np.log(np.exp(shifted).sum(1)) - shifted[range(len(shifted)), prompt[1:]]).sum())


def serve(start: Callable[[Setup], Callable[[Job], Result]]) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever the peer prints goes to the log
    run = start(Setup(**json.loads(sys.argv[1])))
    for line in sys.stdin:
        job, started = Job(**json.loads(line)), time.monotonic()
        result = run(job)
        if job.max_tokens == 1:
            result = Result(result.outputs, sum(map(len, job.prompts)), [(started, time.monotonic())])
        print(json.dumps(asdict(result)), file=replies, flush=True)
