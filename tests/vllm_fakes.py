"""A policy of known behaviour, and stand-ins for vLLM's scheduler and for the model behind it."""

import time
from collections import deque
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np

from benchmarks.vllm_overhead import made_up_output
from specrl.engine.core.observation import Priors
from specrl.engine.costs.model import Costs, PassCost
from specrl.engine.policy.file import Policy
from specrl.engine.policy.version1 import FEATURES, DepthActions, DepthNetwork
from specrl.engine.vllm.setup import Setup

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
    names = tuple(name for name in FEATURES if not name.endswith("_confidence"))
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


def fake_setup(draft="draft", **settings):
    costs = Costs(TARGET_COST, None if draft == "ngram" else TARGET_COST.scaled(0.1))
    return Setup({"target": "target", "draft": draft}, costs, 4, 2048, **settings)


def fake_config(method, **settings):
    """vLLM's configuration for a model of 8B on a GPU. One object stands for each of its parts."""
    defaults = {
        "model": "target",
        "max_model_len": 2048,
        "is_hybrid": False,
        "quantization": None,
        "hf_text_config": SimpleNamespace(num_hidden_layers=32),
        "get_hidden_size": lambda: 4096,
        "get_vocab_size": lambda: 128_000,
        "num_speculative_tokens": 4,
        "num_speculative_tokens_per_batch_size": None,
        "use_multi_module_mtp": lambda: False,
        "async_scheduling": True,
        "policy": "fcfs",
        "max_num_seqs": 64,
        "enable_chunked_prefill": True,
        "disable_chunked_mm_input": False,
        "data_parallel_size": 1,
        "data_parallel_index": 0,
        "tensor_parallel_size": 1,
        "worker_cls": "auto",
        "device_type": "cuda",
        "enable_prefix_caching": True,
        "cache_dtype": "auto",
        "cudagraph_mode": SimpleNamespace(has_full_cudagraphs=lambda: True, separate_routine=lambda: True),
    }
    config = SimpleNamespace(method=method, **defaults | settings)
    for part in ("speculative", "model", "scheduler", "parallel", "device", "cache", "compilation"):
        setattr(config, f"{part}_config", config)
    config.draft_model_config = config.draft_parallel_config = config
    return config


@dataclass(eq=False)
class FakeRequest:
    request_id: str
    num_prompt_tokens: int
    max_tokens: int
    all_token_ids: list[int]
    sampling_params: object
    priority: int = 0
    arrival_time: float = field(default_factory=time.time)
    spec_token_ids: list[int] = field(default_factory=list)
    num_computed_tokens: int = 0
    is_prefill_chunk: bool = False
    next_decode_eligible_step: int = 0
    resumable: bool = False
    is_over: bool = False

    @property
    def num_tokens(self):
        return len(self.all_token_ids)

    def is_finished(self):
        return self.is_over


class FakeQueue(deque):
    add_request = deque.append

    def remove_requests(self, requests):
        for request in requests:
            self.remove(request)


