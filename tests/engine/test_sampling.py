"""Top-k and top-p against transformers' filters."""

import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from specrl.engine.requests import SamplingParams
from specrl.engine.sampling import Rows, Sampling, sample
from specrl.kernels.noise import noise_key
from specrl.kernels.reference import Backend

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("spread", [0.2, 2, 20])
@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1e-6), (0, 0.5), (0, 0.95), (40, 0.8), (1, 1), (5000, 1)])
def test_filters_keep_what_transformers_keeps(device, spread, top_k, top_p):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    backend = Backend(torch.device(device), torch.float32)
    logits = (spread * torch.randn(8, 1000, generator=torch.Generator().manual_seed(0))).to(device)
    kept = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 1000)(None, logits / 0.5))
    keys = torch.tensor([noise_key(3, 0, position) for position in range(8)], device=device)
    rows = Rows(Sampling(SamplingParams(1, 0.5, top_k, top_p), 3, 0, 0), 0, 8, ())
    torch.testing.assert_close(sample(backend, logits, [rows]), backend.sample(kept, keys))
