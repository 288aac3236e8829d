"""What users pass as input (paths, globs, folders, DataFrames, dicts) to sources."""

import glob
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from dlrm_pipeline.base.files import as_path
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.options.data import ReadOptions
from dlrm_pipeline.reading import peers
from dlrm_pipeline.reading.input_file import LocalFile
from dlrm_pipeline.reading.source import Source
from dlrm_pipeline.reading.text.delimited import TextSource

_NOT_LOGS = re.compile(r"[._].*|(readme|license).*|.*\.(md|crc|toml)", re.IGNORECASE)
_ARRAYS = (".npz", ".npy")


def natural_order(path: Path) -> list[Any]:
    """Sorts day_2 before day_10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", str(path)))]


def logs_in(folder: Path) -> list[Path]:
    """The files below a folder, without hidden ones, Spark's markers and notes for people."""
    paths = [path for path in folder.rglob("*") if path.is_file()]
    wanted = [path for path in paths if not any(map(_NOT_LOGS.fullmatch, path.relative_to(folder).parts))]
    return sorted(wanted, key=natural_order)


def open_inputs(
    inputs: Any,
    options: ReadOptions,
    expected: Collection[str] = (),
    max_ind_range: int | None = None,
    sort_days: bool = False,
) -> list[list[Source]]:
    """One list of sources for each input: a file or DataFrame alone, or the parts of a folder.

    `expected` holds column names that may come, which helps to tell a header from a row. With `sort_days`, paths
    that differ only in their numbers are put in natural order, as a shell gives day_1, day_10, day_2.
    """
    if isinstance(inputs, list | tuple) and inputs and isinstance(inputs[0], Mapping):
        from dlrm_pipeline.reading.tables import MemorySource

        return [[MemorySource.from_records(inputs, options)]]
    items = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    if not items:
        raise PipelineError("No input was given. Name at least one file.")
    opener = _Opener(options, expected, max_ind_range)
    if all(map(_is_path, items)):
        return [opener.open(path) for path in _paths(items, sort_days)]
    groups: list[list[Source]] = []
    for item in items:
        groups += map(opener.open, _paths([item])) if _is_path(item) else [[_frame(item, options)]]
    return groups


def _is_path(item: Any) -> bool:
    return isinstance(item, str | os.PathLike)


def _frame(frame: Any, options: ReadOptions) -> Source:
    from dlrm_pipeline.reading.tables import MemorySource

    if hasattr(frame, "to_pandas"):
        frame = frame.to_pandas()
    if not hasattr(frame, "columns") or not hasattr(frame, "iloc"):
        raise PipelineError(
            f"Cannot read a {type(frame).__name__} as input. Give paths, a DataFrame or a list of dicts."
        )
    return MemorySource.from_frame(frame, options)


def named_files(inputs: Any) -> list[Path]:
    return _paths([item for item in (inputs if isinstance(inputs, list | tuple) else [inputs]) if _is_path(item)])


def _paths(items: list[Any], sort_days: bool = False) -> list[Path]:
    paths = [path for item in items for match in _matches(os.fspath(item)) for path in _inputs_at(match)]
    if sort_days and len({re.sub(r"[0-9]+|\.(gz|bz2|zst|xz)$", "", str(path)) for path in paths}) == 1:
        paths.sort(key=natural_order)
    if len({path.resolve() for path in paths}) < len(paths):
        repeated = next(path for path in paths if sum(path.samefile(other) for other in paths) > 1)
        raise PipelineError(f"{repeated} is given more than once, which would repeat its rows. Give it once.")
    return peers.peer_files(paths) if paths and all(path.suffix in _ARRAYS for path in paths) else paths


def _matches(pattern: str) -> list[Path]:
    pattern = os.path.expanduser(pattern)
    if os.path.islink(pattern) or "\0" in pattern or not pattern.isprintable():
        as_path(pattern, "An input")
    found = [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True)
    if not found:
        raise PipelineError(f"{pattern} does not exist and matches no file. Check the path.")
    return sorted(map(Path, found), key=natural_order)


def _inputs_at(path: Path) -> list[Path]:
    """A folder of parts is one input. Any other folder stands for its files."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise PipelineError(
            f"{path} is a pipe, a device or a broken link. Inputs are read more than once, so give a regular file."
        )
    files = logs_in(path)
    if not files:
        raise PipelineError(f"The folder {path} holds no logs. Check the path.")
    if all(file.name.startswith("part") for file in files):
        return [path]
    if arrays := [file for file in files if file.suffix in _ARRAYS]:
        return arrays
    children = dict.fromkeys(path / file.relative_to(path).parts[0] for file in files)
    partitioned = any("=" in child.name for child in children)
    return [path] if partitioned else [found for child in children for found in _inputs_at(child)]


class _Opener:
    def __init__(self, options: ReadOptions, expected: Collection[str], max_ind_range: int | None) -> None:
        self.options, self.expected, self.max_ind_range = options, expected, max_ind_range

    def open(self, path: Path) -> list[Source]:
        if not path.is_dir():
            return [self._file(path, {})]
        # Spark writes an empty part for an empty partition.
        parts = [file for file in logs_in(path) if file.stat().st_size] or logs_in(path)
        return [self._file(part, _partition_values(part.relative_to(path))) for part in parts]

    def _file(self, path: Path, constants: dict[str, str]) -> Source:
        if path.suffix in _ARRAYS:
            return peers.PeerSource(path, self.max_ind_range)
        if self.max_ind_range is not None:
            raise PipelineError(f"--max-ind-range is for the reference's .npz files, not {path}. Use --hash-size.")
        try:
            with path.open("rb") as file:
                is_parquet = file.read(4) == b"PAR1"
        except OSError as error:
            raise PipelineError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
        if is_parquet:
            from dlrm_pipeline.reading.parquet import ParquetSource

            source: Source = ParquetSource(LocalFile(path), self.options)
        else:
            source = TextSource(LocalFile(path), self.options, self.expected)
        if not constants:
            return source
        from dlrm_pipeline.reading.partitions import with_partition_columns

        return with_partition_columns(source, constants)


def _partition_values(relative: Path) -> dict[str, str]:
    pairs = [part.split("=", 1) for part in relative.parts[:-1] if "=" in part]
    return {name: unquote(value).replace("__HIVE_DEFAULT_PARTITION__", "") for name, value in pairs}
