"""The whole step as one CUDA graph."""

import gc
import warnings

import torch
from torch import Tensor

from dlrm_pipeline.loading.collate import Tensors
from dlrm_pipeline.options.recipe import CUSTOM
from dlrm_pipeline.training.gpu.checking import rolled_back
from dlrm_pipeline.training.step import Step

_WARM_UP_STEPS = 3


def can_capture(step: Step) -> bool:
    """A graph cannot hold host tables, and would freeze a user's Python state.

    With several ranks it would freeze a rank's share of the batch, and the sizes of a split table's exchanges.
    """
    on_host = any(group.place.on_host for group in step.lookup.groups)
    return step.world.size == 1 and not on_host and not step.recipe.interaction.startswith(CUSTOM)


class GraphedStep:
    """A batch of another size, as the last may be, runs outside the graph."""

    def __init__(self, step: Step, batch: Tensors) -> None:
        self.step, self.inputs = step, {name: tensor.clone() for name, tensor in batch.items()}
        self.graph, side, main = torch.cuda.CUDAGraph(), torch.cuda.Stream(), torch.cuda.current_stream()
        with rolled_back(step, batch):
            side.wait_stream(main)
            try:
                with torch.cuda.stream(side):
                    self._warm_up()
            finally:
                main.wait_stream(side)
        gc.collect()  # Freeing an earlier graph during this capture would break it.
        # The outer context restores the stream even where a failed capture does not.
        with torch.cuda.stream(main), torch.cuda.graph(self.graph):
            self.loss = step(self.inputs)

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
            return self.step(batch)
        for name, tensor in self.inputs.items():
            tensor.copy_(batch[name])
        self.graph.replay()
        return self.loss.clone()
