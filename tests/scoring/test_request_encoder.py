"""The encoder of requests, against the reader of files, on awkward values."""

import math
from collections import Counter
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import dlrm_pipeline as dp
from dlrm_pipeline.columns.column import make_column
from dlrm_pipeline.columns.schema import Schema
from dlrm_pipeline.encoding.encoder import Encoder, EncoderRecord
from dlrm_pipeline.options.preprocessing import ReadOptions
from dlrm_pipeline.reading.arrow_sources import MemorySource
from dlrm_pipeline.reading.binding import ColumnRequest
from dlrm_pipeline.reading.reader import Reader
from dlrm_pipeline.scoring.exporting.port_vectors import CASES
from dlrm_pipeline.scoring.requests import request_encoder as fallback
from dlrm_pipeline.scoring.requests.request_encoder import RequestEncoder
from dlrm_pipeline.scoring.requests.shapes import as_request

NULLS = [None, math.nan, pd.NA, pd.NaT, "", " "]
NUMBERS = [0, -1, 7, 7.0, -0.0, 2.5, 0.1, 1e-7, 1e10, 1e39, 2**24 + 1.0, 2**53 + 1, -(2**63), 2**70, math.inf]
NUMBERS += [np.int8(3), np.uint64(2**63), np.float32(0.1), np.float64(1.5), Decimal("2.50"), 1709528767, 1709528767.9]
TEXTS = ["a\0b", "8.92E+12", "\u2003a\u2003", "a, ", "?", "-1", "1,5", "ÀB c", "x" * 70, np.str_("a|b"), b"bytes"]
TEXTS += ["2024-03-04T23:59:59.9-01:30", "2024-03-04T00:00+00:99", "0000-01-01", "2024-03-04 05:06:60"]
TIMES = [datetime(2024, 3, 4, 5), datetime(1969, 12, 31, 23, 59, 59, 5), datetime(2024, 3, 4, tzinfo=UTC), date.max]
TIMES += [datetime(2024, 3, 4, 1, tzinfo=timezone(timedelta(hours=2))), pd.Timestamp("2024-03-04 01:00")]
LISTS = [[], [1, None, 7.0, 2.5], ("a", "", "?", "b"), np.array([1, 2, 3]), np.array(["a", "b"]), [1.0, None, 1e39]]
POOLS = {
    "dense": NUMBERS + TEXTS,
    "categorical": [*NUMBERS, *TEXTS, *TIMES, True, np.False_],
    "vector": [*LISTS, [0.5, math.nan, -0.0], np.ones(3, np.float32), [None] * 3],
    "list": NUMBERS + TEXTS + LISTS,
    "text": [*NUMBERS, *TEXTS, ["a b", "c"]],
    "time": NUMBERS + TEXTS + TIMES,
}
POOLS["position"] = POOLS["dense"]


def schema_of(columns):
    return Schema((*columns, make_column("label", "label")))


def request_encoder(schema, composes=True):
    """Its ids are the keys, so that no difference hides behind the id for unknown values."""
    record = EncoderRecord(schema, 10, None, False, [12] * len(schema.features), composes)
    encoder = Encoder(record, SimpleNamespace(names=[], reading=None))
    encoder.ids = lambda keys: keys.T
    return RequestEncoder(encoder)


def as_a_file(schema, row, composes=True):
    """A row's numbers and keys, or None if it is refused."""
    try:
        source = MemorySource.from_records([row], ReadOptions())
        (block,) = Reader(source, ColumnRequest(schema, False, compose_accents=composes)).read((0, 1))
    except dp.PipelineError:
        return None
    return block.arrays["dense"].tobytes(), block.keys.tobytes()


def as_a_request(encoder, rows, context=None):
    try:
        arrays, _ = encoder.encode(as_request(rows, required=True), context)
    except dp.PipelineError:
        return [None]
    dense = np.where(np.isnan(arrays["dense"]), np.float32("nan"), arrays["dense"])
    return [(numbers.tobytes(), keys.tobytes()) for numbers, keys in zip(dense, arrays["sparse"], strict=True)]


@pytest.fixture
def fallbacks(monkeypatch):
    """Counts the calls of the file reader for each role."""
    counts, read = Counter(), fallback.read_columns

    def counted(record, table, keys, *others):
        counts.update(record.schema.column(name).role for name in keys)
        return read(record, table, keys, *others)

    monkeypatch.setattr(fallback, "read_columns", counted)
    return counts


