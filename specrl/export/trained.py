"""The end of a training: check the best candidate, and write the policy and the summary."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from specrl.agents.curriculum import Curriculum
from specrl.agents.run import TrainingRun
from specrl.agents.tensorboard import Board
from specrl.engine.core.plan import Controller
from specrl.engine.interface import LiveEngine
from specrl.engine.policy.file import Exported, Policy
from specrl.engine.policy.rules import SCHEDULING_RULES
from specrl.envs.workload.requests import Targets, batch_sizes
from specrl.evaluation import final_check
from specrl.evaluation.runs import Details
from specrl.evaluation.verdict import Evaluation

FOR_OTHER_ENGINES = ("lookup", "confidence")  # rules that are tuned so that `specrl export` can offer them


@dataclass
class Result:
    policy: Policy
    twin: Evaluation | None
    live: Evaluation | None
    burst: Details | None  # the policy through a simulated burst, for the report


@dataclass
class Export:
    run: TrainingRun
    curriculum: Curriculum
    engine: LiveEngine | None
    rules: Mapping[str, Exported]
    board: Board

    def of_selected(self) -> Result:
        """The policy file already holds the candidate that scored best in the twin."""
        self.run.status("Checking in the twin")
        policy, held_out = Policy.load(self.run.folder.policy), self.curriculum.held_out
        task, controllers = held_out, {"policy": policy, **self.rules}
        checked: dict[str, Controller] = dict(controllers)
        task = replace(task, effort=self.curriculum.scaled(300, 300, 8000))  # it keeps details, slowly
        if task.scenario.is_open:
            task = task.at_rates(task.scenario.rates[:1], self.curriculum.scaled(30, 20, 300))
            checked = {name: c for name, c in checked.items() if name not in (*FOR_OTHER_ENGINES, "table")}
        twin = final_check.check_in_twin(task, checked, policy.about)
        twin.flaws = self.curriculum.doubts
        summary = {
            "twin": final_check.twin_summary(held_out.for_throughput(), dict(controllers)),
            "held_out": self.curriculum.has_held_out,
            **final_check.habits_summary(twin, "policy"),
        }
        policy = policy.with_doubts(twin.doubts)
        live = self._check_live({"policy": policy}) if self.engine else None
        burst = final_check.through_a_burst(task.machine, policy, task.texts)
        return self._write(Result(policy, twin, live, burst), "policy", summary)

    def of_best_live(self, trained: Policy, inherited: Mapping[str, Policy]) -> Result:
        """With no twin, the live check is the only judge. Without a verdict, what there was before stays."""
        assert self.engine is not None
        candidates = {"policy": trained, **inherited}
        live = self._check_live(candidates)
        winner = live.deploy or next(iter(inherited), "auto")
        self.run.state.chosen = "live" if winner == "policy" else winner
        policy = candidates.get(winner) or replace(trained, controller=self.rules[winner])
        summary = final_check.habits_summary(live, winner)
        return self._write(Result(policy.with_doubts(live.doubts), None, live, None), winner, summary)

    def _check_live(self, policies: Mapping[str, Policy]) -> Evaluation:
        assert self.engine is not None
        run, (scenario, prompts) = self.run, self.curriculum.live(held_out=True)
        if not run.recipe.live_only:  # the twin has judged goodput; this checks speed and text
            scenario = replace(scenario, trace=(), pattern=None, targets=Targets())
        rules = {
            n: rule for n, rule in self.rules.items() if n not in (*FOR_OTHER_ENGINES, *SCHEDULING_RULES)
        }
        seconds = min(12 * run.recipe.minutes, max(run.until(0.98), 3 * run.recipe.minutes))
        self.engine.adopt(policies["policy"].priors)
        live = final_check.check_live(
            self.engine, {**policies, **rules}, prompts, seconds, scenario, run.status
        )
        for comparison in live.comparisons:
            rates = {name: comparison.tokens_per_second(name) for name in live.controllers}
            group = f"live_tokens_per_second_at_batch_{comparison.rounds[0].concurrency}"
            self.board.compare(group, rates, run.decisions)
        self.board.write_steps("live", run.decisions)
        return live

    def _write(self, result: Result, name: str, summary: dict[str, Any]) -> Result:
        """`name` is the policy's in the checks."""
        recipe, state, policy = self.run.recipe, self.run.state, result.policy
        for check in filter(None, (result.twin, result.live)):
            sizes = batch_sizes(recipe.scenario.max_batch_size)
            policy = final_check.plain_where_it_lost(policy, check, name, sizes)
        summary = policy.summary | summary
        for key in ("twin_decisions", "live_decisions", "live_updates", "chosen"):
            summary[key] = getattr(state, key)
        summary |= {"seed": recipe.seed, "minutes": recipe.minutes, "recordings": len(state.recorded)}
        policy = replace(policy, summary=summary)
        policy.save(self.run.folder.policy)
        self.run.save()
        self.run.folder.save_summary(
            {
                "objective": policy.objective,
                "about": policy.about,
                "seconds": state.spent_seconds,
                **summary,
                "candidates": state.candidates,
                "twin_check": result.twin and result.twin.to_json(),
                "live_check": result.live and result.live.to_json(),
            }
        )
        return replace(result, policy=policy)
