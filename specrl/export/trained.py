"""The last stage of training: check the best candidate, and write the policy and the summary."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from specrl.agents.train import FOR_OTHER_ENGINES, Training
from specrl.engine.core.plan import Controller
from specrl.engine.policy.file import Policy
from specrl.engine.policy.names import SCHEDULING_RULES
from specrl.envs.workload.requests import Targets, batch_sizes
from specrl.evaluation import final_check
from specrl.evaluation.runs import Details
from specrl.evaluation.verdict import Evaluation


@dataclass
class Result:
    policy: Policy
    simulated: Evaluation | None
    live: Evaluation | None
    burst: Details | None  # the policy through a simulated burst, for the report


def check_and_export(training: Training) -> Result:
    """Call it after `training.learn`, while the training is still `started`."""
    return _export_best_live(training) if training.recipe.live_only else _export_selected(training)


def _export_selected(training: Training) -> Result:
    """The policy file already holds the candidate that scored best in the simulator."""
    training.run.status("Checking in the simulator")
    curriculum, policy = training.curriculum, Policy.load(training.folder.policy)
    controllers: dict[str, Controller] = {"policy": policy, **training.rules}
    checked = controllers
    # Less work than in selection: the check keeps each step's details, which is slow.
    task = replace(curriculum.held_out, effort=curriculum.scaled(300, 300, 8000))
    if task.scenario.is_open:
        task = task.at_rates(task.scenario.rates[:1], curriculum.scaled(30, 20, 300))
        checked = {name: c for name, c in checked.items() if name not in (*FOR_OTHER_ENGINES, "table")}
    simulated = final_check.check_in_simulator(task, checked, policy.about)
    simulated.flaws = curriculum.doubts
    summary = {
        "twin": final_check.speedup_summary(curriculum.held_out.for_throughput(), controllers),
        "held_out": curriculum.has_held_out,
        **final_check.depth_summary(simulated, "policy"),
    }
    policy = policy.with_doubts(simulated.doubts)
    live = _check_live(training, {"policy": policy}) if training.engine else None
    burst = final_check.through_a_burst(task.machine, policy, task.texts)
    return _write(training, Result(policy, simulated, live, burst), "policy", summary)


def _export_best_live(training: Training) -> Result:
    """The live check chooses. If it has no verdict, the earlier policy, `--from` or `auto` is written."""
    trained, inherited = training.latest_policy(), training.inherited(with_earlier=True)
    candidates = {"policy": trained, **inherited}
    live = _check_live(training, candidates)
    winner = live.deploy or next(iter(inherited), "auto")
    training.state.chosen = "live" if winner == "policy" else winner
    policy = candidates.get(winner) or replace(trained, controller=training.rules[winner])
    summary = final_check.depth_summary(live, winner)
    return _write(training, Result(policy.with_doubts(live.doubts), None, live, None), winner, summary)


def _check_live(training: Training, policies: Mapping[str, Policy]) -> Evaluation:
    assert training.engine is not None
    run, (scenario, prompts) = training.run, training.curriculum.live(held_out=True)
    if not run.recipe.live_only:  # the simulator has evaluated goodput; this checks speed and text
        scenario = replace(scenario, trace=(), pattern=None, targets=Targets())
    rules = {
        n: rule for n, rule in training.rules.items() if n not in (*FOR_OTHER_ENGINES, *SCHEDULING_RULES)
    }
    seconds = min(12 * run.recipe.minutes, max(run.until(0.98), 3 * run.recipe.minutes))
    training.engine.adopt(policies["policy"].priors)
    live = final_check.check_live(
        training.engine, {**policies, **rules}, prompts, seconds, scenario, run.status
    )
    for comparison in live.comparisons:
        rates = {name: comparison.tokens_per_second(name) for name in live.controllers}
        group = f"live_tokens_per_second_at_batch_{comparison.rounds[0].concurrency}"
        training.board.compare(group, rates, run.decisions)
    training.board.write_steps("live", run.decisions)
    return live


def _write(training: Training, result: Result, name: str, summary: dict[str, Any]) -> Result:
    """Saves the policy, the checkpoint and the summary. `name` is the policy's name in the checks."""
    recipe, state, policy = training.recipe, training.state, result.policy
    for check in filter(None, (result.simulated, result.live)):
        sizes = batch_sizes(recipe.scenario.max_batch_size)
        policy = final_check.plain_where_it_lost(policy, check, name, sizes)
    summary = policy.summary | summary
    for key in ("twin_decisions", "live_decisions", "live_updates", "chosen"):
        summary[key] = getattr(state, key)
    summary |= {"seed": recipe.seed, "minutes": recipe.minutes, "recordings": len(state.recorded)}
    policy = replace(policy, summary=summary)
    policy.save(training.folder.policy)
    training.run.save()
    training.folder.save_summary(
        {
            "objective": policy.objective,
            "about": policy.about,
            "seconds": state.spent_seconds,
            **summary,
            "candidates": state.candidates,
            "twin_check": result.simulated and result.simulated.to_json(),
            "live_check": result.live and result.live.to_json(),
        }
    )
    return replace(result, policy=policy)
