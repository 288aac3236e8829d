"""Choosing a device, and a place for each table in the memory that there is."""

import gc
import os
import resource
import textwrap
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import torch

from dlrm_pipeline.base.console import format_bytes
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.model.architecture import Architecture, Table
from dlrm_pipeline.model.embeddings import Place, Placement

# The rest of a GPU is for activations, the MLPs and the batches.
_DEVICE_SHARE_FOR_TABLES = 0.8


def choose_device(gpu: bool, index: int | None = None) -> torch.device:
    if not gpu:
        return torch.device("cpu")
    if not torch.backends.cuda.is_built():
        reason = f"this torch ({torch.__version__}) is built without CUDA"
    elif not torch.cuda.is_available():
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES")
        reason = "torch finds no CUDA device or driver" + (
            "" if hidden is None else f" (CUDA_VISIBLE_DEVICES={hidden})"
        )
    elif (index or 0) >= torch.cuda.device_count():
        reason = f"this machine has {torch.cuda.device_count()}, fewer than --nproc-per-node"
    else:
        try:
            device = torch.device("cuda", torch.cuda.current_device() if index is None else index)
            torch.cuda.set_device(device)
            torch.ones(1, device=device).add_(1).item()
        except RuntimeError as error:
            reason = f"CUDA fails here: {str(error).splitlines()[0]}"
        else:
            return device
    raise PipelineError(f"--gpu needs a usable GPU, and {reason}. Leave out --gpu to use the CPU.")


def free_device_memory(device: torch.device) -> int | None:
    if device.type != "cuda":
        return None
    gc.collect()
    torch.cuda.empty_cache()  # What torch has cached would count as used.
    return int(torch.cuda.mem_get_info(device)[0])


def free_host_memory() -> int:
    """What this process may still take: the least that the system, its cgroup and its own limits allow."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with suppress(OSError, KeyError):
        used = _kilobytes("/proc/self/status")
        limits.append(_kilobytes("/proc/meminfo")["MemAvailable"])
        for kind, name in ((resource.RLIMIT_DATA, "VmData"), (resource.RLIMIT_AS, "VmSize")):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                limits.append(limit - used[name])
        limits += [limit - used["RssAnon"] for limit in _cgroup_limits()]
    return max(min(limits), 0)


def _kilobytes(path: str) -> dict[str, int]:
    lines = [line.split() for line in Path(path).read_text().splitlines()]
    return {words[0].rstrip(":"): int(words[1]) * 1024 for words in lines if words[-1] == "kB"}


def _cgroup_limits() -> list[int]:
    limits = []
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controller, group = line.split(":", 2)
        for folder in (Path(group), *Path(group).parents) if controller in ("", "memory") else ():
            for name in ("memory.max", "memory.limit_in_bytes"):
                with suppress(OSError, ValueError):
                    limits.append(int(Path(f"/sys/fs/cgroup/{controller}{folder}/{name}").read_text()))
    return limits


class Planner:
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
        loads, owners = [0] * ranks, dict.fromkeys(table.name for table in self.tables)
        largest_first = sorted(self.tables, key=lambda table: -table.rows)
        for table in largest_first:
            if ranks > 1 and table.rows > shard_above:
                owners[table.name] = owner = loads.index(min(loads))
                loads[owner] += table.rows
        places, taken = {}, [0] * ranks
        for table in reversed(largest_first):
            holders = [holder for holder in range(ranks) if owners[table.name] in (None, holder)]
            fits = (
                free is None
                or max(taken[holder] for holder in holders) + self.size(table) <= _DEVICE_SHARE_FOR_TABLES * free
            )
            if not fits and host_above is not None and table.rows <= host_above:
                raise self._too_large(
                    "GPU", self.size(*self.tables) // ranks, free or 0, "a lower --host-tables-above, "
                )
            places[table.name] = Place(
                not fits or (host_above is not None and table.rows > host_above), owners[table.name]
            )
            for holder in () if places[table.name].on_host else holders:
                taken[holder] += self.size(table)
        return Placement(self.device, places, rank)

    def require_host_memory(self, placement: Placement, ranks_here: range) -> None:
        needed = sum(
            self.size(table)
            for table in self.tables
            for rank in ranks_here
            if placement.of(table).owner in (None, rank) and (placement.of(table).on_host or self.device.type == "cpu")
        )
        if needed > (free := free_host_memory()):
            raise self._too_large("host", needed, free)

    def _too_large(self, where: str, needed: int, free: int, more: str = "") -> PipelineError:
        return PipelineError(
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
            where = "host memory" if place.on_host else "the GPU" if self.device.type == "cuda" else "the CPU"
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
