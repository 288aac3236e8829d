"""test_vectors.json, which shows each rule of encoding. Its results come from the file reader and the ONNX graph."""

import json
import warnings
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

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
from dlrm_pipeline.scoring.exporting.sample_rows import Row, joined_rows
from dlrm_pipeline.scoring.scorer import Scorer


class Case(NamedTuple):
    rule: str
    column: dict[str, Any]
    """Its role and settings, as in encoder.json."""
    cells: tuple[Any, ...]
    """Each is a text, a list of texts, or for a date with a column of its time of day, a tuple of both."""
    composed_accents: bool = True


def _case(rule: str, role: str, *cells: Any, composed_accents: bool = True, **settings: Any) -> Case:
    return Case(rule, {"role": role, **settings}, cells, composed_accents)


def _time(form: str, *cells: str) -> Case:
    return _case(f"a time of the form {form}", "time", *cells, form=form)


_DECOMPOSED = "cafe\u0301"
_CATEGORIES = (
    _case("an empty category is missing", "categorical", "", " \t"),
    _case("a key of up to 8 bytes is its bytes", "categorical", "a", "0", "NA", "null", "68fd1e64", "é", "東京"),
    _case("a longer key is hashed", "categorical", "123456789", "sixteen-bytes-ab", "seventeen-bytes-a", "ééééé"),
    _case("bytes up to 32 are trimmed", "categorical", " a ", "\ta b\r\n", "\x01a", "\u00a0a", " 12345678 "),
    _case("a whole number loses its zeros", "categorical", "7.0", "-7.000", "0.0", "123456789.0", " 7.0"),
    _case("other numbers stay as written", "categorical", "007", "07.0", "7.50", "7.", "+7.0", ".0", "1e3"),
    _case("booleans are in lower case", "categorical", "True", "TRUE", "False", "FALSE", "tRUE", "Yes", " True"),
    _case("accents are composed", "categorical", _DECOMPOSED, "caf\u00e9"),
    _case("accents stay as written", "categorical", _DECOMPOSED, "caf\u00e9", composed_accents=False),
    _case("a marker is compared by its key", "categorical", "?", " ? ", "-1.0", "??", missing=["?", "-1"]),
    _case("a hexadecimal id is its number", "categorical", "0000001f", "ffffffff", "", form="hex"),
    _case("a hexadecimal id has a modulo", "categorical", "0000001f", "ffffffff", "", form="hex", modulo=10),
)
_NUMBERS = (
    _case("a number", "dense", "7", " -2.5 ", "+.5", "5.", "1e3", "1.5E-3", "0.1", "16777217", "-0"),
    _case("no number", "dense", "", " ", "NA", "n/a", "NaN", "null", "None", "\\N", "<NA>", "#N/A"),
    _case("a bad number", "dense", "abc", "inf", "1e39", "1_000", "0x10", "1e", "--1", "1 2"),
    _case("a marker is compared as a number", "dense", "-1", "-1.0", "-1e0", "1", missing=["-1"]),
    _case("a position is a number", "position", "3", "2.0", "", "top"),
    _case("a marker may be a word", "dense", "?", "2", missing=["?"]),
    _case("a clipped number is at least 0", "dense", "-3", "", "3", form="clipped"),
    _case("an amount drops its unit", "dense", "$5", "$ 5", "-$5", "$-5", "5 $", "5", "€5", form="amount", unit="$"),
    _case("a unit may be plural", "dense", "2 day", "3 days", form="amount", unit="day"),
    _case("an amount may be negative", "dense", "(4.50)", "\u22124.50", form="amount"),
    _case("an amount has groups", "dense", "1,234.5", "1 234", "1\u00a0234", "1\u202f234", form="amount"),
    _case("an amount has apostrophes", "dense", "1'234", "1\u2019234.5", "1'23", "1,23", form="amount"),
    _case("an amount has a decimal comma", "dense", "1.234,5", "2,5", "1.234", form="amount-comma"),
    _case("a duration is in seconds", "dense", "1:09:55", "3:07", "90:00.5", "42", "1:75", form="duration"),
)
_VECTORS = (
    _case("a vector loses its brackets", "vector", "[1, 2, 3]", "{1,2,3}", "(1 2 3)", ["1", "2", "3"], width=3),
    _case("a vector's separators", "vector", "1;2;3", "1 | 2|3", "1\t2  3", "1,nan,3", width=3),
    _case("a vector is whole or empty", "vector", "", "[]", "1,2", "1,2,3,4", "1,x,3", width=3),
    _case("a sparse vector", "vector", "(3,[0,2],[1.0,0.5])", "(3,[],[])", "(4,[0],[1.0])", width=3),
)
_LISTS = (
    _case("a list's usual separators", "list", "a|b", "a,b;c", "a^b", "a b", "", max_length=3),
    _case("a list's own separator", "list", "a|b,c", "a||b|", max_length=3, form="|"),
    _case("a separator of several characters", "list", "a::b:c", max_length=3, form="::"),
    _case("a list in brackets", "list", " [a, b] ", "[a|b]", "[]", "{a,b}", max_length=3, form="|"),
    _case("a list in other brackets", "list", "{a,b}", "[a,b]", "(a,b)", max_length=3, form="|", brackets="{}"),
    _case("a list as NumPy writes it", "list", "[1 2 3]", "['a b' 'c']", "[a b, c]", "['a b']", max_length=3),
    _case("items lose their quotes", "list", '["a", "b,c"]', "'a'| \"b\" ", max_length=3),
    _case("the items of an array keep their quotes", "list", ["'a'", " b ", "", "c|d"], [], max_length=3),
    _case("items are read as categories", "list", f"7.0|True|{_DECOMPOSED}", max_length=3),
    _case("a list keeps its first items", "list", "a|b|c|d", "a|||b|c", max_length=2),
    _case("a list keeps its last items", "list", "a|b|c|d", "a", "a|b|c||", max_length=2, last=True),
    _case("markers are left out", "list", "a|?|b|c", "?", "no|tags", max_length=2, missing=["?", "no|tags"]),
    _case("words are in lower case", "text", "Red SHOES", "ÉTÉ ΟΔΟΣ", "İz", max_length=3),
    _case("words are letters, marks and numbers", "text", "it's 4k_tv", "हिन्दी, ok", "...", max_length=4),
    _case("words have composed accents", "text", _DECOMPOSED, max_length=2, composed_accents=False),
    _case("these characters are words", "text", "東京のカx1", "한국", max_length=6),
    _case("a text keeps its first words", "text", "a b c", "N/A", max_length=2, missing=["N/A"]),
    _case("a text keeps its last words", "text", "a b c", max_length=2, last=True),
)
_TIMES = (
    _time("iso", "2024-03-04T05:06:07", "2024/3/9 23:59", "2024.03.10", "2024-03-04 05", " 1969-12-31 23:00:00.5 "),
    _time("iso", "2024-03-04T01:00:00Z", "2024-03-04 01:00+02:00", "2024-03-04 23:45 -0030", "2024-03-04 1:00 GMT+05"),
    _time("iso", "2024-03-04 12:30 AM", "2024-03-04 12:30pm", "2024-03-04, at 1:30 PM"),
    _time("iso", "", "NA", "2023-02-29", "2024-03-04 24:00", "04/03/2024"),
    _time("iso", "1709528767", "1709528767123", "20240304", "3000000000"),
    _case("a time may need its zone", "time", "2024-03-04T05:06Z", "2024-03-04 05:06", "1709528767", zoned=True),
    _time("day-first", "04/03/2024 05:06", "4.3.24", "4-3-68", "4-3-69", "2024-03-04 05:06"),
    _time("month-first", "04/03/2024 05:06", "4-3-24", "13/03/2024"),
    _time("year-first", "24-03-04 05:06", "99/3/4"),
    _time("month-name", "4 Mar 2024 05:06", "Mon, 4th MARCH 2024", "04-mar-24", "Sept. 4, 2024 5:06 PM"),
    _time("month-name", "Mon Mar  4 05:06:07 2024", "2024-Mar-04 05:06"),
    _time("web-server", "[04/Mar/2024:05:06:07 +0100]"),
    _time("yyyymmdd", "20240304", "20240304.0"),
    _time("yymmddhh", "14102100", "70030405"),
    _time("compact", "20240304050607", "20240304T0506Z", "2024030405", "20240304_050607123"),
    _time("short-compact", "2403040506", "700304050607"),
    _time("epoch", "1709528767", "1709528767123", "1709528767123456", "1709528767123456789", "-0.5", "2024-03-04"),
    _time("excel", "45355.25", "45355.99999999"),
    _time("clock", "05:06:07", "5:06 pm", "00:30+02:00"),
    _case("a time may have markers", "time", "0000-00-00", "2024-03-04", missing=["0000-00-00"]),
    _case(
        "a date takes its time of day from another column",
        "time",
        *(("2024-03-04 09:00", "23:30"), ("2024-03-04", "00:30+02:00"), ("2024-03-04 09:00", ""), ("", "05:06")),
        ("2024-03-04", "1999-01-01 07:00"),
        clock="clock",
    ),
)
CASES = (*_CATEGORIES, *_NUMBERS, *_VECTORS, *_LISTS, *_TIMES)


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
