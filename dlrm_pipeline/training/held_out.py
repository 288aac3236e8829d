"""Scoring the validation and test rows during a run. On CUDA, rows, scores and metrics all stay on the device."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from dlrm_pipeline.base.arrays import Arrays
from dlrm_pipeline.loading.collate import Tensors, cast_batch, split_batches
from dlrm_pipeline.loading.feed import FEED_IDS
from dlrm_pipeline.loading.upload import rows_within, upload_blocks, upload_whole
from dlrm_pipeline.metrics.held_out import score_split
from dlrm_pipeline.metrics.metrics import Predictions
from dlrm_pipeline.metrics.on_device import DeviceAccumulator
from dlrm_pipeline.model import inference
from dlrm_pipeline.model.embeddings import Lookup
from dlrm_pipeline.model.network import ClickModel
from dlrm_pipeline.model.placement import free_device_memory
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.storage.run import scores_stride
from dlrm_pipeline.training.distributed.world import World

Scored = tuple[dict[str, Any], Predictions]
"""The metrics of all rows of a split, and an even sample of the predictions."""
_BLOCK_BYTES = 32 << 20
_DEVICE_SHARE_FOR_VALIDATION = 0.25


class Scorer(Protocol):
    def score_arrays(self, arrays: Arrays) -> np.ndarray: ...

    def score_tensors(self, batch: Tensors) -> Tensor: ...


@dataclass(frozen=True)
class ModelScorer:
    """Scores with a model that is in evaluation mode."""

    model: ClickModel
    lookups: Sequence[Lookup]

    def score_arrays(self, arrays: Arrays) -> np.ndarray:
        return inference.probabilities(self.model, arrays, self.lookups)

    def score_tensors(self, batch: Tensors) -> Tensor:
        return inference.probabilities_on_device(self.model, batch, self.lookups)


class HeldOutRows:
    def __init__(self, data: Data, world: World) -> None:
        self.data, self.world = data, world

    def score(self, scorer: Scorer, split: str, before_block: Callable[[], None] | None = None) -> Scored:
        """`before_block` may raise, to abandon the scoring."""

        def score_block(arrays: Arrays) -> np.ndarray:
            if before_block:
                before_block()
            return scorer.score_arrays(arrays)

        return score_split(score_block, self.data, split)


class HeldOutRowsOnDevice(HeldOutRows):
    """The validation rows are uploaded once, if they fit. Other rows are streamed."""

    _validation_rows: Tensors | None = None

    def score(self, scorer: Scorer, split: str, before_block: Callable[[], None] | None = None) -> Scored:
        rows, device = self.data.rows[split], self.world.device
        accumulator, stride, done = DeviceAccumulator(rows, device), scores_stride(rows), 0
        sample = [torch.zeros(3, 0, device=device)]
        with closing(self._blocks(split)) as blocks:
            for stored in blocks:
                if before_block:
                    before_block()
                block = cast_batch(stored, FEED_IDS)
                weights = block["weights"] if "weights" in block else torch.ones_like(block["labels"])
                predictions = torch.stack([scorer.score_tensors(block), block["labels"], weights])
                accumulator.add(predictions)
                sample.append(predictions[:, -done % stride :: stride].clone())
                done += len(weights)
        # GPUs may add up in different orders, and all ranks must take the same decisions.
        return self.world.all_gather_object(accumulator.result())[0], Predictions(*torch.cat(sample, 1).cpu().numpy())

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
