"""Choosing a place for each table: which rank holds it, and whether on the GPU or in host memory."""

import gc
import textwrap
from collections import defaultdict

import torch

from dlrm_pipeline.base.console import format_bytes
from dlrm_pipeline.base.memory import free_host_memory
from dlrm_pipeline.errors import NotEnoughRoom
from dlrm_pipeline.model.architecture import Architecture, Table
from dlrm_pipeline.model.embeddings import Place, Placement

# The rest of a GPU is for activations, the MLPs and the batches.
_DEVICE_SHARE_FOR_TABLES = 0.8


def free_device_memory(device: torch.device) -> int | None:
    """None where the device uses the host's memory."""
    if device.type != "cuda":
        return None
    gc.collect()
    torch.cuda.empty_cache()  # What torch has cached would count as used.
    return int(torch.cuda.mem_get_info(device)[0])


class PlacementPlanner:
    def __init__(self, architecture: Architecture, device: torch.device, training: bool) -> None:
        self.tables, self.device, recipe = architecture.tables, device, architecture.recipe
        width = recipe.embedding_dim
        # Adam has two moments and a gradient, and the check of the fast step copies its weights and moments.
        state = {"sgd": 0, "adagrad": 2, "adam": 6 * width}[recipe.table_optimizer] if training else 0
        self.row_bytes = 4 * (width + state)

    def size(self, *tables: Table) -> int:
        return sum(table.rows for table in tables) * self.row_bytes

    def plan(
        self,
        rank: int = 0,
        ranks: int = 1,
        shard_above: int = 0,
        host_above: int | None = None,
        free: int | None = None,
    ) -> Placement:
        """Largest first, each large table goes to the rank that holds least. `free` is the same on all ranks."""
        loads, owners = [0] * ranks, dict.fromkeys(self.tables)
        largest_first = sorted(self.tables, key=lambda table: -table.rows)
        for table in largest_first:
            if ranks > 1 and table.rows > shard_above:
                owners[table] = owner = loads.index(min(loads))
                loads[owner] += table.rows
        places, taken = {}, [0] * ranks
        for table in reversed(largest_first):
            holders = [holder for holder in range(ranks) if owners[table] in (None, holder)]
            fits = (
                free is None
                or max(taken[holder] for holder in holders) + self.size(table) <= _DEVICE_SHARE_FOR_TABLES * free
            )
            if not fits and host_above is not None and table.rows <= host_above:
                raise self._too_large(
                    "GPU", self.size(*self.tables) // ranks, free or 0, "a lower --host-tables-above, "
                )
            places[table] = Place(not fits or (host_above is not None and table.rows > host_above), owners[table])
            for holder in () if places[table].on_host else holders:
                taken[holder] += self.size(table)
        return Placement(self.device, places, rank)

    def require_host_memory(self, placement: Placement, local_ranks: range) -> None:
        needed = sum(
            self.size(table)
            for table in self.tables
            for rank in local_ranks
            if placement.of(table).owner in (None, rank) and (placement.of(table).on_host or self.device.type != "cuda")
        )
        if needed > (free := free_host_memory()):
            raise self._too_large("host", needed, free)

    def _too_large(self, where: str, needed: int, free: int, more: str = "") -> NotEnoughRoom:
        return NotEnoughRoom(
            f"The tables need {format_bytes(needed)} of {where} memory, and {format_bytes(free)} is free. Pass {more}"
            "--max-ids, --qr-above or a smaller --embedding-dim, use more machines, or preprocess with a higher "
            "--min-count or a smaller --hash-size."
        )

    def describe(self, placement: Placement, ranks: int) -> str:
        """Each table with its bytes, under the place where it lives."""
        by_place = defaultdict(list)
        for table in self.tables:
            by_place[placement.of(table)].append(table)
        lines = []
        for place, tables in sorted(by_place.items(), key=lambda pair: str(pair[0])):
            where = "host memory" if place.on_host else "the CPU" if self.device.type == "cpu" else "the GPU"
            whose = "" if ranks == 1 else " of every rank" if place.owner is None else f" of rank {place.owner}"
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
