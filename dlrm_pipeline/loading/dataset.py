"""One split of a dataset folder as a torch dataset."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.storage.dataset import Data

# Linux reads ahead only so much for each request.
_READ_AHEAD_BYTES = 128 << 10


class Rows(tuple[Any, Any, Any]):
    """One row, or stacked rows. It always unpacks to `(dense, sparse, label)`; `weight` is an attribute."""

    weight: Any

    def __new__(cls, parts: Iterable[Any], weight: Any = None) -> "Rows":
        rows = super().__new__(cls, parts)
        rows.weight = weight
        return rows


class GatheredRows(Sequence[Rows]):
    """A batch as a DataLoader hands it to `collate_fn`.

    Our collate functions take `stacked` as it is. To any other it is the list of rows that it expects.
    """

    def __init__(self, stacked: Rows) -> None:
        self.stacked = stacked

    def __len__(self) -> int:
        return len(self.stacked[2])

    def __getitem__(self, index: Any) -> Any:
        weight = self.stacked.weight
        rows = Rows((array[index] for array in self.stacked), None if weight is None else weight[index])
        return GatheredRows(rows) if isinstance(index, slice) else rows


class ClickDataset(torch.utils.data.Dataset[Rows]):
    def __init__(self, data: Data, split: str) -> None:
        self.data, self.split = data, split
        arrays = data.arrays[split]
        self.dense, self.sparse, self.labels = arrays["dense"], arrays["sparse"], arrays["labels"]
        self.weights = arrays.get("weights")

    @property
    def shuffles(self) -> bool:
        """Whether training takes these rows in a new order each epoch."""
        return self.split == "train" and self.data.manifest["options"]["randomize"] == "total"

    def __reduce__(self) -> tuple[Any, ...]:
        return ClickDataset, (self.data, self.split)

    def __repr__(self) -> str:
        return f"ClickDataset({str(self.data.path)!r}, {self.split}: {len(self):,} rows)"

    def __len__(self) -> int:
        return len(self.labels)

    def __iter__(self) -> Iterator[Rows]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> Rows:
        """A row for a number; stacked rows for a slice, an array of row numbers or a mask."""
        if isinstance(index, slice):
            index = np.arange(*index.indices(len(self)))
        index = np.asarray(index)
        if index.dtype == bool:
            if index.shape != (len(self),):
                raise IndexError(f"A mask of shape {index.shape} does not fit {len(self):,} rows.")
            index = np.flatnonzero(index)
        if index.ndim > 1:
            raise PipelineError(_BATCH_OF_BATCHES)
        if not index.size:
            index = index.astype(np.int64)
        gathered = (array.take(index, axis=0) for array in (self.dense, self.sparse, self.labels))
        return Rows(gathered, None if self.weights is None else self.weights.take(index))

    def __getitems__(self, indices: Any) -> GatheredRows:
        if len(indices) and np.ndim(indices[0]):
            raise PipelineError(_BATCH_OF_BATCHES)
        return GatheredRows(self[indices])

    def read_ahead(self, ranges: Sequence[tuple[int, int]]) -> None:
        """Have the system read these ranges of rows in order, before they are gathered at random."""
        for array in self.data.arrays[self.split].values() if hasattr(os, "posix_fadvise") else ():
            mapping: Any = array.base
            row_bytes = array[:1].nbytes
            # The file may have been renamed or removed, which the mapping outlives.
            with suppress(OSError), open(mapping.filename, "rb") as file:
                for start, stop in ranges:
                    for offset in range(start * row_bytes, stop * row_bytes, _READ_AHEAD_BYTES):
                        length = min(_READ_AHEAD_BYTES, stop * row_bytes - offset)
                        os.posix_fadvise(file.fileno(), mapping.offset + offset, length, os.POSIX_FADV_WILLNEED)


_BATCH_OF_BATCHES = (
    "The dataset was asked for a batch of batches, as happens when a BatchSampler is passed as sampler=. "
    "Pass it as batch_sampler=, or set batch_size=None."
)
