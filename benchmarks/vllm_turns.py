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
class Contender:
    """A controller or a vLLM setting, with its requests and what it has measured."""

    state: dict[str, Any]  # the scheduler's, during its turns
    clock: TurnClock
    upcoming: Any = ()  # requests
    concurrency: int = 0  # 0 for arrivals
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
        self.names, self.contenders = map(str, itertools.count()), {}
        self.most_tokens = self.scheduler.max_num_scheduled_tokens
        Worker.instance = self

    def add_contender(self, name, policy=None, depth=None, budget=None):
        """Runs `policy`, or `auto` without one. With a `depth`, it bypasses specrl and is plain vLLM."""
        scheduler, clock = self.scheduler, TurnClock()
        state = {"running": [], "waiting": type(scheduler.waiting)(), "finished_req_ids": set()}
        state["max_num_scheduled_tokens"] = budget or self.most_tokens
        if hasattr(scheduler, "serving"):
            state["serving"] = Serving(scheduler.setup, Environment(policy), clock.now)
            state["serving"].is_bypassed = depth is not None
            state["dynamic_sd_lookup"] = None if depth is None else [depth] * 1025
        self.contenders[name] = Contender(state, clock)

    def load(self, name, requests, concurrency=0):
        """Replaces the contender's requests. Its controller keeps what it has learnt."""
        contender = self.contenders[name]
        self._enter(contender)
        self.engine.abort_request(list(contender.live))
        self.engine.step()
        self._leave(contender)
        upcoming = itertools.cycle(requests) if concurrency else deque(requests)
        self.contenders[name] = Contender(
            contender.state, contender.clock, upcoming, concurrency, contender.clock.now()
        )

    def _enter(self, contender):
        for key, value in contender.state.items():
            setattr(self.scheduler, key, value)

    def _leave(self, contender):
        contender.state = {key: getattr(self.scheduler, key) for key in contender.state}

    def _submit(self, contender, request, arrival):
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        name, is_traced = next(self.names), not contender.concurrency
        params = SamplingParams(
            temperature=0,
            max_tokens=request.params.max_tokens,
            ignore_eos=is_traced,
            output_kind=RequestOutputKind.DELTA,
            extra_args={"slo_ttft": request.slo_ttft, "slo_tpot": request.slo_tpot},
        )
        prompt = {"type": "token", "prompt_token_ids": list(request.prompt_ids)}
        if is_traced:  # so that contenders share no cached prefixes
            prompt["cache_salt"] = secrets.token_hex(8)
        self.engine.add_request(
            name, prompt, params, arrival_time=time.time() - (contender.clock.now() - arrival)
        )
        text = contender.texts[len(contender.texts)] = []
        contender.live[name] = {"request": request, "arrival": arrival, "text": text}

    def _feed(self, contender):
        if contender.concurrency:
            for _ in range(contender.concurrency - len(contender.live)):
                self._submit(contender, next(contender.upcoming), contender.clock.now())
            return
        if not contender.live and contender.upcoming:
            contender.clock.skip_to(contender.began + contender.upcoming[0].arrival)
        while (
            contender.upcoming
            and contender.began + contender.upcoming[0].arrival <= contender.clock.now() + 1e-9
        ):
            request = contender.upcoming.popleft()
            self._submit(contender, request, contender.began + request.arrival)

    def turn(self, name, seconds):
        """Runs a turn. Returns its tokens so far at a fixed concurrency, else its time; None once done."""
        contender, until = self.contenders[name], time.perf_counter() + seconds
        self._enter(contender)
        with contender.clock.running():
            while time.perf_counter() < until:
                self._feed(contender)
                if not contender.live:
                    break
                self._step(contender)
        self._leave(contender)
        if contender.concurrency:
            return contender.tokens
        return contender.clock.now() - contender.began if contender.live or contender.upcoming else None

    def _step(self, contender):
        only_decodes, started = all(one["text"] for one in contender.live.values()), contender.clock.now()
        outputs = self.engine.step()
        now, tokens = contender.clock.now(), sum(len(output.outputs[0].token_ids) for output in outputs)
        contender.tokens += tokens
        if only_decodes:
            contender.steps.append((tokens, now - started, contender.tokens))
        for output in outputs:
            one = contender.live[output.request_id]
            first, request = one.setdefault("first", now), one["request"]
            one["text"] += output.outputs[0].token_ids
            if output.finished:
                tpot = (now - first) / max(len(one["text"]) - 1, 1)
                contender.met.append(first - one["arrival"] <= request.slo_ttft and tpot <= request.slo_tpot)
                del contender.live[output.request_id]

    def result(self, name):
        contender = self.contenders[name]
        serving = contender.state.get("serving")
        fallback = serving and (serving.switchback.fallback or (serving.is_bypassed and "bypassed"))
        return {
            "steps": contender.steps,
            "met": contender.met,
            "texts": contender.texts,
            "fallback": fallback or None,
        }


def in_worker(method, *arguments):
    return getattr(Worker.instance, method)(*arguments)
