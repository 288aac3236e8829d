"""Choosing a place for each table: which ranks hold it, and whether on the GPU, in host memory or in its file."""

import gc
import textwrap
from collections import defaultdict
from collections.abc import Collection

import torch

from dlrm_pipeline.base.console import format_bytes
from dlrm_pipeline.base.process import free_host_memory
from dlrm_pipeline.errors import NotEnoughRoom
from dlrm_pipeline.model.architecture import Architecture, Table
from dlrm_pipeline.model.tables import Place, Placement

# The rest of a memory is for activations, the MLPs and the batches.
_SHARE_FOR_TABLES = 0.8
# Below this, mapping a table saves little, and a lookup of its own costs more.
_MIN_MAPPED_BYTES = 64 << 20


def free_device_memory(device: torch.device) -> int | None:
    """The device's free bytes, or None if it uses the host's memory."""
    if device.type != "cuda":
        return None
    gc.collect()
    torch.cuda.empty_cache()  # What torch has cached would count as used.
    return int(torch.cuda.mem_get_info(device)[0])


class PlacementPlanner:
    def __init__(self, architecture: Architecture, device: torch.device, training: bool) -> None:
        self.tables, self.device = architecture.tables, device
        self._optimizer = architecture.recipe.table_optimizer if training else None
        self._largest_first = sorted(self.tables, key=lambda table: -table.rows * table.width)

    def size(self, *tables: Table) -> int:
        # Adam has two moments and a gradient, and the check of the fast step copies its weights and moments.
        copies, per_row = 7 if self._optimizer == "adam" else 1, 2 if self._optimizer == "adagrad" else 0
        return sum(4 * table.rows * (copies * table.width + per_row) for table in tables)

    def plan(
        self,
        rank: int = 0,
        ranks: int = 1,
        shard_above: int = 0,
        host_above: int | None = None,
        free: int | None = None,
        split_above: int | None = None,
        free_on_host: int | None = None,
    ) -> Placement:
        """`free` is a GPU's memory and `free_on_host` one rank's on the host. Both are the same on all ranks.

        While the tables of some rank do not fit, the largest of them is split too.
        """
        # The table of numeric buckets stays small and serves many columns, so every rank keeps a copy.
        shared_out = [table for table in self._largest_first if ranks > 1 and table.kind != "buckets"]
        split = {table for table in shared_out if split_above is not None and table.rows > split_above}
        forced = {table for table in self.tables if host_above is not None and table.rows > host_above}
        while True:
            places = self._choose_ranks([table for table in shared_out if table.rows > shard_above], ranks, split)
            spilled = self._beyond_device(Placement(self.device, places, rank, ranks), forced, free)
            places = {table: place._replace(on_host=table in forced | spilled) for table, place in places.items()}
            placement = Placement(self.device, places, rank, ranks)
            crowded = [
                table for table in self._largest_first if self._is_crowded(table, placement, spilled, free_on_host)
            ]
            if not crowded:
                break
            split.add(crowded[0])
        if spilled and host_above is not None:
            raise self._too_large("GPU", self.size(*self.tables) // ranks, free or 0, "a lower --host-tables-above, ")
        return placement

    def _choose_ranks(self, large: list[Table], ranks: int, split: set[Table]) -> dict[Table, Place]:
        """Largest first, each large table that is not split goes to the rank that holds least."""
        loads, places = [0] * ranks, {table: Place(is_split=table in split) for table in self.tables}
        for table in large:
            if table not in split:
                places[table] = Place(owner=(owner := loads.index(min(loads))))
                loads[owner] += self.size(table)
        return places

    def _beyond_device(self, placement: Placement, on_host: set[Table], free: int | None) -> set[Table]:
        """The tables that no longer fit their GPUs when the smaller ones are placed."""
        spilled, taken = set(), [0] * placement.ranks
        for table in reversed(self._largest_first) if free is not None else ():
            after = [size + self._held_bytes(table, placement, rank) for rank, size in enumerate(taken)]
            if table in on_host:
                continue
            if max(after) > _SHARE_FOR_TABLES * (free or 0):
                spilled.add(table)
            else:
                taken = after
        return spilled

    def _is_crowded(self, table: Table, placement: Placement, spilled: set[Table], free_on_host: int | None) -> bool:
        """Whether a table lies whole on a rank that lacks the memory for all that it holds."""
        if (owner := placement.of(table).owner) is None:
            return False
        is_host_full = (
            free_on_host is not None and self._host_bytes(placement, owner) > _SHARE_FOR_TABLES * free_on_host
        )
        is_device_full = any(self._held_bytes(other, placement, owner) for other in spilled)
        if self._is_in_host_memory(placement.of(table)):
            return is_host_full or table in spilled
        return is_device_full

    def _held_bytes(self, table: Table, placement: Placement, rank: int) -> int:
        place = placement.of(table)
        if place.is_mapped or place.owner not in (None, rank):
            return 0
        return self.size(table) // (placement.ranks if place.is_split else 1)

    def _is_in_host_memory(self, place: Place) -> bool:
        return place.on_host or self.device.type != "cuda"

    def _host_bytes(self, placement: Placement, rank: int) -> int:
        tables = (table for table in self.tables if self._is_in_host_memory(placement.of(table)))
        return sum(self._held_bytes(table, placement, rank) for table in tables)

    def plan_for_scoring(self, were_split: Collection[Table]) -> Placement:
        """A large table that was split in training stays in its file, and so do any that do not fit the memory."""
        places, room = dict(self.plan(free=free_device_memory(self.device)).places), free_host_memory()
        for table in self._largest_first:
            is_full = self._host_bytes(Placement(self.device, places), 0) > _SHARE_FOR_TABLES * room
            is_large = table in were_split and self.size(table) >= _MIN_MAPPED_BYTES
            if self._is_in_host_memory(places[table]) and (is_full or is_large):
                places[table] = Place(on_host=True, is_mapped=True)
        return Placement(self.device, places)

    def require_host_memory(self, placement: Placement, free: int | None = None) -> None:
        """`free` is what one rank may take, by default all that is free."""
        needed = max(self._host_bytes(placement, rank) for rank in range(placement.ranks))
        if needed > (free := free_host_memory() if free is None else free):
            raise self._too_large("host" if placement.ranks == 1 else "each rank's host", needed, free)

    def _too_large(self, where: str, needed: int, free: int, more: str = "") -> NotEnoughRoom:
        return NotEnoughRoom(
            f"The tables need {format_bytes(needed)} of {where} memory, and {format_bytes(free)} is free. Pass {more}"
            "--max-ids, --qr-above or a smaller --embedding-dim, use more machines, or preprocess with a higher "
            "--min-count or a smaller --hash-size."
        )

    def describe(self, placement: Placement) -> str:
        """Each table with its bytes, under the place where it lives."""
        by_place = defaultdict(list)
        for table in self.tables:
            by_place[placement.of(table)].append(table)
        lines = []
        for place, tables in sorted(by_place.items(), key=lambda pair: str(pair[0])):
            where = "host memory" if place.on_host else "the CPU" if self.device.type == "cpu" else "the GPU"
            whose = " of every rank" if place.owner is None else f" of rank {place.owner}"
            whose = f", split by rows over {placement.ranks} ranks" if place.is_split else whose * (placement.ranks > 1)
            lines.append(f"Tables {'in' if place.on_host else 'on'} {where}{whose}: {format_bytes(self.size(*tables))}")
            entries = [f"{table.name} {format_bytes(self.size(table))}" for table in tables]
            lines += textwrap.wrap(
                ", ".join(entry.replace(" ", "\0") for entry in entries),
                100,
                initial_indent="  ",
                subsequent_indent="  ",
                break_on_hyphens=False,
            )
        return "\n".join(lines).replace("\0", " ")
