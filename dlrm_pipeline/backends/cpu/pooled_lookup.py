"""Pooling table rows on a CPU without touching the padding, which is most of a history's slots."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from dlrm_pipeline.backends.cpu.inputs import count_items
from dlrm_pipeline.backends.ported import has_only
from dlrm_pipeline.features.histories.column import histories_of
from dlrm_pipeline.jit.compiling import kernel
from dlrm_pipeline.jit.intrinsics import prefetch
from dlrm_pipeline.jit.simd import add_scaled, at, copy_scaled
from dlrm_pipeline.model.architecture import Architecture
from dlrm_pipeline.model.network import Network
from dlrm_pipeline.model.tables import Lookup
from dlrm_pipeline.training.sparse_lookup import RowGradients, SparseLookup

_BAG = np.dtype([(name, np.int64) for name in ("vector", "start", "length", "item", "following")])
"""Adjacent slots whose mean is added to a vector. The first slot always counts, and the others unless they are 0.

In a history, `item` is the slot of the item that the bag describes. If that is 0, this bag and the `following` ones of
the same item are padding. Elsewhere `item` is -1.
"""
_LOOKAHEAD = 16


@kernel
def _list_terms(
    indices: np.ndarray,
    offsets: np.ndarray,
    bags: np.ndarray,
    vector_count: int,
    rows: np.ndarray,
    vectors: np.ndarray,
    shares: np.ndarray,
) -> int:
    """List a batch's terms, and return their count. Row `rows[i]` times `shares[i]` is part of `vectors[i]`."""
    terms = 0
    for number in range(len(indices)):
        slots, index = indices[number], 0
        while index < len(bags):
            bag = bags[index]
            if bag.item >= 0 and slots[bag.item] == 0:
                index += 1 + bag.following
                continue
            share = np.float32(1) / np.float32(count_items(at(slots, bag.start), bag.length))
            for slot in range(bag.start, bag.start + bag.length):
                # Every slot is written, and one that does not count is overwritten. A branch here is slower.
                place, value = np.uint64(terms), slots[np.uint64(slot)]
                rows[place], shares[place] = value + offsets[np.uint64(slot)], share
                vectors[place] = number * vector_count + bag.vector
                terms += (slot == bag.start) | (value != 0)
            index += 1
    return terms


@kernel
def _pool_terms(table: np.ndarray, rows: np.ndarray, vectors: np.ndarray, shares: np.ndarray, out: np.ndarray) -> None:
    """Add each term to its vector in `out`."""
    width = table.shape[1]
    for term in range(len(rows)):
        prefetch(table, rows[min(term + _LOOKAHEAD, len(rows) - 1)] * width)
        add_scaled(at(out, vectors[term] * width), at(table, rows[term] * width), width, shares[term])


def can_pool(model: Network) -> bool:
    """Whether the model is mostly lookups, in one tensor on the CPU that holds a full row for every id."""
    groups, is_plain = model.embeddings.groups, model.architecture.recipe.plain
    is_mostly_lookups = model.part("histories") or model.body.is_light
    if is_plain or not is_mostly_lookups or len(groups) != 1 or model.device.type != "cpu":
        return False
    if not has_only(model, ("histories", "projections", "statistics")):
        return False
    (group,) = groups
    return group.weight.dtype == torch.float32 and len(group.weight) == sum(table.rows for table in group.tables)


class PooledLookup(Lookup):
    """Gives what `Embeddings.combine` would, except that a history's padding has vectors of zeros.

    It serves one process and one thread, and autograd does not reach the tables through it.
    """

    pools = True

    def __init__(self, model: Network) -> None:
        super().__init__(model.embeddings.groups)
        self._bags = _bags(model.architecture)
        self._vector_count = int(self._bags["vector"][-1]) + 1
        self._room = _room_for_terms(0)
        self.terms = self._room
        """The rows, vectors and shares of the last call."""

    def __call__(self, indices: Tensor) -> list[Tensor]:
        (group,) = self.groups
        if len(self._room[0]) <= indices.numel():
            self._room = _room_for_terms(indices.numel() + 1)
        slots, table = indices.long().contiguous().numpy(), group.weight.detach()
        count = _list_terms(slots, group.offsets.numpy(), self._bags, self._vector_count, *self._room)
        rows, vectors, shares = self.terms = tuple(array[:count] for array in self._room)
        pooled = table.new_zeros(len(indices), self._vector_count, table.shape[1])
        _pool_terms(table.numpy(), rows, vectors, shares, pooled.numpy())
        return [pooled]


def _room_for_terms(count: int) -> tuple[np.ndarray, ...]:
    return np.empty(count, np.int64), np.empty(count, np.int64), np.empty(count, np.float32)


def _bags(architecture: Architecture) -> np.ndarray:
    """The slots that are pooled into each vector: the features, the buckets, then each history's items."""
    schema = architecture.schema
    spans = [(feature.start, feature.length) for feature in architecture.pooled_features]
    spans += [(schema.slot_count + number, 1) for number in range(architecture.bucketed)]
    bags = [(vector, start, length, -1, 0) for vector, (start, length) in enumerate(spans)]
    for history in histories_of(schema):
        parts = [history.items, *(feature for feature, _ in history.attributes)]
        for position in range(history.items.length):
            vector, item = bags[-1][0] + 1, history.items.start + position
            for number, part in enumerate(parts, 1):
                length = part.length // history.items.length
                bags.append((vector, part.start + position * length, length, item, len(parts) - number))
    return np.array(bags, _BAG)


@kernel
def _spread_gradient(gradient: np.ndarray, vectors: np.ndarray, shares: np.ndarray, out: np.ndarray) -> None:
    width = out.shape[1]
    for term in range(len(vectors)):
        copy_scaled(at(out, term * width), at(gradient, vectors[term] * width), width, shares[term])


class PooledSparseLookup(SparseLookup):
    pools = True

    def __init__(self, model: Network) -> None:
        super().__init__(model.embeddings.groups, model.device, torch.float32)
        self._pooled = PooledLookup(model)

    def fetch(self, indices: Tensor) -> list[Tensor]:
        return self._pooled(indices)

    def route_gradients(self, gradients: Sequence[Tensor]) -> RowGradients:
        (gradient,), (rows, vectors, shares) = gradients, self._pooled.terms
        of_rows = gradient.new_empty(len(rows), gradient.shape[2])
        _spread_gradient(gradient.contiguous().numpy(), vectors, shares, of_rows.numpy())
        return {self.groups[0]: (torch.from_numpy(rows).unsqueeze(1), of_rows.unsqueeze(1))}
