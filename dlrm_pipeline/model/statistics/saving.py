"""A run's click statistics in one file. Training does not change them, so all its snapshots and members share it."""

from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.numpy import load_file

from dlrm_pipeline.model.statistics.tables import ClickStatistics, Counts
from dlrm_pipeline.model.weights import save_tensors
from dlrm_pipeline.storage.folds import FOLDS
from dlrm_pipeline.storage.run import RunFolder
from dlrm_pipeline.storage.run_records import REFIT_STATISTICS_FILE, STATISTICS_FILE

_OPTIONAL = ("fold_multipliers", "last_second")


def save_statistics(statistics: ClickStatistics, path: Path) -> None:
    """Most keys occur in one fold alone, so only the cells that hold rows are saved."""
    counts, by_cell = statistics.counts, statistics.counts.by_fold.reshape(-1, 2)
    cells = np.flatnonzero(by_cell[:, 0])
    arrays = {"columns": counts.columns, "count_center": counts.count_center, "keys": counts.keys}
    arrays |= {"cells": cells.astype(np.int32), "rows_and_clicks": by_cell[cells]}
    arrays |= {name: array for name in _OPTIONAL if (array := getattr(counts, name)) is not None}
    save_tensors(path, {name: torch.from_numpy(array) for name, array in arrays.items()})


def load_statistics(run: RunFolder) -> ClickStatistics | None:
    folder = run.folder.current()
    name = REFIT_STATISTICS_FILE if REFIT_STATISTICS_FILE in folder.files else STATISTICS_FILE
    if name not in folder.files:
        return None
    with folder.reading(name, (SafetensorError,)) as path:
        saved = load_file(path)
    by_fold = np.zeros((len(saved["keys"]) + 1, FOLDS, 2), np.float32)
    by_fold.reshape(-1, 2)[saved["cells"]] = saved["rows_and_clicks"]
    counts = Counts(saved["columns"], saved["count_center"], saved["keys"], by_fold, *map(saved.get, _OPTIONAL))
    return ClickStatistics(run.encoder.schema, counts)
