"""The loads to train on, and those held out for evaluation."""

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
from specrl.envs.simulator.machine import Machine, replay_request
from specrl.envs.workload.capacity import ATTAINMENT, first_guess
from specrl.envs.workload.randomisation import PROMPT_FACTORS
from specrl.envs.workload.requests import answer_length, is_held_out, resized, split_held_out, too_little_text
from specrl.envs.workload.scenario import EPISODE_ARRIVALS, Scenario

TRAINING_ROWS = 0.7  # of a trace; the rest is held out
MOST_LENGTHS = 2000  # rows, where a trace gives only lengths
TPOT_STEPS = (0.8, 3.0)  # the default targets, in plain steps at batch 1
LONG_PROMPT = 1000  # tokens
LOADS_AROUND_CAPACITY = (0.95, 1.2)


def _with_longer_prompts(texts: list[Request], cache_tokens: float) -> list[Request]:
    """Lengthens every third prompt, so that tuning sees what the draft model's catch-up prefill costs."""

    def longer(text: Request) -> Request:
        own, room = len(text.prompt_ids), min(LONG_PROMPT, cache_tokens - answer_length(text))
        return resized(text, int(max(own, min(PROMPT_FACTORS[1] * own, room))))

    return [longer(text) if index % 3 == 2 else text for index, text in enumerate(texts)]


class Curriculum:
    """Splits the texts and the trace into a training `task` and a `held_out` one.

    Both exist after `build_simulator`. Their sizes follow the run's first budget, so that its scores stay
    comparable after --resume. Goodput is learned under the trace's arrivals, or else Poisson ones.
    """

    def __init__(self, run: TrainingRun, costs: Costs, requests: Sequence[Request]) -> None:
        self._run, self._costs, self._requests = run, costs, requests
        self.minutes = run.recipe.first_minutes or run.recipe.minutes
        self.scenario = scenario = run.recipe.scenario
        # Why what is held out is too little to choose by. The simulator's texts replace the prompts here.
        self.doubts = too_little_text([r.params.max_tokens for r in split_held_out(requests)[1]])
        self.capacity: float | None = None  # of the tuned rule, where the objective is a capacity
        # A user's reward is learned under the trace as it is.
        self._is_open = scenario.objective == "goodput" or bool(run.recipe.reward and scenario.trace)
        self._attainment = None if run.recipe.reward else ATTAINMENT
        if scenario.objective == "goodput":
            targets = scenario.targets
            if not scenario.has_targets(requests):
                targets = targets_in_plain_steps(costs, TPOT_STEPS)
            self.scenario = replace(scenario, targets=targets, pattern=None if scenario.trace else "poisson")

    def scaled(self, per_minute: float, least: int, most: int) -> int:
        """An amount in proportion to the time budget."""
        return int(np.clip(per_minute * self.minutes, least, most))

    def build_simulator(self) -> Machine:
        # With very few texts one split may be empty; the verdict then says that none was held out.
        recipe, folder = self._run.recipe, self._run.folder
        files = [path for path in (folder.recordings, folder.held_out) if path.exists()]
        training, held_out = RecordingSet.load(files[0]), RecordingSet.load(files[-1])
        self.has_held_out = len(files) == 2
        rows = self.scenario.trace  # a trace of short answers uses only the start of each text
        longest = max((row.output_tokens * self.scenario.output_scale for row in rows), default=math.inf)
        lengths = [round(min(len(recording), longest)) for recording in held_out.recordings]
        self.doubts = too_little_text(lengths) if self.has_held_out else ["no text was held out"]
        limits = self.scenario.max_batch_size, recipe.max_depth, recipe.cache_tokens, recipe.ragged_charge
        machine = Machine.of(training, *limits)

        for recording in (*training.recordings, *held_out.recordings):  # before any thread needs it
            machine.replay_start(recording)

        def task(recorded: RecordingSet, effort: int, *, held_out: bool) -> Task:
            scenario, texts = self._split([replay_request(r) for r in recorded.recordings], held_out=held_out)
            if scenario.is_open:
                return Task(machine, texts, scenario, effort, self._attainment)
            if not self.scenario.trace:
                texts = _with_longer_prompts(texts, machine.capacity())
            return Task(machine, texts, scenario, max(effort, effort_for(texts)))  # these runs are cheap

        self.task = task(training, self.scaled(1000, 60, 8000), held_out=False).within_reach()
        self.held_out = task(held_out, self.scaled(300, 60, 8000), held_out=True)
        if recipe.reward and self._is_open:
            count = self.scaled(60, 30, EPISODE_ARRIVALS)
            self.task, self.held_out = (
                t.at_rates(self.scenario.rates, count) for t in (self.task, self.held_out)
            )
        return machine

    def centre_on(self, rule: Controller) -> None:
        """For goodput, sets the held-out rates to around this rule's capacity.

        A capacity on so few texts would say little: one hard text can put the attainment out of reach.
        """
        if self._run.recipe.reward or not self.task.scenario.is_open:
            return
        attainment = self.task.attainment
        self.capacity = capacity = self.task.capacity(rule) if attainment else self.task.scenario.rates[0]
        self.task = replace(
            self.task,
            scenario=replace(self.task.scenario, num_requests=self.scaled(100, 30, EPISODE_ARRIVALS)),
        )
        self.held_out = self.held_out.at_rates([capacity, 1.1 * capacity], self.scaled(300, 30, 3000))

    def live(self, *, held_out: bool) -> tuple[Scenario, list[Request]]:
        """The load for the live engine. Recorded prompts come first: their prefill may still be cached."""
        recorded = set(self._run.state.recorded)
        order = sorted(range(len(self._requests)), key=lambda index: index not in recorded)
        prompts = [self._requests[index] for index in order if is_held_out(index) == held_out]
        scenario, prompts = self._split(prompts or list(self._requests), held_out=held_out)
        if not scenario.is_open or self._run.recipe.reward:
            return scenario, prompts
        if self.capacity:
            return replace(
                scenario, rates=[self.capacity * share for share in LOADS_AROUND_CAPACITY]
            ), prompts
        guess = first_guess(self._costs, scenario.open_load(prompts, 1.0, 100).requests)
        return replace(scenario, rates=[0.7 * guess, 1.2 * guess]), prompts

    def _split(self, texts: list[Request], *, held_out: bool) -> tuple[Scenario, list[Request]]:
        """One split's scenario and texts. Unless the load is open, a trace gives only lengths."""
        scenario, split = self.scenario, math.ceil(TRAINING_ROWS * len(self.scenario.trace))
        rows = (scenario.trace[split:] if held_out else scenario.trace[:split]) or scenario.trace
        if self._is_open or not rows:
            return replace(scenario, trace=rows), texts
        return replace(scenario, trace=()), scenario.as_traced(texts, rows[:MOST_LENGTHS])
