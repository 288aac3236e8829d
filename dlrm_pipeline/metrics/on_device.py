"""Metrics of scores that stay on a GPU. The host reads nothing until all rows are added."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dlrm_pipeline.metrics import metrics
from dlrm_pipeline.metrics.metrics import (
    BINS,
    EPSILON,
    MetricAccumulator,
    Predictions,
    Ranking,
    bins_of,
    summarize,
    summarize_amount,
)
from dlrm_pipeline.metrics.outcomes import OutcomeAccumulator, nest, table_rows, tasks_of
from dlrm_pipeline.schema import Outcome


class _DeviceRanking(Ranking):
    """Its arrays are tensors."""

    def at_or_above(self) -> tuple[Tensor, Tensor]:
        clicked, unclicked = (part.flip(0).cumsum(0).flip(0) for part in (self.clicked, self.unclicked))
        return clicked, (clicked + unclicked).clamp(min=torch.finfo(torch.float64).tiny)


class DeviceAccumulator:
    """Gives the results of `MetricAccumulator`. It is told the most rows, and so whether to bin them, at once."""

    def __init__(self, rows: int, device: torch.device, is_amount: bool = False) -> None:
        self.is_amount, self._rows = is_amount, torch.zeros((), dtype=torch.int64, device=device)
        self._sums = torch.zeros(6 if is_amount else 4, dtype=torch.float64, device=device)
        self._held = [torch.zeros(3, 0, device=device)]
        self._bins = self._sums.new_zeros(2 * BINS) if rows > metrics.EXACT_ROWS and not is_amount else None

    def add(self, predictions: Tensor) -> None:
        """float32 [3, rows]: predictions, observed values and weights. A row whose value is NaN is left out."""
        present = ~predictions[1].isnan()
        predictions = torch.where(present, predictions, 0)  # Selecting the rows would wait for the device.
        predicted, observed, weights = predictions.double()
        self._rows += present.sum()
        self._sums += (torch.stack(self._summands(predicted, observed)) * weights).sum(1)
        if self._bins is not None:
            self._bins.index_add_(0, bins_of(predictions[0].view(torch.int32)) + BINS * (observed == 0), weights)
        elif not self.is_amount:
            self._held.append(predictions)

    def _summands(self, predicted: Tensor, observed: Tensor) -> list[Tensor]:
        shared = [torch.ones_like(observed), observed, predicted]
        if self.is_amount:
            return [*shared, (predicted - observed) ** 2, (predicted - observed).abs(), observed**2]
        clipped = predicted.clamp(EPSILON, 1 - EPSILON)
        return [*shared, -torch.where(observed > 0, clipped, 1 - clipped).log()]

    def result(self) -> dict[str, Any]:
        if self.is_amount:
            return summarize_amount(int(self._rows), self._sums.tolist())
        return summarize(int(self._rows), self._sums.tolist(), self._ranking())

    def to_host(self) -> MetricAccumulator:
        host = MetricAccumulator(self.is_amount)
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


class DeviceOutcomeAccumulator:
    """Gives the results of `OutcomeAccumulator`."""

    def __init__(self, outcomes: Sequence[Outcome], rows: int, device: torch.device) -> None:
        self.outcomes = tuple(outcomes)
        self._parts = {task: DeviceAccumulator(rows, device, task.is_amount) for task in tasks_of(outcomes)}

    def add(self, predictions: Tensor, batch: dict[str, Tensor]) -> Tensor:
        """`predictions` is [rows, K]. Returns the rows' table, as `Scores` holds it."""
        table = torch.stack(table_rows(predictions, batch, torch))
        for task, part in self._parts.items():
            part.add(torch.stack(task.select(table, torch)))
        return table

    def result(self) -> dict[str, Any]:
        return nest({task: part.result() for task, part in self._parts.items()})

    def to_host(self) -> OutcomeAccumulator:
        """A copy that can be sent to other ranks, and merged there."""
        host = OutcomeAccumulator(self.outcomes)
        host.parts = {task: part.to_host() for task, part in self._parts.items()}
        return host
