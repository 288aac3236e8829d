"""A lookup for models with a history. It pools rows as it reads them, so padding costs next to nothing."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from dlrm_pipeline.model.architecture import Architecture
from dlrm_pipeline.model.network import Network
from dlrm_pipeline.training.cpu.pooling import BAG, list_terms, pool_terms, spread_gradient
from dlrm_pipeline.training.lookup import RowGradients, SparseLookup
from dlrm_pipeline.training.step import Step


def use_pooled_lookups(step: Step) -> None:
    """Where they suit the step. They tell padding by the table index 0, which several ids have in a quotient table."""
    has_plain_tables = len(step.lookup.groups) == 1 and not step.model.architecture.factored
    if has_plain_tables and step.world.size == 1 and step.dtype == torch.float32:
        step.lookup, step.scoring_lookup = PooledLookup(step.model), PooledLookup(step.model)


class PooledLookup(SparseLookup):
    """Gives what `Embeddings.combine` would, except that a history's padding has vectors of zeros."""

    pools = True

    def __init__(self, model: Network) -> None:
        super().__init__(model.embeddings.groups, torch.device("cpu"), torch.float32)
        (self.group,) = self.groups
        self._bags = _bags(model.architecture)
        self._vector_count = int(self._bags["vector"][-1]) + 1
        self._room = _room_for_terms(0)
        self._terms = self._room

    def fetch(self, indices: Tensor) -> list[Tensor]:
        if len(self._room[0]) <= indices.numel():
            self._room = _room_for_terms(indices.numel() + 1)
        slots, offsets = indices.long().contiguous().numpy(), self.group.offsets.numpy()
        count = list_terms(slots, offsets, self._bags, self._vector_count, *self._room)
        self._terms = tuple(array[:count] for array in self._room)
        table = self.group.weight.detach()
        pooled = table.new_zeros(len(indices), self._vector_count, table.shape[1])
        pool_terms(table.numpy(), *self._terms, pooled.numpy())
        return [pooled]

    def route_gradients(self, gradients: Sequence[Tensor]) -> RowGradients:
        (gradient,), (rows, vectors, shares) = gradients, self._terms
        of_rows = gradient.new_empty(len(rows), gradient.shape[2])
        spread_gradient(gradient.contiguous().numpy(), vectors, shares, of_rows.numpy())
        return {self.group: (torch.from_numpy(rows).unsqueeze(1), of_rows.unsqueeze(1))}


def _room_for_terms(count: int) -> tuple[np.ndarray, ...]:
    return np.empty(count, np.int64), np.empty(count, np.int64), np.empty(count, np.float32)


def _bags(architecture: Architecture) -> np.ndarray:
    """In the order of the vectors: the features, the buckets, then each history's items."""
    schema = architecture.schema
    spans = [(feature.start, feature.length) for feature in architecture.pooled_features]
    spans += [(schema.slot_count + number, 1) for number in range(architecture.bucketed)]
    bags = [(vector, start, length, -1, 0) for vector, (start, length) in enumerate(spans)]
    for history in schema.histories:
        parts = [history.items, *(feature for feature, _ in history.attributes)]
        for position in range(history.items.length):
            vector, item = bags[-1][0] + 1, history.items.start + position
            for number, part in enumerate(parts, 1):
                length = part.length // history.items.length
                bags.append((vector, part.start + position * length, length, item, len(parts) - number))
    return np.array(bags, BAG)
