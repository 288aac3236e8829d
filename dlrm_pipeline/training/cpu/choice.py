"""Choosing how to take a step on a CPU."""

import ctypes
import sys
from contextlib import suppress

import torch

from dlrm_pipeline.options.recipe import CUSTOM
from dlrm_pipeline.training.step import Step, StepFunction


def fastest_cpu_step(step: Step) -> StepFunction:
    _keep_freed_memory()
    if not can_fuse(step):
        step.use_fast_paths(True)
        return step
    from dlrm_pipeline.training.cpu.fused import FusedStep

    step.model.use_fast_paths(True)  # Validation still runs in torch.
    return FusedStep(step)


def can_fuse(step: Step) -> bool:
    recipe, architecture = step.recipe, step.model.architecture
    is_dlrm = recipe.model == "dlrm" and not recipe.interaction.startswith(CUSTOM) and not recipe.batch_norm
    has_plain_inputs = len(step.lookup.groups) == 1 and not architecture.factored and not architecture.schema.vectors
    return is_dlrm and has_plain_inputs and step.world.size == 1 and step.dtype == torch.float32


def _keep_freed_memory() -> None:
    """glibc returns large freed blocks to the system, and each step would then fault their pages in again."""
    if sys.platform == "linux":
        with suppress(AttributeError):
            trim_threshold, mmap_threshold, library = -1, -3, ctypes.CDLL(None)
            library.mallopt(mmap_threshold, 32 << 20)
            library.mallopt(trim_threshold, 256 << 20)
