"""Arrow's types give what their text gives."""

import random
import uuid
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dlrm_pipeline as dp
from dlrm_pipeline.cells import arrow
from dlrm_pipeline.cells.key_text import KeyTextInArrow
from dlrm_pipeline.cells.numbers import key_of
from dlrm_pipeline.encoding.lookups import Dictionary
from dlrm_pipeline.preprocessing.long_values import distinct_texts
from tests.support import AS_READ, assert_same_arrays

pytestmark = pytest.mark.filterwarnings("ignore::dlrm_pipeline.PipelineWarning")
CLICKS = [n % 2 for n in range(12)]
UUIDS = [uuid.UUID(int=7**40 + n % 3) for n in range(12)]
LISTS = [[n % 3, 7][: n % 3] for n in range(12)]


def parquet(**columns):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table({"click": CLICKS} | columns), sink, row_group_size=5)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize("kind", ["int8", "uint16", "int32", "int64", "uint64"])
def test_the_key_of_an_integer_is_that_of_its_digits(kind):
    draw, limits = random.Random(0), np.iinfo(kind)
    near_powers = [sign * 10**power + step for sign in (1, -1) for power in range(20) for step in (-1, 0, 1)]
    drawn = [draw.randrange(limits.min, limits.max) >> draw.randrange(limits.bits) for _ in range(3000)]
    values = [0, None, limits.min, limits.max, *(n for n in near_powers if limits.min <= n <= limits.max), *drawn]
    integers, texts = pa.array(values, kind)[1:], pa.array([None if n is None else str(n) for n in values])[1:]
    keys = arrow.to_keys([integers, texts, texts.dictionary_encode(), integers.dictionary_encode()], len(texts))[0]
    assert (keys == keys[1]).all() and len(set(keys[0].tolist())) == len(set(values[1:]))
    np.testing.assert_array_equal(arrow.to_numbers(integers), np.array(values[1:], float))


WHOLE = [7, None, 0, -3, 10**8, -(10**7), 2**53, 10**18 - 1]


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ([True, False, None] * 7, pa.bool_()),
        ([-0.0, *WHOLE[:-1], -0.0, 2.0**62], pa.float64()),
        ([1, 7, None, 2**24], pa.float32()),
        (WHOLE, pa.decimal128(38, 0)),
        *(([1, 2, None, odd], pa.float64()) for odd in (0.5, np.nan, 2.0**63, -(2.0**63))),
        *(([*WHOLE, large], pa.decimal128(38, 0)) for large in (10**18, -(2**64) + 5, 2**64 + 5, 10**30)),
        ([1, None, Decimal("-12.34"), Decimal("0.07"), 0, 10**9], pa.decimal128(12, 2)),
        ([1, None, Decimal("-0.000000001"), Decimal("123456789.987654321"), 0], pa.decimal128(38, 9)),
    ],
)
def test_flags_floats_and_decimals_give_the_keys_numbers_and_long_values_of_their_text(values, kind):
    typed = pa.array(values, kind)[1:]
    text = arrow.as_text(typed)
    keys = arrow.to_keys([typed, text], len(text))[0]
    assert keys[0].tolist() == keys[1].tolist()
    expected = [np.nan if value is None else float(value) for value in values[1:]]
    np.testing.assert_allclose(arrow.to_numbers(typed), expected, rtol=1e-15)
    long_values = (distinct_texts(KeyTextInArrow(array, keys[0]), Dictionary()) for array in (typed, text))
    assert len({found and found.data.tobytes() for found in long_values}) == 1


def test_typed_ids_flags_and_amounts_are_read_without_their_text(monkeypatch):
    monkeypatch.delattr(arrow, "as_text")
    arrays = [pa.array([1, None, 0]).cast(kind) for kind in (pa.bool_(), pa.float64(), pa.decimal128(38, 0))]
    assert arrow.to_keys(arrays, 3)[0].tolist() == [
        [key_of("true"), 0, key_of("false")],
        *[[ord("1"), 0, ord("0")]] * 2,
    ]
    assert arrow.to_numbers(pa.array([Decimal("1.25")]), decimal=",").tolist() == [1.25]


