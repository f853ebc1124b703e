"""Compiles C sources for this processor, once, into the user's cache."""

import contextlib
import ctypes
import hashlib
import logging
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

logger = logging.getLogger(__name__)

SOURCES = Path(__file__).parent
# No -ffast-math: reordering sums would make a token's logits depend on its batch.
FLAGS = ("-O3", "-march=native", "-ffp-contract=fast", "-fno-math-errno", "-fopenmp", "-shared", "-fPIC")


def cache_folder() -> Path:
    if named := os.environ.get("SPECRL_CACHE"):
        return Path(named)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "specrl"


@cache
def processor_info() -> dict[str, str]:
    try:
        first_core = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    except OSError:
        first_core = ""
    fields = {
        key.strip(): rest.strip() for key, _, rest in (x.partition(":") for x in first_core.split("\n"))
    }
    return {
        "name": fields.get("model name") or platform.processor() or platform.machine(),
        "flags": fields.get("flags") or fields.get("Features", ""),
    }


def fingerprint(*more: str, folder: Path = SOURCES) -> str:
    """Names this processor and these sources, since a cache folder may be shared between machines."""
    sources = [path.read_text() for path in sorted(folder.glob("*.[ch]"))]
    return hashlib.sha256("\0".join([*processor_info().values(), *sources, *more]).encode()).hexdigest()[:16]


def _file_name(stem: str, content: bytes) -> str:
    """It holds a checksum, since the loader checks nothing: a library that is cut short gives SIGBUS."""
    return f"{stem}-{hashlib.sha256(content).hexdigest()[:16]}.so"


def _load_cached(stem: str) -> ctypes.CDLL | None:
    with contextlib.suppress(OSError):
        for library in cache_folder().glob(f"{stem}-*.so"):
            with contextlib.suppress(OSError):
                if library.name == _file_name(stem, library.read_bytes()):
                    return ctypes.CDLL(str(library.absolute()))
                library.unlink()
    return None


def _load_through_cache(stem: str, built: Path) -> ctypes.CDLL:
    folder, content = cache_folder().absolute(), built.read_bytes()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            (partial := Path(scratch) / built.name).write_bytes(content)
            return ctypes.CDLL(str(partial.replace(folder / _file_name(stem, content))))
    except OSError as error:
        library = ctypes.CDLL(str(built))  # first: if this fails too, the cache is not to blame
        logger.warning(
            "Cannot keep compiled code in %s (%s), so every start builds it again. "
            "Name another folder in SPECRL_CACHE.",
            folder,
            error.strerror or error,
        )
        return library


def _compile(command: list[str], source: Path, library: Path) -> str | None:
    """Returns the cause and its remedy, if it fails."""
    arguments = [*command, "-o", str(library), str(source), "-lm"]
    try:
        done = subprocess.run(arguments, check=False, capture_output=True)
    except OSError as error:
        return f"{error}. Install a C compiler with OpenMP, such as gcc, or name one in CC."
    if not done.returncode:
        return None
    said = done.stderr.decode(errors="replace").strip()[-300:] or f"status {done.returncode}"
    return f"{command[0]} failed ({said}). Mend that, or name another C compiler with OpenMP in CC."


def build(main: Path, flags: Sequence[str], otherwise: str) -> ctypes.CDLL | None:
    """`main`, as a library. If that fails, it warns of what happens `otherwise`."""
    command = [*shlex.split(os.environ.get("CC") or "cc"), *flags]
    stem = f"{main.stem}-{fingerprint(*command, folder=main.parent)}"
    if library := _load_cached(stem):
        return library
    try:
        with tempfile.TemporaryDirectory() as scratch:
            if not (cause := _compile(command, main, built := Path(scratch) / f"{stem}.so")):
                return _load_through_cache(stem, built)
    except OSError as error:
        cause = f"{error}. If the folder is at fault, name one in TMPDIR where code can be written and run."
    logger.warning("Cannot build %s: %s", otherwise, cause)
    return None


def load_library(*extra_flags: str) -> ctypes.CDLL | None:
    """The compiled kernels, or None where they cannot be built."""
    otherwise = "the CPU kernels, so PyTorch's slower ones are used"
    return build(SOURCES / "native.c", (*FLAGS, *extra_flags), otherwise)
