"""--freeze: tables that training leaves as they are."""

import torch
from torch import Tensor

from dlrm_pipeline.model.architecture import Architecture
from dlrm_pipeline.model.column_tables import tables_of
from dlrm_pipeline.model.tables import TableGroup
from dlrm_pipeline.training.optim.rows import DenseAdam, RowOptimizer


def with_frozen_tables(optimizer: RowOptimizer, group: TableGroup, architecture: Architecture) -> RowOptimizer:
    frozen = [table for name in architecture.recipe.freeze for table in tables_of(architecture, name)]
    spans = [span for table, span in group.spans.items() if table in frozen]
    return PartlyFrozen(optimizer, spans) if spans else optimizer


class PartlyFrozen(RowOptimizer):
    """Gives the frozen rows a gradient of zero, which SGD and Adagrad take to mean that they were not used."""

    def __init__(self, inner: RowOptimizer, spans: list[slice]) -> None:
        self.inner, self.spans = inner, spans
        self.weight, self.state, self.rate, self.steps = inner.weight, inner.state, inner.rate, inner.steps

    def update_batch(self, rows: Tensor, gradient: Tensor) -> None:
        is_frozen = torch.stack([(rows >= span.start) & (rows < span.stop) for span in self.spans]).any(0)
        # Adam's penalty and momentum move every row, whatever its gradient.
        kept = [(span, self.weight[span].clone()) for span in self.spans if isinstance(self.inner, DenseAdam)]
        self.inner.update_batch(rows, gradient.masked_fill(is_frozen.unsqueeze(-1), 0))
        for span, values in kept:
            self.weight[span] = values

    def update(self, rows: Tensor, gradient: Tensor) -> None:
        self.update_batch(rows.unsqueeze(1), gradient.unsqueeze(1))
