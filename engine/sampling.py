"""Penalties, temperature, top-k and top-p, then the argmax with shared noise.

The drafter and the target both go through `sample`, so a draft is accepted exactly when it is the
token that plain decoding would have produced.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from specrl.engine.costs import Floats
from specrl.engine.models.runner import to_device
from specrl.engine.requests import SamplingParams, TokenLogprobs
from specrl.kernels.noise import NO_NOISE, noise_key
from specrl.kernels.reference import Backend


class Sampling(NamedTuple):
    """What stays the same for a whole sequence."""

    params: SamplingParams
    seed: int
    choice: int
    prompt_length: int


class Rows(NamedTuple):
    """Consecutive rows of logits: row j predicts position `first + j`."""

    sampling: Sampling
    first: int
    size: int
    tokens: Sequence[int]  # up to the last row's position; read only for penalties


def sample(backend: Backend, logits: Tensor, groups: Sequence[Rows]) -> tuple[Tensor, Tensor]:
    """A token and its confidence for each row. `logits` is left as it is."""
    if all(g.sampling.params.is_greedy and not g.sampling.params.has_penalties for g in groups):
        return backend.sample(logits, None)
    scores = logits.to(torch.float32, copy=True)
    keys, temperatures = [], []
    for group, block in zip(groups, scores.split([g.size for g in groups]), strict=True):
        params, seed, choice, _ = group.sampling
        if params.has_penalties:
            _penalise(block, group)
        positions = range(group.first, group.first + group.size)
        keys += [NO_NOISE if params.is_greedy else noise_key(seed, choice, p) for p in positions]
        temperatures += [1.0 if params.is_greedy else params.temperature] * group.size
    scores /= to_device(np.array(temperatures, np.float32), scores.device)[:, None]
    start = 0
    # Neighbours with the same filters go together: on a GPU, each call is a sort of the vocabulary.
    for filters, alike in groupby(groups, key=lambda group: _filters(group.sampling.params)):
        end = start + sum(group.size for group in alike)
        _filter(scores[start:end], *filters)
        start = end
    return backend.sample(scores, to_device(keys, scores.device))


def _penalise(block: Tensor, group: Rows) -> None:
    """Repetition counts the prompt too, as in transformers; the other two only the output, as OpenAI's."""
    params, vocab = group.sampling.params, block.shape[1]
    tokens = np.array(group.tokens, np.int64)
    for offset, row in enumerate(block):
        history = tokens[: group.first + offset]
        if params.repetition_penalty != 1:
            seen = to_device(np.unique(history[history < vocab]), row.device)
            values = row[seen]
            row[seen] = torch.where(
                values > 0, values / params.repetition_penalty, values * params.repetition_penalty
            )
        output = history[group.sampling.prompt_length :]
        ids, counts = np.unique(output[output < vocab], return_counts=True)
        penalty = (params.frequency_penalty * counts + params.presence_penalty).astype(np.float32)
        row[to_device(ids, row.device)] -= to_device(penalty, row.device)


def _filters(params: SamplingParams) -> tuple[int, float]:
    return (0, 1.0) if params.is_greedy else (params.top_k, params.top_p)


def _filter(block: Tensor, top_k: int, top_p: float) -> None:
    vocab = block.shape[1]
    if 0 < top_k < vocab:
        block.masked_fill_(block < block.topk(top_k).values[:, -1:], -torch.inf)
    if top_p == 1:
        return
    chances = block.softmax(-1)
    if block.is_cpu:
        for row, row_chances in zip(block.numpy(), chances.numpy(), strict=True):
            np.putmask(row, row_chances < _least_in_nucleus(row_chances, top_p), -np.inf)
        return
    ranked = chances.sort(descending=True).values
    last = (ranked.cumsum(-1) < top_p).sum(-1, keepdim=True).clamp(max=vocab - 1)
    block.masked_fill_(chances < ranked.gather(1, last), -torch.inf)


def _least_in_nucleus(chances: Floats, top_p: float) -> float:
    """A CPU takes as long to sort a vocabulary as to run the drafter, so only contenders are sorted.

    The tokens left out hold at most `1 - top_p` between them.
    """
    ranked = np.sort(chances[chances > 0.5 * (1 - top_p) / len(chances)])[::-1]
    last = min(int(ranked.cumsum(dtype=np.float64).searchsorted(top_p)), len(ranked) - 1)
    return float(ranked[last]) if len(ranked) else 0.0  # logits that are not finite leave none


def token_logprobs(logits: Tensor, tokens: Sequence[int], alternatives: int) -> list[TokenLogprobs]:
    logprobs = logits.float().log_softmax(-1)
    chosen = logprobs.gather(1, to_device(tokens, logits.device)[:, None])[:, 0].tolist()
    values, ids = (part.tolist() for part in logprobs.topk(min(alternatives, logits.shape[1])))
    return [
        TokenLogprobs(own, list(zip(i, v, strict=True)))
        for own, i, v in zip(chosen, ids, values, strict=True)
    ]
