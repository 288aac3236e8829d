"""A hidden column keeps its place in the arrays, so a model still takes its dataset's rows. It is read as missing."""

import torch
from torch import Tensor

from dlrm_pipeline.columns.schema import MISSING_ID
from dlrm_pipeline.errors import PipelineError, listing
from dlrm_pipeline.loading.collate import Tensors
from dlrm_pipeline.model.architecture import Architecture
from dlrm_pipeline.model.devices import using_threads
from dlrm_pipeline.model.network import Network
from dlrm_pipeline.model.part import NetworkPart
from dlrm_pipeline.options.recipe import Recipe
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.training.feature import BatchChange, Plan, TrainingFeature
from dlrm_pipeline.training.recipes import check_columns


class Blanking(NetworkPart):
    dense: Tensor
    sparse: Tensor
    """For each column of the array of that name, whether it is hidden."""

    name = "blanking"

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        for array in architecture.schema.input_arrays:
            spec = architecture.schema.arrays[array]
            mask = torch.zeros(spec.width, dtype=torch.bool)
            for name in spec.columns.keys() & architecture.hidden:
                mask[spec.columns[name]] = True
            self.register_buffer(array, mask, persistent=False)

    def adapt_inputs(self, inputs: Tensors) -> Tensors:
        dense, sparse = inputs["dense"], inputs["sparse"]
        return inputs | {
            "dense": dense.masked_fill(self.dense, torch.nan) if len(self.dense) else dense,
            "sparse": sparse.masked_fill(self.sparse, MISSING_ID) if len(self.sparse) else sparse,
        }


class Ignoring(TrainingFeature):
    def complete_recipe(self, recipe: Recipe, data: Data, is_continued: bool) -> Recipe:
        schema = data.schema
        stored = [name for array in schema.input_arrays for name in schema.arrays[array].columns]
        check_columns("--ignore", recipe.ignore, list(dict.fromkeys([*(one.name for one in schema.inputs), *stored])))
        if schema.with_dependents(recipe.ignore) >= set(stored):
            raise PipelineError("--ignore leaves no column to learn from. Name fewer.")
        return recipe

    def describe(self, model: Network, data: Data) -> list[str]:
        named = model.architecture.recipe.ignore
        ignored = data.schema.with_dependents(named) - set(named)
        others = [column.name for column in data.schema.inputs if column.name in ignored]
        further = f", and therefore {listing(others)}" if others else ""
        return [f"Ignoring {listing(named)}{further}."] if named else []

    def batch_change(self, plan: Plan, model: Network, data: Data) -> BatchChange | None:
        """A fast step reads the batch itself, and so must get it blank."""
        if model.architecture.hidden != data.schema.with_dependents(model.architecture.recipe.ignore):
            return None  # Some part needs a hidden column. No fast step takes such a model.

        def blank(batch: Tensors) -> None:
            with using_threads(1):  # Torch's other threads would fight those of the step for the cores.
                batch.update(model.part(Blanking.name).adapt_inputs(batch))

        return blank
