"""The decorators for numba kernels, and two changes to how numba caches them.

Both changes use numba's private names, and do nothing where those are absent.
"""

import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels allocate nothing, so reference counting is off: it costs two atomic operations for each
# array that is passed to another function.
_SETTINGS = {"nogil": True, "error_model": "numpy", "_nrt": False}


def kernel(function: Function) -> Function:
    """A loop called from Python: compiled once, cached on disk, and run without the GIL."""
    try:
        dispatcher = numba.njit(cache=True, **_SETTINGS)(function)
    except RuntimeError:  # No folder for the cache is writable, as in a read-only container.
        return cast(Function, numba.njit(**_SETTINGS)(function))
    _load_without_compiler(dispatcher)
    _watch_called_files(dispatcher)
    return cast(Function, dispatcher)


def inline(function: Function) -> Function:
    """A function that only kernels call. It is inlined into them."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, forceinline=True, **_SETTINGS)(function))


def _load_without_compiler(dispatcher: Any) -> None:
    """Before numba loads a cached function it imports its whole compiler, and SciPy, for about 0.3 s.

    That sets up its runtime, which kernels do not use.
    """
    saved: Any = getattr(dispatcher, "_cache", None)
    if not hasattr(saved, "_load_overload"):
        return

    def load_overload(signature: Any, context: Any) -> Any:
        with suppress(OSError):
            return saved._load_overload(signature, context)

    saved.load_overload = load_overload


def _watch_called_files(dispatcher: Any) -> None:
    """numba compiles again only when a kernel's own file changes, so after an update it could run old code."""
    index: Any = getattr(getattr(dispatcher, "_cache", None), "_cache_file", None)
    if hasattr(index, "_source_stamp"):
        checksums = [_checksum(name) for name in sorted(_modules_called(dispatcher.__module__))]
        index._source_stamp = index._source_stamp, checksums


def _modules_called(first: str) -> set[str]:
    """A module, those of its package whose compiled functions it imports, and so on."""
    found, waiting = {first}, [first]
    while waiting:
        for value in list(vars(sys.modules[waiting.pop()]).values()):
            is_compiled = type(value).__module__.startswith("numba.")
            name = value.__name__ if isinstance(value, ModuleType) else value.__module__ if is_compiled else ""
            if name.partition(".")[0] == first.partition(".")[0] and name not in found:
                found.add(name)
                waiting.append(name)
    return found


@cache
def _checksum(module: str) -> int | None:
    with suppress(OSError):
        return zlib.crc32(Path(sys.modules[module].__file__ or "").read_bytes())
    return None
