"""The recipe of a two-tower model, and its place in the training step."""

import dataclasses
from collections.abc import Collection, Sequence
from functools import cache

from dlrm_pipeline.errors import PipelineError, listing
from dlrm_pipeline.features.retrieval.catalogue import Catalogue
from dlrm_pipeline.features.retrieval.measuring import HeldOutEvents
from dlrm_pipeline.features.retrieval.softmax import SampledSoftmax, Sampler
from dlrm_pipeline.features.retrieval.towers import ItemEncoder, TwoTowers
from dlrm_pipeline.model.network import Network
from dlrm_pipeline.options.declaration import flag
from dlrm_pipeline.options.recipe import Recipe
from dlrm_pipeline.options.training import TrainOptions
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.storage.run_records import Member
from dlrm_pipeline.training.feature import BatchChange, Plan, TrainingFeature
from dlrm_pipeline.training.recipes import check_columns
from dlrm_pipeline.training.step import Step

_RECIPE = Recipe(
    preset="auto",
    model="two-tower",
    embedding_dim=128,
    bottom_mlp=(64,),
    top_mlp=(256,),
    numeric="standard",
    numeric_buckets=32,
    init="small",
    optimizer="adamw",
    learning_rate=1e-3,
    weight_decay=0.1,
    table_optimizer="adagrad",
    table_learning_rate=0.1,
    schedule="linear",
    validations_per_epoch=1,
)
# These options are for models that predict outcomes.
_UNCHANGEABLE = "preset", "model", "init", "loss", "monotone", "click_statistics", "new_ids", "leave_out", "unseen_ids"
_EPOCHS, _MAX_ROWS_SEEN, _MIN_STEPS_PER_EPOCH = 5, 20_000_000, 64


def first_guess(data: Data, hidden: Collection[str]) -> Recipe:
    """A large batch brings many negatives, as long as it leaves enough steps. A large log needs fewer passes."""
    rows = data.rows["train"]
    batch_size = 1 << min(max((rows // _MIN_STEPS_PER_EPOCH).bit_length() - 1, 5), 10)
    return dataclasses.replace(_RECIPE, batch_size=batch_size, epochs=max(min(_EPOCHS, _MAX_ROWS_SEEN // rows), 1))


def refuse_search(options: TrainOptions, data: Data, starts: Sequence[Member]) -> None:
    asked = [flag(name) for name in ("trials", "members") if (getattr(options, name) or 1) > 1]
    if asked := asked + options.changed_flags("refit", "distill"):
        raise PipelineError(
            f"A log of positives trains one model, so leave out {listing(asked)}. To learn from the held-out rows too, "
            "preprocess with --split 100/0/0."
        )


class RetrievalTraining(TrainingFeature):
    def __init__(self) -> None:
        self._catalogue = cache(Catalogue)

    def complete_recipe(self, recipe: Recipe, data: Data, is_continued: bool) -> Recipe:
        if changed := [flag(name) for name in _UNCHANGEABLE if getattr(recipe, name) != getattr(_RECIPE, name)]:
            raise PipelineError(f"A log of positives trains a two-tower model. Leave out {listing(changed)}.")
        item = data.schema.having("history")[0].item
        attributes = [column.name for column in ItemEncoder(data.encoder).schema.inputs if column.name != item]
        check_columns("--ignore", recipe.ignore, attributes)
        return recipe

    def prepare(self, plan: Plan, step: Step, data: Data) -> None:
        if step.world.size > 1:
            raise PipelineError("A two-tower model trains in one process. Start it without torchrun.")
        catalogue = self._catalogue(data.encoder)
        if not catalogue.counts.any() or data.record.columns[catalogue.history.items.name].missing == 1:
            raise PipelineError(
                f"No training row of {data.path} follows an earlier item of its {catalogue.history.per}, so there is "
                "nothing to learn. If each one's rows share a time, preprocess with that column in --ignore."
            )
        step.loss, step.has_fixed_shapes = SampledSoftmax(step.model, data), False

    def held_out_rows(self, step: Step, data: Data) -> HeldOutEvents:
        return HeldOutEvents(data, step.world, self._catalogue(data.encoder))

    def start(self, model: Network, data: Data, is_continued: bool) -> None:
        if isinstance(model.body, TwoTowers) and not is_continued:
            model.body.quieten(model.architecture.computed_vectors)

    def describe(self, model: Network, data: Data) -> list[str]:
        catalogue = self._catalogue(data.encoder)
        items, new = catalogue.is_item.sum(), (catalogue.is_item & (catalogue.counts == 0)).sum()
        return [f"The catalogue has {items:,} items" + (f", of which {new:,} have no training row." if new else ".")]

    def batch_change(self, plan: Plan, model: Network, data: Data) -> BatchChange:
        return Sampler(self._catalogue(data.encoder), model, data)
