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
NAMES = ["plain", "onednn-float32", "fbgemm-float16", "onednn-bfloat16", "native", "native-bfloat16"]


def form_named(name):
    working = forms.working_forms(build.load_library(), allow_bfloat16=True)
    return working.get(name) or pytest.skip(f"{name} does not run here")


def sampled_text(target, draft, backend, depth=3):
    request = Request(list(range(20)), SamplingParams(24, temperature=1, seed=0))
    return run(open_tiny(target, draft, backend), [request], Scripted(lambda _: [depth]))[0][0].token_ids


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_every_form_multiplies(name, dtype):
    torch.manual_seed(0)
    form, tolerance = form_named(name), 0.15 if name.endswith("bfloat16") else 1e-4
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
    working = forms.working_forms(build.load_library(), allow_bfloat16=False)
    assert not [name for name in working if name.endswith("bfloat16")]


def test_bfloat16_dots_round_the_inputs_alone_and_give_the_same_bits_at_any_batch_size():
    torch.manual_seed(0)
    for outputs, inputs in [(1, 1), (33, 65), (130, 17), (200, 4500)]:
        weight, x = torch.randn(outputs, inputs).bfloat16(), torch.randn(40, inputs)
        linear = form_named("native-bfloat16")(weight, None)
        alone = torch.cat([linear(row[None]) for row in x])
        torch.testing.assert_close(alone, x.bfloat16().float() @ weight.float().T, atol=1e-3, rtol=1e-4)
        for rows in (2, 3, 7, 12, 13, 40):
            assert torch.equal(linear(x[:rows]), alone[:rows])


def test_drafts_change_no_text_with_bfloat16_dots(monkeypatch, tiny_target, tiny_draft):
    form_named("native-bfloat16")
    monkeypatch.setenv("SPECRL_MATMUL", "native-bfloat16")
    backend = CpuBackend(CPU, torch.bfloat16)
    assert backend.form == backend.batch_invariant().form == "native-bfloat16"
    drafted, plain = (sampled_text(tiny_target, tiny_draft, backend, depth) for depth in (3, 0))
    assert drafted == plain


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
    monkeypatch.setattr(build.logger, "warning", lambda message, *parts: warnings.append(message % parts))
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
