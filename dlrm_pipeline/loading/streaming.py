"""Raw files as encoded batches, with no dataset folder."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from dlrm_pipeline.base.arrays import Arrays, concatenate_rows, count_rows, take_rows
from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.encoding.rows import RowEncoder
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.loading.collate import Batch, collate
from dlrm_pipeline.loading.dataset import GatheredRows
from dlrm_pipeline.loading.loader import DEFAULT_BATCH_SIZE
from dlrm_pipeline.options.data import ReadOptions


class StreamingDataset(torch.utils.data.IterableDataset[Batch]):
    """Yields each row of `files` once per pass, in `Batch`es. Use it with `make_loader`, or `batch_size=None`.

    Rows are mixed in a buffer of `shuffle_buffer` rows, anew on each pass; 0 keeps their order. Each worker
    reads its own parts of the files, and may end with a short batch. Other keywords describe the files, as
    for `preprocess`: `delimiter`, `header`, `quoting`, `decimal` and `chunk_size`.
    """

    def __init__(
        self,
        files: Any,
        encoder: Encoder,
        batch_size: int = DEFAULT_BATCH_SIZE,
        shuffle_buffer: int = 1 << 18,
        seed: int = 0,
        **keywords: Any,
    ) -> None:
        if batch_size < 1 or shuffle_buffer < 0:
            raise PipelineError("batch_size must be at least 1, and shuffle_buffer at least 0.")
        self.encoder, self.batch_size, self.shuffle_buffer, self.seed = encoder, batch_size, shuffle_buffer, seed
        self.row_encoder = RowEncoder(encoder, labelled=True)
        # Pieces only describe the files. A file opened here would share its position with every forked worker.
        self.pieces = self.row_encoder.open(files, ReadOptions.parse(keywords))
        self.passes = 0

    def __iter__(self) -> Iterator[Batch]:
        worker = torch.utils.data.get_worker_info()
        pieces = self.pieces if worker is None else self.pieces[worker.id :: worker.num_workers]
        # A persistent worker counts its own passes. A new one starts at zero, but with a new seed.
        random = np.random.default_rng([self.seed, self.passes, 0 if worker is None else worker.seed])
        self.passes += 1
        if self.shuffle_buffer:
            pieces = [pieces[index] for index in random.permutation(len(pieces))]
        blocks: Iterable[Arrays] = (block.arrays for block in self.row_encoder.encode(pieces))
        for arrays in self._batched(self._shuffled(blocks, random) if self.shuffle_buffer else blocks):
            yield collate(GatheredRows(arrays))

    def _shuffled(self, blocks: Iterable[Arrays], random: np.random.Generator) -> Iterator[Arrays]:
        buffer: Arrays = {}
        for block in blocks:
            joined = concatenate_rows([buffer, block]) if buffer else block
            order = random.permutation(count_rows(joined))
            buffer = take_rows(joined, order[: self.shuffle_buffer])
            yield take_rows(joined, order[self.shuffle_buffer :])
        if buffer:
            yield buffer

    def _batched(self, blocks: Iterable[Arrays]) -> Iterator[Arrays]:
        rest: Arrays = {}
        for block in blocks:
            joined = concatenate_rows([rest, block]) if rest else block
            whole = count_rows(joined) // self.batch_size * self.batch_size
            for start in range(0, whole, self.batch_size):
                # A copy: a view would make a worker send the whole block with each batch.
                yield {name: array[start : start + self.batch_size].copy() for name, array in joined.items()}
            rest = take_rows(joined, slice(whole, None))
        if rest and count_rows(rest):
            yield rest
