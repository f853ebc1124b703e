"""vLLM, started with the first job's settings. The clock starts once every prompt has its first token."""

import itertools
import os
import time
from typing import Any

from protocol import Job, Result, Setup, Tokens, serve

ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # so that `step` returns at the end of a step
}


class Vllm:
    def __init__(self, setup: Setup) -> None:
        os.environ.update(ENVIRONMENT)
        os.environ.setdefault("VLLM_CPU_KVCACHE_SPACE", "2")
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")  # binding keeps a core for the front end
        self.setup = setup
        self.engine: Any = None
        self.ids = map(str, itertools.count())

    def _start(self, job: Job) -> Any:
        from vllm import LLM

        methods: dict[str, dict[str, Any]] = {
            "lookup": {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 4},
            "draft": {"method": "draft_model", "model": self.setup.draft},
        }
        speculation = methods.get(job.mode)
        return LLM(
            self.setup.target,
            dtype=self.setup.dtype,
            enforce_eager=True,
            async_scheduling=False,
            max_model_len=self.setup.max_length,
            max_num_seqs=self.setup.max_batch_size,
            speculative_config=speculation and speculation | {"num_speculative_tokens": job.setting["depth"]},
        ).llm_engine

    def __call__(self, job: Job) -> Result:
        from vllm import SamplingParams

        self.engine = self.engine or self._start(job)
        outputs: dict[str, Tokens] = {next(self.ids): [] for _ in job.prompts}
        for request_id, prompt in zip(outputs, job.prompts, strict=True):
            params = SamplingParams(
                temperature=0, max_tokens=job.max_tokens, ignore_eos=True, detokenize=False
            )
            self.engine.add_request(request_id, {"prompt_token_ids": prompt}, params)

        def step() -> None:
            for output in self.engine.step():
                outputs[output.request_id] = list(output.outputs[0].token_ids)

        while not all(outputs.values()):
            step()
        started, untimed = time.monotonic(), sum(map(len, outputs.values()))
        while self.engine.has_unfinished_requests():
            step()
        timed = sum(map(len, outputs.values())) - untimed
        return Result(list(outputs.values()), timed, [(started, time.monotonic())])


if __name__ == "__main__":
    serve(Vllm)
