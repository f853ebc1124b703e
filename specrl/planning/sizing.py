"""For one split of the model and one drafter: the fewest replicas under each controller."""

import math
from dataclasses import replace

import numpy as np

from specrl.agents.task import Task
from specrl.engine.config import BATCH_LIMIT, NGRAM, EngineConfig
from specrl.engine.costs.deployment import NONE, Deployment
from specrl.engine.costs.hardware import on_deployment
from specrl.engine.policy.names import parse_rule
from specrl.engine.policy.network import Network
from specrl.engine.policy.rules import Rule
from specrl.engine.recording.recordings import RecordingSet
from specrl.envs.simulator.machine import Machine, replay_request
from specrl.envs.workload.capacity import CLEAR_MISS, SIMULATED, TUNING
from specrl.envs.workload.loads import Load
from specrl.envs.workload.requests import answer_length
from specrl.envs.workload.steady import SteadyLoad
from specrl.planning.answer import Rejected, Row
from specrl.planning.latency import Latency, TimedEpisode
from specrl.planning.question import Question

MAX_DEPTH = EngineConfig.max_depth
DEPTHS = (1, 2, 3, 4, 6, MAX_DEPTH)
FIRST_TRIED = "fixed:2"
LONG_MATCH = 3  # lookup is also tried with this as vLLM's prompt_lookup_min
SCREENING = replace(TUNING, precision=1.02)  # a plan needs some fifty capacities
NEAR = 0.9  # of such a capacity, above which a long run must confirm a rate
# A search for capacity runs this many requests, or fewer if their answers would have more tokens than this.
SEARCH_REQUESTS, SEARCH_TOKENS = 1000, 200_000
LONG_RUN = 5  # times as many, to confirm a rate
IDLE_SAMPLE, IDLE_GAP = 50, 1e4  # requests, and the seconds between them
# A run at random arrivals lasts for about this many idle response times, within these counts of requests.
RESPONSES_IN_A_RUN, FEWEST_REQUESTS, MOST_REQUESTS = 32, 256, 8192
MOST_RAISES = 12  # of the replicas, where the load misses its targets although it is under the capacity
USERS_TOLERANCE = 0.02


def rule_named(name: str) -> Rule | Network:
    rule = parse_rule(name).complete()
    assert rule
    return rule


