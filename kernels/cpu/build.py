"""Compiles C sources for this processor, once, into the user's cache."""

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
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "specrl"
    return Path(os.environ.get("SPECRL_CACHE") or default)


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


def _compile(command: list[str], source: str, library: Path) -> ctypes.CDLL:
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=library.parent)
        keep = True
    except OSError:  # a read-only home: build for this process alone
        scratch, keep = tempfile.TemporaryDirectory(), False
    with scratch as folder:
        built = Path(folder) / library.name
        arguments = [*command, "-o", str(built), "-x", "c", "-", "-lm"]
        subprocess.run(arguments, input=source.encode(), check=True, capture_output=True)
        return ctypes.CDLL(str(built.replace(library) if keep else built))


def build(main: Path, flags: Sequence[str], otherwise: str, prelude: str = "") -> ctypes.CDLL | None:
    """`main` after `prelude`, as a library. If that fails, it warns of what happens `otherwise`."""
    command = [*shlex.split(os.environ.get("CC") or "cc"), *flags]
    library = cache_folder() / f"{main.stem}-{fingerprint(*command, prelude, folder=main.parent)}.so"
    try:
        return ctypes.CDLL(str(library))
    except OSError:
        pass  # not built yet, or damaged
    try:
        return _compile([*command, "-I", str(main.parent)], f'{prelude}\n#include "{main.name}"\n', library)
    except (OSError, subprocess.CalledProcessError) as error:
        detail = getattr(error, "stderr", b"").decode(errors="replace").strip()[-200:] or error
        logger.warning(
            "Cannot build %s (%s). Install a C compiler with OpenMP, such as gcc, or name one in CC.",
            otherwise,
            detail,
        )
        return None


def load_library(*extra_flags: str) -> ctypes.CDLL | None:
    """The compiled kernels, or None where they cannot be built."""
    otherwise = "the CPU kernels, so PyTorch's slower ones are used"
    return build(SOURCES / "native.c", (*FLAGS, *extra_flags), otherwise)
