"""The background of `explain`: typical rows, which an explained row is compared with."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from dlrm_pipeline.base import files
from dlrm_pipeline.base.arrays import Arrays, count_rows
from dlrm_pipeline.encoding.row_encoder import RowEncoder
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.metrics.collector import RandomSample
from dlrm_pipeline.options.preprocessing import ReadOptions
from dlrm_pipeline.scoring.scorer import Scorer
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.storage.run_folder import RunFolder
from dlrm_pipeline.storage.run_records import BACKGROUND_FILE

_ROWS, _MIN_ROWS_OF_INPUT = 256, 32


def save_background(data: Data, run: Path) -> None:
    with files.replacing(run / BACKGROUND_FILE) as path, path.open("wb") as file:
        np.savez(file, allow_pickle=False, **_sample_of_dataset(data))


def _sample_of_dataset(data: Data) -> Arrays:
    """Validation rows are preferred: they are not down-sampled, and the model has not memorised them."""
    split = data.splits["val" if data.rows["val"] >= min(_ROWS, data.rows["train"]) else "train"]
    rows = split.take(np.sort(np.random.default_rng(0).choice(split.rows, min(_ROWS, split.rows), replace=False)))
    return {name: rows[name] for name in data.schema.input_arrays}


def find_background(scorer: Scorer, given: Any, inputs: Any, options: ReadOptions) -> tuple[Arrays, str]:
    """The rows, and where they come from: `given` if it is not None, else the model's dataset, else `inputs`."""
    if given is not None:
        if not (rows := _sample_of_raw_rows(scorer, given, options)):
            raise PipelineError("--background has no rows. Give some hundreds of typical rows.")
        return rows, "--background"
    run = getattr(scorer, "folder", None)
    if isinstance(run, RunFolder) and BACKGROUND_FILE in run.folder.files:
        with run.folder.reading(BACKGROUND_FILE, (BadZipFile, KeyError)) as path, np.load(path) as saved:
            return {name: saved[name] for name in run.encoder.schema.input_arrays}, "the run's dataset"
    try:
        data = scorer.training_data()
    except PipelineError:
        rows = _sample_of_raw_rows(scorer, inputs, options)
        if not rows or count_rows(rows) < _MIN_ROWS_OF_INPUT:
            raise PipelineError(
                "This model has no rows of its dataset to compare with, and the input has too few to stand in for "
                "them. Name a file of typical rows with --background."
            ) from None
        return rows, "the input itself"
    return _sample_of_dataset(data), "the run's dataset"


def _sample_of_raw_rows(scorer: Scorer, inputs: Any, options: ReadOptions) -> Arrays:
    encoder, sample = RowEncoder(scorer.encoder, labelled=False), RandomSample(_ROWS)
    blocks: Iterable[Any] = () if isinstance(inputs, list) and not inputs else encoder.read(inputs, options)
    for block in blocks:
        sample.add(block.arrays)
    return sample.rows()
