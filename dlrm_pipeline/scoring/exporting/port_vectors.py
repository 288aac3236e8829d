"""test_vectors.json. Its results come from the reader of files and from the ONNX graph, and from no fast path."""

import json
import warnings
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from dlrm_pipeline.base.arrays import Arrays, concatenate_rows
from dlrm_pipeline.columns.column import make_column
from dlrm_pipeline.columns.schema import Schema
from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.encoding.lookups import Hashing
from dlrm_pipeline.encoding.row_encoder import RowEncoder
from dlrm_pipeline.errors import BadValue, PipelineWarning
from dlrm_pipeline.options.preprocessing import ReadOptions
from dlrm_pipeline.reading.arrow_sources import MemorySource
from dlrm_pipeline.reading.binding import ColumnRequest
from dlrm_pipeline.reading.reader import Reader
from dlrm_pipeline.scoring.exporting.cell_cases import CASES, Case
from dlrm_pipeline.scoring.exporting.sample_rows import Row, joined_rows
from dlrm_pipeline.scoring.scorer import Scorer

Vector = dict[str, Any]
# The last has its top bit set, which a signed remainder gets wrong.
_SOME_KEYS = (0, 1, 0x3436653164663836, 2**64 - 59)
_HASH_SIZES = (1000, 2**30 - 35)


def write_test_vectors(export: Scorer, samples: list[Row], path: Path) -> None:
    """Keys are written as decimal text, since many JSON readers round integers above 2**53."""
    joined = [row for row in joined_rows(export.encoder, samples) if _can_encode(export.encoder, row)]
    sections = {
        "cells": _cell_vectors(),
        "hashed_ids": list(_hashed_ids()),
        "ids": list(_ids(export.encoder)),
        "rows": list(_rows(export, samples + joined)),
    }
    lists = (",\n".join(json.dumps(vector, allow_nan=False) for vector in own) for own in sections.values())
    parts = (f'"{name}": [\n{lines}\n]' for name, lines in zip(sections, lists, strict=True))
    path.write_text("{\n" + ",\n".join(parts) + "\n}\n")


def encode_quietly(encoder: Encoder, rows: list[Row]) -> Arrays:
    """Made-up rows are unusual on purpose, so they draw no warning."""
    reader = RowEncoder(encoder, labelled=False)
    with warnings.catch_warnings(action="ignore", category=PipelineWarning):
        return concatenate_rows([block.arrays for block in reader.read(rows, ReadOptions())])


def _can_encode(encoder: Encoder, row: Row) -> bool:
    """A row of a side table may hold a bad value, if no training row was joined to it."""
    try:
        encode_quietly(encoder, [row])
    except BadValue:
        return False
    return True


@cache
def _cell_vectors() -> list[Vector]:
    return [_cell_vector(case, cell) for case in CASES for cell in case.cells]


def _cell_vector(case: Case, cell: Any) -> Vector:
    values = dict(zip(("value", "clock"), cell if isinstance(cell, tuple) else (cell,), strict=False))
    columns = [make_column("value", **case.column), *([make_column("clock", "clock")] if "clock" in values else [])]
    wanted = ColumnRequest(
        Schema((*columns, make_column("label", "label"))), False, compose_accents=case.composed_accents
    )
    vector = {"rule": case.rule, "column": case.column, "composed_accents": case.composed_accents, **values}
    try:
        (block,) = Reader(MemorySource.from_records([values], ReadOptions()), wanted).read((0, 1))
    except BadValue:
        return vector | {"error": True}
    if wanted.schema.dense:
        return vector | {"numbers": _numbers(block.arrays["dense"][0])}
    return vector | {"keys": list(map(str, block.keys[:, 0].tolist()))}


def _numbers(values: np.ndarray) -> list[float | None]:
    """Numbers for JSON. Each is exactly a float32, and a missing one is null."""
    return [None if np.isnan(value) else value for value in values.tolist()]


def _hashed_ids() -> Iterator[Vector]:
    for size in _HASH_SIZES:
        for key, number in zip(_SOME_KEYS, Hashing(size)(np.array(_SOME_KEYS, np.uint64)).tolist(), strict=True):
            yield {"hash_size": size, "key": str(key), "id": number}


def _ids(encoder: Encoder) -> Iterator[Vector]:
    """For each feature: the missing key, an unknown one, and the first, middle and last of its vocabulary."""
    features = encoder.schema.features
    keys = np.zeros((encoder.schema.slot_count, 5), np.uint64)
    keys[:, 1:] = _SOME_KEYS[-1]
    for feature in () if encoder.hash_size else features:
        if len(own := encoder.keys(feature.name)):
            keys[feature.start, 2:] = own[[0, len(own) // 2, -1]]
    ids = encoder.ids(keys)
    for feature in features:
        for key, number in dict(zip(keys[feature.start].tolist(), ids[:, feature.start].tolist(), strict=True)).items():
            yield {"feature": feature.name, "key": str(key), "id": number}


def _rows(export: Scorer, rows: list[Row]) -> Iterator[Vector]:
    arrays = encode_quietly(export.encoder, rows)
    scores = export.score_outcomes(arrays).tolist()
    for row, dense, sparse, own in zip(rows, arrays["dense"], arrays["sparse"].tolist(), scores, strict=True):
        outputs = dict(zip(export.output_names, own, strict=True))
        yield {"values": row, "dense": _numbers(dense), "sparse": sparse, "outputs": outputs}
