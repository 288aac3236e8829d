"""A model as a function from stored arrays to probabilities."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

# On a CPU the activations of a slice should stay in the cache.
_SLICE_ROWS = {"cpu": 1024, "cuda": 16384}


@contextmanager
def tensor_float(allowed: bool) -> Iterator[None]:
    """TF32 speeds up training on a GPU, and is too coarse for scores that must agree between devices."""
    settings = torch.backends.cuda.matmul
    before, settings.fp32_precision = settings.fp32_precision, "tf32" if allowed else "ieee"
    try:
        yield
    finally:
        settings.fp32_precision = before


def probabilities(
    logits: Callable[[Tensor, Tensor], Tensor], device: torch.device, dense: np.ndarray, sparse: np.ndarray
) -> np.ndarray:
    scores, rows = np.empty(len(dense), np.float32), _SLICE_ROWS[device.type]
    with torch.no_grad(), tensor_float(False):
        for start in range(0, len(dense), rows):
            part = slice(start, start + rows)
            numbers = torch.from_numpy(dense[part].astype(np.float32)).to(device)
            ids = torch.from_numpy(sparse[part].astype(np.int64)).to(device)
            scores[part] = logits(numbers, ids).sigmoid().cpu().numpy()
    return scores
