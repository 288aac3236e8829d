"""A model's layers as nested dicts of NumPy arrays, and the .npz file that holds them in an export."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dlrm_pipeline.storage.export_folder import save_arrays

Weights = dict[str, Any]
"""Each value is an array, a number or more `Weights`. Those that form a sequence are named by their positions."""


class TableRows(NamedTuple):
    """Embeddings: float32 [rows, width], or int8 with a float32 scale for each row."""

    values: np.ndarray
    scales: np.ndarray | None = None


def save_weights(path: Path, weights: Weights) -> None:
    save_arrays(path, dict(_flattened(weights, "")))


def _flattened(weights: Weights, prefix: str) -> Iterator[tuple[str, np.ndarray]]:
    for name, value in weights.items():
        yield from _flattened(value, f"{prefix}{name}/") if isinstance(value, dict) else [(prefix + name, value)]


def read_weights(path: Path) -> Weights:
    weights: Weights = {}
    with np.load(path) as file:
        for name in file.files:
            *parents, last = name.split("/")
            part = weights
            for parent in parents:
                part = part.setdefault(parent, {})
            part[last] = array if (array := file[name]).ndim else array.item()
    return weights
