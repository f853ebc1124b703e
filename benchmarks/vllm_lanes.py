"""Contenders that take turns on one real vLLM, each with its own requests and its own clock.

A slow spell of the machine then falls on all alike. It needs synchronous scheduling, as on a CPU.
"""

import itertools
import os
import secrets
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from specrl.engine.models.clock import TurnClock
from specrl.engine.vllm.environment import Environment
from specrl.engine.vllm.launch import start_vllm
from specrl.engine.vllm.serving import Serving


@dataclass
class Lane:
    state: dict[str, Any]  # the scheduler's, during its turns
    clock: TurnClock
    upcoming: Any = ()  # requests
    concurrency: int = 0  # to hold; 0 for arrivals
    began: float = 0.0
    live: dict[str, dict[str, Any]] = field(default_factory=dict)
    # Of each step that only decodes: its tokens, its seconds, and all tokens so far.
    steps: list[tuple[int, float, int]] = field(default_factory=list)
    tokens: int = 0
    met: list[bool] = field(default_factory=list)
    texts: dict[int, list[int]] = field(default_factory=dict)  # by order of submission


class Worker:
    """The one vLLM engine of a process."""

    instance: "Worker"

    def __init__(self, arguments):
        os.dup2(2, 1)  # stdout is for results
        self.engine, self.scheduler = start_vllm(arguments)
        self.names, self.lanes = map(str, itertools.count()), {}
        self.most_tokens = self.scheduler.max_num_scheduled_tokens
        Worker.instance = self

    def add_lane(self, name, policy=None, depth=None, budget=None):
        """With a `depth`, specrl is bypassed and the lane is vLLM's own; with neither, it is `auto`'s."""
        scheduler, clock = self.scheduler, TurnClock()
        state = {"running": [], "waiting": type(scheduler.waiting)(), "finished_req_ids": set()}
        state["max_num_scheduled_tokens"] = budget or self.most_tokens
        if hasattr(scheduler, "serving"):
            state["serving"] = Serving(scheduler.setup, Environment(policy), clock.now)
            state["serving"].is_bypassed = depth is not None
            state["dynamic_sd_lookup"] = None if depth is None else [depth] * 1025
        self.lanes[name] = Lane(state, clock)

    def load(self, name, requests, concurrency=0):
        """Replaces the lane's requests. Its controller keeps what it has learnt."""
        lane = self.lanes[name]
        self._enter(lane)
        self.engine.abort_request(list(lane.live))
        self.engine.step()
        self._leave(lane)
        upcoming = itertools.cycle(requests) if concurrency else deque(requests)
        self.lanes[name] = Lane(lane.state, lane.clock, upcoming, concurrency, lane.clock.now())

    def _enter(self, lane):
        for key, value in lane.state.items():
            setattr(self.scheduler, key, value)

    def _leave(self, lane):
        lane.state = {key: getattr(self.scheduler, key) for key in lane.state}

    def _submit(self, lane, request, arrival):
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        name, is_traced = next(self.names), not lane.concurrency
        params = SamplingParams(
            temperature=0,
            max_tokens=request.params.max_tokens,
            ignore_eos=is_traced,
            output_kind=RequestOutputKind.DELTA,
            extra_args={"slo_ttft": request.slo_ttft, "slo_tpot": request.slo_tpot},
        )
        prompt = {"type": "token", "prompt_token_ids": list(request.prompt_ids)}
        if is_traced:  # or one lane would read what another has cached
            prompt["cache_salt"] = secrets.token_hex(8)
        self.engine.add_request(name, prompt, params, arrival_time=time.time() - (lane.clock.now() - arrival))
        text = lane.texts[len(lane.texts)] = []
        lane.live[name] = {"request": request, "arrival": arrival, "text": text}

    def _feed(self, lane):
        if lane.concurrency:
            for _ in range(lane.concurrency - len(lane.live)):
                self._submit(lane, next(lane.upcoming), lane.clock.now())
            return
        if not lane.live and lane.upcoming:
            lane.clock.skip_to(lane.began + lane.upcoming[0].arrival)
        while lane.upcoming and lane.began + lane.upcoming[0].arrival <= lane.clock.now() + 1e-9:
            request = lane.upcoming.popleft()
            self._submit(lane, request, lane.began + request.arrival)

    def turn(self, name, seconds):
        """Returns its progress: tokens so far under a held load, else its time; None once it is done."""
        lane, until = self.lanes[name], time.perf_counter() + seconds
        self._enter(lane)
        with lane.clock.running():
            while time.perf_counter() < until:
                self._feed(lane)
                if not lane.live:
                    break
                self._step(lane)
        self._leave(lane)
        if lane.concurrency:
            return lane.tokens
        return lane.clock.now() - lane.began if lane.live or lane.upcoming else None

    def _step(self, lane):
        only_decodes, started = all(one["text"] for one in lane.live.values()), lane.clock.now()
        outputs = self.engine.step()
        now, tokens = lane.clock.now(), sum(len(output.outputs[0].token_ids) for output in outputs)
        lane.tokens += tokens
        if only_decodes:
            lane.steps.append((tokens, now - started, lane.tokens))
        for output in outputs:
            one = lane.live[output.request_id]
            first, request = one.setdefault("first", now), one["request"]
            one["text"] += output.outputs[0].token_ids
            if output.finished:
                tpot = (now - first) / max(len(one["text"]) - 1, 1)
                lane.met.append(first - one["arrival"] <= request.slo_ttft and tpot <= request.slo_tpot)
                del lane.live[output.request_id]

    def result(self, name):
        lane = self.lanes[name]
        serving = lane.state.get("serving")
        fallback = serving and (serving.guard.reason or (serving.is_bypassed and "bypassed"))
        return {"steps": lane.steps, "met": lane.met, "texts": lane.texts, "fallback": fallback or None}


def in_worker(method, *arguments):
    return getattr(Worker.instance, method)(*arguments)
