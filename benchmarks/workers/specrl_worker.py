"""specrl, plain or with a policy. The clock covers the drafter's prefill too."""

import time

import torch
from protocol import SCORE, Job, Result, Setup, Tokens, serve

from specrl import LLM
from specrl.engine.policy.rules import OFF
from specrl.engine.requests import Request, SamplingParams


class Specrl:
    def __init__(self, setup: Setup) -> None:
        torch.set_num_threads(setup.threads)
        models = {
            "target": setup.target,
            "draft": setup.draft,
            "dtype": setup.dtype,
            "quantize": setup.quantize,
        }
        limits = {"max_model_len": setup.max_length, "max_batch_size": setup.max_batch_size}
        llm = LLM(setup.policy or "off", device="cpu", **models, **limits)
        self.engine, self.controllers = llm.engine, {"plain": OFF, "policy": llm.controller}
        for runner in (self.engine.target, self.engine.drafter.runner):  # every prompt is read anew
            runner.pages.share_prefixes = False

    def _surprise(self, prompt: Tokens) -> float:
        self.engine.submit(Request(prompt, SamplingParams(1, logprobs=0, prompt_logprobs=True)))
        outputs = []
        while self.engine.num_requests:
            outputs += self.engine.advance(OFF).outputs
        return -sum(scored.logprob for output in outputs for scored in output.prompt_logprobs or ())

    def __call__(self, job: Job) -> Result:
        if job.mode == SCORE:
            return Result([], 0, [], sum(map(self._surprise, job.prompts)))
        params = SamplingParams(job.max_tokens, ignore_eos=True)
        outputs: dict[int, Tokens] = {self.engine.submit(Request(p, params)): [] for p in job.prompts}
        if job.max_tokens > 1:
            self.engine.fill()
        started = time.monotonic()
        while self.engine.num_requests:
            for output in self.engine.advance(self.controllers[job.mode]).outputs:
                outputs[output.id] += output.token_ids
        return Result(list(outputs.values()), len(outputs) * job.max_tokens, [(started, time.monotonic())])


if __name__ == "__main__":
    serve(Specrl)
