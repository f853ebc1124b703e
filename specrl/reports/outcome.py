"""What a training says first: what it exported, whether to deploy that, and what each stage added."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from specrl.agents.selection import AUTO, EARLIER, GIVEN, TUNED
from specrl.engine.policy.file import Policy
from specrl.evaluation.verdict import Evaluation

STAGES = {"tuning": "Tuning", "offline": "Offline PPO", "live": "Live PPO"}
UNTRAINED = {
    AUTO: "the network `auto` as it ships, with this engine's profile",
    EARLIER: "the run's earlier policy, unchanged",
    GIVEN: "the policy of --from, unchanged",
}


def _exported(policy: Policy) -> str:
    if (chosen := policy.summary["chosen"]) in UNTRAINED:
        why = "The evidence is too thin to change it" if policy.caveat else "Nothing was clearly better"
        return f"Exported: {UNTRAINED[chosen]}. {why}."
    how = "gives the planner's tuned constants" if chosen == TUNED else f"was trained by {chosen}"
    return f"Exported: a network that {how}."


def _advice(policy: Policy, checks: Sequence[Evaluation]) -> str:
    summary = policy.summary
    if doubts := summary.get("no_verdict"):
        return f"No verdict on deploying it: {doubts}."
    if "reward" in summary:  # the checks measure the objective, which is not what it was trained for
        is_trained = summary["chosen"] not in UNTRAINED
        return (
            f"{'Deploy it for' if is_trained else 'There is nothing new to deploy for'} {summary['reward']}."
        )
    trusted = sorted(checks, key=lambda check: (check.objective != policy.objective, check.simulated))
    if not (check := next((each for each in trusted if each.deploy), None)):
        return f"No verdict on deploying it: {'; '.join(trusted[0].doubts)}."
    place, rival = "in the simulator" if check.simulated else "live", str(check.deploy)
    if rival != check.subject and check.ratio(check.subject, rival).is_loss:
        return f"Do not deploy it: `{rival}` did better {place}."
    losses = check.losses(check.subject, "off")
    if left := [c.label for c, _ in losses if not policy.is_plain_at(c.rounds[0].concurrency)]:
        return f"Do not deploy it: plain decoding did better {place}, at {', '.join(left)}."
    repair = ", and it now decodes plainly where drafting lost" if losses else ""
    return f"Deploy it: no other controller clearly beat it {place}{repair}."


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


def outcome_lines(policy: Policy, checks: Sequence[Evaluation]) -> list[str]:
    summary, gains = policy.summary, policy.summary["gains"]
    added = [_added(name, gains[key], "reward" in summary) for key, name in STAGES.items() if key in gains]
    return [_exported(policy), _advice(policy, checks), *added]
