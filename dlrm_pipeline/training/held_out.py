"""Scoring the validation and test rows during a run. Each rank reads and scores a stretch of its own.

On CUDA, rows, scores and metrics all stay on the device until the last row is scored.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from dlrm_pipeline.base.arrays import Arrays, count_rows, take_rows
from dlrm_pipeline.loading.collate import Tensors, cast_batch, split_batches
from dlrm_pipeline.loading.feed import FEED_IDS
from dlrm_pipeline.loading.shares import LocalSplit
from dlrm_pipeline.loading.upload import rows_within, upload_blocks, upload_whole
from dlrm_pipeline.metrics.on_device import DeviceOutcomeAccumulator
from dlrm_pipeline.metrics.outcomes import OutcomeAccumulator, Scores
from dlrm_pipeline.model import inference
from dlrm_pipeline.model.network import ClickModel
from dlrm_pipeline.model.placement import free_device_memory
from dlrm_pipeline.model.tables import Lookup
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.storage.run import scores_stride
from dlrm_pipeline.training.distributed.world import World

Scored = tuple[dict[str, Any], Scores]
"""The metrics of all rows of a split, and an even sample of their scores."""
_BLOCK_ROWS, _BLOCK_BYTES = 1 << 16, 32 << 20
_DEVICE_SHARE_FOR_VALIDATION = 0.25


class Scorer(Protocol):
    """Both methods give predictions [rows, K]. All ranks must call them together, with equally many rows."""

    def score_arrays(self, arrays: Arrays) -> np.ndarray: ...

    def score_tensors(self, batch: Tensors) -> Tensor: ...


@dataclass(frozen=True)
class ModelScorer:
    """Scores with a model that is in evaluation mode."""

    model: ClickModel
    lookups: Sequence[Lookup]

    def score_arrays(self, arrays: Arrays) -> np.ndarray:
        return inference.predictions(self.model, arrays, self.lookups)

    def score_tensors(self, batch: Tensors) -> Tensor:
        return inference.predictions_on_device(self.model, batch, self.lookups)


class HeldOutRows:
    def __init__(self, data: Data, world: World) -> None:
        self.data, self.world, self.outcomes = data, world, data.schema.outcomes

    def score(self, scorer: Scorer, split: str, before_block: Callable[[], None] | None = None) -> Scored:
        """`before_block` may raise, to abandon the scoring."""
        own, accumulator, sample = self._own_rows(split), OutcomeAccumulator(self.outcomes), []
        for block, counted, sampled in self._walk(own, own.blocks(_BLOCK_ROWS), before_block):
            scores = Scores.of(self.outcomes, scorer.score_arrays(block)[counted], take_rows(block, counted))
            accumulator.add(scores)
            sample.append(scores.table[:, sampled].copy())
        return self._merged(accumulator, sample)

    def _own_rows(self, split: str) -> LocalSplit:
        return LocalSplit(self.data.splits[split], self.world.rank, self.world.size)

    def _walk(
        self, own: LocalSplit, blocks: Iterator[Any], before_block: Callable[[], None] | None
    ) -> Iterator[tuple[Any, slice, slice]]:
        """Each block, the rows of it that no other rank counts, and which of those are in the even sample."""
        stride, done = scores_stride(own.whole.rows), 0
        for block in blocks:
            if before_block:
                before_block()
            skipped = max(own.repeated - done, 0)
            yield block, slice(skipped, None), slice(-(own.start + done + skipped) % stride, None, stride)
            done += count_rows(block)

    def _merged(self, accumulator: OutcomeAccumulator, sample: list[np.ndarray]) -> Scored:
        """Every rank adds the same parts in the same order, and so takes the same decisions."""
        (merged, *others), samples = zip(*self.world.all_gather_object((accumulator, sample)), strict=True)
        for other in others:
            merged.merge(other)
        return merged.result(), self._joined([table for tables in samples for table in tables])

    def _joined(self, tables: list[np.ndarray]) -> Scores:
        return Scores.join(self.outcomes, [Scores(self.outcomes, table) for table in tables])


class HeldOutRowsOnDevice(HeldOutRows):
    """The validation rows are uploaded once, if they fit. Other rows are streamed."""

    _validation_rows: Tensors | None = None

    def score(self, scorer: Scorer, split: str, before_block: Callable[[], None] | None = None) -> Scored:
        own, sample = self._own_rows(split), []
        accumulator = DeviceOutcomeAccumulator(self.outcomes, own.whole.rows, self.world.device)
        with closing(self._blocks(split, own)) as blocks:
            for stored, counted, sampled in self._walk(own, blocks, before_block):
                block = cast_batch(stored, FEED_IDS)
                rows = {name: tensor[counted] for name, tensor in block.items()}
                sample.append(accumulator.add(scorer.score_tensors(block)[counted], rows)[:, sampled].clone())
        tables = [table.cpu().numpy() for table in sample]
        if self.world.size == 1:
            return accumulator.result(), self._joined(tables)
        return self._merged(accumulator.to_host(), tables)

    def _blocks(self, split: str, own: LocalSplit) -> Generator[Tensors, None, None]:
        """They are the same whether or not the rows fit, which may differ between ranks."""
        size, device = rows_within(own, _BLOCK_BYTES), self.world.device
        if split == "val" and self._validation_rows is None:
            room = _DEVICE_SHARE_FOR_VALIDATION * (free_device_memory(device) or 0)
            self._validation_rows = upload_whole(own, device) if 0 < own.nbytes < room else {}
        if split == "val" and self._validation_rows:
            yield from split_batches(self._validation_rows, size)
        else:
            yield from upload_blocks(own, size, device)


def held_out_rows(data: Data, world: World) -> HeldOutRows:
    """MPS has no float64 for the metrics, and shares its memory with the host."""
    return (HeldOutRowsOnDevice if world.device.type == "cuda" else HeldOutRows)(data, world)
