"""What a training says first: what it exported, whether to deploy that, and what each stage added."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from specrl.agents.selection import AUTO, EARLIER, GIVEN, TUNED
from specrl.evaluation.verdict import Evaluation

STAGES = {"tuning": "Tuning", "offline": "Offline PPO", "live": "Live PPO"}
UNTRAINED = {
    AUTO: "the network `auto` as it ships, with this engine's profile",
    EARLIER: "the run's earlier policy, unchanged",
    GIVEN: "the policy of --from, unchanged",
}


def _exported(chosen: str) -> str:
    if chosen in UNTRAINED:
        return f"Exported: {UNTRAINED[chosen]}. Training found nothing that is clearly better."
    how = "gives the planner's tuned constants" if chosen == TUNED else f"was trained by {chosen}"
    return f"Exported: a network that {how}."


def _advice(summary: Mapping[str, Any], checks: Sequence[Evaluation]) -> str:
    """`checks` are in the order of trust."""
    if doubts := summary.get("no_verdict"):
        return f"No verdict on deploying it: {doubts}."
    if "reward" in summary:  # the checks measure the objective, which is not what it was trained for
        is_trained = summary["chosen"] not in UNTRAINED
        return (
            f"{'Deploy it for' if is_trained else 'There is nothing new to deploy for'} {summary['reward']}."
        )
    if not (check := next((each for each in checks if each.deploy), None)):
        return f"No verdict on deploying it: {'; '.join(checks[0].doubts)}."
    place = "in the simulator" if check.simulated else "live"
    if check.deploy == check.subject:
        return f"Deploy it: no other controller clearly beat it {place}."
    return f"Do not deploy it: `{check.deploy}` did better {place}."


def _added(stage: str, gain: Mapping[str, Any], is_reward: bool) -> str:
    if "skipped" in gain:
        return f"{stage} did not run: {gain['skipped']}."

    def amount(key: str) -> str:
        return f"{gain[key]:+.4g}" if is_reward else f"{math.expm1(gain[key]):+.1%}"

    episodes = f"{gain['episodes']} {'simulated' if gain['simulated'] else 'live'} episodes"
    outcome = "a clear gain" if gain["is_clear"] else "a loss" if gain["high"] < 0 else "no clear gain"
    return (
        f"{stage}: {amount('mean')} {gain['measure']} over {gain['over']} "
        f"(95% interval {amount('low')} to {amount('high')}, in {episodes}): {outcome}."
    )


def outcome_lines(summary: Mapping[str, Any], checks: Sequence[Evaluation]) -> list[str]:
    gains = summary["gains"]
    added = [_added(name, gains[key], "reward" in summary) for key, name in STAGES.items() if key in gains]
    return [_exported(summary["chosen"]), _advice(summary, checks), *added]
