"""Compiles the C kernels for this processor, once, into the user's cache."""

import ctypes
import hashlib
import logging
import os
import platform
import shlex
import subprocess
import tempfile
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


def fingerprint(*more: str) -> str:
    """Names this processor and these sources, since a cache folder may be shared between machines."""
    sources = [path.read_text() for path in sorted(SOURCES.glob("*.[ch]"))]
    return hashlib.sha256("\0".join([*processor_info().values(), *sources, *more]).encode()).hexdigest()[:16]


def _compile(command: list[str], library: Path) -> ctypes.CDLL:
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=library.parent)
        keep = True
    except OSError:  # a read-only home: build for this process alone
        scratch, keep = tempfile.TemporaryDirectory(), False
    with scratch as folder:
        built = Path(folder) / library.name
        subprocess.run([*command, "-o", built, SOURCES / "native.c", "-lm"], check=True, capture_output=True)
        return ctypes.CDLL(str(built.replace(library) if keep else built))


def load_library(*extra_flags: str) -> ctypes.CDLL | None:
    """The compiled kernels, or None where they cannot be built."""
    command = [*shlex.split(os.environ.get("CC") or "cc"), *FLAGS, *extra_flags]
    library = cache_folder() / f"native-{fingerprint(*command)}.so"
    try:
        return ctypes.CDLL(str(library))
    except OSError:
        pass  # not built yet, or damaged
    try:
        return _compile(command, library)
    except (OSError, subprocess.CalledProcessError) as error:
        detail = getattr(error, "stderr", b"").decode(errors="replace").strip()[-200:] or error
        logger.warning(
            "Cannot build the CPU kernels (%s), so PyTorch's slower ones are used. "
            "Install a C compiler with OpenMP, such as gcc, or name one in CC.",
            detail,
        )
        return None
