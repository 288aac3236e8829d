"""Files of scores, as CSV or Parquet. Each is marked, so that the same command may replace it."""

import csv
import io
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from dlrm_pipeline.base import files
from dlrm_pipeline.cells.arrow import TEXT, kept_text
from dlrm_pipeline.errors import PipelineError, warn
from dlrm_pipeline.reading.inputs import named_files

_FORMULA, _NUMBER = r"^(?:[\t\r]|\s*[-+=@])", r"^[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?$"
_MARK = "user.dlrm-pipeline.scores"


def _parquet_mark(command: str) -> dict[bytes, bytes]:
    return {b"written by": f"dlrm-pipeline {command}".encode()}


def check_output(out: Path, inputs: Sequence[Any], command: str, overwrite: bool) -> None:
    """Refuse an `--out` that is among the files of `inputs`, or that holds something to keep."""
    if out.suffix not in (".csv", ".parquet"):
        raise PipelineError(f"--out must end in .csv or .parquet, and {out} does not.")
    if out.exists() and any(out.samefile(path) for given in inputs for path in named_files(given)):
        raise PipelineError(f"{out} is one of the inputs. Choose another --out.")
    if out.exists() and not overwrite and not is_marked(out, command):
        raise PipelineError(
            f"{out} exists and does not hold scores that {command} wrote. Pass --overwrite, or choose another --out."
        )


def write_scores(
    tables: Iterator[Any], out: Path, kept: Sequence[str], outputs: Sequence[str], command: str, allow_formulas: bool
) -> None:
    """Write the file in the format of its suffix, and mark it. A CSV file's mark is an extended attribute."""
    with files.locked(out), files.replacing(out) as partial:
        if out.suffix == ".csv":
            _write_csv(tables, partial, kept, outputs, allow_formulas)
        else:
            _write_parquet(tables, partial, kept, outputs, command)
        with suppress(AttributeError, OSError):
            os.setxattr(partial, _MARK, _mark(partial, command))


def is_marked(path: Path, command: str) -> bool:
    """Whether a file is empty, or was written by this command and not changed since."""
    with suppress(AttributeError, OSError):
        if os.getxattr(path, _MARK) == _mark(path, command):
            return True
    with suppress(OSError, pa.ArrowException):
        return not path.stat().st_size or pyarrow.parquet.read_schema(path).metadata == _parquet_mark(command)
    return False


def _mark(path: Path, command: str) -> bytes:
    return f"{command} {path.stat().st_size}".encode()


def _header(names: list[str]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerow(names)
    return text.getvalue().encode()


def _write_parquet(
    tables: Iterator[Any], path: Path, kept: Sequence[str], outputs: Sequence[str], command: str
) -> None:
    first = next(tables, None)
    schema = (
        first.schema
        if first is not None
        else pa.schema([*((name, TEXT) for name in kept), *((name, pa.float32()) for name in outputs)])
    )
    with pyarrow.parquet.ParquetWriter(path, schema.with_metadata(_parquet_mark(command))) as writer:
        for table in itertools.chain([] if first is None else [first], tables):
            try:
                writer.write_table(table.cast(schema))
            except pa.ArrowException as error:
                raise PipelineError(f"A kept column's type differs between inputs ({error}). Write a .csv.") from error


def escape_formula(text: str) -> str:
    """A leading apostrophe makes a spreadsheet show text that it would otherwise run."""
    return f"'{text}" if re.search(_FORMULA, text) and not re.search(_NUMBER, text) else text


def _write_csv(
    tables: Iterable[Any], path: Path, kept: Sequence[str], outputs: Sequence[str], allow_formulas: bool
) -> None:
    names = [name if allow_formulas else escape_formula(name) for name in (*kept, *outputs)]
    changed = sum(new != old for new, old in zip(names, (*kept, *outputs), strict=True))
    with path.open("wb") as file:
        file.write(_header(names))
        for table in tables:
            for index in (index for index in range(len(kept)) if not pa.types.is_integer(table.field(index).type)):
                text = kept_text(table.column(index).combine_chunks(), names[index])
                if not allow_formulas:
                    risky = pc.and_not(
                        pc.match_substring_regex(text, _FORMULA), pc.match_substring_regex(text, _NUMBER)
                    )
                    changed += pc.sum(risky).as_py() or 0
                    text = pc.if_else(risky, pc.utf8_replace_slice(text, 0, 0, "'"), text)
                table = table.set_column(index, names[index], text)
            pyarrow.csv.write_csv(table, file, pyarrow.csv.WriteOptions(include_header=False))
    if changed:
        warn(
            f"{changed:,} kept values begin like a spreadsheet formula, and were given a leading apostrophe. To keep "
            "them as they are, pass --allow-formulas or write .parquet."
        )
