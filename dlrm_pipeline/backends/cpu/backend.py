"""The back end of a CPU."""

from collections.abc import Sequence

import torch
from numba.core import event

from dlrm_pipeline.backends.cpu.fused_step import FusedStep
from dlrm_pipeline.backends.cpu.pooled_lookup import PooledLookup, PooledSparseLookup, can_pool
from dlrm_pipeline.backends.cpu.updates import NumbaRowOptimizer
from dlrm_pipeline.backends.ported import PORTED_OPTIONS, has_only, is_built_in_dlrm
from dlrm_pipeline.base.console import Console
from dlrm_pipeline.loading.collate import Tensors
from dlrm_pipeline.model.network import ClickModel
from dlrm_pipeline.model.tables import Lookup
from dlrm_pipeline.training.backend import Backend
from dlrm_pipeline.training.step import Step, StepFunction

_FUSED_OPTIONS = PORTED_OPTIONS - {"batch_norm", "freeze"}
# Compiling takes about ten seconds, and would save a job of this size about one.
MAX_UNCOMPILED_STEPS, _MAX_UNCOMPILED_ROWS = 500, 50_000


class CpuBackend(Backend):
    def accelerate(self, step: Step, batch: Tensors, console: Console) -> StepFunction:
        with event.install_listener("numba:compile", _CompilationNotice(console)):
            self.prepare_scoring(step)
            if can_fuse(step):
                return FusedStep(step)
            step.use_fast_paths(True, NumbaRowOptimizer)
            return step

    def is_worth_accelerating(self, steps: int, rows: int) -> bool:
        """The answer does not depend on what is compiled already, so a command gives the same model either way."""
        return steps > MAX_UNCOMPILED_STEPS or rows > _MAX_UNCOMPILED_ROWS

    def prepare_scoring(self, step: Step) -> None:
        super().prepare_scoring(step)
        if step.world.size == 1 and step.dtype == torch.float32 and can_pool(step.model):
            step.lookup, step.scoring_lookup = PooledSparseLookup(step.model), PooledSparseLookup(step.model)

    def scoring_lookups(self, model: ClickModel) -> Sequence[Lookup]:
        return list(map(PooledLookup, model.networks)) if all(map(can_pool, model.networks)) else model.plain_lookups()


def can_fuse(step: Step) -> bool:
    is_one_float32_table = len(step.lookup.groups) == step.world.size == 1 and step.dtype == torch.float32
    is_built_in = is_built_in_dlrm(step.model) and not step.recipe.loss
    return is_one_float32_table and is_built_in and has_only(step.model, ["statistics"], _FUSED_OPTIONS)


class _CompilationNotice(event.Listener):
    """Explains the wait if numba finds nothing in its cache."""

    def __init__(self, console: Console) -> None:
        self.console, self.is_shown = console, False

    def on_start(self, started: event.Event) -> None:
        if not self.is_shown:
            self.console.say("Compiling the training step for this processor. Later runs reuse it.")
        self.is_shown = True

    def on_end(self, ended: event.Event) -> None:
        pass
