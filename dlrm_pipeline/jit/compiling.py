"""The decorators for numba kernels, and the cache of their machine code."""

import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar, cast

import numba
from llvmlite.binding import Linkage
from numba.core import caching, codegen, compiler

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels allocate nothing, so reference counting is off: it costs two atomic operations for each
# array that is passed to another function.
_SETTINGS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def kernel(function: Function) -> Function:
    """A loop called from Python: compiled once, cached on disk, and run without the GIL."""
    dispatcher = numba.njit(**_SETTINGS)(function)
    dispatcher._cache = _KernelCache(function)
    return cast(Function, dispatcher)


def inline(function: Function) -> Function:
    """A function that only kernels call. It is inlined into them."""
    decorate = numba.njit(no_cpython_wrapper=True, forceinline=True, pipeline_class=_InlineCompiler, **_SETTINGS)
    return cast(Function, decorate(function))


class _InlineCompiler(compiler.Compiler):
    def define_pipelines(self) -> Any:
        self.state.library = _InlineLibrary(self.state.targetctx.codegen(), self.state.func_id.func_qualname)
        return super().define_pipelines()


class _InlineLibrary(codegen.JITCodeLibrary):
    """Keeps an `inline` function as LLVM's intermediate code, for the kernel to optimize once. It uses private names.

    numba would optimize it and make machine code of it, and do both again in each function on the way to the kernel.
    """

    def _optimize_final_module(self) -> None:
        self._shared_module = self._final_module.clone()
        for for_callers, own in zip(self._shared_module.functions, self._final_module.functions, strict=True):
            if not own.is_declaration and own.linkage in (Linkage.external, Linkage.linkonce_odr):
                for_callers.linkage, own.linkage = Linkage.linkonce_odr, Linkage.available_externally


class _KernelCache(caching.NullCache):
    """numba's cache, with three changes. They use its private names.

    It also loads from a folder that cannot be written, as in a container. It is outdated by a change to any file that
    the kernel calls, and not only to the kernel's own. And it loads without numba's compiler and SciPy, which take
    0.3 s to import and set up a runtime that kernels do not use.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._caches = [_InstalledCache(function)]
        with suppress(RuntimeError):  # No folder can be written.
            self._caches.append(caching.FunctionCache(function))
        checksums = [_checksum(name) for name in sorted(_modules_called(function.__module__))]
        for index in (one._cache_file for one in self._caches):
            index._source_stamp = index._source_stamp, checksums

    def load_overload(self, signature: Any, context: Any) -> Any:
        for one in self._caches:
            with suppress(OSError):
                if (compiled := one._load_overload(signature, context)) is not None:
                    return compiled
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        for writable in self._caches[1:]:
            writable.save_overload(signature, compiled)


class _ReadOnly:
    def ensure_cache_path(self) -> None:
        """Unlike numba's locators, do not ask that the folder can be written."""


class _InstalledCache(caching.FunctionCache):
    """The folder of NUMBA_CACHE_DIR, or else the package's `__pycache__`."""

    class _impl_class(caching.CompileResultCacheImpl):
        _locator_classes = tuple(
            type(locator.__name__, (_ReadOnly, locator), {}) for locator in caching.CacheImpl._locator_classes
        )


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
