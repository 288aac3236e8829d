"""Metrics of scores that stay on a GPU. The host reads nothing until all rows are added."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import Any

import torch
from torch import Tensor

from dlrm_pipeline.backends.cuda.feeds import upload_blocks, upload_whole
from dlrm_pipeline.columns.schema import Outcome
from dlrm_pipeline.loading.collate import Tensors, cast_batch, split_batches
from dlrm_pipeline.loading.feed import FEED_IDS
from dlrm_pipeline.metrics.collector import ScoreCollector, Scored
from dlrm_pipeline.metrics.definitions import (
    BINS,
    EPSILON,
    EXACT_ROWS,
    MetricAccumulator,
    Predictions,
    Ranking,
    bins_of,
    summarize,
    summarize_regression,
)
from dlrm_pipeline.metrics.scores import table_rows, tasks_of
from dlrm_pipeline.model.placement import free_device_memory
from dlrm_pipeline.storage.split import rows_within
from dlrm_pipeline.training.validation import HeldOutRows, LocalSplit, ModelScorer

_BLOCK_BYTES = 32 << 20
_DEVICE_SHARE_FOR_VALIDATION = 0.25


class _DeviceRanking(Ranking):
    """A ranking whose arrays are tensors."""

    def at_or_above(self) -> tuple[Tensor, Tensor]:
        clicked, unclicked = (part.flip(0).cumsum(0).flip(0) for part in (self.clicked, self.unclicked))
        return clicked, (clicked + unclicked).clamp(min=torch.finfo(torch.float64).tiny)


class DeviceAccumulator:
    """Gives the results of `MetricAccumulator`. It is told the most rows, and so whether to bin them, at once."""

    def __init__(self, rows: int, device: torch.device, is_regression: bool = False) -> None:
        self.is_regression, self._rows = is_regression, torch.zeros((), dtype=torch.int64, device=device)
        self._sums = torch.zeros(6 if is_regression else 4, dtype=torch.float64, device=device)
        self._held = [torch.zeros(3, 0, device=device)]
        self._bins = self._sums.new_zeros(2 * BINS) if rows > EXACT_ROWS and not is_regression else None

    def add(self, predictions: Tensor) -> None:
        """float32 [3, rows]: predictions, observed values and weights. A row whose value is NaN is left out."""
        present = ~predictions[1].isnan()
        predictions = torch.where(present, predictions, 0)  # Selecting the rows would wait for the device.
        predicted, observed, weights = predictions.double()
        self._rows += present.sum()
        self._sums += (torch.stack(self._summands(predicted, observed)) * weights).sum(1)
        if self._bins is not None:
            self._bins.index_add_(0, bins_of(predictions[0].view(torch.int32)) + BINS * (observed == 0), weights)
        elif not self.is_regression:
            self._held.append(predictions)

    def _summands(self, predicted: Tensor, observed: Tensor) -> list[Tensor]:
        shared = [torch.ones_like(observed), observed, predicted]
        if self.is_regression:
            return [*shared, (predicted - observed) ** 2, (predicted - observed).abs(), observed**2]
        clipped = predicted.clamp(EPSILON, 1 - EPSILON)
        return [*shared, -torch.where(observed > 0, clipped, 1 - clipped).log()]

    def result(self) -> dict[str, Any]:
        if self.is_regression:
            return summarize_regression(int(self._rows), self._sums.tolist())
        return summarize(int(self._rows), self._sums.tolist(), self._ranking())

    def to_host(self) -> MetricAccumulator:
        host = MetricAccumulator(self.is_regression)
        host.rows, host.sums = int(self._rows), self._sums.cpu().numpy().copy()
        host.held = [Predictions(*torch.cat(self._held, 1).cpu().numpy())]
        host.bins = None if self._bins is None else self._bins.view(2, BINS).cpu().numpy().copy()
        return host

    def _ranking(self) -> Ranking:
        if self._bins is not None:
            return _DeviceRanking(*self._bins.view(2, BINS))
        probabilities, labels, weights = torch.cat(self._held, 1)
        distinct, levels = probabilities.unique(return_inverse=True)
        totals = self._sums.new_zeros(2 * len(distinct))
        totals.index_add_(0, levels + len(distinct) * (labels == 0), weights.double())
        return _DeviceRanking(*totals.view(2, len(distinct)))


class DeviceCollector(ScoreCollector):
    """Collects the scores of a stored split on the device. Only their sample goes to the host."""

    def __init__(self, outcomes: Sequence[Outcome], split_rows: int, first_row: int, device: torch.device) -> None:
        super().__init__(outcomes, split_rows, first_row)
        self._parts = {task: DeviceAccumulator(split_rows, device, task.is_regression) for task in tasks_of(outcomes)}
        self._sampled: list[Tensor] = []

    def add_tensors(self, predictions: Tensor, batch: Tensors) -> None:
        """`predictions` is [rows, K]."""
        table = torch.stack(table_rows(predictions, batch, torch))
        for task, part in self._parts.items():
            part.add(torch.stack(task.select(table, torch)))
        self._sampled.append(table[:, self._next_sampled(len(predictions))].clone())

    def result(self) -> Scored:
        self._tables = [table.cpu().numpy() for table in self._sampled]
        return self._scored({task: part.result() for task, part in self._parts.items()})

    def to_host(self) -> ScoreCollector:
        """A copy that can be sent to other ranks, and merged there."""
        host = ScoreCollector(self.outcomes)
        host.accumulator.parts = {task: part.to_host() for task, part in self._parts.items()}
        host.rows, host._tables = self.rows, [table.cpu().numpy() for table in self._sampled]
        return host


class HeldOutRowsOnDevice(HeldOutRows):
    """The validation rows are uploaded once, if they fit. Other rows are streamed."""

    _validation_rows: Tensors | None = None

    def score(self, scorer: ModelScorer, split: str, before_block: Callable[[], None] | None = None) -> Scored:
        own = LocalSplit(self.data.splits[split], self.world.rank, self.world.size)
        collector = DeviceCollector(self.outcomes, own.whole.rows, own.start + own.repeated, self.world.device)
        with closing(self._blocks(split, own)) as blocks:
            for stored, counted in self._walk(own, blocks, before_block):
                block = cast_batch(stored, FEED_IDS)
                rows = {name: tensor[counted] for name, tensor in block.items()}
                collector.add_tensors(scorer.score_tensors(block)[counted], rows)
        return collector.result() if self.world.size == 1 else self._merged(collector.to_host())

    def _blocks(self, split: str, own: LocalSplit) -> Generator[Tensors, None, None]:
        """This rank's rows in blocks, which are the same whether or not the rows fit on the device."""
        size, device = rows_within(own, _BLOCK_BYTES), self.world.device
        if split == "val" and self._validation_rows is None:
            room = _DEVICE_SHARE_FOR_VALIDATION * (free_device_memory(device) or 0)
            self._validation_rows = upload_whole(own, device) if 0 < own.nbytes < room else {}
        if split == "val" and self._validation_rows:
            yield from split_batches(self._validation_rows, size)
        else:
            yield from upload_blocks(own, size, device)
