"""The trainer's embedding lookup. Autograd stops at the gathered rows, so a step updates those rows alone."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dlrm_pipeline.model.embeddings import Lookup, TableGroup

RowGradients = dict[TableGroup, tuple[Tensor, Tensor]]
"""For each group: rows [M], which may repeat, and their gradients [M, D]."""


class SparseLookup(Lookup):
    trusts_ids = True

    def __init__(self, groups: Sequence[TableGroup], device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(groups)
        self.device, self.dtype = device, dtype
        self.rows: dict[TableGroup, Tensor] = {}
        """The rows that the last call read in each local group."""
        self.embeddings: list[Tensor] = []
        """What the last call returned: the tensors to take gradients with respect to."""

    def __call__(self, indices: Tensor) -> list[Tensor]:
        self.embeddings = [embedding.requires_grad_(torch.is_grad_enabled()) for embedding in self.fetch(indices)]
        return self.embeddings

    def fetch(self, indices: Tensor) -> list[Tensor]:
        self.rows = {group: group.rows(indices) for group in self.groups}
        return [self.gather(group) for group in self.groups]

    def gather(self, group: TableGroup) -> Tensor:
        rows = self.rows[group]
        return group.weight.detach().index_select(0, rows.flatten()).view(*rows.shape, -1).to(self.device, self.dtype)

    def route_gradients(self, gradients: Sequence[Tensor]) -> RowGradients:
        """From the gradients of `embeddings` to those of the rows that this process holds."""
        return self.by_row(dict(zip(self.groups, gradients, strict=True)))

    def by_row(self, gradients: dict[TableGroup, Tensor]) -> RowGradients:
        return {
            group: (rows.flatten(), gradients[group].reshape(rows.numel(), -1).to(group.weight.device))
            for group, rows in self.rows.items()
        }