def test_each_awkward_value_reads_as_in_a_file(fallbacks):
    random, calls, differences = np.random.default_rng(0), Counter(), []
    settings = {repr((case.column, case.composed_accents)): case for case in CASES if "clock" not in case.column}
    for case in settings.values():
        role, schema = case.column["role"], schema_of([make_column("value", **case.column)])
        encoder, pool = request_encoder(schema, case.composed_accents), NULLS + POOLS[role]
        own = [cell for other in CASES if other.column == case.column for cell in other.cells]
        is_plainest = set(case.column) <= {"role", "max_length", "width"} or case.column.get("form") in ("iso", "epoch")
        for value in own + [pool[index] for index in random.permutation(len(pool))[: None if is_plainest else 12]]:
            calls[role] += 1
            if as_a_request(encoder, [{"value": value}]) != [
                as_a_file(schema, {"value": value}, case.composed_accents)
            ]:
                differences.append((case.column, value))
    assert differences == []
    assert all(4 < calls[role] - fallbacks[role] < calls[role] for role in POOLS), (calls, fallbacks)


@pytest.mark.parametrize("seed", range(8))
def test_any_shape_of_request_and_any_context_read_as_single_rows_do(seed):
    random, values = np.random.default_rng(seed), {}
    columns = [
        make_column("price", "dense", missing=("-1",)),
        make_column("tags", "list", max_length=2, last=True),
        make_column("user", "categorical"),
        make_column("image", "vector", width=3),
        make_column("day", "time", clock="at"),
        make_column("age", "dense"),
        make_column("at", "clock"),
        make_column("when", "time"),
        make_column("site", "categorical", missing=("?",)),
        make_column("title", "text", max_length=2),
    ]
    usual = {
        "dense": [None, 1, -1, 2.5, math.nan],
        "categorical": [None, "a", "?", "a long value", "7"],
        "list": [None, "a", "a|b|c", ""],
        "text": [None, "One", "one two, three"],
        "vector": [None, [1.0, 2.0, 3.0]],
        "time": [None, "2024-03-04", "2024-03-09T07:00:00+02:00"],
        "clock": [None, "05:06"],
    }
    unusual = {"dense": ["3", "NA"], "categorical": [7, 1e10, True], "list": ["['x']", ["y"]], "text": ["été"]}
    for column in columns:
        pool = usual[column.role] + (unusual.get(column.role, []) if seed % 2 else [])
        values[column.name] = [pool[index] for index in random.integers(len(pool), size=12)]
    context = {name: own[0] for name, own in values.items() if random.random() < 0.5 and name != "age"}
    varying = {name: own for name, own in values.items() if name not in context or random.random() < 0.3}
    rows = [dict(zip(varying, row, strict=True)) for row in zip(*varying.values(), strict=True)]
    ragged = [{name: one for name, one in row.items() if row is rows[5] or random.random() < 0.7} for row in rows]
    schema = schema_of(columns)
    encoder, empty = request_encoder(schema), dict.fromkeys(values)
    expected = [as_a_file(schema, context | row) for row in rows]
    assert None not in expected
    for shape in (rows, varying, pd.DataFrame(varying), {name: pd.Series(own) for name, own in varying.items()}):
        assert as_a_request(encoder, shape, context) == expected
    assert as_a_request(encoder, ragged, context) == [as_a_file(schema, empty | context | row) for row in ragged]


def test_typed_columns_read_as_in_a_table():
    frame = pd.DataFrame(
        {
            "narrow": np.array([0.1, 7, np.nan], np.float32),
            "large": [2**62 + 1, 1, 2],
            "nullable": pd.array([1, None, 3], "Int64"),
            "coded": pd.Categorical(["a", None, "b"]),
            "day": pd.to_datetime(["2024-03-04", None, "2024-03-05"]),
        }
    )
    for name in frame:
        for role in ("categorical", "time" if name == "day" else "dense" if name != "coded" else "list"):
            schema = schema_of([make_column(name, role)])
            (block,) = Reader(MemorySource.from_frame(frame, ReadOptions()), ColumnRequest(schema, False)).read((0, 3))
            for shape in (
                frame,
                frame[[name]],
                frame[["large", "narrow"]].assign(**{name: frame[name]}),
                {name: frame[name].array},
            ):
                arrays, _ = request_encoder(schema).encode(as_request(shape, required=True), None)
                np.testing.assert_array_equal(arrays["dense"], block.arrays["dense"])
                np.testing.assert_array_equal(arrays["sparse"], block.keys.T)
