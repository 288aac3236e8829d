"""Transforming raw numbers for the model. This is part of the model, so an export includes it."""

import numpy as np
import torch
from torch import Tensor, nn

from dlrm_pipeline.model.architecture import Architecture
from dlrm_pipeline.model.constants import CLIP_DEVIATIONS, CODE_BITS
from dlrm_pipeline.model.key_table import KeyTable, value_codes
from dlrm_pipeline.storage.split import Split

_SAMPLE_ROWS = 100_000
_MIN_VALUE_COUNT = 5


class NumericInput(nn.Module):
    logged: Tensor
    mean: Tensor
    scale: Tensor
    edges: Tensor
    first_bucket: Tensor
    key_prefixes: Tensor

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        schema, buckets = architecture.schema, architecture.recipe.numeric_buckets
        columns, count = schema.scalars, len(schema.bottom_numbers)
        self.standard = architecture.recipe.numeric == "standard"
        logged = [one.form == "logged" for one in schema.numeric for _ in range(one.number_count)][:count]
        self.any_logged, self.dense_width = any(logged), len(schema.dense)
        self.left_out = [index for index, name in enumerate(columns) if name in architecture.left_out]
        self.register_buffer("logged", torch.tensor(logged, dtype=torch.bool), persistent=False)
        self.register_buffer("first_bucket", torch.arange(len(columns)) * (buckets + 1), persistent=False)
        self.register_buffer("mean", torch.zeros(count))
        self.register_buffer("scale", torch.ones(count))
        # NaN is at or above no edge, and any number is above the first: bucket 0 is for missing values.
        self.register_buffer("edges", torch.full((len(columns), buckets), torch.inf))
        self.edges[:, :1] = -torch.inf
        capacity = architecture.recipe.numeric_values if columns else 0
        self.frequent_values = KeyTable(capacity) if capacity else None
        self.register_buffer("key_prefixes", torch.arange(len(columns)) << CODE_BITS, persistent=False)

    def fit(self, training_rows: Split) -> None:
        """Take scales and quantiles from a sample of the training rows."""
        if not self.standard and not self.edges.numel():
            return
        sample = even_sample(training_rows, len(self.mean))
        for index in self.left_out:
            sample[:, index], self.scale[index] = np.nan, 0
        logs = self._log(torch.from_numpy(sample).to(self.mean.device)).cpu().numpy().astype(np.float64)
        if self.frequent_values:
            self.frequent_values.fill(
                frequent_value_keys(sample[:, : len(self.edges)])[: len(self.frequent_values.keys) - 1]
            )
        for index, column in enumerate(sample.T):
            present = ~np.isnan(column)
            if not present.any():
                continue
            deviation = logs[present, index].std()
            if index >= len(self.edges) and not deviation:  # Left as it is, it tells whether a row has it at all.
                continue
            self.mean[index], self.scale[index] = (
                logs[present, index].mean(),
                1 / deviation if deviation > 1e-30 else 1,
            )
            if index < len(self.edges):
                edges = _edges(column[present], self.edges.shape[1])
                self.edges[index, 1 : 1 + len(edges)] = torch.from_numpy(edges)

    def _log(self, dense: Tensor) -> Tensor:
        # asinh grows as a logarithm does, and also keeps signs and very small numbers.
        logs = torch.asinh(dense) if self.standard else torch.log(dense.clamp(min=0) + 1)
        return torch.where(self.logged, dense, logs) if self.any_logged else logs

    def _first(self, dense: Tensor, count: int) -> Tensor:
        return dense[:, :count] if count < self.dense_width else dense

    def forward(self, dense: Tensor) -> Tensor:
        """[B, N] of the schema's `bottom_numbers`, with 0 for missing values."""
        dense = self._first(dense, len(self.mean))
        values = self._log(dense)
        if self.standard:
            values = ((values - self.mean) * self.scale).clamp(-CLIP_DEVIATIONS, CLIP_DEVIATIONS)
        return values.masked_fill(dense.isnan(), 0)

    def buckets(self, dense: Tensor) -> Tensor:
        """Each scalar's row in the buckets' table. Raw values are compared, so every runtime agrees exactly."""
        dense = self._first(dense, len(self.edges))
        rows = (dense.unsqueeze(2) >= self.edges).sum(2, dtype=torch.int32) + self.first_bucket
        if self.frequent_values is None:
            return rows
        entries = self.frequent_values(value_codes(dense) + self.key_prefixes)
        return torch.where(entries > 0, entries + (self.edges.numel() + len(self.edges) - 1), rows)


def frequent_value_keys(sample: np.ndarray) -> np.ndarray:
    """The keys of the values that come often enough to learn a row for, the most frequent first."""
    keys = value_codes(torch.from_numpy(sample)).numpy() + (np.arange(sample.shape[1]) << CODE_BITS)
    keys, counts = np.unique(keys[~np.isnan(sample)], return_counts=True)
    return keys[np.argsort(-counts, kind="stable")][: np.count_nonzero(counts >= _MIN_VALUE_COUNT)]


def even_sample(split: Split, columns: int) -> np.ndarray:
    """The first `columns` of dense.npy."""
    return np.ascontiguousarray(split.sample(_SAMPLE_ROWS, in_runs=True)["dense"][:, :columns])


def _edges(values: np.ndarray, buckets: int) -> np.ndarray:
    """Where each bucket but the first begins. Buckets hold equal shares of the rows, as far as repeats allow.

    A value counts for no more than one bucket's share. In a column that is 96% zeros, the other 4% thus get all the
    buckets but one.
    """
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) <= buckets or buckets < 2:
        return distinct[1 : max(buckets, 1)]
    ranked = np.sort(counts)[::-1]
    shares = (counts.sum() - np.cumsum(ranked[:buckets]) + ranked[:buckets]) / np.arange(buckets, 0, -1)
    share = shares[np.argmax(ranked[:buckets] <= shares)]
    capped = np.minimum(counts, share)
    bucket_of = ((np.cumsum(capped) - capped / 2) / share).astype(np.int64).clip(max=buckets - 1)
    return distinct[1:][np.diff(bucket_of) > 0]
