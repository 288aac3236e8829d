"""Transforming raw numbers for the model. This is part of the model, so an export includes it."""

import numpy as np
import torch
from torch import Tensor, nn

from dlrm_pipeline.model.architecture import Architecture
from dlrm_pipeline.storage.stored_split import StoredSplit

_CLIP_DEVIATIONS = 5.0
_SAMPLE_ROWS = 100_000


class NumericInput(nn.Module):
    logged: Tensor
    mean: Tensor
    scale: Tensor
    edges: Tensor
    first_bucket: Tensor

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        columns, buckets = architecture.schema.having("dense"), architecture.recipe.numeric_buckets
        self.standard = architecture.recipe.numeric == "standard"
        logged = [column.form == "logged" for column in columns]
        self.any_logged = any(logged)
        self.register_buffer("logged", torch.tensor(logged, dtype=torch.bool), persistent=False)
        self.register_buffer("first_bucket", torch.arange(len(columns)) * (buckets + 1), persistent=False)
        self.register_buffer("mean", torch.zeros(len(columns)))
        self.register_buffer("scale", torch.ones(len(columns)))
        # NaN is at or above no edge, and any number is above the first: bucket 0 is for missing values.
        self.register_buffer("edges", torch.full((len(columns), buckets), torch.inf))
        self.edges[:, :1] = -torch.inf

    def fit(self, training_rows: StoredSplit) -> None:
        """Take scales and quantiles from a sample of the training rows."""
        if not self.standard and not self.edges.numel():
            return
        sample = _even_sample(training_rows)
        logs = self._log(torch.from_numpy(sample).to(self.mean.device)).cpu().numpy().astype(np.float64)
        levels = np.linspace(0, 1, self.edges.shape[1] + 1)[1:-1]
        for index, column in enumerate(sample.T):
            present = ~np.isnan(column)
            if not present.any():
                continue
            deviation = logs[present, index].std()
            self.mean[index], self.scale[index] = (
                logs[present, index].mean(),
                1 / deviation if deviation > 1e-30 else 1,
            )
            edges = _edges(column[present], levels)
            self.edges[index, 1 : 1 + len(edges)] = torch.from_numpy(edges)

    def _log(self, dense: Tensor) -> Tensor:
        # asinh grows as a logarithm does, and also keeps signs and very small numbers.
        logs = torch.asinh(dense) if self.standard else torch.log(dense.clamp(min=0) + 1)
        return torch.where(self.logged, dense, logs) if self.any_logged else logs

    def forward(self, dense: Tensor) -> Tensor:
        """[B, N] to [B, N], with 0 for missing values."""
        values = self._log(dense)
        if self.standard:
            values = ((values - self.mean) * self.scale).clamp(-_CLIP_DEVIATIONS, _CLIP_DEVIATIONS)
        return values.masked_fill(dense.isnan(), 0)

    def buckets(self, dense: Tensor) -> Tensor:
        """[B, N] to rows of the buckets' table. Raw values are compared, so every runtime agrees exactly."""
        return (dense.unsqueeze(2) >= self.edges).sum(2, dtype=torch.int32) + self.first_bucket


def _even_sample(split: StoredSplit) -> np.ndarray:
    """Runs of 1,000 rows from all over the split, so that rows in time order are covered with few reads."""
    if split.rows <= _SAMPLE_ROWS:
        return split.sample(_SAMPLE_ROWS)["dense"]
    starts = np.linspace(0, split.rows - 1000, _SAMPLE_ROWS // 1000).astype(np.int64)
    return split.take((starts[:, None] + np.arange(1000)).ravel())["dense"]


def _edges(values: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """A bucket ends just above each quantile, so a value that fills several quantiles gets one to itself."""
    values = np.sort(values)
    after = np.searchsorted(values, values[(levels * len(values)).astype(np.int64)], side="right")
    return np.unique(values[after[after < len(values)]])