class FakeScheduler:
    """Only the behaviour of vLLM's that the adapter relies on."""

    plain_queue = FakeQueue
    use_pp = False

    def __init__(self, serving, *, asynchronous, depth=4, tokens=32):
        self.serving, self.asynchronous, self.depth = serving, asynchronous, depth
        self.max_num_scheduled_tokens, self.max_num_active_reqs = tokens, 64
        self.requests, self.running, self.waiting, self.left_out = {}, [], FakeQueue(), set()
        self.current_step, self.dynamic_sd_lookup, self.outputs = 0, None, []
        self.finished_req_ids = set()

    def add(self, name, prompt_tokens, max_tokens, priority=0, **extra_args):
        prompt = [index % 7 for index in range(prompt_tokens)]
        params = SimpleNamespace(temperature=0.0, extra_args=extra_args)
        request = self.requests[name] = FakeRequest(name, prompt_tokens, max_tokens, prompt, params, priority)
        self.waiting.append(request)
        self.serving.add(self, request)
        return request

    def abort(self, name):
        request = self.requests.pop(name)
        request.is_over = True
        (self.running if request in self.running else self.waiting).remove(request)
        self.finished_req_ids.add(name)

    def preempt(self, name):
        request = self.requests[name]
        request.num_computed_tokens, request.spec_token_ids = 0, []
        self.running.remove(request)
        self.waiting.appendleft(request)

    def has_requests(self):
        return bool(self.requests or self.finished_req_ids)

    def get_kv_cache_usage(self):
        return 0.25

    def schedule(self):
        return self.serving.schedule(self, self._schedule)

    def update_from_output(self, output, model_output):
        self.serving.update(self, output, model_output, lambda: self._update(model_output))

    def _schedule(self):
        self.current_step += 1
        counts, drafts, budget = {}, {}, self.max_num_scheduled_tokens
        rounds = self.dynamic_sd_lookup[1] if self.dynamic_sd_lookup and self.requests else self.depth

        def schedule(request, is_reading):
            name, draft = request.request_id, request.spec_token_ids
            unread = request.num_tokens - request.num_computed_tokens
            counts[name] = min(budget, unread if is_reading else 1 + len(draft))
            if not is_reading and draft[: counts[name] - 1]:
                drafts[name] = draft[: counts[name] - 1]
            request.num_computed_tokens += counts[name] * is_reading
            request.is_prefill_chunk = is_reading and counts[name] < unread
            request.spec_token_ids = [-1] * rounds * (self.asynchronous and not request.is_prefill_chunk)
            return counts[name]

        for request in self.running:
            sits_out = (
                request.request_id in self.left_out or self.current_step < request.next_decode_eligible_step
            )
            if budget and not sits_out:
                budget -= schedule(request, request.is_prefill_chunk)
        while budget and self.waiting and self.waiting[0].request_id not in self.left_out:
            self.running.append(self.waiting.popleft())
            budget -= schedule(self.running[-1], True)
        output = SimpleNamespace(
            num_scheduled_tokens=counts,
            total_num_scheduled_tokens=sum(counts.values()),
            scheduled_spec_decode_tokens=drafts,
            num_invalid_spec_tokens=None,
            num_spec_tokens_to_schedule=rounds,
            finished_req_ids=self.finished_req_ids,
        )
        self.finished_req_ids = set()
        self.outputs.append(output)
        return output

    def _update(self, model_output):
        for name, tokens in zip(model_output.req_ids, model_output.sampled_token_ids, strict=True):
            if request := self.requests.get(name):
                room = request.num_prompt_tokens + request.max_tokens - len(request.all_token_ids)
                del tokens[room:]
                request.all_token_ids += tokens
                if len(tokens) == room:
                    self.abort(name)

    def offer_drafts(self, names, rounds):
        for name in names:
            self.requests[name].spec_token_ids = [1] * rounds


def sequence_states(scheduler):
    """Copies, by request name."""
    tracker = scheduler.serving.tracker
    return {
        name: tracker.monitor.table.states[tracker.row_of[r]].copy() for name, r in tracker.requests.items()
    }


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
                else [1] * (1 + min(hits() if callable(hits) else hits, verified.get(name, 0)))
                for name in names
            ]
            in_flight.append((output, made_up_output(model_output, names, sampled)))
            if asynchronous and len(in_flight) < 2:
                continue
        output, result = in_flight.popleft()
        scheduler.update_from_output(output, result)
        if not asynchronous:
            sampling = zip(result.req_ids, result.sampled_token_ids, strict=True)
            scheduler.offer_drafts(
                [name for name, tokens in sampling if tokens and name in scheduler.requests],
                output.num_spec_tokens_to_schedule,
            )
        assert len(depths) < 10_000, "the requests never finish"
    return depths
