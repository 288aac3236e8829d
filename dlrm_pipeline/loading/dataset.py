"""One split of a dataset folder as a torch dataset."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from dlrm_pipeline.base.arrays import Arrays, count_rows, take_rows
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.storage.dataset import Data

ROW_PARTS = ("dense", "sparse", "labels")
# Linux reads ahead only so much for each request.
_READ_AHEAD_BYTES = 128 << 10


class Sample(tuple[Any, Any, Any]):
    """One row, or stacked rows. It always unpacks to `(dense, sparse, label)`; `arrays` has every array by name."""

    arrays: Arrays

    def __new__(cls, arrays: Arrays) -> "Sample":
        sample = super().__new__(cls, (arrays[name] for name in ROW_PARTS))
        sample.arrays = arrays
        return sample

    def __reduce__(self) -> tuple[Any, ...]:
        return Sample, (self.arrays,)

    @property
    def weight(self) -> np.ndarray | None:
        return self.arrays.get("weights")


class GatheredRows(Sequence[Sample]):
    """A batch as a DataLoader hands it to `collate_fn`.

    Our collate functions take `arrays` as they are. To any other, it is the list of rows that it expects.
    """

    def __init__(self, arrays: Arrays) -> None:
        self.arrays = arrays

    def __len__(self) -> int:
        return count_rows(self.arrays)

    def __getitem__(self, index: Any) -> Any:
        return (GatheredRows if isinstance(index, slice) else Sample)(take_rows(self.arrays, index))


class ClickDataset(torch.utils.data.Dataset[Sample]):
    def __init__(self, data: Data, split: str) -> None:
        self.data, self.split, self.stored = data, split, data.splits[split]
        # The mapped files, for users. Reading them directly checks nothing.
        self.dense, self.sparse, self.labels = (self.stored.arrays[name] for name in ROW_PARTS)
        self.weights = self.stored.arrays.get("weights")

    @property
    def shuffles(self) -> bool:
        """Whether training takes these rows in a new order each epoch."""
        return self.split == "train" and self.data.options.randomize == "total"

    def __reduce__(self) -> tuple[Any, ...]:
        return ClickDataset, (self.data, self.split)

    def __repr__(self) -> str:
        return f"ClickDataset({str(self.data.path)!r}, {self.split}: {len(self):,} rows)"

    def __len__(self) -> int:
        return self.stored.rows

    def __iter__(self) -> Iterator[Sample]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> Sample:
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
        return Sample(self.stored.take(index if index.size else index.astype(np.int64)))

    def __getitems__(self, indices: Any) -> GatheredRows:
        if len(indices) and np.ndim(indices[0]):
            raise PipelineError(_BATCH_OF_BATCHES)
        return GatheredRows(self[indices].arrays)

    def head(self, count: int = 5) -> Any:
        """The first stored rows as a DataFrame, with each id as the text of its value. Training rows are shuffled."""
        from dlrm_pipeline.encoding.decoding import decoded_frame  # pandas is slow to import.

        return decoded_frame(self.data.encoder, self[:count].arrays)

    def read_ahead(self, ranges: Sequence[tuple[int, int]]) -> None:
        """Have the system read these ranges of rows in order, before they are gathered at random."""
        for array in self.stored.arrays.values() if hasattr(os, "posix_fadvise") else ():
            mapping: Any = array.base
            if not hasattr(mapping, "filename"):  # These rows are in memory.
                continue
            row_bytes = array[:1].nbytes
            # The mapping stays valid when its file is renamed or removed, and then there is nothing to open.
            with suppress(OSError), open(mapping.filename, "rb") as file:
                for start, stop in ranges:
                    if _is_cached(file.fileno(), mapping.offset + (start + stop) // 2 * row_bytes):
                        continue
                    for offset in range(start * row_bytes, stop * row_bytes, _READ_AHEAD_BYTES):
                        length = min(_READ_AHEAD_BYTES, stop * row_bytes - offset)
                        os.posix_fadvise(file.fileno(), mapping.offset + offset, length, os.POSIX_FADV_WILLNEED)


def _is_cached(descriptor: int, offset: int) -> bool:
    """Whether a byte is known to be in memory. Asking costs far less than reading ahead what is already there."""
    with suppress(OSError, AttributeError, NotImplementedError):
        return os.preadv(descriptor, [bytearray(1)], offset, os.RWF_NOWAIT) == 1
    return False


_BATCH_OF_BATCHES = (
    "The dataset was asked for a batch of batches, as happens when a BatchSampler is passed as sampler=. "
    "Pass it as batch_sampler=, or set batch_size=None."
)
