"""--half-life-hours and --row-order time: two ways to make recent rows count for more."""

import dataclasses

import numpy as np

from dlrm_pipeline.base.durations import HOUR
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.loading.collate import Tensors
from dlrm_pipeline.model.network import Network
from dlrm_pipeline.options.recipe import Recipe
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.storage.folds import PLACES
from dlrm_pipeline.training.feature import BatchChange, Plan, TrainingFeature


class Recency(TrainingFeature):
    def complete_recipe(self, recipe: Recipe, data: Data, is_continued: bool) -> Recipe:
        if not data.folds.is_timed:
            raise PipelineError(
                f"--half-life-hours, --new-id-hours and --row-order time need rows that are cut by time, and those of "
                f"{data.path} are not. Preprocess with --split-by time."
            )
        return recipe

    def training_rows(self, recipe: Recipe, data: Data) -> Data:
        """With --row-order time, the training rows sorted by time. They are then held in memory."""
        if recipe.row_order != "time":
            return data
        train = data.splits["train"]
        ordered = data.with_splits({"train": train.take(np.argsort(train.arrays[PLACES], kind="stable"))})
        ordered.options = dataclasses.replace(data.options, randomize="none")
        return ordered

    def batch_change(self, plan: Plan, model: Network, data: Data) -> BatchChange | None:
        half_life, latest = HOUR * model.architecture.recipe.half_life_hours, data.folds.starts[-1]

        def weigh(batch: Tensors) -> None:
            # Only the ratios within a batch count. The bounds keep them within the range of float32.
            half_lives = (batch[PLACES].float() - latest) / half_life
            batch["weights"] = batch.get("weights", 1) * half_lives.clamp(-30, 30).exp2()

        return weigh if half_life else None
