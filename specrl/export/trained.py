"""The last stage of training: check what was chosen, and write the policy and the summary."""

from dataclasses import dataclass, replace
from typing import Any

from specrl.agents.train import FOR_OTHER_ENGINES, Training
from specrl.engine.policy.file import Policy
from specrl.envs.workload.requests import batch_sizes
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
    policy = Policy.load(training.folder.policy)
    # An earlier check's doubts do not outlive this one.
    policy = replace(policy, summary={key: x for key, x in policy.summary.items() if key != "no_verdict"})
    if training.recipe.live_only:
        check = replace(_check_live(training, policy), flaws=training.curriculum.doubts)
        result = Result(policy.with_doubts(check.doubts), None, check, None)
        return _write(training, result, final_check.depth_summary(check, "policy"))

    training.run.status("Checking in the simulator")
    curriculum = training.curriculum
    checked = controllers = {"policy": policy, **training.rules}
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
    live = _check_live(training, policy) if training.engine else None
    burst = final_check.through_a_burst(task.machine, policy, task.texts)
    return _write(training, Result(policy, simulated, live, burst), summary)


def _check_live(training: Training, policy: Policy) -> Evaluation:
    """Under the load that it was trained for, targets included."""
    assert training.engine is not None
    run, (scenario, prompts) = training.run, training.curriculum.live(held_out=True)
    rules = {n: rule for n, rule in training.rules.items() if n not in (*FOR_OTHER_ENGINES, "slack")}
    if scenario.is_open:  # arrivals take their own time, so there are few rivals
        rules = {n: rule for n, rule in rules.items() if n in ("off", "auto", "chunked")}
    seconds = min(12 * run.recipe.minutes, max(run.until(0.98), 3 * run.recipe.minutes))
    training.engine.adopt(training.machine.priors)
    live = final_check.check_live(
        training.engine, {"policy": policy, **rules}, prompts, seconds, scenario, run.status
    )
    for comparison in live.comparisons:
        rates = {name: comparison.tokens_per_second(name) for name in live.controllers}
        group = f"live_tokens_per_second_at_batch_{comparison.rounds[0].concurrency}"
        training.board.compare(group, rates, run.decisions)
    training.board.write_steps("live", run.decisions)
    return live


def _write(training: Training, result: Result, summary: dict[str, Any]) -> Result:
    """Saves the policy, the checkpoint and the summary."""
    recipe, state, policy = training.recipe, training.state, result.policy
    for check in () if recipe.reward else filter(None, (result.simulated, result.live)):
        sizes = batch_sizes(recipe.scenario.max_batch_size)
        policy = final_check.plain_where_it_lost(policy, check, "policy", sizes)
    summary = policy.summary | summary
    for key in ("twin_decisions", "live_decisions", "live_updates", "chosen", "gains"):
        summary[key] = getattr(state, key)
    summary |= {"seed": recipe.seed, "minutes": recipe.minutes, "recordings": len(state.recorded)}
    policy = replace(policy, summary=summary | ({"reward": recipe.reward.name} if recipe.reward else {}))
    policy.save(training.folder.policy)
    training.run.save()
    training.folder.save_summary(
        {
            "objective": policy.objective,
            "about": policy.about,
            "seconds": state.spent_seconds,
            **policy.summary,
            "candidates": state.candidates,
            "twin_check": result.simulated and result.simulated.to_json(),
            "live_check": result.live and result.live.to_json(),
        }
    )
    return replace(result, policy=policy)
