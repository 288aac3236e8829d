"""Raw files as encoded batches, with no dataset folder."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.loading.collate import Batch, collate
from dlrm_pipeline.loading.dataset import Rows
from dlrm_pipeline.loading.loader import DEFAULT_BATCH_SIZE
from dlrm_pipeline.options.data import ReadOptions
from dlrm_pipeline.reading.inputs import open_inputs
from dlrm_pipeline.reading.reader import Reader, report_notes

Arrays = list[np.ndarray]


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
        options, names = ReadOptions.parse(keywords), [column.name for column in encoder.schema.columns]
        readers = [
            Reader(source, encoder.schema, had_decimal_comma=encoder.decimal_comma)
            for group in open_inputs(files, options, names)
            for source in group
        ]
        for reader in readers:
            reader.report_layout()
        # Only descriptions are kept. A file opened here would share its position with every forked worker.
        self.pieces = [(reader, piece) for reader in readers for piece in reader.source.pieces(options.chunk_size)]
        self.encoder, self.batch_size, self.shuffle_buffer, self.seed = (encoder, batch_size, shuffle_buffer, seed)
        self.passes = 0

    def __iter__(self) -> Iterator[Batch]:
        worker = torch.utils.data.get_worker_info()
        pieces = self.pieces if worker is None else self.pieces[worker.id :: worker.num_workers]
        # A lasting worker counts its own passes. A fresh one starts at zero, but with a fresh seed.
        random = np.random.default_rng([self.seed, self.passes, 0 if worker is None else worker.seed])
        self.passes += 1
        if self.shuffle_buffer:
            blocks = self._mixed(self._encoded([pieces[index] for index in random.permutation(len(pieces))]), random)
        else:
            blocks = self._encoded(pieces)
        for arrays in self._batched(blocks):
            yield collate(Rows(arrays[:3], *arrays[3:]))

    def _encoded(self, pieces: list[Any]) -> Iterator[Arrays]:
        notes = Counter[str]()
        for reader, piece in pieces:
            for block in reader.read(piece):
                notes.update(block.notes)
                parts = (block.dense, self.encoder.ids(block.keys), block.labels, block.weights)
                yield [part for part in parts if part is not None]
        report_notes(notes)

    def _mixed(self, blocks: Iterable[Arrays], random: np.random.Generator) -> Iterator[Arrays]:
        held: Arrays = []
        for block in blocks:
            joined = _joined(held, block)
            order = random.permutation(len(joined[0]))
            held = [array[order[: self.shuffle_buffer]] for array in joined]
            yield [array[order[self.shuffle_buffer :]] for array in joined]
        if held:
            yield held

    def _batched(self, blocks: Iterable[Arrays]) -> Iterator[Arrays]:
        rest: Arrays = []
        for block in blocks:
            joined = _joined(rest, block)
            whole = len(joined[0]) // self.batch_size * self.batch_size
            for start in range(0, whole, self.batch_size):
                yield [array[start : start + self.batch_size].copy() for array in joined]
            rest = [array[whole:] for array in joined]
        if rest and len(rest[0]):
            yield rest


def _joined(first: Arrays, second: Arrays) -> Arrays:
    return [np.concatenate(pair) for pair in zip(first, second, strict=True)] if first else second
