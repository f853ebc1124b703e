"""Top-k and top-p against transformers' filters."""

import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from specrl.engine.requests import SamplingParams
from specrl.kernels.cpu.backend import CpuBackend
from specrl.kernels.gpu.backend import TritonBackend
from specrl.kernels.reference import Backend
from tests.tiny import noise_key, sample_rows

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="module", params=[Backend, CpuBackend, TritonBackend])
def backend(request):
    return request.param(torch.device("cpu") if request.param is CpuBackend else DEVICE, torch.float32)


@pytest.mark.parametrize("spread", [0.2, 2, 20])
def test_filters_keep_what_transformers_keeps(backend, spread):
    limits = [(0, 1e-6), (0, 0.5), (0, 0.95), (40, 0.8), (1, 1), (5000, 1), (0, 1)]
    scores = spread * torch.randn(len(limits), 1000, generator=torch.Generator().manual_seed(0))
    scores[:, ::7] = -torch.inf
    expected = [
        (TopPLogitsWarper(p) if p < 1 else lambda _, x: x)(None, TopKLogitsWarper(k or 1000)(None, row[None]))
        for row, (k, p) in zip(scores, limits, strict=True)
    ]
    top_k, top_p = (torch.tensor(column, device=backend.device) for column in zip(*limits, strict=True))
    scores = scores.to(backend.device)
    backend.keep_likeliest(scores, top_k, top_p)
    assert torch.equal(scores.cpu(), torch.cat(expected))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_filters_keep_ties_and_end_without_a_finite_score(backend):
    rows = [[1.0, 3, 3, 3], [0, 0, 0, 0], [torch.nan] * 4, [-torch.inf] * 4, [torch.inf, 0, 1, 2]]
    scores = torch.tensor(rows, device=backend.device)
    backend.keep_likeliest(scores, *(torch.full((5,), x, device=backend.device) for x in (2, 0.1)))
    assert scores[:2].tolist() == [[-torch.inf, 3, 3, 3], [0, 0, 0, 0]]


def test_sampling_divides_filters_and_adds_each_positions_noise(backend):
    logits = 2 * torch.randn(4, 300, generator=torch.Generator().manual_seed(0)).to(backend.device)
    kept = TopPLogitsWarper(0.8)(None, TopKLogitsWarper(40)(None, logits / 0.5))
    keys = torch.tensor([noise_key(3, 0, position) for position in range(1, 5)], device=backend.device)
    drawn = sample_rows(backend, logits, SamplingParams(1, 0.5, 40, 0.8), 3)
    torch.testing.assert_close(drawn, backend.sample(kept, keys))


def test_seeds_name_the_noise_that_they_did_in_the_first_release():
    cases = {
        (0, 0, 0): 1279368494785126216,
        (3, 1, 99): 4634810393006230069,
        (-5, 7, 70000): 4089351902115033222,
        (1180591620717411303433, 0, 4): 6246697548057467147,
    }
    for (seed, choice, position), key in cases.items():
        assert noise_key(seed, choice, position) == key
