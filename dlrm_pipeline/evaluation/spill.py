"""Scored rows in a temporary file, so that `--by` and `--group` can go over them again in bounded memory."""

import os
import pickle
import tempfile
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from dlrm_pipeline.base.arrays import Arrays, concatenate_rows, count_rows, take_rows
from dlrm_pipeline.errors import NotEnoughRoom
from dlrm_pipeline.metrics.scores import Scores

BUFFER_ROWS = 1 << 19
_BYTES_IN_MEMORY = 16 << 20


class ScoredBlock(NamedTuple):
    scores: Scores
    texts: dict[str, Any]
    """An Arrow array of text for each of the columns that --by, --by-each and --group name."""
    numbers: Arrays
    """Of those, the ones that may be cut into ranges. NaN is no value, and infinity is text that is no number."""


class Spill:
    """Objects in numbered partitions. The file has no name, so nothing else can write to it and no kill leaves it."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        self._offsets: dict[int, array[int]] = defaultdict(lambda: array("q"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def write(self, item: Any, partition: int = 0) -> None:
        try:
            self._offsets[partition].append(self._file.seek(0, os.SEEK_END))
            pickle.dump(item, self._file, pickle.HIGHEST_PROTOCOL)
            self._file.flush()
        except OSError as error:
            raise NotEnoughRoom(
                f"Cannot write the scored rows to {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to a folder "
                "with more room."
            ) from error

    def read(self, partition: int = 0) -> Iterator[Any]:
        for offset in self._offsets[partition]:
            self._file.seek(offset)
            yield pickle.load(self._file)

    def partition_rows(self, blocks: Iterable[Arrays]) -> None:
        """Write each row to the partition that its entry `partition` names."""
        for rows in _in_large_blocks(blocks):
            partitions = rows.pop("partition")
            order, sizes = np.argsort(partitions, kind="stable"), np.bincount(partitions)
            for partition, chosen in enumerate(np.split(order, np.cumsum(sizes)[:-1])):
                if len(chosen):
                    self.write(take_rows(rows, chosen), partition)


def _in_large_blocks(blocks: Iterable[Arrays]) -> Iterator[Arrays]:
    held, rows = [], 0
    for block in blocks:
        held.append(block)
        if (rows := rows + count_rows(block)) >= BUFFER_ROWS:
            yield concatenate_rows(held)
            held, rows = [], 0
    if held:
        yield concatenate_rows(held)
