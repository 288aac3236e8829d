"""The back end of a CUDA device."""

from dlrm_pipeline.backends.cuda.device_metrics import HeldOutRowsOnDevice
from dlrm_pipeline.backends.cuda.feeds import DeviceFeeds
from dlrm_pipeline.backends.cuda.graph import GraphedStep, can_capture
from dlrm_pipeline.backends.cuda.tuner import Tuner, TuningMemory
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
