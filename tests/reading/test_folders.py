"""Folders of parts, partition columns, and tables that keep a log of their files."""

import gzip
import sys

import numpy as np
import pyarrow as pa
import pytest

import dlrm_pipeline as dp
from tests.support import AS_READ, assert_same_arrays, numbered

pytestmark = pytest.mark.filterwarnings("ignore::dlrm_pipeline.PipelineWarning")
WRITERS = {
    "csv": lambda frame: frame.to_csv(index=False).encode(),
    "json": lambda frame: frame.to_json(orient="records", lines=True).encode(),
    "parquet": lambda frame: frame.to_parquet(index=False),
}


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


@pytest.mark.parametrize("kind", WRITERS)
def test_partitions_are_columns_however_they_are_named(prepare, tmp_path, kind):
    root, frame = tmp_path / "run=5" / "logs", numbered(30)
    for domain, rows in (("a%2Fb", frame[:10]), ("point.md", frame[10:])):
        write(root / f"domain={domain}" / "_date=1" / f"part-0.{kind}", WRITERS[kind](rows))
    write(root / "domain=point.md" / "_date=1" / "part-1.gz", gzip.compress(b""))
    for ignored in ("_SUCCESS", "_temporary/part-0", "README.md"):
        write(root / ignored, b"not a log")
    options = AS_READ | {"categorical": "domain,_date"}
    expected = prepare(frame.assign(domain=["a/b"] * 10 + ["point.md"] * 20, _date=1), **options)
    from_a_shell = sorted(root.glob("domain=*"))
    for given in (root, root / "domain=*", root / "*", root / "**", root / "*" / "*" / f"*.{kind}", from_a_shell):
        data = prepare(given, **options)
        assert data.schema.columns == expected.schema.columns
        assert_same_arrays(data, expected)
    (batch,) = dp.StreamingDataset(root / "domain=point.md", expected.encoder, shuffle_buffer=0)
    np.testing.assert_array_equal(batch.sparse, expected.arrays["train"]["sparse"][10:])


def test_a_file_that_is_also_in_a_given_folder_is_an_error(prepare, tmp_path):
    write(tmp_path / "logs" / "part-0.csv", WRITERS["csv"](numbered(9)))
    with pytest.raises(dp.PipelineError, match="more than once"):
        prepare([tmp_path / "logs", tmp_path / "logs" / "part-0.csv"])


def test_a_delta_table_gives_its_current_rows(prepare, tmp_path):
    deltalake, table, frame = pytest.importorskip("deltalake"), tmp_path / "lake" / "table", numbered(60)
    frame["country"] = ["a b%"] * 30 + ["us"] * 30
    deltalake.write_deltalake(table, pa.table(frame.assign(amount=-1)), partition_by="country")
    deltalake.write_deltalake(table, pa.table(frame[:30]), mode="overwrite")
    deltalake.DeltaTable(table).create_checkpoint()
    deltalake.write_deltalake(table, pa.table(frame[30:].assign(price=0.5)), mode="append", schema_mode="merge")
    expected = prepare(frame.assign(price=[np.nan] * 30 + [0.5] * 30), **AS_READ)
    for given in (table, table.parent):
        assert_same_arrays(prepare(given, **AS_READ), expected)
    with pytest.raises(dp.PipelineError, match="Give the table's own folder"):
        prepare(table / "country=*")
    for file in (table / "country=us").glob("part*"):
        file.unlink()
    with pytest.raises(dp.PipelineError, match="which is not in its folder"):
        prepare(table)


def test_a_delta_table_that_marks_rows_as_deleted_is_refused(prepare, tmp_path):
    configuration = {"delta.enableDeletionVectors": "true"}
    pytest.importorskip("deltalake").write_deltalake(tmp_path / "t", pa.table(numbered(9)), configuration=configuration)
    with pytest.raises(dp.PipelineError, match="deletion vectors"):
        prepare(tmp_path / "t")


@pytest.mark.parametrize(
    ("marker", "words"),
    [
        ("_delta_log/00000000000000000000.json", r"is a Delta table.*pip install '\.\[delta\]'"),
        ("metadata/v1.metadata.json", "is an Iceberg table"),
        (".hoodie/hoodie.properties", "is a Hudi table"),
    ],
)
def test_a_table_whose_log_cannot_be_read_is_refused(prepare, tmp_path, monkeypatch, marker, words):
    monkeypatch.setitem(sys.modules, "deltalake", None)
    write(tmp_path / "table" / "part-0.parquet", WRITERS["parquet"](numbered(9)))
    write(tmp_path / "table" / marker, b"{}")
    with pytest.raises(dp.PipelineError, match=words):
        prepare(tmp_path / "table")
