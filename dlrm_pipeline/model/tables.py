"""Where embedding tables live. Tables that are placed alike share one weight, so that one lookup serves them all."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dlrm_pipeline.base.arrays import aligned_zeros, hashed
from dlrm_pipeline.model.architecture import Table


class Place(NamedTuple):
    on_host: bool = False
    owner: int | None = None
    """The one rank that holds the table, or None."""
    is_split: bool = False
    """Whether each of N ranks holds every Nth row. Ids are numbered by frequency, so this evens out their work."""
    is_mapped: bool = False
    """Whether the rows stay in their file, for scoring."""

    @property
    def is_replicated(self) -> bool:
        return self.owner is None and not self.is_split


@dataclass(frozen=True)
class Placement:
    """Where each table lives, as one rank sees it."""

    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    places: Mapping[Table, Place] = field(default_factory=dict)
    rank: int = 0
    ranks: int = 1

    def of(self, table: Table) -> Place:
        return self.places.get(table, Place())


class TableGroup(nn.Module):
    """Tables of one place and one width: the rows that this rank holds of each, end to end in `weight`."""

    slots: Tensor
    offsets: Tensor

    def __init__(self, tables: list[Table], placement: Placement) -> None:
        super().__init__()
        self.tables, self.width, self.place = tables, tables[0].width, placement.of(tables[0])
        self.is_local = self.place.owner in (None, placement.rank)
        self._first, self._step = (placement.rank, placement.ranks) if self.place.is_split else (0, 1)
        # A split table has the same span on every rank, so on some it ends with an unused row.
        starts = [0, *accumulate(-(-table.rows // self._step) for table in tables)]
        self.spans = {table: slice(*starts[number : number + 2]) for number, table in enumerate(tables)}
        device = torch.device("cpu") if self.place.on_host else placement.device
        rows = starts[-1] if self.is_local and not self.place.is_mapped else 0
        self.weight = nn.Parameter(_allocate(rows, self.width, device))
        # The slots of a table that another feature borrows lie among those of other tables.
        offsets = dict(sorted((slot, self.spans[table].start) for table in tables for slot in table.slots))
        self.slot_list = list(offsets)
        for name, values in (("slots", self.slot_list), ("offsets", list(offsets.values()))):
            self.register_buffer(name, torch.tensor(values, device=placement.device), persistent=False)

    def own_slots(self, indices: Tensor) -> Tensor:
        """The model's table indices [B, slots] to [B, own slots]."""
        return indices if len(self.slot_list) == indices.shape[1] else indices.index_select(1, self.slots)

    def rows(self, indices: Tensor) -> Tensor:
        """The model's table indices to rows of `weight` [B, own slots], on its device. The tables must be whole."""
        return self.rows_of_own_slots(self.own_slots(indices))

    def rows_of_own_slots(self, indices: Tensor) -> Tensor:
        return (indices + self.offsets).to(self.weight.device)

    def forward(self, indices: Tensor) -> Tensor:
        return nn.functional.embedding(self.rows(indices), self.weight).to(indices.device)

    def held(self, whole: np.ndarray) -> np.ndarray:
        """This rank's entries of an array that has one for each row of a table."""
        return whole[self._first :: self._step]

    def local_part(self, table: Table, tensor: Tensor) -> Tensor:
        """The held rows of a table, as a view of `weight` or of its optimizer's state."""
        return tensor[self.spans[table]][: len(range(self._first, table.rows, self._step))]

    def local_rows(self, table: Table, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For some rows of a table: whether this rank holds each, and where in `weight` those are that it does."""
        is_held = (rows % self._step == self._first) & self.is_local
        return is_held, rows[is_held] // self._step + self.spans[table].start

    def fill_uniform(self, table: Table, low: float, high: float, seed: str) -> None:
        """Give a table's rows random values that do not depend on where they live."""
        fill_uniform(self.weight[self.spans[table]], low, high, seed, self._first, self._step)


def group_tables(tables: Sequence[Table], placement: Placement) -> list[TableGroup]:
    """One group for each place and width, in the same order on every rank. A mapped table is alone in its group."""
    groups: dict[tuple[int, ...], list[Table]] = {}
    for number, table in enumerate(tables):
        on_host, owner, is_split, is_mapped = placement.of(table)
        key = on_host, -1 if owner is None else owner, is_split, number if is_mapped else -1, -table.width
        groups.setdefault(key, []).append(table)
    return [TableGroup(groups[key], placement) for key in sorted(groups)]


def _allocate(rows: int, width: int, device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.zeros(rows, width, device=device)
    return torch.from_numpy(aligned_zeros(rows, width))


class Lookup:
    """How a model gets its embeddings. This is the plain way: one process, and tables that autograd updates."""

    trusts_ids = False
    """Whether every id is known to be within its table, as those of the model's own dataset are."""
    pools = False
    """Whether it gives one tensor in which lists are pooled already, as `Embeddings.combine` would pool them."""

    def __init__(self, groups: Sequence[TableGroup]) -> None:
        self.groups = groups

    def __call__(self, indices: Tensor) -> list[Tensor]:
        """Look up a batch's table indices. Returns each group's embeddings [B, own slots, its width]."""
        return [group(indices) for group in self.groups]


# A CPU's part stays in its cache. A GPU's must be large enough to outlast the launch of its kernels.
_CPU_PART, _GPU_PART = 1 << 16, 1 << 24


def fill_uniform(tensor: Tensor, low: float, high: float, seed: str, first: int = 0, step: int = 1) -> None:
    """Each element of the contiguous float32 tensor gets a value that depends on its position and the seed alone.

    With a `step`, the tensor stands for the rows `first::step` of a larger one, and gets their values.
    """
    values, size, width = tensor.view(-1), _CPU_PART if tensor.is_cpu else _GPU_PART, tensor.shape[-1]
    for start in range(0, len(values), size):
        part = values[start : start + size]
        if step == 1:
            pairs = torch.arange(start // 2, (start + len(part) + 1) // 2, device=tensor.device)
            bits = _random_pairs(pairs, seed).flatten()[: len(part)]
        else:
            own = torch.arange(start, start + len(part), device=tensor.device)
            positions = (own // width * step + first) * width + own % width
            bits = _random_pairs(positions // 2, seed).gather(1, positions.unsqueeze(1) % 2).squeeze(1)
        part.copy_(bits).mul_((high - low) / 2**32).add_((high + low) / 2)


def _random_pairs(numbers: Tensor, seed: str) -> Tensor:
    """int32 [numbers, 2], from one hash of each. Its low half is the less random, so the high half is mixed into it."""
    keys = hashed(numbers, seed)
    keys ^= (keys >> 32) & 0xFFFFFFFF
    return keys.view(torch.int32).view(-1, 2)
