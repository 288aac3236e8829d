"""Metrics of scores that stay on a GPU. The host reads nothing until all rows are added."""

from typing import Any

import torch
from torch import Tensor

from dlrm_pipeline.metrics import metrics
from dlrm_pipeline.metrics.metrics import BINS, EPSILON, Ranking, bins_of, summarize


class _DeviceRanking(Ranking):
    """Its arrays are tensors."""

    def at_or_above(self) -> tuple[Tensor, Tensor]:
        clicked, unclicked = (part.flip(0).cumsum(0).flip(0) for part in (self.clicked, self.unclicked))
        return clicked, (clicked + unclicked).clamp(min=torch.finfo(torch.float64).tiny)


class DeviceAccumulator:
    """Gives the results of `MetricAccumulator`. It is told the count of rows, and so whether to bin them, at once."""

    def __init__(self, rows: int, device: torch.device) -> None:
        self.rows, self._sums = rows, torch.zeros(4, dtype=torch.float64, device=device)
        self._held = [torch.zeros(3, 0, device=device)]
        self._bins = self._sums.new_zeros(2 * BINS) if rows > metrics.EXACT_ROWS else None

    def add(self, predictions: Tensor) -> None:
        """float32 [3, rows]: probabilities, labels and weights."""
        probabilities, labels, weights = predictions.double()
        clipped = probabilities.clamp(EPSILON, 1 - EPSILON)
        losses = -torch.where(labels > 0, clipped, 1 - clipped).log()
        self._sums += (torch.stack([torch.ones_like(labels), labels, probabilities, losses]) * weights).sum(1)
        if self._bins is None:
            self._held.append(predictions)
        else:
            self._bins.index_add_(0, bins_of(predictions[0].view(torch.int32)) + BINS * (labels == 0), weights)

    def result(self) -> dict[str, Any]:
        return summarize(self.rows, self._sums.tolist(), self._ranking())

    def _ranking(self) -> Ranking:
        if self._bins is not None:
            return _DeviceRanking(*self._bins.view(2, BINS))
        probabilities, labels, weights = torch.cat(self._held, 1)
        distinct, levels = probabilities.unique(return_inverse=True)
        totals = self._sums.new_zeros(2 * len(distinct))
        totals.index_add_(0, levels + len(distinct) * (labels == 0), weights.double())
        return _DeviceRanking(*totals.view(2, len(distinct)))
