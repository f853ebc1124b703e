"""Choosing a matmul form, and building the kernels or doing without."""

import pytest
import torch
import torch.nn.functional as F

from specrl.engine.errors import InputError
from specrl.engine.requests import Request, SamplingParams
from specrl.kernels.cpu import build, forms
from specrl.kernels.cpu.backend import CpuBackend
from specrl.kernels.reference import Backend
from tests.tiny import Scripted, Segment, bare_runner, build_model, forward, open_tiny, run, save_model

CPU = torch.device("cpu")
NAMES = ["plain", "onednn-float32", "fbgemm-float16", "onednn-bfloat16", *forms.NATIVE_FORMS]


def form_named(name):
    working = forms.working_forms(build.load_library(), torch.bfloat16)
    return working.get(name) or pytest.skip(f"{name} does not run here")


def sampled_text(target, draft, backend, depth=3):
    request = Request(list(range(20)), SamplingParams(24, temperature=1, seed=0))
    return run(open_tiny(target, draft, backend), [request], Scripted(lambda _: [depth]))[0][0].token_ids


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_every_form_multiplies(name, dtype):
    torch.manual_seed(0)
    form, tolerance = form_named(name), {"bfloat16": 0.15, "int16": 5e-3}.get(name.partition("-")[2], 1e-4)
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


def test_activations_are_rounded_only_in_16_bits():
    working = forms.working_forms(build.load_library(), torch.float32)
    assert not [name for name in working if name.endswith(("bfloat16", "int16"))]


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (33, 65), (130, 257), (200, 4500)])
def test_int16_dots_beat_bfloat16s_error_and_give_the_same_bits_at_any_batch_size(outputs, inputs):
    torch.manual_seed(0)
    weight, x = torch.randn(outputs, inputs).bfloat16(), torch.randn(40, inputs)
    x[1, 0], x[2], weight[0], x[3] = 1000, 1, 1, 0  # an outlier, the largest dot product, and none
    linear, exact = form_named("native-int16")(weight, None), x @ weight.float().T
    assert (linear(x) - exact).norm() < 0.5 * (F.linear(x.bfloat16(), weight) - exact).norm()
    for rows in (1, 2, 5, 6, 7, 13):
        assert torch.equal(torch.cat([linear(part) for part in x.split(rows)]), linear(x))


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_16_bit_checkpoint_stays_near_float32_and_keeps_its_text_at_any_depth(quantize, tmp_path):
    model, text = build_model("llama").bfloat16(), torch.arange(40)[None]
    target = save_model(model, tmp_path)
    engine = open_tiny(target, target, quantize=quantize)
    ours = forward(bare_runner(engine.target.model, 3), text[0], [Segment(0, 40, [0, 1, 2], 40)])
    theirs, truth = model(text).logits[0], model.float()(text).logits[0]
    assert (ours - truth).norm() < (4 if quantize else 1) * (theirs - truth).norm()
    widths = engine.target.model.shape.weight_bytes / engine.target.model.shape.num_parameters
    assert 1 <= widths < 1.2 if quantize else 1.5 <= widths < 2.4
    requests = [Request(list(range(9 + n)), SamplingParams(24, temperature=1, seed=n)) for n in range(3)]
    drafted = run(engine, requests, Scripted(lambda seen: [5] * len(seen)))[0]
    assert [one.token_ids for one in drafted] == [run(engine, [one])[0][0].token_ids for one in requests]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quantize": "int4"}, "must be int8"),
        ({"quantize": "int8", "engine": "vllm"}, "for the built-in engine"),
        ({"quantize": "int8"}, "needs the compiled kernels"),
    ],
)
def test_quantizing_that_cannot_be_done_is_refused(settings, cause, tiny_target):
    with pytest.raises(InputError, match=cause):
        open_tiny(tiny_target, "ngram", Backend(CPU, torch.float32), **settings)


def test_bfloat16_dots_round_the_inputs_alone_and_give_the_same_bits_at_any_batch_size():
    torch.manual_seed(0)
    for outputs, inputs in [(1, 1), (33, 65), (130, 17), (200, 4500)]:
        weight, x = torch.randn(outputs, inputs).bfloat16(), torch.randn(40, inputs)
        linear = form_named("native-bfloat16")(weight, None)
        alone = torch.cat([linear(row[None]) for row in x])
        torch.testing.assert_close(alone, x.bfloat16().float() @ weight.float().T, atol=1e-3, rtol=1e-4)
        for rows in (2, 3, 7, 12, 13, 40):
            assert torch.equal(linear(x[:rows]), alone[:rows])


def test_bfloat16_dots_keep_every_weight_within_15_octaves_of_its_outputs_largest():
    torch.manual_seed(0)
    weight = (torch.randn(70, 96) * 2.0 ** torch.randint(-20, 1, (70, 96))).bfloat16()
    weight[0], weight[1, ::2], weight[2] = 0, 0, weight[2] * 2**30
    held, floor = form_named("native-bfloat16")(weight, None)(torch.eye(96)).T, weight.abs().amax(1) / 2**15
    is_kept = weight.abs() >= floor[:, None]
    assert torch.equal(held[is_kept], weight[is_kept].float()) and not is_kept.all()
    assert ((held - weight).abs() <= floor[:, None]).all()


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
