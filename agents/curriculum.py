"""The loads that a training learns on, and those that it holds out."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from specrl.agents.preparation import effort_for, targets_in_plain_steps
from specrl.agents.run import TrainingRun
from specrl.agents.task import Task
from specrl.engine.core.plan import Controller
from specrl.engine.costs.model import Costs
from specrl.engine.recording.recordings import RecordingSet
from specrl.engine.requests import Request
from specrl.envs.simulator.engine import Machine, replay_request
from specrl.envs.workload.capacity import ATTAINMENT, first_guess
from specrl.envs.workload.randomisation import PROMPT_FACTORS
from specrl.envs.workload.requests import answer_length, is_held_out, resized
from specrl.envs.workload.scenario import EPISODE_ARRIVALS, Scenario
from specrl.evaluation.verdict import too_little_text

logger = logging.getLogger(__name__)

TRAINING_ROWS = 0.7  # of a trace; the rest is held out
MOST_LENGTHS = 2000  # rows, where a trace gives only lengths
TPOT_STEPS = (0.8, 3.0)  # the default targets, in plain steps at batch 1
LONG_PROMPT = 1000  # tokens
LOADS_AROUND_CAPACITY = (0.95, 1.2)


def _with_longer_prompts(texts: list[Request], cache_tokens: float) -> list[Request]:
    """Every third one. A rule that has met only short prompts never learns what catching up costs."""

    def longer(text: Request) -> Request:
        own, room = len(text.prompt_ids), min(LONG_PROMPT, cache_tokens - answer_length(text))
        return resized(text, int(max(own, min(PROMPT_FACTORS[1] * own, room))))

    return [longer(text) if index % 3 == 2 else text for index, text in enumerate(texts)]


class Curriculum:
    """Goodput is learned under arrivals: those of the trace, or else Poisson ones.

    `task` and `held_out` exist once there is a twin. Their sizes follow the first budget, so that
    all of its scores can be compared.
    """

    def __init__(self, run: TrainingRun, costs: Costs, requests: Sequence[Request]) -> None:
        self._run, self._costs, self._requests = run, costs, requests
        self.minutes = run.recipe.first_minutes or run.recipe.minutes
        self.scenario = scenario = run.recipe.scenario
        if scenario.objective == "goodput":
            targets = scenario.targets
            if not scenario.has_targets(requests):
                targets = targets_in_plain_steps(costs, TPOT_STEPS)
            self.scenario = replace(scenario, targets=targets, pattern=None if scenario.trace else "poisson")

    def scaled(self, per_minute: float, least: int, most: int) -> int:
        return int(np.clip(per_minute * self.minutes, least, most))

    def build_twin(self) -> Machine:
        # With very few texts one side may be empty; the verdict then says that none was held out.
        recipe, folder = self._run.recipe, self._run.folder
        files = [path for path in (folder.recordings, folder.held_out) if path.exists()]
        training, held_out = RecordingSet.load(files[0]), RecordingSet.load(files[-1])
        self.has_held_out = len(files) == 2
        lengths = [len(recording) for recording in held_out.recordings]
        self.doubts = too_little_text(lengths) if self.has_held_out else ["no text was held out"]
        limits = self.scenario.max_batch_size, recipe.max_depth, recipe.cache_tokens, recipe.ragged_charge
        machine = Machine.of(training, *limits)

        def task(recorded: RecordingSet, effort: int, *, held_out: bool) -> Task:
            scenario, texts = self._side([replay_request(r) for r in recorded.recordings], held_out=held_out)
            if scenario.is_open:
                return Task(machine, texts, scenario, effort, ATTAINMENT)
            if not self.scenario.trace:
                texts = _with_longer_prompts(texts, machine.capacity)
            return Task(machine, texts, scenario, max(effort, effort_for(texts)))  # held loads are cheap

        self.task = task(training, self.scaled(1000, 60, 8000), held_out=False).within_reach()
        self.held_out = task(held_out, self.scaled(300, 60, 8000), held_out=True)
        return machine

    def centre_on(self, rule: Controller) -> None:
        """Under arrivals, learning and selection both happen around this rule's capacity."""
        capacity = self.task.capacity(rule) if self.task.attainment else self.task.scenario.rates[0]
        rates = [capacity * share for share in LOADS_AROUND_CAPACITY]
        self.task = self.task.at_rates(rates, self.scaled(100, 30, EPISODE_ARRIVALS))
        self.held_out = self.held_out.at_rates([capacity, 1.1 * capacity], self.scaled(300, 30, 3000))

    def live(self, *, held_out: bool) -> tuple[Scenario, list[Request]]:
        """Prompts already recorded come first: their prefill may still be cached."""
        recorded = set(self._run.state.recorded)
        order = sorted(range(len(self._requests)), key=lambda index: index not in recorded)
        prompts = [self._requests[index] for index in order if is_held_out(index) == held_out]
        scenario, prompts = self._side(prompts or list(self._requests), held_out=held_out)
        if not scenario.is_open:
            return scenario, prompts
        if not self._run.recipe.live_only:
            return replace(scenario, rates=self.task.scenario.rates), prompts
        guess = first_guess(self._costs, scenario.open_load(prompts, 1.0, 100).requests)
        return replace(scenario, rates=[0.7 * guess, 1.2 * guess]), prompts

    def _side(self, texts: list[Request], *, held_out: bool) -> tuple[Scenario, list[Request]]:
        """With its rows of the trace. For objectives other than goodput, a trace gives only lengths."""
        scenario, split = self.scenario, math.ceil(TRAINING_ROWS * len(self.scenario.trace))
        rows = (scenario.trace[split:] if held_out else scenario.trace[:split]) or scenario.trace
        if scenario.objective == "goodput" or not rows:
            return replace(scenario, trace=rows), texts
        return replace(scenario, trace=()), scenario.as_traced(texts, rows[:MOST_LENGTHS])
