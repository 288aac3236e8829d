"""Raw columns that are saved with the validation and test rows, for slicing metrics."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.ipc
import pyarrow.parquet

from dlrm_pipeline.cells.arrow import TEXT, kept_text

_GROUP_ROWS = 1 << 18


def save_kept(arrays: list[Any], names: Sequence[str], path: Path) -> None:
    batch = pa.record_batch(list(map(kept_text, arrays, names)), names=list(names))
    with pa.ipc.new_file(str(path), batch.schema) as writer:
        writer.write_batch(batch)


def gather_kept(parts: Iterable[tuple[Path, np.ndarray]], names: tuple[str, ...], path: Path) -> None:
    """Join the masked rows of files from `save_kept`, in row groups that do not depend on how the rows were cut."""
    schema = pa.schema([(name, TEXT) for name in names])
    pending = schema.empty_table()
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        for part, mask in parts:
            with pa.ipc.open_file(str(part)) as file:
                rows = file.read_all().filter(mask)
            pending = pa.concat_tables([pending, rows])
            while len(pending) >= _GROUP_ROWS:
                writer.write_table(pending.slice(0, _GROUP_ROWS).combine_chunks())
                pending = pending.slice(_GROUP_ROWS)
        writer.write_table(pending.combine_chunks())
