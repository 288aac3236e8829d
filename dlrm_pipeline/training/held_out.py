"""Scoring the validation and test rows during a run. On CUDA, rows, scores and metrics all stay on the device."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from dlrm_pipeline.base.arrays import Arrays
from dlrm_pipeline.loading.collate import Tensors, cast_batch, split_batches
from dlrm_pipeline.loading.feed import FEED_IDS
from dlrm_pipeline.loading.upload import rows_within, upload_blocks, upload_whole
from dlrm_pipeline.metrics.held_out import score_outcomes
from dlrm_pipeline.metrics.on_device import DeviceOutcomeAccumulator
from dlrm_pipeline.metrics.outcomes import Scores
from dlrm_pipeline.model import inference
from dlrm_pipeline.model.embeddings import Lookup
from dlrm_pipeline.model.network import ClickModel
from dlrm_pipeline.model.placement import free_device_memory
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.storage.run import scores_stride
from dlrm_pipeline.training.distributed.world import World

Scored = tuple[dict[str, Any], Scores]
"""The metrics of all rows of a split, and an even sample of their scores."""
_BLOCK_BYTES = 32 << 20
_DEVICE_SHARE_FOR_VALIDATION = 0.25


class Scorer(Protocol):
    """Both methods give predictions [rows, K]."""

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
        self.data, self.world = data, world

    def score(self, scorer: Scorer, split: str, before_block: Callable[[], None] | None = None) -> Scored:
        """`before_block` may raise, to abandon the scoring."""

        def score_block(arrays: Arrays) -> np.ndarray:
            if before_block:
                before_block()
            return scorer.score_arrays(arrays)

        return score_outcomes(score_block, self.data, split)


class HeldOutRowsOnDevice(HeldOutRows):
    """The validation rows are uploaded once, if they fit. Other rows are streamed."""

    _validation_rows: Tensors | None = None

    def score(self, scorer: Scorer, split: str, before_block: Callable[[], None] | None = None) -> Scored:
        rows, outcomes = self.data.rows[split], self.data.schema.outcomes
        accumulator, stride, done = DeviceOutcomeAccumulator(outcomes, rows, self.world.device), scores_stride(rows), 0
        sample = []
        with closing(self._blocks(split)) as blocks:
            for stored in blocks:
                if before_block:
                    before_block()
                block = cast_batch(stored, FEED_IDS)
                table = accumulator.add(scorer.score_tensors(block), block)
                sample.append(table[:, -done % stride :: stride].clone())
                done += table.shape[1]
        scores = Scores.join(outcomes, [Scores(outcomes, part.cpu().numpy()) for part in sample])
        # GPUs may add up in different orders, and all ranks must take the same decisions.
        return self.world.all_gather_object(accumulator.result())[0], scores

    def _blocks(self, split: str) -> Generator[Tensors, None, None]:
        """They are the same whether or not the rows fit, which may differ between ranks."""
        stored, device = self.data.splits[split], self.world.device
        size = rows_within(stored, _BLOCK_BYTES)
        if split == "val" and self._validation_rows is None:
            room = _DEVICE_SHARE_FOR_VALIDATION * (free_device_memory(device) or 0)
            self._validation_rows = upload_whole(stored, device) if 0 < stored.nbytes < room else {}
        if split == "val" and self._validation_rows:
            yield from split_batches(self._validation_rows, size)
        else:
            yield from upload_blocks(stored, size, device)


def held_out_rows(data: Data, world: World) -> HeldOutRows:
    """MPS has no float64 for the metrics, and shares its memory with the host."""
    return (HeldOutRowsOnDevice if world.device.type == "cuda" else HeldOutRows)(data, world)
