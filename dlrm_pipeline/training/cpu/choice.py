"""Choosing how to take a step on a CPU."""

import ctypes
import sys
from contextlib import suppress

from dlrm_pipeline.training.step import Step, StepFunction


def fastest_cpu_step(step: Step) -> StepFunction:
    _keep_freed_memory()
    step.use_fast_paths(True)
    return step


def _keep_freed_memory() -> None:
    """glibc returns large freed blocks to the system, and each step would then fault their pages in again."""
    if sys.platform == "linux":
        with suppress(AttributeError):
            trim_threshold, mmap_threshold, library = -1, -3, ctypes.CDLL(None)
            library.mallopt(mmap_threshold, 32 << 20)
            library.mallopt(trim_threshold, 256 << 20)