def test_a_null_is_missing_whatever_bytes_lie_under_it():
    text = pa.array(["1", "2", "3"])
    masked = pa.Array.from_buffers(pa.string(), 3, [pa.py_buffer(b"\x05"), *text.buffers()[1:]])[1:]
    assert arrow.to_keys([masked], 2)[0].tolist() == [[0, ord("3")]]
    np.testing.assert_array_equal(arrow.to_numbers(masked), [np.nan, 3])


@pytest.mark.parametrize(
    ("typed", "plain"),
    [
        ({"click": pa.array(map(Decimal, CLICKS), pa.decimal128(38, 10)), "x": LISTS}, {"x": LISTS}),
        ({"x": pa.array(LISTS, pa.list_view(pa.int64()))}, {"x": LISTS}),
        ({"x": pa.array([id.bytes for id in UUIDS], pa.uuid())}, {"x": list(map(str, UUIDS))}),
        ({"x": pa.array([id.bytes for id in UUIDS], pa.binary(16))}, {"x": [id.hex for id in UUIDS]}),
        ({"x": [b"\0\1", b"\0\2", b"text"] * 4}, {"x": ["0001", "0002", "text"] * 4}),
        ({"x": pa.array(["e\u0301", "\xe9", None] * 4, pa.string_view())}, {"x": ["\xe9", "\xe9", ""] * 4}),
        (
            {"a": [{"b": {"c": "x"}, "d": 0.5}, {"b": None, "d": 1.5}, None] * 4},
            {"a.b.c": ["x", None, None] * 4, "a.d": [0.5, 1.5, None] * 4},
        ),
        ({"a": [[{"id": n} for n in items] or None for items in LISTS]}, {"a.id": LISTS}),
    ],
    ids=["decimal label", "list view", "UUID", "binary", "binary or text", "accents", "struct", "list of structs"],
)
def test_typed_columns_in_parquet_and_in_memory(prepare, typed, plain):
    expected = prepare(parquet(**plain), **AS_READ)
    chunked = pa.concat_tables([pa.table({"click": CLICKS} | typed).slice(start, 6) for start in (0, 6)])
    for inputs in (parquet(**typed), chunked):
        data = prepare(inputs, **AS_READ)
        assert_same_arrays(data, expected)
        assert data.encoder.digest() == expected.encoder.digest()


UNION = pa.UnionArray.from_sparse(pa.array([0] * 12, pa.int8()), [pa.array(range(12))])


def test_a_type_with_no_text_is_refused_unless_it_is_ignored(prepare):
    table = pa.table({"site": ["a", "b", "c"] * 4, "x": UNION, "label": CLICKS})
    with pytest.raises(dp.PipelineError, match=r"Column x has values of type sparse_union.*--ignore"):
        prepare(table)
    assert sum(prepare(table, ignore="x").rows.values()) == 12


def test_large_nullable_ids_of_a_table_stay_apart(prepare):
    table = pa.table({"click": CLICKS, "user_id": [None] * 4 + [2**62 + n for n in range(8)]})
    assert prepare(table, **AS_READ).encoder.counts("user_id").tolist() == [4, 0] + [1] * 8


def written(table, **settings):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(table), sink, **settings)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize("encoding", ["DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"])
def test_delta_encoded_text_is_read(prepare, encoding):
    table = {"site": sorted("abc" * 400), "clicked": CLICKS * 100}
    file = written(table, use_dictionary=False, column_encoding={"site": encoding})
    assert_same_arrays(prepare(file, **AS_READ), prepare(pa.table(table), **AS_READ))


def test_a_page_whose_checksum_differs_is_refused(prepare):
    table = {"site": [f"site-{n}" for n in range(12)], "clicked": CLICKS}
    file = written(table, compression="none", write_page_checksum=True, write_statistics=False)
    with pytest.raises(dp.PipelineError, match="checksum"):
        prepare(file.replace(b"site-7", b"site-8"))


def test_int96_times_keep_their_year(prepare):
    table = {"until": np.array(["9999-12-31T23", "1500-01-01T05", "2024-03-04T01"] * 4, "datetime64[us]")}
    file = written(table | {"clicked": CLICKS}, use_deprecated_int96_timestamps=True, store_schema=False)
    data = prepare(file, **AS_READ, split_by="order", keep="until")
    hours = data.encoder.keys("until.hour")[data.arrays["train"]["sparse"][:3, 0] - 2]
    assert [int(key).to_bytes(8, "little").rstrip(b"\0") for key in hours] == [b"23", b"5", b"1"]
