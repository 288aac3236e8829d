"""A model as a function from stored arrays to predictions."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor

from dlrm_pipeline.base.arrays import Arrays, count_rows
from dlrm_pipeline.loading.collate import Tensors, split_batches, to_device, to_tensors
from dlrm_pipeline.model.devices import tensor_float
from dlrm_pipeline.model.network import ClickModel
from dlrm_pipeline.model.tables import Lookup

# On a CPU the activations of a slice should stay in the cache.
_CPU_SLICE_ROWS, _GPU_SLICE_ROWS = 1024, 16384


def predictions(model: ClickModel, arrays: Arrays, lookups: Sequence[Lookup] | None = None) -> np.ndarray:
    """float32 [rows, K]: each label's probability, and each target. The model must be in evaluation mode."""
    lookups, device, size = lookups or model.plain_lookups(), model.device, _slice_rows(model.device)
    scores = np.empty((count_rows(arrays), len(model.encoder.schema.outcomes)), np.float32)
    for start in range(0, len(scores), size):
        part = {name: arrays[name][start : start + size] for name in model.encoder.schema.input_arrays}
        scores[start : start + size] = _score_slice(model, to_device(to_tensors(part), device), lookups).cpu().numpy()
    return scores


def predictions_on_device(model: ClickModel, batch: Tensors, lookups: Sequence[Lookup]) -> Tensor:
    """As `predictions`, for rows that are on the model's device. The host does not wait for the result."""
    slices = split_batches({name: batch[name] for name in model.encoder.schema.input_arrays}, _slice_rows(model.device))
    return torch.cat([_score_slice(model, inputs, lookups) for inputs in slices])


def _slice_rows(device: torch.device) -> int:
    return _CPU_SLICE_ROWS if device.type == "cpu" else _GPU_SLICE_ROWS


def _score_slice(model: ClickModel, inputs: Tensors, lookups: Sequence[Lookup]) -> Tensor:
    with torch.no_grad(), tensor_float(False) if inputs["sparse"].is_cuda else nullcontext():
        return model.predictions(model.logits_with(inputs, lookups))


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Turn dropout and batch statistics off, and afterwards put each module back in the mode that it had."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
