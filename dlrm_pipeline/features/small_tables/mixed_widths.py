"""Mixed widths (Ginart et al., arXiv:1909.11810): narrower rows for larger tables, projected to the common width."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from dlrm_pipeline.errors import PipelineError, suggestion, warn
from dlrm_pipeline.model.architecture import Architecture, Table
from dlrm_pipeline.model.part import NetworkPart
from dlrm_pipeline.model.tables import TableGroup
from dlrm_pipeline.options.recipe import Recipe
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.training.feature import TrainingFeature

# The defaults of facebookresearch/dlrm: a table's width falls as its rows to the power of -0.3, from 200 rows on.
_FULL_WIDTH_ROWS, _EXPONENT = 200, 0.3
_MIN_WIDTH = 2


def _divisor(rows: int) -> int:
    """A power of two, so that there are few widths, and so few groups of tables."""
    return 1 << max(round(_EXPONENT * math.log2(rows / _FULL_WIDTH_ROWS)), 0)


def _narrowable_tables(architecture: Architecture) -> dict[str, int]:
    in_histories = {feature.vocabulary for feature in architecture.schema.features if feature.is_borrowing}
    return {
        table.name: table.rows
        for table in architecture.tables
        if table.kind == "ids" and table.name not in in_histories
    }


class Widening(NetworkPart):
    """A linear map for each narrow table, from its width to D."""

    name = "widening"

    @classmethod
    def adapt_tables(cls, tables: list[Table], architecture: Architecture) -> list[Table]:
        divisors = architecture.recipe.width_divisors
        return [replace(table, width=max(table.width // divisors.get(table.feature, 1), 1)) for table in tables]

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.width = architecture.recipe.embedding_dim
        narrow = [table for table in architecture.tables if table.width < self.width]
        self.matrix_of = {table: number for number, table in enumerate(narrow)}
        # At this scale, a projected row's numbers are as large as those of a full row.
        self.matrices = nn.ParameterList(torch.randn(table.width, self.width) / table.width**0.5 for table in narrow)

    def adapt_rows(self, groups: Sequence[TableGroup], rows: list[Tensor]) -> list[Tensor]:
        """Each group's rows [B, own slots, its width] to [B, own slots, D]."""
        return [
            own if own.shape[2] == self.width else self._widen(group, own)
            for group, own in zip(groups, rows, strict=True)
        ]

    def _widen(self, group: TableGroup, rows: Tensor) -> Tensor:
        numbers = {slot: self.matrix_of[table] for table in group.tables for slot in table.slots}
        by_slot = torch.stack([self.matrices[numbers[slot]] for slot in group.slot_list])
        return torch.bmm(rows.transpose(0, 1), by_slot).transpose(0, 1)


class MixedWidths(TrainingFeature):
    def complete_recipe(self, recipe: Recipe, data: Data, is_continued: bool) -> Recipe:
        """Check `narrow`, or fill it in for `mixed_widths`. The widths then stay, however the tables grow."""
        if is_continued:
            return recipe
        sizes = _narrowable_tables(Architecture.of(dataclasses.replace(recipe, narrow=()), data.encoder))
        for name in recipe.width_divisors.keys() - sizes.keys():
            raise PipelineError(
                f"--narrow cannot take {name!r}: it needs a column with a table that is not shared with a history "
                f"or split by --qr-above. {suggestion(name, sizes)}"
            )
        if recipe.narrow:
            return recipe
        most = max(recipe.embedding_dim // _MIN_WIDTH, 1)
        divisors = {name: min(_divisor(rows), most) for name, rows in sizes.items()}
        narrow = tuple(f"{name}:{divisor}" for name, divisor in divisors.items() if divisor > 1)
        if not narrow:
            warn("--mixed-widths changes nothing, since no table that it may narrow is large enough.")
        return dataclasses.replace(recipe, narrow=narrow)
