"""specrl, plain or with a policy. The clock covers all of the drafter's work, its prefill too."""

import time

import torch
from protocol import Job, Result, Setup, Tokens, serve

from specrl.engine.config import EngineConfig
from specrl.engine.control.policy import Policy
from specrl.engine.control.rules import OFF
from specrl.engine.load import load_engine
from specrl.engine.requests import Request, SamplingParams


class Specrl:
    def __init__(self, setup: Setup) -> None:
        torch.set_num_threads(setup.threads)
        self.policy = Policy.load(setup.policy) if setup.policy else None
        config = EngineConfig(
            setup.target,
            setup.draft,
            device="cpu",
            max_batch_size=setup.max_batch_size,
            max_depth=self.policy.max_depth if self.policy else EngineConfig.max_depth,
        )
        self.engine = load_engine(config)

    def __call__(self, job: Job) -> Result:
        params = SamplingParams(job.max_tokens, ignore_eos=True)
        outputs: dict[int, Tokens] = {self.engine.submit(Request(p, params)): [] for p in job.prompts}
        self.engine.fill()
        started = time.perf_counter()
        while self.engine.num_requests:
            record = self.engine.advance(self.policy if self.policy and job.mode == "policy" else OFF)
            for output in record.outputs:
                outputs[output.id] += output.token_ids
        return Result(list(outputs.values()), len(outputs) * job.max_tokens, time.perf_counter() - started)


if __name__ == "__main__":
    serve(Specrl)
