"""A Delta table: the Parquet files of its current version, as its log lists them."""

import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from dlrm_pipeline.errors import PipelineError, import_extra
from dlrm_pipeline.reading.formats import unread
from dlrm_pipeline.reading.input_file import InputFile, natural_order

_VERSIONED = re.compile(r"_delta_log/(\d{20})\.(checkpoint\.parquet$)?")
_EXPORT = "Export its current rows as Parquet, or pass them as an Arrow table"


def current_files(name: str, files: Mapping[str, InputFile]) -> list[tuple[InputFile, dict[str, str]]]:
    """Each file, with the columns that it may lack: the partitions, and as empty those added since it was written.

    `files` holds all the files below the table's folder, by their paths in it.
    """
    try:
        deltalake = import_extra("deltalake", "delta")
    except PipelineError as error:
        raise PipelineError(f"{name} is a Delta table. {error}") from error
    import pyarrow as pa

    from dlrm_pipeline.cells import arrow
    from dlrm_pipeline.cells.arrow import leaves

    with tempfile.TemporaryDirectory() as folder:
        try:
            _copy_log(files, Path(folder))
            table = deltalake.DeltaTable(folder)
            _check_features(name, table)
            actions = pa.table(table.get_add_actions(flatten=True))
            empty = {leaf.name: "" for leaf in leaves(pa.schema(table.schema().to_arrow()))}
            partitions = {
                column: arrow.kept_text(actions[f"partition.{column}"].combine_chunks(), column).to_pylist()
                for column in (table.metadata().partition_columns if len(actions) else ())
            }
        except (OSError, deltalake.exceptions.DeltaError) as error:
            reason = str(error).partition("\n")[0].rstrip(".")  # A backtrace of deltalake's may follow.
            raise PipelineError(f"Cannot read the log of the Delta table {name}: {reason}. {_EXPORT}.") from error
    paths, written = [unquote(path) for path in actions["path"].to_pylist()], actions["modification_time"].to_pylist()
    if not paths:
        raise PipelineError(f"The Delta table {name} holds no rows. Leave it out.")
    if lost := [path for path in paths if path not in files]:
        raise PipelineError(f"The Delta table {name} lists {lost[0]}, which is not in its folder. Copy it again.")
    order = sorted(
        range(len(paths)), key=lambda row: (natural_order(paths[row].rpartition("/")[0]), written[row], paths[row])
    )
    return [(files[paths[row]], empty | {key: values[row] for key, values in partitions.items()}) for row in order]


def _copy_log(files: Mapping[str, InputFile], folder: Path) -> None:
    """deltalake reads a copy from the last checkpoint on, so that it needs no credentials of its own."""
    versions = {path: found for path in files if (found := _VERSIONED.match(path))}
    first = max((found[1] for found in versions.values() if found[2]), default="")
    sidecars = [path for path in files if re.fullmatch(r"_delta_log/_sidecars/[^/]+", path)]
    for path in [*sidecars, *(path for path, found in versions.items() if found[1] >= first and path.count("/") == 1)]:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        with files[path].open() as source, (folder / path).open("wb") as copy:
            shutil.copyfileobj(source, copy, 1 << 20)


def _check_features(name: str, table: Any) -> None:
    """With either feature, the Parquet files alone would give wrong rows or wrong names."""
    if table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
        raise unread.refusal(name, "a Delta table with column mapping", _EXPORT)
    if "deletionVectors" in (table.protocol().reader_features or ()):
        raise unread.refusal(name, "a Delta table with deletion vectors", _EXPORT)
