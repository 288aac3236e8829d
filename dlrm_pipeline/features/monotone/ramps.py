"""Each monotone column adds a piecewise linear function of its value to the heads. No other layer reads the column.

The function is a sum of ramps, each of which goes from 0 to 1 between two quantiles of the column. A ramp's height
depends on the rest of the row, and is never negative. The constraint thus holds for any weights and any input.
"""

import numpy as np
import torch
from torch import Tensor, nn

from dlrm_pipeline.errors import PipelineError, suggestion, typed
from dlrm_pipeline.loading.collate import Tensors
from dlrm_pipeline.model.architecture import Architecture
from dlrm_pipeline.model.constants import GAIN
from dlrm_pipeline.model.network import Network
from dlrm_pipeline.model.numeric import even_sample
from dlrm_pipeline.model.part import NetworkPart
from dlrm_pipeline.options.recipe import Recipe
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.storage.split import Split
from dlrm_pipeline.training.feature import TrainingFeature

# The tails get short ramps of their own, since a few values there may lie far out.
_QUANTILES = (0, 0.005, 0.025, *np.linspace(1 / 12, 11 / 12, 11), 0.975, 0.995, 1)
_RAMPS, _HIDDEN_UNITS = len(_QUANTILES) - 1, 32
_FIRST_HEIGHT = -3.0
"""Before the softplus."""


class Ramps(NetworkPart):
    """Shapes: C columns, R ramps for each, and K outcomes."""

    columns: Tensor
    signs: Tensor
    knots: Tensor
    """[C, R + 1]. Where a column has fewer distinct values, the last is repeated."""
    means: Tensor
    """[C, R]: each ramp's mean over the training rows. Taking it away keeps a height from moving the mean score."""

    name = "monotone"

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        signs, schema = architecture.recipe.monotone_signs, architecture.schema
        self.register_buffer("columns", torch.tensor(list(map(schema.scalars.index, signs))), persistent=False)
        self.register_buffer("signs", torch.tensor([*signs.values()], dtype=torch.float32)[:, None], persistent=False)
        self.register_buffer("knots", torch.zeros(len(signs), _RAMPS + 1))
        self.register_buffer("means", torch.zeros(len(signs), _RAMPS))
        # After each column's ramps comes what a missing value adds, which may have either sign.
        self.heights = nn.Parameter(torch.zeros(len(schema.outcomes), len(signs), _RAMPS + 1))
        self.hidden = nn.Linear(architecture.recipe.embedding_dim, _HIDDEN_UNITS)
        # The rest of the row changes each of those, and with one more number all of a column's together.
        self.changes = nn.Linear(_HIDDEN_UNITS, len(schema.outcomes) * len(signs) * (_RAMPS + 2), bias=False)
        nn.init.zeros_(self.changes.weight)

    def fit(self, training_rows: Split) -> None:
        values = even_sample(training_rows, int(self.columns.max()) + 1)[:, self.columns.tolist()]
        for number, column in enumerate(values.T):
            if len(present := column[~np.isnan(column)]):
                knots = torch.from_numpy(np.unique(np.quantile(present, _QUANTILES, method="nearest")))
                self.knots[number] = knots[-1]
                self.knots[number, : len(knots)] = knots
        ramps = self._ramps(torch.from_numpy(values).to(self.knots.device).unsqueeze(2))
        self.means.copy_(ramps.nanmean(0).nan_to_num())

    def _ramps(self, values: Tensor) -> Tensor:
        """[B, C, 1] to [B, C, R]. Each operation rounds a larger value to a result that is no smaller."""
        starts, ends = self.knots[:, :-1], self.knots[:, 1:]
        return (values.maximum(starts).minimum(ends) - starts) / (ends - starts).clamp(min=1e-30)

    def adapt_inputs(self, inputs: Tensors) -> Tensors:
        """Set the values aside, before they are blanked for the other layers."""
        return inputs | {self.name: inputs["dense"].index_select(1, self.columns).unsqueeze(2)}

    def before_body(self, vectors: Tensor, inputs: Tensors) -> tuple[Tensor, Tensor]:
        is_missing = inputs[self.name].isnan()
        ramps = torch.where(is_missing, 0, self.signs * (self._ramps(inputs[self.name]) - self.means))
        changes = self.changes(self.hidden(vectors.sum(1)).relu()).float().unflatten(1, (*self.heights.shape[:2], -1))
        heights, if_missing = (GAIN * self.heights + changes[..., 1:] + changes[..., :1]).split([_RAMPS, 1], 3)
        rises = nn.functional.softplus(heights + _FIRST_HEIGHT) * ramps.unsqueeze(1)
        return vectors, (rises.sum((2, 3)) + (if_missing * is_missing.unsqueeze(1)).sum((2, 3))).squeeze(1)


class MonotoneTraining(TrainingFeature):
    def complete_recipe(self, recipe: Recipe, data: Data, is_continued: bool) -> Recipe:
        schema = data.schema
        if recipe.fits_regression:
            raise PipelineError("--init regression cannot hold --monotone. Leave out one of the two.")
        for name in recipe.monotone_signs:
            if name not in schema.scalars:
                remedy = f"Preprocess with {typed('--dense', name)}." if schema.role_of(name) else ""
                raise PipelineError(
                    f"--monotone takes numeric columns, and {name!r} is none. "
                    + (remedy or suggestion(name, schema.scalars))
                )
            if name in recipe.ignore:
                raise PipelineError(f"Column {name} is named by both --monotone and --ignore. Keep one.")
            if any(table.key == name for table in data.encoder.side_tables):
                raise PipelineError(
                    f"A side table is joined on {name}, and its columns would undo --monotone. Join on another column."
                )
        return recipe

    def start(self, model: Network, data: Data, is_continued: bool) -> None:
        for number, outcome in enumerate(data.schema.outcomes):
            if outcome.is_regression and outcome.given and not model.outputs.link(number).is_skewed:
                raise PipelineError(
                    f"--monotone cannot hold for {outcome.name}: it is the probability of {outcome.given} times an "
                    "amount that the model may predict as negative. Preprocess it without --given."
                )

    def describe(self, model: Network, data: Data) -> list[str]:
        signs = model.architecture.recipe.monotone_signs.items()
        return [f"No score {'falls' if sign > 0 else 'rises'} as {name} rises." for name, sign in signs]
