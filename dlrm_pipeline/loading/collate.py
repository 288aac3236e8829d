"""Rows to tensors. Each tensor is made from one stacked ndarray, which is many times faster than from a list."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.loading.dataset import GatheredRows, Rows


class Batch(NamedTuple):
    dense: Tensor
    """float32 [B, N], as stored: NaN is missing"""
    sparse: Tensor
    """int64 [B, S], each column's own ids"""
    label: Tensor
    """float32 [B]"""
    weight: Tensor | None = None

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "Batch":
        return Batch._make(None if part is None else part.to(device, non_blocking=non_blocking) for part in self)


def _stacked(rows: Rows | Sequence[Any]) -> Rows:
    if isinstance(rows, GatheredRows):
        return rows.stacked
    if isinstance(rows, Rows):
        if np.ndim(rows[2]):
            return rows
        rows = [rows]
    if not len(rows):
        raise PipelineError("There are no rows to collate.")
    dense, sparse, labels = (np.stack([np.asarray(part) for part in parts]) for parts in zip(*rows, strict=True))
    if sparse.ndim != 2:
        raise PipelineError(
            "These are batches, not rows, as happens when a BatchSampler is passed as sampler=. Pass it as "
            "batch_sampler=."
        )
    weights = [getattr(row, "weight", None) for row in rows]
    return Rows((dense, sparse, labels.reshape(-1)), None if weights[0] is None else np.array(weights))


def _tensor(array: np.ndarray, dtype: type) -> Tensor:
    return torch.from_numpy(np.require(array, dtype, ["C", "W"]))


def collate(rows: Rows | Sequence[Any]) -> Batch:
    """A `Batch` from gathered rows or from a list of `(dense, sparse, label)`."""
    dense, sparse, labels = stacked = _stacked(rows)
    weight = None if stacked.weight is None else _tensor(stacked.weight, np.float32)
    return Batch(_tensor(dense, np.float32), _tensor(sparse, np.int64), _tensor(labels, np.float32), weight)


def collate_offsets(rows: Rows | Sequence[Any]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """As facebookresearch/dlrm: logged dense [B, N], offsets [S, B], indices [S, B] and labels [B, 1]."""
    dense, indices, labels = _reference_parts(rows)
    return dense, torch.arange(indices.shape[1]).repeat(len(indices), 1), indices, labels


def collate_lengths(rows: Rows | Sequence[Any]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """As `collate_offsets`, with int32 lengths [S, B] in place of the offsets."""
    dense, indices, labels = _reference_parts(rows)
    return dense, torch.ones(indices.shape, dtype=torch.int32), indices, labels


def _reference_parts(rows: Rows | Sequence[Any]) -> tuple[Tensor, Tensor, Tensor]:
    dense, sparse, labels = _stacked(rows)
    logged = torch.log(_tensor(np.fmax(dense, 0), np.float32) + 1)
    return logged, _tensor(sparse.T, np.int64), _tensor(labels, np.float32).view(-1, 1)
