"""`Backend`: how a device takes the step, gets its batches and scores held-out rows. This one is plain torch."""

from collections.abc import Sequence

import torch

from dlrm_pipeline import registry
from dlrm_pipeline.base.console import Console
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.loading.collate import Tensors
from dlrm_pipeline.loading.dataset import ClickDataset
from dlrm_pipeline.loading.feed import Feeds
from dlrm_pipeline.model import devices
from dlrm_pipeline.model.network import ClickModel
from dlrm_pipeline.model.tables import Lookup
from dlrm_pipeline.options.recipe import Recipe
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.training.step import Step, StepFunction
from dlrm_pipeline.training.validation import HeldOutRows
from dlrm_pipeline.training.world import World


class Backend:
    """`registry.BACKENDS` lists the subclasses. They give the same results, up to rounding."""

    step_class: type[Step] = Step

    def __init__(self, world: World) -> None:
        self.world = world

    def accelerate(self, step: Step, batch: Tensors, console: Console) -> StepFunction:
        """The fastest way to take this step here. `batch` has the usual size, and the weights stay as they are."""
        return step

    def is_worth_accelerating(self, steps: int, rows: int) -> bool:
        """Whether a job of only so many steps and rows gains from `accelerate`."""
        return True

    def prepare_scoring(self, step: Step) -> None:
        """Make a step that is not accelerated score, and so round, as it would after `accelerate`."""
        step.model.use_fast_paths(self.world.device.type != "mps")

    def feeds(self, dataset: ClickDataset, recipe: Recipe, first_step: int) -> Feeds:
        return Feeds(dataset, recipe.batch_size, recipe.stream_seed, first_step)

    def held_out_rows(self, data: Data) -> HeldOutRows:
        return HeldOutRows(data, self.world)

    def scoring_lookups(self, model: ClickModel) -> Sequence[Lookup]:
        """A lookup for each of the model's networks, for use by one thread."""
        return model.plain_lookups()


def choose_backend(world: World) -> Backend:
    path = registry.BACKENDS.get(world.device.type)
    backend: Backend = (registry.find(path) if path else Backend)(world)
    return backend if world.size == 1 else registry.find(registry.RANKS_BACKEND)(world, backend)


# On a CPU, bf16 runs in torch and not in the fused step. It pays only where matrix products are nearly all the work.
_MIN_BF16_WEIGHTS, _MIN_BF16_BATCH = 400_000, 1024


def uses_bf16(recipe: Recipe, device: torch.device, dense_weights: int = 0) -> bool:
    """The choice rests on the hardware and not on a timing, so that a resumed run makes the same one."""
    if recipe.precision == "bf16" and not devices.supports_bf16(device):
        hardware = "processor" if device.type == "cpu" else "GPU"
        raise PipelineError(f"This {hardware} has no bf16 arithmetic. Leave out --precision.")
    if recipe.precision or recipe.plain:
        return recipe.precision == "bf16"
    pays = device.type != "cpu" or (dense_weights >= _MIN_BF16_WEIGHTS and recipe.batch_size >= _MIN_BF16_BATCH)
    return pays and devices.supports_bf16(device)


def uses_tf32(recipe: Recipe, device: torch.device) -> bool:
    """--precision float32 and --plain both give an exact float32 run to compare with."""
    return device.type == "cuda" and recipe.precision != "float32" and not recipe.plain
