"""Compiled functions are cached, follow their source, and never compile for a second signature."""

import os
import subprocess
import sys

import numpy as np
import pytest

from specrl.engine.core import compiler
from specrl.engine.core.ngram import find_matches
from specrl.engine.policy.rules import PLANNER
from specrl.engine.requests import Request, SamplingParams
from tests.tiny import open_tiny, run

SCRIPT = """
import logging; logging.basicConfig(level="INFO")
from specrl.engine.core.scheduler import footprint
print(footprint(17))
"""


def start(cache):
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT],
        env=os.environ | {"SPECRL_CACHE": str(cache)},
        capture_output=True,
        text=True,
    )
    assert done.stdout == "48\n", done.stderr
    return done.stderr


def test_what_is_compiled_is_kept_and_compiled_again_if_it_is_damaged(tmp_path):
    assert "Compiling" in start(tmp_path) and "Compiling" not in start(tmp_path)
    (code,) = tmp_path.rglob("*.nbc")
    code.write_bytes(code.read_bytes()[:200])
    assert "Compiling" in start(tmp_path) and "Compiling" not in start(tmp_path)


def test_a_cache_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    assert "SPECRL_CACHE" in start(tmp_path / "file")


def test_the_cache_follows_every_file_that_a_function_draws_on(tmp_path, monkeypatch):
    from specrl.kernels import paging

    before = compiler._source_digest("specrl.engine.core.scheduler")
    (tmp_path / "paging.py").write_text("PAGE_SIZE = 32")
    with monkeypatch.context() as patch:
        patch.setattr(paging, "__file__", str(tmp_path / "paging.py"))
        compiler._source_digest.cache_clear()
        changed = compiler._source_digest("specrl.engine.core.scheduler")
    compiler._source_digest.cache_clear()
    assert changed != before


def test_an_array_of_another_type_is_an_error():
    rows = np.zeros(1, np.int64)
    for texts in (np.zeros((1, 9), np.float32), np.zeros((1, 18), np.int32)[:, ::2]):
        with pytest.raises(TypeError):
            find_matches(texts, rows, rows + 5)


def test_nothing_is_compiled_once_an_engine_is_open(tiny_target, tiny_draft, monkeypatch):
    engine = open_tiny(tiny_target, tiny_draft)
    compiler.load_compiled()
    monkeypatch.setattr(compiler._Compiled, "_compile", lambda *_: pytest.fail("compiled while serving"))
    outputs, _ = run(
        engine, [Request([1, 2] * 40, SamplingParams(30, stop=("x",), ignore_eos=True))] * 2, PLANNER
    )
    assert all(output.finish_reason for output in outputs)
