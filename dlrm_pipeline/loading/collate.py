"""Rows to tensors. Each tensor is made from one stacked ndarray, which is many times faster than from a list."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dlrm_pipeline.base.arrays import Arrays
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.loading.dataset import ROW_PARTS, GatheredRows, Sample

Tensors = dict[str, Tensor]
"""A batch inside the package: `dense`, `sparse`, `labels`, the rest of `Schema.arrays`, and any that a feature adds."""


class Batch(NamedTuple):
    """Some rows as tensors: B rows, with N numbers and S slots of ids."""

    dense: Tensor
    """float32 [B, N], as stored: NaN is missing"""
    sparse: Tensor
    """int64 [B, S], each column's own ids"""
    label: Tensor
    """float32 [B]: the first outcome"""
    weight: Tensor | None = None

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "Batch":
        return Batch._make(None if part is None else part.to(device, non_blocking=non_blocking) for part in self)


def cast_batch(stored: Tensors, ids: torch.dtype = torch.int64) -> Tensors:
    """Ids, which are the signed integers, get the type `ids`. All else becomes float32."""
    return {
        name: tensor.to(ids if tensor.is_signed() and not tensor.is_floating_point() else torch.float32)
        for name, tensor in stored.items()
    }


def to_tensors(arrays: Arrays, ids: torch.dtype = torch.int64) -> Tensors:
    return cast_batch({name: _tensor(array) for name, array in arrays.items()}, ids)


def to_device(batch: Tensors, device: torch.device) -> Tensors:
    return {name: tensor.to(device) for name, tensor in batch.items()}


def split_batches(chunk: Tensors, size: int) -> list[Tensors]:
    parts = zip(*(tensor.split(size) for tensor in chunk.values()), strict=True)
    return [dict(zip(chunk, tensors, strict=True)) for tensors in parts]


def outcome_columns(batch: Tensors) -> Tensor:
    """All outcomes side by side, [B, K]. An empty cell is NaN."""
    first = batch["labels"].unsqueeze(1)
    return torch.cat([first, batch["outcomes"]], 1) if "outcomes" in batch else first


def collate(rows: Sequence[Any]) -> Batch:
    """Return a `Batch` of gathered rows, or of a list of `(dense, sparse, label)`.

    Example:
        >>> dp.collate(data.train[:8]).sparse.dtype
        torch.int64
    """
    arrays = _stacked(rows)
    return Batch(
        _tensor(arrays["dense"], np.float32),
        _tensor(arrays["sparse"], np.int64),
        _tensor(arrays["labels"], np.float32),
        _tensor(arrays["weights"], np.float32) if "weights" in arrays else None,
    )


def collate_outcomes(rows: Sequence[Any]) -> Batch:
    """As `collate`, with every outcome in `label`: [B, K], as a model's logits are. An empty cell is NaN.

    Example:
        >>> loader = dp.make_loader(data.train, collate_fn=dp.collate_outcomes)
    """
    arrays = _stacked(rows)
    outcomes = to_tensors({name: arrays[name] for name in ("labels", "outcomes") if name in arrays})
    return collate(GatheredRows(arrays))._replace(label=outcome_columns(outcomes).squeeze(1))


def collate_offsets(rows: Sequence[Any]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return rows as facebookresearch/dlrm does: logged dense [B, N], offsets [S, B], indices [S, B], labels [B, 1].

    Example:
        >>> dense, offsets, indices, labels = dp.collate_offsets(data.train[:8])
    """
    dense, indices, labels = _reference_parts(rows)
    return dense, torch.arange(indices.shape[1]).repeat(len(indices), 1), indices, labels


def collate_lengths(rows: Sequence[Any]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """As `collate_offsets`, with int32 lengths [S, B] in place of the offsets.

    Example:
        >>> dense, lengths, indices, labels = dp.collate_lengths(data.train[:8])
    """
    dense, indices, labels = _reference_parts(rows)
    return dense, torch.ones(indices.shape, dtype=torch.int32), indices, labels


def _reference_parts(rows: Sequence[Any]) -> tuple[Tensor, Tensor, Tensor]:
    dense, sparse, labels = Sample(_stacked(rows))
    logged = torch.log(_tensor(np.fmax(dense, 0), np.float32) + 1)
    return logged, _tensor(sparse.T, np.int64), _tensor(labels, np.float32).view(-1, 1)


def _stacked(rows: Sequence[Any]) -> Arrays:
    if isinstance(rows, GatheredRows | Sample):
        if np.ndim(rows.arrays["labels"]):
            return rows.arrays
        rows = [rows]
    if not len(rows):
        raise PipelineError("There are no rows to collate.")
    named = [row.arrays if isinstance(row, Sample) else dict(zip(ROW_PARTS, row, strict=True)) for row in rows]
    arrays = {name: np.stack([np.asarray(row[name]) for row in named]) for name in named[0]}
    if arrays["sparse"].ndim != 2:
        raise PipelineError(
            "These are batches, not rows, as happens when a BatchSampler is passed as sampler=. Pass it as "
            "batch_sampler=."
        )
    return arrays | {"labels": arrays["labels"].reshape(-1)}


def _tensor(array: np.ndarray, dtype: type | None = None) -> Tensor:
    return torch.from_numpy(np.require(array, dtype, ["C", "W"]))
