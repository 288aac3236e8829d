"""Raw files as encoded batches, with no dataset folder."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from dlrm_pipeline.base.arrays import Arrays, concatenate_rows, count_rows, take_rows
from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.encoding.row_encoder import RowEncoder
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.loading.collate import Batch, collate
from dlrm_pipeline.loading.dataset import GatheredRows
from dlrm_pipeline.loading.loader import DEFAULT_BATCH_SIZE
from dlrm_pipeline.options.preprocessing import ReadOptions


class _OwnPiece(NamedTuple):
    """A piece of a file, of whose rows this rank takes `first_row::sharers`."""

    piece: Any
    first_row: int = 0
    sharers: int = 1


def _rank_and_count(rank: int | None, ranks: int | None) -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        own, count = torch.distributed.get_rank(), torch.distributed.get_world_size()
    else:
        own, count = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    ranks = count if ranks is None else ranks
    rank = rank if rank is not None else own if ranks > 1 else 0
    if not 0 <= rank < ranks:
        raise PipelineError(f"rank must be at least 0 and below ranks, but they are {rank} and {ranks}.")
    return rank, ranks


class StreamingDataset(torch.utils.data.IterableDataset[Batch]):
    """Yields each row of raw files once per pass, in `Batch`es. Use it with `make_loader`, or `batch_size=None`.

    Args:
        files: Labelled raw files. Each rank and worker reads its own parts, and may end with a short batch.
        encoder: A dataset's or a run's `.encoder`.
        shuffle_buffer: The rows that are mixed together, anew on each pass. With 0 they keep their order.
        rank: This process's number. By default it is that of torch.distributed or torchrun.
        ranks: The count of processes, likewise. Pass 1 if each has files of its own.
        collate_fn: With `collate_outcomes`, a batch's `label` holds every outcome.

    Other keywords describe the files, as for `preprocess`: `delimiter`, `header`, `quoting`, `decimal`, `chunk_size`.

    Example:
        >>> batch = next(iter(dp.StreamingDataset("today.csv", data.encoder, batch_size=64)))
    """

    def __init__(
        self,
        files: Any,
        encoder: Encoder,
        batch_size: int = DEFAULT_BATCH_SIZE,
        shuffle_buffer: int = 1 << 18,
        seed: int = 0,
        *,
        rank: int | None = None,
        ranks: int | None = None,
        collate_fn: Callable[[Any], Batch] = collate,
        **keywords: Any,
    ) -> None:
        self.rank, self.ranks = _rank_and_count(rank, ranks)
        if batch_size < 1 or shuffle_buffer < 0:
            raise PipelineError("batch_size must be at least 1, and shuffle_buffer at least 0.")
        self.encoder, self.batch_size, self.shuffle_buffer, self.seed = encoder, batch_size, shuffle_buffer, seed
        self.row_encoder = RowEncoder(encoder, labelled=True)
        # Pieces only describe the files. A file opened here would share its position with every forked worker.
        self.pieces = self.row_encoder.open(files, ReadOptions.parse(keywords))
        self.collate_fn, self.passes = collate_fn, 0

    def __iter__(self) -> Iterator[Batch]:
        worker = torch.utils.data.get_worker_info()
        pieces = self._own_pieces() if worker is None else self._own_pieces()[worker.id :: worker.num_workers]
        # A persistent worker counts its own passes. A new one starts at zero, but with a new seed.
        turn = self.passes * self.ranks + self.rank
        random = np.random.default_rng([self.seed, turn, 0 if worker is None else worker.seed])
        self.passes += 1
        if self.shuffle_buffer:
            pieces = [pieces[index] for index in random.permutation(len(pieces))]
        blocks = self._encoded(pieces)
        for arrays in self._batched(self._shuffled(blocks, random) if self.shuffle_buffer else blocks):
            yield self.collate_fn(GatheredRows(arrays))

    def _own_pieces(self) -> list[_OwnPiece]:
        """Pieces go to the ranks in turn. Those of a last, incomplete round are shared, so that no rank goes empty."""
        whole = len(self.pieces) // self.ranks * self.ranks
        own = [_OwnPiece(piece) for piece in self.pieces[self.rank : whole : self.ranks]]
        if rest := self.pieces[whole:]:
            first_row, number = divmod(self.rank, len(rest))
            own.append(_OwnPiece(rest[number], first_row, sharers=len(range(number, self.ranks, len(rest)))))
        return own

    def _encoded(self, pieces: list[_OwnPiece]) -> Iterator[Arrays]:
        for (first_row, sharers), alike in itertools.groupby(pieces, lambda own: (own.first_row, own.sharers)):
            for block in self.row_encoder.encode([own.piece for own in alike]):
                yield take_rows(block.arrays, slice(first_row, None, sharers))
                first_row = (first_row - count_rows(block.arrays)) % sharers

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
