"""The two towers. Shapes: I items, U users, histories of up to L items, and vectors of width D.

The item tower is an ordinary network over the items' own columns, whose body gives a vector in place of a logit. The
user tower reads the vectors of the user's earlier items, so it needs no table, and follows each new event.

A score is the dot product of the two vectors: the cosine of their first D - 1 numbers, plus the item's popularity,
which is its last. A user with no history has zeros and a 1, and so gets the popular items.
"""

import dataclasses
import math

import numpy as np
import torch
from torch import Tensor, nn

from dlrm_pipeline.columns.schema import FIRST_ID, schema_of_inputs
from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.features.retrieval.column import history_of
from dlrm_pipeline.model.bodies.body import Body
from dlrm_pipeline.model.constants import GAIN
from dlrm_pipeline.model.mlp import MLP
from dlrm_pipeline.options.preprocessing import ALL_POSITIVE
from dlrm_pipeline.options.recipe import Recipe

TEMPERATURE = 0.11
"""A score over this is a logit of the softmax."""
_POPULARITY_EXPONENT, _FIRST_WEIGHT = 0.5, 0.1
_AGES, _USUAL_DECAY = 64, 0.7


class ItemEncoder(Encoder):
    """The part of an encoder that the item tower reads."""

    def __init__(self, whole: Encoder) -> None:
        history, self.whole = history_of(whole.schema), whole
        others = history.items.name, history.per
        columns = [one for one in whole.schema.inputs if one.name not in others and one.role not in ("time", "clock")]
        schema, sizes = schema_of_inputs(columns), dict(zip(whole.schema.features, whole.table_sizes, strict=True))
        table_sizes = [sizes[whole.schema.feature(feature.name)] for feature in schema.features]
        record = dataclasses.replace(whole.record, schema=schema, table_sizes=table_sizes, log=None)
        super().__init__(record, whole.files)
        self.enrichers = {name: one for name, one in whole.enrichers.items() if name == "join"}

    def __reduce__(self) -> tuple[type["ItemEncoder"], tuple[Encoder]]:
        return ItemEncoder, (self.whole,)

    def keys(self, name: str) -> np.ndarray:
        return self.whole.keys(name)

    def counts(self, name: str) -> np.ndarray:
        return self.whole.counts(name)


class TwoTowers(Body):
    options, is_light = ("top_mlp", "dropout"), True

    @classmethod
    def narrowed(cls, encoder: Encoder) -> Encoder:
        if not encoder.schema.having("implicit"):
            raise PipelineError(f"--model two-tower does not predict a label. {ALL_POSITIVE}")
        return ItemEncoder(encoder)

    def __init__(self, count: int, recipe: Recipe, outcomes: int) -> None:
        super().__init__(count, recipe, outcomes)
        if (width := recipe.embedding_dim - 1) < 2:
            raise PipelineError("Two towers need an --embedding-dim of at least 3.")
        self.dropout = nn.Dropout(recipe.dropout)
        self.column_weights = nn.Parameter(torch.zeros(count, 1))
        self.recency = nn.Parameter(torch.zeros(_AGES))
        self.change = MLP([2 * width, *recipe.top_mlp, width])
        for parameter in self.change.layers[-1].parameters():
            nn.init.zeros_(parameter)

    @property
    def output_bias(self) -> Tensor:
        """A softmax has no use for one."""
        return torch.zeros(1)

    @torch.no_grad()
    def quieten(self, count: int) -> None:
        """Start the first vectors at a low weight. Those that layers compute would drown the tables' small rows."""
        self.column_weights[:count] = math.log(_FIRST_WEIGHT) / GAIN

    def forward(self, vectors: Tensor) -> Tensor:
        """The vectors of each item's columns [I, F, D] to its direction [I, D - 1]."""
        summed = (vectors * (GAIN * self.column_weights).exp()).sum(1)
        return nn.functional.normalize(summed[:, 1:].float())

    def user_vectors(self, directions: Tensor, histories: Tensor) -> Tensor:
        """[U, D]. `histories` [U, L] has rows of `directions`, oldest first. Those below FIRST_ID are padding."""
        is_item = histories >= FIRST_ID
        ages = is_item.sum(1, keepdim=True) - is_item.cumsum(1)
        by_age = GAIN * self.recency - _USUAL_DECAY * torch.arange(_AGES, device=ages.device).log1p()
        weights = by_age.exp().expand(len(ages), -1).gather(1, ages.clamp(max=_AGES - 1)) * is_item
        weights = weights / weights.sum(1, keepdim=True).clamp(min=1e-30)
        mean = nn.functional.embedding_bag(histories, directions, mode="sum", per_sample_weights=weights, padding_idx=0)
        latest = directions.index_select(0, (histories * (is_item & (ages == 0))).sum(1))
        mean, latest = self.dropout(mean), self.dropout(latest)
        direction = nn.functional.normalize(mean + self.change(torch.cat([mean, latest], 1)))
        return nn.functional.pad(direction * is_item.any(1, keepdim=True), (0, 1), value=1.0)


def popularity(counts: Tensor) -> Tensor:
    """The last number of the vectors of items that have so many training rows."""
    return TEMPERATURE * _POPULARITY_EXPONENT * counts.log1p()
