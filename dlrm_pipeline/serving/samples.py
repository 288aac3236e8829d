"""Sample rows for an export. They are made up from the encoder, so that no user's row is shipped."""

import csv
from pathlib import Path
from typing import Any

import numpy as np

from dlrm_pipeline.base.arrays import Arrays
from dlrm_pipeline.model.network import Network
from dlrm_pipeline.schema import FIRST_ID, Column
from dlrm_pipeline.serving.score_files import escape_formula
from dlrm_pipeline.serving.scorer import Scorer

_ROWS = 64


def sample_arrays(model: Network) -> Arrays:
    """Numbers of the usual size and ids from all over each table; the first rows are missing, rare and last."""
    random, numeric, encoder = np.random.default_rng(0), model.numeric, model.architecture.encoder
    spread = random.normal(size=(_ROWS, len(numeric.mean)))
    logs = numeric.mean.cpu().numpy() + spread / numeric.scale.cpu().numpy() if numeric.standard else 2 * np.abs(spread)
    dense = np.where(numeric.logged.cpu().numpy(), logs, np.sinh(logs.clip(-80, 80))).astype(np.float32)
    dense[random.random(dense.shape) < 0.1] = np.nan
    sizes = np.array(encoder.schema.per_slot(encoder.table_sizes), np.int64)
    sparse = (sizes ** random.random((_ROWS, len(sizes)))).astype(np.int64) % sizes
    dense[0], sparse[0], sparse[1], sparse[2] = np.nan, 0, 1, sizes - 1
    return {"dense": dense, "sparse": sparse}


def write_raw_rows(scorer: Scorer, arrays: Arrays, path: Path) -> None:
    """Rows as text with their scores, to check a port of the encoder. A model of a peer's ids has none."""
    schema = scorer.encoder.schema
    if not schema.reads_raw_rows:
        return
    starts = {feature.name: feature.start for feature in schema.features}
    columns: dict[str, list[Any]] = {}
    for column in schema.inputs:
        if column.role == "dense":
            columns[column.name] = [
                "" if np.isnan(value) else str(value) for value in arrays["dense"][:, schema.dense.index(column.name)]
            ]
        elif column.role == "time":
            columns[column.name] = [_time(column, row) for row in range(_ROWS)]
        else:
            columns[column.name] = [
                _category(scorer, column, int(value)) for value in arrays["sparse"][:, starts[column.name]]
            ]
    rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow([*map(escape_formula, columns), "expected_probability"])
        writer.writerows([*row.values(), score] for row, score in zip(rows, scorer.predict(rows), strict=True))


def _time(column: Column, row: int) -> str:
    moment = np.datetime64("2024-01-01T00:00:00") + np.timedelta64(5 * row, "h")
    return str(moment.astype(np.int64)) if column.form == "epoch" else str(moment)


def _category(scorer: Scorer, column: Column, number: int) -> str:
    """The text of an id, if its key holds it. The keys of text over 8 bytes are hashes."""
    if number == 0:
        return ""
    if number >= FIRST_ID and not scorer.encoder.hash_size:
        key = int(scorer.encoder.keys(column.name)[number - FIRST_ID])
        text = (
            f"{key - 1:08x}"
            if column.form == "hex"
            else key.to_bytes(8, "little").rstrip(b"\0").decode("ascii", "replace")
        )
        if text.isascii() and text.isalnum():
            return text
    return f"value-{number}"
