"""`--draft suffix` over `--draft ngram` at batch 1, after 50 answers to the bundled prompts.

    python -m benchmarks.suffix held-out.jsonl [--target MODEL]

Both are `planner` on one engine; for ngram, the main drafter is hidden from it. They are compared in the
simulator on every scored text, and then live, in turns, on the first few.
"""

import argparse
import json
import os
from copy import copy
from dataclasses import replace
from pathlib import Path

os.environ.setdefault("GOMP_SPINCOUNT", "2000")  # as the command line does, before torch loads

from specrl import SamplingParams
from specrl.engine.config import SUFFIX, EngineConfig
from specrl.engine.costs.curve import DRAFT
from specrl.engine.load import open_engine
from specrl.engine.policy.rules import PLANNER
from specrl.engine.recording.recordings import RecordingSet
from specrl.envs.simulator.engine import Simulator
from specrl.envs.simulator.machine import Machine, replay_request
from specrl.envs.workload.loads import Load
from specrl.evaluation.comparison import compare
from specrl.inputs.requests import prompts_or_bundled, usable_requests

EARLIER_ANSWERS, LONGEST_PROMPT = 50, 200


class LookupAlone:
    """`planner`, shown no main drafter."""

    priors = None

    def decide(self, seen):
        shown, costs = copy(seen), seen.arrays.costs.copy()
        costs["exists"][DRAFT], shown.arrays = False, seen.arrays._replace(costs=costs)
        return PLANNER.decide(shown)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--scored", type=int, default=20)
    parser.add_argument("--live-tokens", type=int, default=300)
    args = parser.parse_args()
    engine = open_engine(EngineConfig(args.target, SUFFIX, max_batch_size=16, max_model_len=512))
    earlier, scored = (
        [
            request
            for request in usable_requests(
                prompts_or_bundled(path, None), engine, SamplingParams(args.max_tokens)
            )
            if len(request.prompt_ids) <= LONGEST_PROMPT
        ][:count]
        for path, count in ((None, EARLIER_ANSWERS), (args.prompts, args.scored))
    )
    costs = engine.profile(20)
    known, unknown = (RecordingSet(list(engine.record(part).values()), costs) for part in (earlier, scored))
    machine = Machine.of(known, 1, engine.max_depth)
    engine.adopt(machine.priors)
    controllers = {"suffix": PLANNER, "ngram": LookupAlone()}
    replays = list(map(replay_request, unknown.recordings))
    short = [replace(request, params=SamplingParams(args.max_tokens // 2)) for request in scored]
    for name, runs_on, load in (
        ("twin", Simulator(machine), Load(replays, 1, sum(map(len, unknown.recordings)))),
        ("live", engine, Load(short[: 2 + 2 * args.live_tokens // args.max_tokens], 1, args.live_tokens)),
    ):
        result = compare(runs_on, controllers, name, [load])
        keys = ("speedup", "speedup_interval", "tokens_per_second", "differing_texts")
        rows = {each: [result.row(each, "ngram")[key] for key in keys] for each in controllers}
        print(json.dumps({name: rows}), flush=True)


if __name__ == "__main__":
    main()
