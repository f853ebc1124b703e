"""A policy of known behaviour, and stand-ins for vLLM's scheduler and for the model behind it."""

import time
from collections import deque
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np

from specrl.engine.control.observation import Priors
from specrl.engine.control.policy import Policy
from specrl.engine.control.version1 import WITHOUT_LOGITS, DepthActions, DepthNetwork
from specrl.engine.costs import Costs, PassCost

TARGET_COST = PassCost((1, 64), (0.001, 0.002))
LOOPBACK_ONLY = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "1",
}


def length_policy(target="target", draft="draft", *, depth_only=True, summary=None, **about):
    """Depth 3 for a sequence with at least half as many tokens left as the longest, else depth 1."""
    names = WITHOUT_LOGITS
    actions = DepthActions(max_depth=4, depth_only=depth_only)
    weight, bias = (
        np.zeros((sum(actions.sizes), len(names)), np.float32),
        np.zeros(sum(actions.sizes), np.float32),
    )
    weight[3, names.index("share_of_longest")] = 1
    bias[[1, 3]] = 5
    costs = Costs(TARGET_COST, None if draft == "ngram" else TARGET_COST.scaled(0.1))
    about = {"engine": "vllm", "target": target, "draft": draft} | about
    return Policy(
        DepthNetwork([(weight, bias)], names, actions),
        Priors(costs),
        4,
        not depth_only,
        about=about,
        summary=summary or {},
    )


@dataclass(eq=False)
class FakeRequest:
    request_id: str
    num_prompt_tokens: int
    max_tokens: int
    all_token_ids: list[int]
    arrival_time: float = field(default_factory=time.time)
    sampling_params: object = field(default_factory=lambda: SimpleNamespace(temperature=0.0))
    spec_token_ids: list[int] = field(default_factory=list)
    is_prefill_chunk: bool = False
    num_in_flight_tokens: int = 0
    resumable: bool = False
    unread: int = 0
    is_over: bool = False

    def is_finished(self):
        return self.is_over


class FakeScheduler:
    """Only the behaviour of vLLM's that the adapter relies on."""

    def __init__(self, serving, *, asynchronous, depth=4, chunk=16):
        self.serving, self.asynchronous, self.depth, self.chunk = serving, asynchronous, depth, chunk
        self.requests, self.running, self.left_out = {}, [], set()
        self._new, self._finished, self._preempted = [], set(), set()

    def add(self, name, prompt_tokens, max_tokens):
        prompt = [index % 7 for index in range(prompt_tokens)]
        request = self.requests[name] = FakeRequest(
            name, prompt_tokens, max_tokens, prompt, unread=prompt_tokens
        )
        self._new.append(request)
        return request

    def abort(self, name):
        request = self.requests.pop(name)
        request.is_over = True
        self.running.remove(request)
        self._finished.add(name)

    def preempt(self, name):
        request = self.requests[name]
        request.unread, request.is_prefill_chunk = len(request.all_token_ids), True
        request.spec_token_ids = []

    def has_requests(self):
        return bool(self.requests or self._finished)

    def get_request_counts(self):
        return len(self.running), len(self._new)

    def get_kv_cache_usage(self):
        return 0.25

    def schedule(self):
        return self.serving.schedule(self, self._schedule)

    def update_from_output(self, output, model_output):
        self.serving.update(self, output, model_output, lambda: self._update(model_output))

    def _schedule(self):
        output = SimpleNamespace(
            scheduled_new_reqs=[SimpleNamespace(req_id=request.request_id) for request in self._new],
            num_scheduled_tokens={},
            scheduled_spec_decode_tokens={},
            num_invalid_spec_tokens=None,
            finished_req_ids=self._finished,
            preempted_req_ids=set(),
        )
        self.running, self._new, self._finished = self.running + self._new, [], set()
        placeholders = [-1] * self.depth
        for request in self.running:
            if request.request_id in self.left_out:
                continue
            read = min(request.unread, self.chunk)
            output.num_scheduled_tokens[request.request_id] = read or 1 + len(request.spec_token_ids)
            if request.spec_token_ids:
                output.scheduled_spec_decode_tokens[request.request_id] = request.spec_token_ids
            request.unread -= read
            request.is_prefill_chunk = request.unread > 0
            request.spec_token_ids = placeholders if self.asynchronous and not request.unread else []
        return output

    def _update(self, model_output):
        for name, tokens in zip(model_output.req_ids, model_output.sampled_token_ids, strict=True):
            if request := self.requests.get(name):
                room = request.num_prompt_tokens + request.max_tokens - len(request.all_token_ids)
                del tokens[room:]
                request.all_token_ids += tokens
                if len(tokens) == room:
                    self.abort(name)

    def offer_drafts(self, names):
        for name in names:
            self.requests[name].spec_token_ids = [1] * self.depth


def ledger_states(scheduler):
    """Copies, by request name."""
    steering = scheduler.serving.steering
    return {name: steering.monitor.ledger.states[t.row].copy() for name, t in steering.tracked.items()}


def play(scheduler, *, asynchronous, hits=2, before_step=lambda index: None, model_output=SimpleNamespace):
    """vLLM's engine loop, with a model that accepts up to `hits` tokens. Returns each pass's depths."""
    in_flight, depths = deque(), []
    while scheduler.has_requests() or in_flight:
        before_step(len(depths))
        if scheduler.has_requests():
            output = scheduler.schedule()
            verified = {name: len(draft) for name, draft in output.scheduled_spec_decode_tokens.items()}
            depths.append(verified)
            names = list(output.num_scheduled_tokens)
            sampled = [
                []
                if scheduler.requests[name].is_prefill_chunk
                else [1] * (1 + min(hits, verified.get(name, 0)))
                for name in names
            ]
            rows = {name: row for row, name in enumerate(names)}
            in_flight.append(
                (output, model_output(req_ids=names, req_id_to_index=rows, sampled_token_ids=sampled))
            )
            if asynchronous and len(in_flight) < 2:
                continue
        output, result = in_flight.popleft()
        scheduler.update_from_output(output, result)
        if not asynchronous:
            sampling = zip(result.req_ids, result.sampled_token_ids, strict=True)
            scheduler.offer_drafts(
                [name for name, tokens in sampling if tokens and name in scheduler.requests]
            )
        assert len(depths) < 10_000, "the requests never finish"
    return depths
