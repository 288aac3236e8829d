"""The back end of a CUDA device, which takes the whole step as one CUDA graph."""

import gc
import warnings
from functools import cache

import torch
from torch import Tensor

from dlrm_pipeline.backends.cuda.device_metrics import HeldOutRowsOnDevice
from dlrm_pipeline.backends.cuda.feeds import DeviceFeeds
from dlrm_pipeline.backends.cuda.tuner import Tuner, TuningMemory, rolled_back
from dlrm_pipeline.base.console import Console
from dlrm_pipeline.loading.collate import Tensors
from dlrm_pipeline.loading.dataset import ClickDataset
from dlrm_pipeline.loading.feed import Feeds
from dlrm_pipeline.options.recipe import Recipe
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.training.backend import Backend
from dlrm_pipeline.training.step import Step, StepFunction
from dlrm_pipeline.training.validation import HeldOutRows
from dlrm_pipeline.training.world import World

_WARM_UP_STEPS = 3


def can_capture(step: Step) -> bool:
    """A graph cannot hold host tables or shapes that vary, and would freeze a user's Python state.

    With several ranks it would freeze a rank's part of the batch, and the sizes of a split table's exchanges.
    """
    on_host = any(group.place.on_host for group in step.lookup.groups)
    has_user_code = bool(step.recipe.user_module or step.recipe.loss)
    return step.world.size == 1 and step.has_fixed_shapes and not on_host and not has_user_code


class GraphedStep:
    """A batch of another size, as an epoch's last may be, runs outside the graph.

    A graph keeps its memory to itself. It is therefore freed before such a batch, and captured again after it.
    """

    def __init__(self, step: Step, batch: Tensors) -> None:
        self.step, self.inputs = step, {name: tensor.clone() for name, tensor in batch.items()}
        side, main = _warm_up_stream(torch.cuda.current_device()), torch.cuda.current_stream()
        with rolled_back(step, batch):
            side.wait_stream(main)
            try:
                with torch.cuda.stream(side):
                    self._warm_up()
            finally:
                main.wait_stream(side)
        gc.collect()  # Freeing an earlier graph during this capture would break it.
        self._captured: tuple[torch.cuda.CUDAGraph, Tensor] | None = self._capture()

    def _capture(self) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        """The graph, and the tensor in which each replay leaves the loss."""
        # The outer context restores the stream even where a failed capture does not.
        with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            return graph, self.step(self.inputs)

    def _warm_up(self) -> None:
        """Kernels compile and libraries allocate on first use, which capture forbids.

        torch 2.11 does not clean up after a failed capture: it leaks memory, and dropout raises from then on. So the
        last warm-up step raises on any wait for the device, the usual cause, before a capture begins.
        """
        for _ in range(_WARM_UP_STEPS):
            self.step(self.inputs)
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):  # torch announces that the mode is a prototype.
            torch.cuda.set_sync_debug_mode("error")
        try:
            self.step(self.inputs)
        finally:
            torch.cuda.set_sync_debug_mode(mode)

    def __call__(self, batch: Tensors) -> Tensor:
        if len(batch["labels"]) != len(self.inputs["labels"]):
            self._captured = None
            return self.step(batch)
        graph, loss = self._captured = self._captured or self._capture()
        for name, tensor in self.inputs.items():
            tensor.copy_(batch[name])
        graph.replay()
        return loss.clone()


@cache
def _warm_up_stream(device: int) -> torch.cuda.Stream:
    """All graphs share it, because cuBLAS keeps a workspace for every stream that it has run on."""
    return torch.cuda.Stream(device)


class CudaBackend(Backend):
    def __init__(self, world: World) -> None:
        super().__init__(world)
        self._memory = TuningMemory()

    def accelerate(self, step: Step, batch: Tensors, console: Console) -> StepFunction:
        is_first = not self._memory.has_tuned
        tuned = Tuner(step, batch, GraphedStep if can_capture(step) else None, self._memory).fastest()
        if is_first:
            console.say(tuned.describe())
        return tuned

    def feeds(self, dataset: ClickDataset, recipe: Recipe, first_step: int) -> Feeds:
        return DeviceFeeds(dataset, recipe.batch_size, recipe.stream_seed, first_step)

    def held_out_rows(self, data: Data) -> HeldOutRows:
        return HeldOutRowsOnDevice(data, self.world)
