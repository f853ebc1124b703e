"""One side of `benchmarks.step`: it answers a line of JSON with a line of JSON.

It runs on whichever specrl comes first on the path, this one or the release.
"""

import json
import sys
import time
from functools import cache
from pathlib import Path

from scripted_models import script

from specrl import LLM, SamplingParams
from specrl.engine.core.settings import Setting
from specrl.engine.costs.hardware import on_hardware
from specrl.engine.policy.rules import Rule
from specrl.engine.recording.recordings import RecordingSet
from specrl.engine.requests import Request
from specrl.envs.simulator.engine import Simulator
from specrl.envs.simulator.machine import Machine, replay_request
from specrl.envs.workload.requests import Targets, bundled_prompts
from specrl.inputs.arrivals import read_arrivals

IS_RELEASE = not hasattr(Simulator, "fill")
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def controller_of(setting):
    return Rule({1: Setting(**setting)})


class Session:
    """An engine that holds a batch."""

    def start(self, batch, setting, target=None):
        """Without a target, the models are free."""
        self.engine, self.controller = engine_for(target), controller_of(setting)
        self.engine.reset()
        texts = bundled_prompts()
        for index in range(batch):
            # Real models get the ends of real prompts, which are quick to read.
            prompt = self.engine.tokenizer.encode_prompt(texts[index % len(texts)])
            prompt = prompt[-48:] if target else (prompt * 300)[: 300 + index]
            self.engine.submit(Request(prompt, SamplingParams(400, ignore_eos=True)))
        self.engine.observe(fill=True) if IS_RELEASE else self.engine.fill()
        self.run(1 if target else 3)  # the drafter reads the prompts

    def run(self, steps):
        """All of the wall time counts, the text's too."""
        tokens, started = 0, time.perf_counter()
        for _ in range(steps):
            tokens += sum(len(output.token_ids) for output in self.engine.advance(self.controller).outputs)
        return {"seconds": time.perf_counter() - started, "tokens": tokens}

    def share_met(self, run, trace, rate, setting):
        """In the release: of a trace's first 2,000 requests at this rate, on a simulated H100."""
        from specrl.agents.scenario import Scenario

        machine = Machine.of(on_hardware(RecordingSet.load(Path(run)), "h100:27b:0.5b"), 256, 8)
        texts = [replay_request(r) for r in RecordingSet.load(Path(run, "scored.safetensors")).recordings]
        targets = Targets((1.5,), (0.016, 0.06))
        scenario = Scenario(trace=read_arrivals(Path(trace)), targets=targets, max_batch_size=256)
        return scenario.open_load(texts, rate, 2000).run(Simulator(machine), controller_of(setting)).share_met


@cache
def engine_for(target):
    if target:
        return LLM("off", target=target, draft=SMALL, kv_cache_tokens=16_384, max_model_len=512).engine
    settings = {"max_batch_size": 256, "kv_cache_tokens": 200_000, "max_model_len": 1024}
    engine = LLM("off", target=SMALL, draft=SMALL, **settings).engine
    script(engine.target.model, is_drafter=False, is_free=True)
    script(engine.drafter.runner.model, is_drafter=True, is_free=True)
    return engine


if __name__ == "__main__":
    session = Session()
    for line in sys.stdin:
        method, arguments = json.loads(line)
        print(json.dumps(getattr(session, method)(**arguments)), flush=True)
