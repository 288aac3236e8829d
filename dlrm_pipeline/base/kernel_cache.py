"""Two changes to how numba caches kernels. Both use its private names, and do nothing where those are absent."""

import sys
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any


def load_without_compiler(dispatcher: Any) -> None:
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


def watch_called_files(dispatcher: Any) -> None:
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
