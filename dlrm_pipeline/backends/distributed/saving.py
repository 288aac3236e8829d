"""Saving a table that is split by rows.

Its file is that of any other table, so whatever reads a run need not know how it was trained. In each round, every rank
collects the rows of one chunk of the file and writes it.
"""

from collections.abc import Mapping
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dlrm_pipeline.backends.distributed.exchanges import Ranks
from dlrm_pipeline.base.arrays import as_bytes, write_at
from dlrm_pipeline.base.files import fsync
from dlrm_pipeline.model.weights import write_header

# Chunks begin at multiples of this, so no two ranks write to the same page at once, which NFS would not keep apart.
_CHUNK_BYTES = 8 << 20


def save_interleaved(path: Path, local: Mapping[str, Tensor], rows: int, world: Ranks) -> None:
    """Every rank calls this, with its part of tensors that have `rows` rows in all. An error is raised on all."""
    layout = {name: (part[:0].cpu().numpy().dtype, (rows, *part.shape[1:])) for name, part in local.items()}
    starts = world.run_on_leader(partial(write_header, path, layout, is_split=True))
    for name, part in local.items():
        start, end = starts[name], starts[name] + rows * part[0].nbytes
        for first in range(start - start % _CHUNK_BYTES, end, world.size * _CHUNK_BYTES):
            edges = [min(max(first + rank * _CHUNK_BYTES, start), end) - start for rank in range(world.size + 1)]
            chunk = _collect(part, edges, world)
            world.run_on_all_ranks(partial(write_at, path, start + edges[world.rank], [chunk]))
    world.run_on_all_ranks(partial(fsync, path))


def _collect(part: Tensor, edges: list[int], world: Ranks) -> np.ndarray:
    """Each rank gets the bytes of the whole tensor that lie between its edge and the next."""
    stride = world.size * part[0].nbytes  # The bytes from one of a rank's rows to its next.
    wanted = [part[low // stride : -(-high // stride)] for low, high in pairwise(edges)]
    sizes = [len(rows) for rows in wanted]
    received = world.all_to_all(torch.cat(wanted).to(world.device), sizes, [sizes[world.rank]] * world.size)
    interleaved = received.view(world.size, sizes[world.rank], *part.shape[1:]).transpose(0, 1)
    low, high = edges[world.rank : world.rank + 2]
    return as_bytes(interleaved.cpu().numpy())[low % stride :][: high - low]
