"""This process: the cores and the memory that it may take, and the signals that ask it to stop."""

import math
import os
import resource
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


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


def available_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, cpu_quota() or cores)


@cache
def cpu_quota() -> int | None:
    """The cores' worth of time that a container may use, rounded up. It still sees all the cores of its machine."""
    quotas = []
    for folder in _cgroup_folders("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # Where there is no quota, it reads "max" or -1.
                allowed, period = (int(word) for name in names for word in (folder / name).read_text().split())
                quotas += [math.ceil(allowed / period)] if allowed > 0 else []
    return min(quotas, default=None)


def _cgroup_limits() -> dict[str, int]:
    """psutil reports the whole machine, even inside a container."""
    limits = {}
    for folder in _cgroup_folders("memory"):
        for path in (folder / "memory.max", folder / "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                limits[str(path)] = int(path.read_text())
    return limits


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it, in both versions of cgroups."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            yield from (Path(f"{_CGROUPS}/{controllers}{folder}") for folder in (Path(group), *Path(group).parents))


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
