"""How much memory this process may still take, and how it gets it."""

import resource
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil


def free_host_memory() -> int:
    """The least that the system, the process's cgroup and its own limits allow."""
    limits, used = [psutil.virtual_memory().available], psutil.Process().memory_info()
    for kind, taken in ((resource.RLIMIT_DATA, getattr(used, "data", 0)), (resource.RLIMIT_AS, used.vms)):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            limits.append(limit - taken)
    limits += [limit - (used.rss - getattr(used, "shared", 0)) for limit in _cgroup_limits()]
    return max(int(min(limits)), 0)


def reuse_large_buffers() -> None:
    """Have glibc keep freed buffers for the next task, which otherwise gets fresh pages and pays to have them zeroed.

    Its limits for that follow the largest block of under 32 MiB that was ever freed (mallopt(3), M_MMAP_THRESHOLD).
    """
    np.empty(31 << 20, np.uint8)


def _cgroup_limits() -> list[int]:
    """psutil reports the whole machine, even inside a container."""
    limits, membership = [], Path("/proc/self/cgroup")
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controller, group = line.split(":", 2)
        for folder in (Path(group), *Path(group).parents) if controller in ("", "memory") else ():
            for name in ("memory.max", "memory.limit_in_bytes"):
                with suppress(OSError, ValueError):
                    limits.append(int(Path(f"/sys/fs/cgroup/{controller}{folder}/{name}").read_text()))
    return limits
