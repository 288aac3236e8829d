"""A side table as a Parquet file of the encoder. Its first column is the key."""

import json
from collections.abc import Collection
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet

from dlrm_pipeline.encoding.joins.table import SideTable
from dlrm_pipeline.options.data import ReadOptions
from dlrm_pipeline.reading.input_file import LocalFile
from dlrm_pipeline.reading.parquet import ParquetSource

_METADATA_KEY = b"dlrm_pipeline"


def save_table(table: SideTable, names: Collection[str], path: Path) -> None:
    """Write the key, and those of its columns that are among `names`."""
    arrays = {table.key: table.key_text} | {name: table.array(name) for name in table.columns if name in names}
    metadata = {"decimal": "comma" if table.decimal == "," else "point", "added": table.added}
    pyarrow.parquet.write_table(
        pa.table(arrays, metadata={_METADATA_KEY: json.dumps(metadata)}), path, compression="zstd"
    )


def read_table(path: Path, ignored: Collection[str]) -> SideTable:
    """All its rows are read at once, so that the folder is no longer needed."""
    metadata = json.loads(pyarrow.parquet.read_schema(path).metadata[_METADATA_KEY])
    source = ParquetSource(LocalFile(path), ReadOptions(decimal=metadata["decimal"]))
    key, *names = source.columns
    table = SideTable([source], key, key, dict(zip(names, names, strict=True)), ignored)
    # The digest of the encoder stands for its content.
    table.name, table.added, table.identity = f"the saved table of {key}", metadata["added"], None
    table.load(names)
    table.choose_decimal_mark(())
    return table
