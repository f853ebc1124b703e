"""`auto` on deployments, texts and traces that it was not trained on. Simulated; prints JSON.

    python -m benchmarks.deployments constants --out DIR     # first: the best single set of constants
    python -m benchmarks.deployments capacity --out DIR --traces azure_conv.csv azure_code.csv mooncake.jsonl

`slack` is tuned for each deployment on the training texts and a trace's later half. All are scored on the
held-out texts and its first half. DIR keeps the rules' results, which do not depend on the network.
"""

import argparse
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from specrl.agents import deployments, pretrain
from specrl.agents.episodes import SimulatedSource
from specrl.agents.gains import Gain
from specrl.agents.ppo import Learner, one_thread
from specrl.agents.search import tune_constants
from specrl.engine.core.settings import Constants
from specrl.engine.files import write_atomically
from specrl.engine.policy.auto import SHIPPED, load_network
from specrl.engine.policy.network import Network
from specrl.engine.policy.rules import PLANNER, Rule
from specrl.envs.simulator.recordings import BUNDLED
from specrl.envs.workload.capacity import Rigour
from specrl.inputs.arrivals import read_arrivals

UNSEEN = 2**40  # a seed that pre-training never has
TUNED_ON, SCORED_ON, GENERATIONS = 400, 1000, 22  # requests; and the generations of a five-minute training
RIGOUR = Rigour(1.01, 3, 4, 2 * SCORED_ON)
LONGEST_MEAN_PROMPT = 3000  # tokens; a trace of longer ones is scaled down to half of this


def constants(args):
    """Pre-training's own search, with only the biases free, and with latency targets on exact machines."""

    def draw(network, rng):
        texts = deployments.random_texts(pretrain.TRAINING_TEXTS, rng)
        machine, _ = deployments.random_machine(texts, rng)
        task = deployments.goodput_task(machine, texts, deployments.random_trace(rng), rng)
        return SimulatedSource(task, drifting_share=0)(network, rng)

    settings = replace(pretrain.SETTINGS, groups=4, learning_rate=0.03, weight_scale=1e-9)
    with one_thread():
        learner = Learner(draw, Network.untrained(), settings, 0)
        for update in range(args.updates):
            learner.update(update / args.updates)
    found = learner.network.prices.constants_at(learner.network.weights["targeted.output.bias"]).to_json()
    write_atomically(args.out / "constants.json", json.dumps(found))
    return found


def _trace(path):
    rows = read_arrivals(path)
    prompt = np.mean([row.prompt_tokens for row in rows])
    scale = 1 if prompt < LONGEST_MEAN_PROMPT else LONGEST_MEAN_PROMPT / 2 / prompt
    return [
        deployments.Row(row.time, max(1, round(scale * row.prompt_tokens)), row.output_tokens) for row in rows
    ]


def _tasks(index, traces):
    """One to tune on, one to score on, and a description. The first trace is three times as common."""
    rng = np.random.default_rng([UNSEEN, index])
    acceptance = deployments.ACCEPTANCES[rng.integers(len(deployments.ACCEPTANCES))]
    texts, held_out = (
        deployments.texts_in(path, acceptance)
        for path in (pretrain.TRAINING_TEXTS, BUNDLED / "held-out.safetensors")
    )
    machine, words = deployments.random_machine(texts, rng)
    name, rows = traces[max(0, index % (len(traces) + 2) - 2)]
    tuning = deployments.goodput_task(machine, texts, rows[len(rows) // 2 :], rng)
    scenario = replace(tuning.scenario, trace=rows[: len(rows) // 2], num_requests=SCORED_ON)
    scored = replace(tuning, texts=held_out.requests, scenario=scenario)
    for request in held_out.requests:
        machine.replay_start(request.recording)
    tuning = replace(tuning, scenario=replace(tuning.scenario, num_requests=TUNED_ON))
    return tuning, scored, f"{words}, {name}"


def capacity(args):
    traces, network = [(path.name, _trace(path)) for path in args.traces], load_network(args.network)
    single = Rule.by_cost(Constants.from_json(json.loads((args.out / "constants.json").read_text())))
    rows = []
    for index in range(args.count):
        tuning, scored, words = _tasks(index, traces)

        def capacities(controllers, seeds=args.seeds, scored=scored):
            runs = [(replace(scored, seed=seed), each) for each in controllers.values() for seed in seeds]
            with ThreadPoolExecutor() as threads:
                found = list(threads.map(lambda run: run[0].search(run[1], RIGOUR)[0], runs))
            return dict(zip(controllers, np.reshape(found, (-1, len(seeds))).tolist(), strict=True))

        if not (path := args.out / f"rules-{index}.json").exists():
            rules = {"planner": PLANNER, "constants": single, "slack": tune_constants(tuning, GENERATIONS)}
            write_atomically(path, json.dumps(capacities(rules)))
        rows.append(json.loads(path.read_text()) | capacities({"auto": network}))
        means = {name: np.exp(np.log(values).mean()) for name, values in rows[-1].items()}
        print(
            index,
            words,
            {name: round(float(x / means["planner"]), 3) for name, x in means.items()},
            file=sys.stderr,
        )

    logs, result = {name: np.log([row[name] for row in rows]) for name in rows[0]}, {}  # [deployments, seeds]
    for name in [name for name in logs if name != "auto"]:
        ratios = np.exp((logs["auto"] - logs[name]).mean(1))
        result[f"auto over {name}"] = {
            "mean and interval": np.exp(Gain.of(logs["auto"].mean(1), logs[name].mean(1))[:3]),
            "by seed": np.exp((logs["auto"] - logs[name]).mean(0)),
            "median": np.median(ratios),
            "lowest": np.sort(ratios)[:4],
            "highest": ratios.max(),
            "under 0.98": int((ratios < 0.98).sum()),
        }
    return result


def main():
    studies = {study.__name__: study for study in (constants, capacity)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("study", choices=studies)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--traces", type=Path, nargs="+")
    parser.add_argument("--network", type=Path, default=SHIPPED)
    parser.add_argument("--count", type=int, default=40, help="deployments")
    parser.add_argument(
        "--seeds", type=int, nargs="+", default=[1, 2, 3], help="of the scored rows, texts and targets"
    )
    parser.add_argument("--updates", type=int, default=200, help="of the search for constants")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    print(json.dumps(studies[args.study](args), default=lambda array: array.round(3).tolist()))


if __name__ == "__main__":
    main()
