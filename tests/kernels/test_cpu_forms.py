"""Choosing a matmul form, and building the kernels or doing without."""

import pytest
import torch
import torch.nn.functional as F

from specrl.engine.requests import Request, SamplingParams
from specrl.kernels.cpu import build, forms
from specrl.kernels.cpu.backend import CpuBackend
from specrl.kernels.reference import Backend
from tests.tiny import Scripted, open_tiny, run

CPU = torch.device("cpu")
NAMES = ["plain", "onednn-float32", "fbgemm-float16", "onednn-bfloat16", "native"]


def form_named(name):
    working = forms.working_forms(build.load_library(), allow_bfloat16=True)
    return working.get(name) or pytest.skip(f"{name} does not run here")


def sampled_text(target, draft, backend):
    request = Request(list(range(20)), SamplingParams(24, temperature=1, seed=0))
    return run(open_tiny(target, draft, backend), [request], Scripted(lambda _: [3]))[0][0].token_ids


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_every_form_multiplies(name, dtype):
    torch.manual_seed(0)
    form, tolerance = form_named(name), 0.15 if name == "onednn-bfloat16" else 1e-4
    for bias in (None, torch.randn(37).to(dtype)):
        weight = torch.randn(50, 37).to(dtype).T  # not contiguous, as GPT-2's are
        linear = form(weight, bias)
        for rows in (0, 1, 9):
            x = torch.randn(rows, 50)
            expected = F.linear(x, weight.float(), None if bias is None else bias.float())
            torch.testing.assert_close(linear(x), expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("name", ["plain", "onednn-float32", "fbgemm-float16"])
def test_other_forms_give_the_same_text(name, monkeypatch, tiny_target, tiny_draft):
    form_named(name)
    monkeypatch.setenv("SPECRL_MATMUL", name)
    backend = CpuBackend(CPU, torch.float32)
    assert backend.form == name
    expected = sampled_text(tiny_target, tiny_draft, Backend(CPU, torch.float32))
    assert sampled_text(tiny_target, tiny_draft, backend) == expected


def test_activations_are_rounded_only_on_request():
    assert "onednn-bfloat16" not in forms.working_forms(None, allow_bfloat16=False)


@pytest.fixture
def timings(monkeypatch, tmp_path):
    """An empty cache folder, and a list of the measurements made, in which `plain` always wins."""
    made = []
    monkeypatch.setenv("SPECRL_CACHE", str(tmp_path))
    monkeypatch.delenv("SPECRL_MATMUL", raising=False)
    monkeypatch.setattr(
        forms, "time_forms", lambda given: made.append(given) or {n: 1 if n == "plain" else 2 for n in given}
    )
    return made


@pytest.mark.parametrize("compiler", ["/nonexistent/cc", "false"])
def test_without_a_compiler_it_warns_and_gives_the_same_text(
    compiler, timings, monkeypatch, tiny_target, tiny_draft
):
    warnings = []
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr(build.logger, "warning", lambda message, *_: warnings.append(message))
    backend = CpuBackend(CPU, torch.float32)
    assert "C compiler" in warnings[0]
    expected = sampled_text(tiny_target, tiny_draft, Backend(CPU, torch.float32))
    assert sampled_text(tiny_target, tiny_draft, backend) == expected


def test_the_choice_is_measured_once_and_again_if_damaged(timings, tmp_path):
    candidates = dict.fromkeys(["onednn-float32", "plain"])
    assert [forms.fastest_form(candidates) for _ in range(2)] == ["plain", "plain"]
    assert len(timings) == 1
    next(tmp_path.glob("matmul-*")).write_bytes(b"\xffpl")
    assert forms.fastest_form(candidates) == "plain"
    assert len(timings) == 2


def test_the_native_form_keeps_a_close_race(timings, monkeypatch):
    monkeypatch.setattr(forms, "time_forms", lambda _: {"plain": 1.0, "native": 1.1})
    assert forms.fastest_form(dict.fromkeys(["plain", "native"])) == "native"


def test_one_slow_spell_does_not_decide(timings, monkeypatch):
    native_seconds = iter([3.0, 0.9])
    monkeypatch.setattr(forms, "time_forms", lambda _: {"plain": 1.0, "native": next(native_seconds)})
    assert forms.fastest_form(dict.fromkeys(["plain", "native"])) == "native"


def test_an_unwritable_cache_still_gives_a_choice(timings, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SPECRL_CACHE", str(tmp_path / "file" / "cache"))
    assert forms.fastest_form(dict.fromkeys(["native", "plain"])) == "plain"
