"""specrl, plain or with a policy. The clock covers the drafter's prefill too."""

import time

import torch
from protocol import Job, Result, Setup, Tokens, serve

from specrl.engine.config import EngineConfig
from specrl.engine.load import load_engine
from specrl.engine.policy.file import Policy
from specrl.engine.policy.rules import OFF
from specrl.engine.requests import Request, SamplingParams


class Specrl:
    def __init__(self, setup: Setup) -> None:
        torch.set_num_threads(setup.threads)
        policy = Policy.load(setup.policy) if setup.policy else None
        self.controllers = {"plain": OFF, "policy": policy}
        config = EngineConfig(
            setup.target,
            setup.draft,
            device="cpu",
            dtype=setup.dtype,
            max_model_len=setup.max_length,
            max_batch_size=setup.max_batch_size,
            max_depth=policy.max_depth if policy else EngineConfig.max_depth,
        )
        self.engine = load_engine(config)

    def __call__(self, job: Job) -> Result:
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
