"""transformers' `generate`. The clock starts after its first step, which holds both models' prefill."""

import time
from typing import Any

import torch
from protocol import Job, Result, Setup, serve
from transformers import AutoModelForCausalLM


class _StepClock:
    """A streamer: it is handed the prompt, then each step's tokens."""

    def __init__(self) -> None:
        self.steps: list[tuple[float, int]] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.steps.append((time.monotonic(), tokens.numel()))

    def end(self) -> None:
        pass


def _load(folder: str, dtype: str) -> Any:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    model.generation_config.update(eos_token_id=None, pad_token_id=0, do_sample=False, repetition_penalty=1.0)
    return model


class Transformers:
    def __init__(self, setup: Setup) -> None:
        torch.set_num_threads(setup.threads)
        self.target, self.draft = _load(setup.target, setup.dtype), _load(setup.draft, setup.dtype)

    def __call__(self, job: Job) -> Result:
        options: dict[str, Any] = {}
        if job.mode == "lookup":
            options["prompt_lookup_num_tokens"] = job.setting["depth"]
        elif job.mode == "draft":
            options["assistant_model"] = self.draft
            self.draft.generation_config.update(
                num_assistant_tokens=job.setting["depth"],
                num_assistant_tokens_schedule="constant",
                assistant_confidence_threshold=job.setting["confidence"],
            )
        width, clock = max(map(len, job.prompts)), _StepClock()
        padded = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt in job.prompts])
        texts = self.target.generate(
            padded.clamp(min=0),
            attention_mask=(padded >= 0).long(),
            max_new_tokens=job.max_tokens,
            streamer=clock,
            **options,
        )
        _, (started, _), *timed = clock.steps
        outputs = texts[:, width : width + job.max_tokens].tolist()
        return Result(outputs, sum(count for _, count in timed), [(started, clock.steps[-1][0])])


if __name__ == "__main__":
    serve(Transformers)
