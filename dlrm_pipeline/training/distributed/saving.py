"""Saving a table that is split by rows.

Its file is that of any other table, so whatever reads a run need not know how it was trained. The first rank writes it,
a few megabytes at a time, as the others send their rows.
"""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from dlrm_pipeline.base.arrays import write_at
from dlrm_pipeline.model.table_files import write_header
from dlrm_pipeline.training.distributed.world import World

_CHUNK_BYTES = 8 << 20


def save_interleaved(path: Path, local: Mapping[str, Tensor], rows: int, world: World) -> None:
    """Every rank calls this, with its part of tensors that have `rows` rows in all. An error is raised on all."""
    layout = {name: (part[:0].cpu().numpy().dtype, (rows, *part.shape[1:])) for name, part in local.items()}
    starts = world.run_on_leader(partial(write_header, path, layout))
    for name, part in local.items():
        row_bytes = part[0].nbytes
        size = max(_CHUNK_BYTES // (row_bytes * world.size), 1)
        for start in range(0, len(part), size):
            first = start * world.size
            by_rank = world.gather_on_leader(part[start : start + size].to(world.device))
            world.run_on_leader(partial(_write_rows, path, starts[name] + first * row_bytes, by_rank, rows - first))


def _write_rows(path: Path, offset: int, by_rank: list[Tensor], most: int) -> None:
    write_at(path, offset, [torch.stack(by_rank, 1).flatten(0, 1)[:most].cpu().numpy()])
