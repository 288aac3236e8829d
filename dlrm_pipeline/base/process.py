"""This process: how much memory it may still take, and the signals that ask it to stop."""

import os
import resource
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil


class MemoryLimit(NamedTuple):
    size: int
    taken: int
    """What this process has already used of it."""


def free_host_memory() -> int:
    """The least that the system, the process's cgroup and its own limits allow."""
    return max(min(limit.size - limit.taken for limit in memory_limits().values()), 0)


def memory_limits() -> dict[str, MemoryLimit]:
    """Processes of one machine that are under the same limit find it under the same name."""
    limits, used = {"machine": MemoryLimit(psutil.virtual_memory().available, 0)}, psutil.Process().memory_info()
    for kind, taken in ((resource.RLIMIT_DATA, getattr(used, "data", 0)), (resource.RLIMIT_AS, used.vms)):
        if (size := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            limits[f"limit {kind} of process {os.getpid()}"] = MemoryLimit(size, taken)
    anonymous = used.rss - getattr(used, "shared", 0)
    return limits | {path: MemoryLimit(size, anonymous) for path, size in _cgroup_limits().items()}


def reuse_large_buffers() -> None:
    """Have glibc keep freed buffers for the next task, which otherwise gets fresh pages and pays to have them zeroed.

    Its limits for that follow the largest block of under 32 MiB that was ever freed (mallopt(3), M_MMAP_THRESHOLD).
    """
    np.empty(31 << 20, np.uint8)


def _cgroup_limits() -> dict[str, int]:
    """psutil reports the whole machine, even inside a container."""
    limits, membership = {}, Path("/proc/self/cgroup")
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controller, group = line.split(":", 2)
        for folder in (Path(group), *Path(group).parents) if controller in ("", "memory") else ():
            for name in ("memory.max", "memory.limit_in_bytes"):
                path = f"/sys/fs/cgroup/{controller}{folder}/{name}"
                with suppress(OSError, ValueError):
                    limits[path] = int(Path(path).read_text())
    return limits


@contextmanager
def noting_signals(received: list[int]) -> Iterator[None]:
    """Within the block, Ctrl-C and SIGTERM are only added to the list. Only the main thread can arrange that."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, lambda got, _: received.append(got)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
