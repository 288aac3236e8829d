"""What the arrays hold, against the same work done plainly."""

import csv
import io
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dlrm_pipeline as dp
from dlrm_pipeline.preprocessing import shuffle
from dlrm_pipeline.preprocessing import shuffle as array_writer
from dlrm_pipeline.storage import split as stored_split
from tests.support import AS_READ, CRITEO, assert_same_arrays, criteo_frame, files_of, own_log

MASK = 2**64 - 1


def mix(word):
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 & MASK
    word = (word ^ word >> 27) * 0x94D049BB133111EB & MASK
    return word ^ word >> 31


def documented_key(text):
    data = text.encode()
    if len(data) <= 8:
        return int.from_bytes(data, "little")
    key = mix(len(data))
    for start in range(0, len(data), 8):
        key = mix(key ^ int.from_bytes(data[start : start + 8], "little"))
    return max(key, 1)


def ids_of(prepare, values, **options):
    text = "label,site\n" + "".join(f"{row % 2},{value}\n" for row, value in enumerate(values))
    return prepare(text, categorical="site", **AS_READ | options).arrays["train"]["sparse"][:, 0].tolist()


def test_arrays_equal_a_plain_encoding_fitted_on_training_rows(log, prepare):
    data, frame = prepare(log, randomize="none", min_count=3), criteo_frame(log)
    found = {
        name: np.concatenate([np.load(data.path / split / f"{name}.npy") for split in data.rows])
        for name in data.arrays["train"]
    }
    assert [array.dtype for array in found.values()] == [np.float32, np.int32, np.uint8]
    np.testing.assert_array_equal(found["labels"], frame.label.astype(int))
    np.testing.assert_array_equal(found["dense"], frame[CRITEO[1:14]].replace("", "nan").astype(float))
    for index, name in enumerate(CRITEO[14:]):
        counts = Counter(frame[name][: data.rows["train"]])
        kept = sorted(
            (value for value in counts if value and counts[value] >= 3),
            key=lambda value: (-counts[value], documented_key(value)),
        )
        ids = {"": 0} | {value: number for number, value in enumerate(kept, 2)}
        assert found["sparse"][:, index].tolist() == [ids.get(value, 1) for value in frame[name]]
        assert (
            data.encoder.counts(name).tolist()
            == np.bincount(found["sparse"][: data.rows["train"], index], minlength=2).tolist()
        )


@pytest.mark.parametrize(
    "options", [{}, {"randomize": "day", "split": "kaggle", "keep": "C1"}, {"split_by": "random", "hash_size": 99}]
)
def test_output_is_the_same_for_any_threads_chunks_and_buckets(log, prepare, monkeypatch, options):
    monkeypatch.setattr(stored_split, "MAX_BLOCK_ROWS", 64)
    expected = files_of(prepare(log, threads=1, **options).path)
    monkeypatch.setattr(array_writer, "PAGE_BYTES", 4096)
    monkeypatch.setattr(shuffle, "BUCKET_BYTES", 50_000)
    monkeypatch.setattr(shuffle, "MIN_READ_BYTES", 1)
    for threads, chunk_size in ((2, 30_011), (5, 400_000)):
        assert files_of(prepare(log, threads=threads, chunk_size=chunk_size, **options).path) == expected


def test_values_that_other_tools_merge_stay_apart(prepare):
    values = ["", "00000000", "80000000", "ffffffff", "0", "7", "007", "007.0", "12e45678", "12e45679", "NA", "nan"]
    values += ["18446744073709551615", "18446744073709551614", "9007199254740993", "9007199254740992"]
    ids = ids_of(prepare, values)
    assert ids[0] == 0 and sorted(ids[1:]) == list(range(2, len(values) + 1))


def test_an_integer_id_is_one_category_in_every_spelling_and_type(prepare):
    assert ids_of(prepare, ["7", "7.0", " 7 ", '"7"', "7.000"]) == [2] * 5
    for column in (
        [7, 10**15],
        [7.0, 1e15],
        ["7", str(10**15)],
        [7, "1000000000000000.0"],
        pd.Categorical([7, 10**15]),
    ):
        data = prepare(pd.DataFrame({"label": [0, 1], "site": column}), categorical="site", **AS_READ)
        assert set(data.encoder.keys("site").tolist()) == {documented_key("7"), documented_key(str(10**15))}


def test_hashing_follows_the_documented_function(prepare):
    values = ["a", "", "a much longer value", "café"]
    expected = [2 + mix(documented_key(value)) % 1000 if value else 0 for value in values]
    assert ids_of(prepare, values, min_count=None, hash_size=1000) == expected


NUMBERS = st.one_of(
    st.just(""),
    st.integers(-(10**12), 10**12).map(str),
    st.floats(-1e30, 1e30).map(repr),
    st.floats(-99, 99).map("{:.3f}".format),
)
WORDS = st.text(st.sampled_from('ab07.é€ ,;|"\n\t'), max_size=12)


@given(
    st.lists(st.tuples(st.integers(0, 1), NUMBERS, WORDS, WORDS), min_size=2, max_size=30),
    st.sampled_from(["comma", "semicolon", "pipe"]),
    st.integers(1, 300),
)
@pytest.mark.filterwarnings("ignore::dlrm_pipeline.PipelineWarning")
def test_the_scanner_agrees_with_the_general_reader_and_with_python(prepare, rows, delimiter, chunk_size):
    names, text = ["label", "x", "a", "b"], io.StringIO()
    csv.writer(text, delimiter={"comma": ",", "semicolon": ";", "pipe": "|"}[delimiter]).writerows([names, *rows])
    options = AS_READ | {"dense": "x", "categorical": "a,b", "decimal": "point"}
    scanned = prepare(text.getvalue(), delimiter=delimiter, chunk_size=chunk_size, **options)
    assert_same_arrays(scanned, prepare(pd.DataFrame(rows, columns=names), **options))
    expected = np.array([float(row[1] or "nan") for row in rows], np.float32)
    np.testing.assert_allclose(scanned.arrays["train"]["dense"][:, 0], expected, rtol=1.2e-7)


def test_extend_keeps_every_old_id_and_appends_new_values(prepare):
    old = prepare("label,site\n0,a\n1,a\n0,b\n1,b\n0,b\n1,rare\n", **AS_READ | {"min_count": 2})
    new = prepare("site,label\nc,0\nc,1\nc,0\nc,1\na,0\nonce,1\n", extend=old.path, split="100/0/0", randomize="none")
    assert old.arrays["train"]["sparse"].ravel().tolist() == [3, 3, 2, 2, 2, 1]
    assert new.arrays["train"]["sparse"].ravel().tolist() == [4, 4, 4, 4, 3, 1]
    assert new.encoder.counts("site").tolist() == [0, 2, 3, 3, 4]
    with pytest.raises(dp.PipelineError, match="Leave out --hash-size"):
        prepare("label,site\n0,a\n", extend=old.path, hash_size=9)


def test_summary_counts_what_the_rows_hold(prepare):
    frame = own_log(1000)
    frame.loc[800:849, "site"] = "new"
    summary = prepare(frame).summary()
    assert summary.splits["rows"].tolist() == [800, 100, 100]
    assert summary.splits.loc["val", "click rate"] == frame.clicked[800:900].mean()
    assert summary.columns.loc["price", "missing"] == frame.price[:800].isna().mean()
    assert summary.columns.loc["site", ["distinct", "kept", "unseen in val"]].tolist() == [4, 4, 0.5]
