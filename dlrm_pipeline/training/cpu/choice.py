"""Choosing how to take a step on a CPU."""

import ctypes
import sys
from contextlib import AbstractContextManager, suppress

import torch
from numba.core import event

from dlrm_pipeline.base.console import Console
from dlrm_pipeline.options.recipe import CUSTOM
from dlrm_pipeline.training.step import Step, StepFunction


def fastest_cpu_step(step: Step) -> StepFunction:
    _keep_freed_memory()
    if not can_fuse(step):
        step.use_fast_paths(True)
        use_pooled_lookups(step)
        return step
    from dlrm_pipeline.training.cpu.fused import FusedStep

    step.model.use_fast_paths(True)  # Validation still runs in torch.
    return FusedStep(step)


def use_pooled_lookups(step: Step) -> None:
    """For a model with histories, where they suit the step."""
    if step.model.histories and step.world.size == 1 and step.dtype == torch.float32:
        from dlrm_pipeline.model.pooling import can_pool
        from dlrm_pipeline.training.cpu.pooled_lookup import PooledSparseLookup

        if can_pool(step.model):
            step.lookup, step.scoring_lookup = PooledSparseLookup(step.model), PooledSparseLookup(step.model)


def can_fuse(step: Step) -> bool:
    recipe, architecture = step.recipe, step.model.architecture
    if architecture.schema.histories or recipe.narrow or recipe.freeze:
        return False
    is_dlrm = recipe.model == "dlrm" and not recipe.interaction.startswith(CUSTOM) and not recipe.batch_norm
    has_plain_inputs = len(step.lookup.groups) == 1 and not architecture.factored and not architecture.schema.vectors
    return is_dlrm and has_plain_inputs and step.world.size == 1 and step.dtype == torch.float32


class _CompilationNotice(event.Listener):
    def __init__(self, console: Console) -> None:
        self.console, self.is_shown = console, False

    def on_start(self, started: event.Event) -> None:
        if not self.is_shown:
            self.console.say("Compiling the training step for this processor. Later runs reuse it.")
        self.is_shown = True

    def on_end(self, ended: event.Event) -> None:
        pass


def announcing_compilation(console: Console) -> AbstractContextManager[object]:
    """Explains the wait if numba finds nothing in its cache."""
    return event.install_listener("numba:compile", _CompilationNotice(console))


def _keep_freed_memory() -> None:
    """glibc returns large freed blocks to the system, and each step would then fault their pages in again."""
    if sys.platform == "linux":
        with suppress(AttributeError):
            trim_threshold, mmap_threshold, library = -1, -3, ctypes.CDLL(None)
            library.mallopt(mmap_threshold, 32 << 20)
            library.mallopt(trim_threshold, 256 << 20)
