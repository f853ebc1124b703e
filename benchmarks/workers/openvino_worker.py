"""OpenVINO GenAI's continuous batching, in 16 or 8 bits. The clock starts once every prompt has a token.

Its cache keeps OpenVINO's default precision, which is 8 bits.
"""

import hashlib
import itertools
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import openvino_genai as genai
from protocol import SCORE, Job, Result, Setup, Tokens, serve, surprise_of

PRECISIONS = {"float32": "f32", "bfloat16": "bf16"}


def converted(folder: str, setup: Setup) -> Path:
    cache, weights = Path(setup.cache), setup.quantize or "fp16"
    path = cache / f"openvino-{weights}-{hashlib.sha256(folder.encode()).hexdigest()[:16]}"
    if not path.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            export = [Path(sys.executable).with_name("optimum-cli"), "export", "openvino", "--model", folder]
            options = ["--task", "text-generation-with-past", "--weight-format", weights]
            subprocess.run([*export, *options, Path(scratch, "model")], check=True)
            Path(scratch, "model").rename(path)
    return path


class OpenVino:
    def __init__(self, setup: Setup) -> None:
        self.setup, self.ids = setup, itertools.count()
        self.mode = ""
        self.pipeline: Any = None

    def _start(self, mode: str) -> None:
        setup, scheduler, self.pipeline = self.setup, genai.SchedulerConfig(), None
        scheduler.max_num_batched_tokens = setup.max_batch_size * setup.max_length
        scheduler.cache_size = 2  # GB
        properties: dict[str, Any] = {
            "INFERENCE_NUM_THREADS": setup.threads,
            "INFERENCE_PRECISION_HINT": PRECISIONS[setup.dtype],
        }
        if mode == "lookup":
            properties["prompt_lookup"] = True
        elif mode == "draft":
            draft = converted(setup.draft, setup)
            properties["draft_model"] = genai.draft_model(draft, "CPU", **properties)
        target = converted(setup.target, setup)
        self.pipeline, self.mode = (
            genai.ContinuousBatchingPipeline(target, scheduler, "CPU", properties),
            mode,
        )

    def _surprise(self, prompts: list[Tokens]) -> float:
        setup, total = self.setup, 0.0
        properties = {
            "INFERENCE_NUM_THREADS": setup.threads,
            "INFERENCE_PRECISION_HINT": PRECISIONS[setup.dtype],
        }
        model = ov.compile_model(converted(setup.target, setup) / "openvino_model.xml", "CPU", properties)
        request = model.create_infer_request()
        for prompt in prompts:
            ids = np.array([prompt], np.int64)
            inputs = {
                "input_ids": ids,
                "attention_mask": np.ones_like(ids),
                "beam_idx": np.zeros(1, np.int32),
            }
            request.reset_state()
            logits = request.infer(inputs | {"position_ids": np.arange(len(prompt))[None]})["logits"]
            total += surprise_of(logits[0], prompt)
        return total

    def __call__(self, job: Job) -> Result:
        if job.mode == SCORE:
            return Result([], 0, [], self._surprise(job.prompts))
        if job.mode != self.mode:
            self._start(job.mode)
        config = genai.GenerationConfig(max_new_tokens=job.max_tokens, ignore_eos=True)
        if job.setting.get("confidence"):
            config.assistant_confidence_threshold = job.setting["confidence"]
        elif job.setting:
            config.num_assistant_tokens = job.setting["depth"]
        if job.mode == "lookup":
            config.max_ngram_size = 3
        handles = [
            self.pipeline.add_request(next(self.ids), ov.Tensor(np.array([prompt], np.int64)), config)
            for prompt in job.prompts
        ]
        outputs: list[Tokens] = [[] for _ in handles]

        def step() -> None:
            self.pipeline.step()
            for handle, output in zip(handles, outputs, strict=True):
                while handle.can_read():
                    output += (token for part in handle.read().values() for token in part.generated_ids)

        while not all(outputs):
            step()
        started, untimed = time.monotonic(), sum(map(len, outputs))
        while self.pipeline.has_non_finished_requests():
            step()
        timed = sum(map(len, outputs)) - untimed
        return Result([output[: job.max_tokens] for output in outputs], timed, [(started, time.monotonic())])


if __name__ == "__main__":
    serve(OpenVino)
