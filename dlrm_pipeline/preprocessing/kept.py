"""Raw columns that are saved with the validation and test rows, for slicing metrics."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.ipc
import pyarrow.parquet

from dlrm_pipeline.preprocessing.chunks import Chunk
from dlrm_pipeline.preprocessing.splits import Splitter
from dlrm_pipeline.reading.values.arrow import TEXT, kept_text

_GROUP_ROWS = 1 << 18


def save_kept(arrays: list[Any], names: Sequence[str], chunk_path: Path) -> None:
    batch = pa.record_batch(list(map(kept_text, arrays, names)), names=list(names))
    with pa.ipc.new_file(str(chunk_path.with_suffix(".kept")), batch.schema) as writer:
        writer.write_batch(batch)


def gather_kept(chunks: list[Chunk], splitter: Splitter, split: int, names: tuple[str, ...], path: Path) -> None:
    """Task: write one split's kept columns, in row groups that do not depend on the chunks."""
    schema = pa.schema([(name, TEXT) for name in names])
    pending = schema.empty_table()
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        for chunk in chunks:
            with pa.ipc.open_file(str(chunk.path.with_suffix(".kept"))) as file:
                rows = file.read_all().filter(chunk.splits(splitter) == split)
            pending = pa.concat_tables([pending, rows])
            while len(pending) >= _GROUP_ROWS:
                writer.write_table(pending.slice(0, _GROUP_ROWS).combine_chunks())
                pending = pending.slice(_GROUP_ROWS)
        writer.write_table(pending.combine_chunks())
