"""With no flag set, the target gives a token the same bits in any pass."""

import pytest
import torch
import typer
from typer.testing import CliRunner

from specrl.cli.options import engine_flags, with_flags
from specrl.engine import load
from specrl.engine.errors import InputError
from specrl.engine.requests import SamplingParams
from specrl.kernels.cpu import forms
from specrl.kernels.gpu.backend import TritonBackend
from specrl.kernels.invariance import TILE_ROWS, TiledLinear
from specrl.kernels.reference import Backend
from tests.tiny import Segment, bare_runner, build_model, forward, open_tiny, sample_rows, save_model

CPU = torch.device("cpu")
NO_COMPILER = {"CC": "/nonexistent/cc"}
SETUPS = {
    "compiled": {},
    "compiled, another form wins": {"SPECRL_MATMUL": "plain"},
    "reference": {"SPECRL_BACKEND": "reference"},
    **{
        f"no compiler, {form}": NO_COMPILER | {"SPECRL_MATMUL": form}
        for form in ("plain", "onednn-float32", "fbgemm-float16", "onednn-bfloat16")
    },
}


@pytest.fixture(scope="module", params=[16, 24], ids="heads of {}".format)
def odd_target(request, tmp_path_factory):
    model = build_model("qwen3", hidden_size=200, intermediate_size=301, head_dim=request.param)
    return save_model(model.bfloat16(), tmp_path_factory.mktemp("odd"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("variables", SETUPS.values(), ids=SETUPS)
def test_logits_on_a_cpu_do_not_depend_on_the_pass(variables, dtype, odd_target, monkeypatch, tmp_path):
    if "CC" in variables:
        monkeypatch.setenv("SPECRL_CACHE", str(tmp_path))
        monkeypatch.setattr(forms, "time_forms", lambda given: dict.fromkeys(given, 1.0))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    runner = bare_runner(open_tiny(odd_target, "ngram", dtype=dtype, kv_cache_tokens=64).target.model, 8)
    text, other = torch.randint(256, (2, 40), generator=torch.Generator().manual_seed(0))
    alone = torch.cat([forward(runner, text[i : i + 1], [Segment(i, 1, [0, 1, 2], 1)]) for i in range(40)])

    segments = [Segment(0, 23, [6, 7], 0), Segment(0, 31, [5, 3, 4], 31)]
    in_batch = forward(runner, torch.cat([other[:23], text[:31]]), segments)
    in_draft = forward(runner, torch.cat([text[31:33], other[:3]]), [Segment(31, 5, [5, 3, 4], 5)])
    after_rejection = forward(runner, text[33:], [Segment(33, 7, [5, 3, 4], 7)])
    assert torch.equal(torch.cat([in_batch, in_draft[:2], after_rejection]), alone)


def test_a_matmul_that_sums_rows_differently_gets_one_at_a_time():
    def uneven(x):
        return x + 1e-3 * torch.arange(len(x))[:, None]

    assert TiledLinear.of(torch.neg, 4, torch.float32).rows == TILE_ROWS
    assert torch.equal(TiledLinear.of(uneven, 4, torch.float32)(torch.ones(11, 4)), torch.ones(11, 4))


def test_sampling_row_by_row_draws_the_same_tokens():
    backend, logits = Backend(CPU, torch.float32), torch.randn(9, 300)
    params = SamplingParams(temperature=0.8, top_k=40, top_p=0.7)
    tokens = [sample_rows(each, logits, params, 3)[0] for each in (backend, backend.batch_invariant())]
    assert torch.equal(*tokens)


@pytest.mark.parametrize(
    ("exact", "name"), [(None, "triton (exact)"), (True, "triton (exact)"), (False, "triton")]
)
def test_the_gpu_path_is_exact_unless_told_otherwise(exact, name, tiny_target, tiny_draft):
    engine = open_tiny(tiny_target, tiny_draft, TritonBackend(CPU, torch.float32), exact=exact)
    assert (engine.describe()["backend"], engine.drafter.runner.model.backend.name) == (name, name)


def test_other_models_load_by_default_and_are_said_not_to_be_exact(tmp_path, monkeypatch):
    said = []
    monkeypatch.setattr(load.logger, "info", lambda message, *parts: said.append(message % parts))
    monkeypatch.setenv("SPECRL_MATMUL", "plain")
    engine = open_tiny(save_model(build_model("gpt2"), tmp_path), "ngram")
    assert engine.target.model.backend.is_exact and "transformers' layers" in said[-1]


@pytest.mark.parametrize(
    ("flags", "settings"), [([], {}), (["--exact"], {"exact": True}), (["--no-exact"], {"exact": False})]
)
def test_only_a_given_flag_is_passed_on(flags, settings):
    app, seen = typer.Typer(), []
    app.command("run")(with_flags(settings=engine_flags)(lambda settings: seen.append(settings)))
    CliRunner().invoke(app, flags)
    assert seen == [settings]


def test_a_variable_that_cannot_act_is_named(tiny_target, monkeypatch):
    said = []
    monkeypatch.setattr(forms.logger, "warning", lambda message, *parts: said.append(message % parts))
    monkeypatch.setenv("SPECRL_MATMUL", "quick")
    assert forms.fastest_form({"native": None}) == "native" and "SPECRL_MATMUL=quick" in said[0]
    monkeypatch.setenv("SPECRL_BACKEND", "quick")
    with pytest.raises(InputError, match="SPECRL_BACKEND must be one of"):
        open_tiny(tiny_target, "ngram")
