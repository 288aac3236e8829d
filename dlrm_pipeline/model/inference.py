"""A model as a function from stored arrays to probabilities."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import numpy as np
import torch

from dlrm_pipeline.base.arrays import Arrays, count_rows
from dlrm_pipeline.loading.collate import to_device, to_tensors
from dlrm_pipeline.model.devices import tensor_float
from dlrm_pipeline.model.embeddings import Lookup
from dlrm_pipeline.model.network import ClickModel

# On a CPU the activations of a slice should stay in the cache.
_CPU_SLICE_ROWS, _GPU_SLICE_ROWS = 1024, 16384


def probabilities(model: ClickModel, arrays: Arrays, lookups: Sequence[Lookup] | None = None) -> np.ndarray:
    """float32 [rows]. The model must be in evaluation mode."""
    lookups, device = lookups or model.plain_lookups(), model.device
    scores = np.empty(count_rows(arrays), np.float32)
    size = _CPU_SLICE_ROWS if device.type == "cpu" else _GPU_SLICE_ROWS
    with torch.no_grad(), tensor_float(False) if device.type == "cuda" else nullcontext():
        for start in range(0, len(scores), size):
            part = {name: arrays[name][start : start + size] for name in model.encoder.schema.input_arrays}
            logits = lookups[0].all_gather_rows(model.logits_with(to_device(to_tensors(part), device), lookups))
            scores[start : start + size] = logits[: count_rows(part)].sigmoid().cpu().numpy()
    return scores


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
