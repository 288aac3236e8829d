"""The trainer's embedding lookup. Autograd stops at the gathered rows, so a step updates those rows alone."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from dlrm_pipeline.model.tables import Lookup, TableGroup

RowGradients = dict[TableGroup, tuple[Tensor, Tensor]]
"""For each group: rows [B, S], which may repeat, and their gradients [B, S, D], which need not be contiguous."""
Gather = Callable[[Tensor, Tensor, torch.dtype], Tensor]
"""A table, rows [B, S] and a type, to those rows [B, S, D] in that type."""


def plain_gather(table: Tensor, rows: Tensor, dtype: torch.dtype) -> Tensor:
    return table.index_select(0, rows.flatten()).view(*rows.shape, -1).to(dtype)


class SparseLookup(Lookup):
    trusts_ids = True

    def __init__(self, groups: Sequence[TableGroup], device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(groups)
        self.device, self.dtype = device, dtype
        self.gather_on_device: Gather = plain_gather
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
        gather = plain_gather if group.place.on_host else self.gather_on_device
        return gather(group.weight.detach(), self.rows[group], self.dtype).to(self.device)

    def route_gradients(self, gradients: Sequence[Tensor]) -> RowGradients:
        """Turn the gradients of `embeddings` into those of the rows that this process holds."""
        return {group: self.with_rows(group, gradient) for group, gradient in zip(self.groups, gradients, strict=True)}

    def with_rows(self, group: TableGroup, gradient: Tensor) -> tuple[Tensor, Tensor]:
        rows = self.rows[group]
        return rows, gradient.reshape(*rows.shape, -1).to(group.weight.device)

    def updated_rows(self, indices: Tensor) -> dict[TableGroup, Tensor]:
        """The rows of each local group that a step on these table indices may change."""
        return {group: group.rows(indices) for group in self.groups}