class Replica:
    """Only one thread may use it at a time."""

    def __init__(self, question: Question, deployment: Deployment, recorded: RecordingSet) -> None:
        self.question, self.deployment, scenario = question, deployment, question.scenario
        recorded = on_deployment(recorded, deployment, scenario.mean_context, has_engine_scheduling=True)
        machine = Machine.of(recorded, BATCH_LIMIT, MAX_DEPTH)
        machine = replace(machine, traits=replace(machine.traits, sees_logits=False))  # as vLLM's scheduler
        texts = scenario.at_lengths([replay_request(each) for each in recorded.recordings])
        affordable = SEARCH_TOKENS // scenario.lengths[1] if scenario.lengths else SEARCH_REQUESTS
        scenario = replace(scenario, num_requests=min(max(affordable, FEWEST_REQUESTS), SEARCH_REQUESTS))
        self._task = Task(machine, texts, scenario, SEARCH_TOKENS, question.attainment)
        self._episode = TimedEpisode(machine)
        self._loads: dict[int, Load] = {}
        self._idle: dict[str, Latency] = {}
        self._searches: dict[str, tuple[float, SteadyLoad]] = {}

    def _load(self, count: int) -> Load:
        """At one request a second. A trace's are always the requests that its capacity was found on."""
        task = self._task
        count = task.arrivals if task.scenario.trace else count
        if count not in self._loads:
            self._loads[count] = replace(task, scenario=replace(task.scenario, num_requests=count)).arriving(
                1
            )
        return self._loads[count]

    def idle(self, controller: str) -> Latency:
        """With each request alone: of a sample, or of them all if the sample narrowly misses the targets."""
        if controller not in self._idle:
            requests = self._load(FEWEST_REQUESTS).requests
            for sample in (requests[:: max(1, len(requests) // IDLE_SAMPLE)], requests):
                alone = [replace(request, arrival=IDLE_GAP * index) for index, request in enumerate(sample)]
                self._idle[controller] = self._episode.latency(
                    rule_named(controller), Load(alone, BATCH_LIMIT)
                )
                if not 0 < self.question.attainment - self._idle[controller].share_met < CLEAR_MISS:
                    break
        return self._idle[controller]

    def capacity(self, controller: str) -> float:
        """In requests a second; 0 if even an idle replica misses the targets."""
        if self.idle(controller).share_met < self.question.attainment:
            return 0.0
        if controller not in self._searches:
            self._searches[controller] = self._task.search(rule_named(controller), SCREENING)
        return self._searches[controller][0]

    def _keeps_up(self, controller: str, rate: float, latency: Latency) -> bool:
        """Near the capacity, the short runs that found it are not enough to go by."""
        if rate < NEAR * self.capacity(controller):
            return True
        batch_size = min(rate * latency.response_mean, BATCH_LIMIT)
        rigour = replace(SIMULATED, fewest_scored=LONG_RUN * self._task.arrivals)
        steady = rigour.steady_load(self._load(self._task.arrivals), batch_size)
        return self._task.trial(rule_named(controller), steady, rate).passes(self.question.attainment)

    def latency(self, controller: str, rate: float) -> Latency:
        wanted = RESPONSES_IN_A_RUN * rate * self.idle(controller).response_mean
        count = 2 ** math.ceil(math.log2(min(max(wanted, FEWEST_REQUESTS), MOST_REQUESTS)))
        if wanted < 0.1:  # they come alone; slower still, and the clock would lose its precision
            return self.idle(controller)
        margin = 0 if self.question.scenario.trace else count // 8
        return self._episode.latency(rule_named(controller), replace(self._load(count), speed=rate), margin)

    def best_fixed(self) -> str:
        """The fixed depth with the most capacity. One run each shows which may beat the best so far."""
        names = [f"fixed:{depth}" for depth in DEPTHS]
        if self.deployment.drafter == NGRAM:
            names += [f"lookup:{depth}:{LONG_MATCH}" for depth in DEPTHS[1::2]]
        best = FIRST_TRIED
        if not self.capacity(best):
            best = max(names, key=lambda name: (self.idle(name).share_met, -self.idle(name).tpot_median))
        while self.capacity(best) and (names := [name for name in names if name != best]):
            capacity, steady = self._searches[best]
            rate = SCREENING.precision * capacity
            trials = {name: self._task.trial(rule_named(name), steady, rate) for name in names}
            names = [name for name in names if trials[name].passes(self.question.attainment)]
            rival = max(
                names, key=lambda name: (trials[name].share_met, -trials[name].batch_size), default=best
            )
            if self.capacity(rival) <= capacity:
                break
            best = rival
        return best

    def _users_at(self, controller: str, rate: float) -> tuple[float, Latency]:
        """By Little's law: each user sends one request in a think time and a response time."""
        latency = self.latency(controller, rate)
        return rate * (self.question.think_time + latency.response_mean), latency

    def _under_users(self, controller: str, users: float, most_users: float) -> tuple[float, Latency]:
        """The rate at which this many users settle, by false position, and the latency at it."""
        unloaded = users / (self.question.think_time + self.idle(controller).response_mean)
        low, high, rate = (0.0, 0.0), (most_users, self.capacity(controller)), math.inf
        for attempt in range(8):
            rate = float(np.interp(users, [low[0], high[0]], [low[1], high[1]]))
            rate = rate if attempt else min(unloaded, (rate + high[1]) / 2)
            found, latency = self._users_at(controller, rate)
            if abs(found / users - 1) < USERS_TOLERANCE:
                break
            low, high = ((found, rate), high) if found < users else (low, (found, rate))
        return rate, latency

    def size(self, controller: str, *, confirm: bool = False) -> Row | Rejected:
        """With `confirm`, the replicas must also keep up over a long run, which takes far longer to find."""
        question, deployment = self.question, self.deployment
        if not (capacity := self.capacity(controller)):
            return self._rejected(controller, "Even when idle", self.idle(controller))
        most_users = self._users_at(controller, capacity)[0] if question.users else None
        load = question.users or question.rate or 0
        replicas = math.ceil(load / (most_users or capacity))
        for raises in range(MOST_RAISES):
            if most_users:
                rate, latency = self._under_users(controller, load / replicas, most_users)
            else:
                rate, latency = load / replicas, self.latency(controller, load / replicas)
            is_met = latency.share_met >= question.attainment
            if is_met and (not confirm or self._keeps_up(controller, rate, latency)):
                break
            replicas += math.ceil(0.01 * 1.6**raises * replicas)
        else:
            return self._rejected(controller, f"At {rate:.2g} requests a second for a replica", latency)
        gpus, price = replicas * deployment.count, question.prices.get(deployment.gpu)
        output_tokens = np.mean([answer_length(request) for request in self._load(FEWEST_REQUESTS).requests])
        millions_an_hour = float(3600 * rate * replicas * output_tokens / 1e6)
        return Row(
            deployment.gpu,
            gpus,
            deployment.count,
            replicas,
            deployment.drafter,
            controller,
            capacity,
            most_users,
            rate * replicas,
            latency.share_met,
            latency.ttft_median,
            latency.ttft_p99,
            latency.tpot_median,
            latency.tpot_p99,
            price and price * gpus,
            price and price * gpus / millions_an_hour,
            confirm,
        )

    def _rejected(self, controller: str, when: str, latency: Latency) -> Rejected:
        reason = (
            f"{when}, {latency.share_met:.0%} of requests meet the targets: the median TTFT is "
            f"{latency.ttft_median:.3g} s, and TPOT {latency.tpot_median:.3g} s."
        )
        split = self.deployment
        return Rejected(split.gpu, split.count, split.drafter, controller, reason, fits=True)

    def sizes(self) -> list[Row | Rejected]:
        """Under the engine alone, and then under our controller, which runs inside vLLM only."""
        plain = "off" if self.deployment.drafter == NONE else self.best_fixed()
        return [self.size(name) for name in [plain, *(["auto"] if self.question.engine == "vllm" else [])]]
