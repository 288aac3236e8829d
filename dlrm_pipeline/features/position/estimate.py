"""Estimating the slots' effects before a network is trained.

Good items tend to get good slots. A network's penalties keep it from learning all of an item's worth, so it would give
the slot credit for the rest, and its validation loss would even gain by that. The effects therefore come from a linear
model, which compares the slots of rows that the old ranker thought equally good. It has hardly any penalty on the ids
that decide the slot, and one more input for what that ranker made of pairs of values.
"""

import dataclasses
import math

import scipy.sparse
import torch
from torch import Tensor

from dlrm_pipeline.errors import PipelineError, listing
from dlrm_pipeline.features.position.old_ranker import explained_share, pair_preferences
from dlrm_pipeline.features.regression.fitting import MAX_ROWS, Regression
from dlrm_pipeline.model.architecture import Architecture
from dlrm_pipeline.model.network import Network
from dlrm_pipeline.model.tables import Placement
from dlrm_pipeline.options.recipe import Recipe
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.training.feature import TrainingFeature
from dlrm_pipeline.training.recipes import choose_recipe

# A low penalty on many columns would fit the noise, which inflates all weights. So would one on ids with few rows.
_LOW_PENALTY, _USUAL_PENALTY, _ROWS_PER_ID = 0.05, 10.0, 10
_MIN_EXPLAINED_SHARE = 0.05


class SlotEstimate(TrainingFeature):
    def __init__(self) -> None:
        self._estimates: dict[Data, Tensor] = {}

    def complete_recipe(self, recipe: Recipe, data: Data, is_continued: bool) -> Recipe:
        (column,) = data.schema.having("position")
        if any(table.key == column.name for table in data.encoder.side_tables):
            raise PipelineError(
                f"A side table is joined on {column.name}, so other layers would read the slot through its columns. "
                "Preprocess without that --join."
            )
        return recipe

    def describe(self, model: Network, data: Data) -> list[str]:
        effects, (column,) = model.part("position"), data.schema.having("position")
        if effects.is_learned[0]:
            return []
        odds = (effects.fitted[1:, 0] - effects.fitted[0, 0]).exp().tolist()
        edges = (edge for edge in effects.edges.tolist() if edge < math.inf)
        slots = listing((f"{edge:g}: {own:.2f}" for edge, own in zip(edges, odds, strict=False)), 9)
        return [f"The odds of a click by {column.name}, against those in the top slot: {slots or 'no other has rows'}."]

    def start(self, model: Network, data: Data, is_continued: bool) -> None:
        """A run that starts from another keeps that one's effects, if it has any."""
        recipe, effects = model.architecture.recipe, model.part("position")
        if recipe.fits_regression or effects.is_learned.all() or effects.fitted.any():
            return
        if data not in self._estimates:
            self._estimates[data] = _estimate(data, recipe.ignore)
        effects.fitted.copy_(self._estimates[data].to(model.device) * ~effects.is_learned)


def _estimate(data: Data, ignored: tuple[str, ...]) -> Tensor:
    """[slots + 1, K], with a mean of 0 over the rows."""
    recipe = choose_recipe(data, {"init": "regression", "preset": "dlrm-kaggle", "ignore": ignored})
    if not data.encoder.hash_size:
        recipe = dataclasses.replace(recipe, min_count=math.ceil(_ROWS_PER_ID * max(data.rows["train"] / MAX_ROWS, 1)))
    with torch.random.fork_rng(devices=[]):
        linear = Network(Architecture.of(recipe, data.encoder), Placement()).eval()
        linear.initialize(data)
    regression = Regression(linear, data)
    features = scipy.sparse.hstack([scipy.sparse.csr_matrix(regression.numbers), *regression.one_hot], "csr")
    regression.controls = pair_preferences(features, regression.row_slots)[:, None]
    for one_hot in regression.one_hot:
        if explained_share(one_hot, regression.row_slots) > _MIN_EXPLAINED_SHARE:
            one_hot *= (_USUAL_PENALTY / _LOW_PENALTY) ** 0.5
    regression.fit(_USUAL_PENALTY)
    fitted: Tensor = linear.part("position").fitted
    return fitted - fitted[regression.row_slots].mean(0)
