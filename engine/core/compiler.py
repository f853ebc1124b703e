"""Decorators that have numba compile a function, for the one signature that its annotations give.

numba is imported at the first call, so a module of compiled functions imports with NumPy alone.
A record does not keep its array alive: a function that makes an array must pass on the array itself.
Compiled code checks no bounds. Run with NUMBA_BOUNDSCHECK=1 and an empty SPECRL_CACHE to have it do so.
"""

import hashlib
import logging
import re
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable
from functools import cache, cached_property, update_wrapper
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args, get_origin, get_type_hints

import numpy as np

from specrl.engine.core.arrays import Floats, Ints, dtype_of, element_of
from specrl.kernels.cpu.build import cache_folder

logger = logging.getLogger(__name__)

Function = TypeVar("Function", bound=Callable[..., Any])
_entry_points: list["_Compiled"] = []
_lock = threading.RLock()


def _numba_type(hint: Any, *, is_argument: bool = False) -> Any:
    """`Annotated[an array type, n]` has n dimensions. Only an argument of Ints or Floats may be strided."""
    import numba

    hint, dimensions = get_args(hint) if get_origin(hint) is Annotated else (hint, 1)
    if (element := element_of(hint)) is not None:
        is_strided = is_argument and dimensions == 1 and hint in (Ints, Floats)
        return numba.types.Array(numba.from_dtype(element), dimensions, "A" if is_strided else "C")
    if issubclass(hint, tuple):
        members = get_type_hints(hint, include_extras=True).values()
        return numba.types.BaseTuple.from_types([_numba_type(member) for member in members], hint)
    return numba.from_dtype(dtype_of(hint))


@cache
def _source_digest(module: str) -> str:
    """Of a module and all of specrl's that it imports. numba itself misses a change in another file."""
    source = Path(sys.modules[module].__file__ or "").read_text(encoding="utf-8")
    imported = re.findall(r"^from (specrl\S+) import", source, re.MULTILINE)
    return hashlib.sha256("".join([source, *map(_source_digest, imported)]).encode()).hexdigest()[:16]


@cache
def _cache_root() -> Path:
    root = cache_folder() / "numba"
    try:
        root.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=root).close()
    except OSError as error:
        logger.warning(
            "Cannot keep compiled code in %s (%s), so every start compiles it again. "
            "Name another folder in SPECRL_CACHE.",
            root,
            error.strerror,
        )
        return Path(tempfile.mkdtemp(prefix="specrl-"))
    return root


@cache
def _say_compiling() -> None:
    logger.info("Compiling specrl's core. That takes up to a minute, the first time only.")


class _Compiled:
    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        update_wrapper(self, function)
        self._function, self._options = function, options
        if options.get("cache"):
            _entry_points.append(self)

    def __call__(self, *arguments: Any) -> Any:
        """numba's own check of the types takes longer than most calls.

        Unpacking still refuses the wrong records. So only plain arrays are checked, here.
        """
        entry_point, plain_arrays = self._entry
        for place, dtype, is_contiguous in plain_arrays:
            if arguments[place].dtype != dtype or (is_contiguous and not arguments[place].flags.c_contiguous):
                return self.dispatcher(*arguments)  # which raises
        return entry_point(*arguments)

    @cached_property
    def _entry(self) -> tuple[Callable[..., Any], list[tuple[int, np.dtype[Any], bool]]]:
        from numba import types

        (result,) = self.dispatcher.overloads.values()
        return result.entry_point, [
            (place, np.dtype(argument.dtype.name), argument.layout == "C")
            for place, argument in enumerate(result.signature.args)
            if isinstance(argument, types.Array) and isinstance(argument.dtype, types.Number)
        ]

    @property
    def _numba_type_(self) -> Any:
        """What numba asks of a global, when one compiled function calls another."""
        return self.dispatcher._numba_type_

    @cached_property
    def dispatcher(self) -> Any:
        folder = _cache_root() / _source_digest(self.__module__) / self._function.__name__
        with _lock:
            if folder.exists():
                try:
                    return self._compile(folder)
                except Exception:  # the cached code is damaged
                    shutil.rmtree(folder, ignore_errors=True)
            _say_compiling()
            return self._compile(folder)

    def _compile(self, folder: Path) -> Any:
        import numba

        hints = get_type_hints(self._function, include_extras=True)
        signature = [_numba_type(hint, is_argument=True) for name, hint in hints.items() if name != "return"]
        # numba reads its cache's place as it decorates. vLLM uses numba too, so the setting is put back.
        theirs, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
        try:
            dispatcher = numba.njit(error_model="numpy", no_cfunc_wrapper=True, **self._options)(
                self._function
            )
        finally:
            numba.config.CACHE_DIR = theirs
        dispatcher.compile(tuple(signature))
        dispatcher.disable_compile()  # other types are an error, and never a pause while serving
        return dispatcher


def _decorator(**options: Any) -> Callable[[Function], Function]:
    return lambda function: _Compiled(function, options)  # type: ignore[return-value]


# Python and compiled code can both call it. It counts no references, which would take a quarter of the time,
# so it cannot make an array.
compiled = _decorator(cache=True, _nrt=False)
# The same, for one that makes arrays.
allocating = _decorator(cache=True, _nrt=True)
# The same, for a long call, during which other threads should run.
without_gil = _decorator(cache=True, _nrt=False, nogil=True)
# Only compiled code can call it, and it is inlined there.
subroutine = _decorator(no_cpython_wrapper=True, _nrt=False, forceinline=True)
# The same, with leave to reorder sums so that they use SIMD.
vectorised = _decorator(
    no_cpython_wrapper=True, _nrt=False, forceinline=True, fastmath={"reassoc", "contract"}
)


def load_compiled() -> None:
    """Load or compile every imported function of the engine now, so that no step waits for one."""
    for function in _entry_points:
        if function.__module__.startswith("specrl.engine"):
            function.dispatcher  # noqa: B018 (the property does the work)
