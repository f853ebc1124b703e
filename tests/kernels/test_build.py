"""The cache of compiled libraries, and what is said when building fails."""

import shutil
import tempfile

import pytest

from specrl.kernels.cpu import build

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="no C compiler")


@pytest.fixture
def warnings(monkeypatch):
    said = []
    monkeypatch.setattr(build.logger, "warning", lambda message, *parts: said.append(message % parts))
    return said


@pytest.fixture
def built(tmp_path, monkeypatch):
    def built(cache, more=""):
        (main := tmp_path / "answer.c").write_text(f"{more}\nint answer(void) {{ return 42; }}")
        monkeypatch.setenv("SPECRL_CACHE", str(tmp_path / cache))
        return build.build(main, ("-shared", "-fPIC"), "the answer")

    return built


DAMAGES = {
    "empty": lambda content: b"",
    "cut": lambda content: content[: len(content) // 2],
    "zeroed": lambda content: content[:1024].ljust(len(content), b"\0"),
    "altered": lambda content: content.replace(b"\x2a\0\0\0", b"\x2b\0\0\0") + b"\0",
}


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
def test_a_damaged_library_is_built_again(damage, built, warnings, tmp_path):
    built("first")
    (library,) = shutil.copytree(tmp_path / "first", tmp_path / "copy").iterdir()  # the first is mapped
    library.write_bytes(damaged := damage(library.read_bytes()))
    assert built("copy").answer() == 42
    (kept,) = (tmp_path / "copy").iterdir()
    assert kept.read_bytes() != damaged and not warnings


def test_a_sound_library_needs_no_compiler(built, monkeypatch):
    built("cache")
    monkeypatch.setattr(build.subprocess, "run", None)
    assert built("cache").answer() == 42


def test_a_cache_that_cannot_be_made_is_named_and_the_code_still_runs(built, warnings, tmp_path):
    (tmp_path / "file").touch()
    assert built("file/cache").answer() == 42
    (warning,) = warnings
    assert "Not a directory" in warning and "SPECRL_CACHE" in warning and "compiler" not in warning


def test_a_full_cache_is_named_and_the_code_still_runs(built, warnings, monkeypatch, tmp_path):
    def fail(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(build.Path, "write_bytes", fail)
    assert built("cache").answer() == 42
    assert "No space left" in warnings[0] and not list((tmp_path / "cache").iterdir())


def test_a_missing_temporary_folder_is_not_blamed_on_the_compiler(built, warnings, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    assert built("cache") is None
    assert "TMPDIR" in warnings[0] and "compiler" not in warnings[0]


def test_a_library_that_cannot_load_anywhere_is_not_blamed_on_the_cache(built, warnings):
    assert built("cache", "int absent(void); int call(void) { return absent(); }") is None
    (warning,) = warnings
    assert "absent" in warning and "SPECRL_CACHE" not in warning


def test_a_compiler_that_fails_is_quoted(built, warnings):
    assert built("cache", "#error out of luck") is None
    assert "out of luck" in warnings[0]
