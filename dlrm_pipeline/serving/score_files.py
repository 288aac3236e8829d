"""Files of scores, as CSV or Parquet: writing them, and recognising one that `predict` wrote."""

import csv
import io
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from dlrm_pipeline.errors import PipelineError, warn
from dlrm_pipeline.reading.inputs import named_files
from dlrm_pipeline.reading.values.arrow import TEXT, kept_text

_FORMULA, _NUMBER = r"^(?:[\t\r]|\s*[-+=@])", r"^[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?$"
_QUOTED_CELL, _SCORE_CELL = rb'"(?:[^"]|"")*+",', rb"(-?[\d.]+(?:e[-+]?\d+)?)"
_BYTES_TO_RECOGNISE = 4 << 20
_MARK = "user.dlrm-pipeline.scores"


def _parquet_mark(command: str) -> dict[bytes, bytes]:
    return {b"written by": f"dlrm-pipeline {command}".encode()}


def check_output(out: Path, inputs: Sequence[Any], command: str, may_replace: Callable[[], bool]) -> None:
    """Refuse an `--out` that is among the files of `inputs`, or that holds something to keep."""
    if out.suffix not in (".csv", ".parquet"):
        raise PipelineError(f"--out must end in .csv or .parquet, and {out} does not.")
    if out.exists() and any(out.samefile(path) for given in inputs for path in named_files(given)):
        raise PipelineError(f"{out} is one of the inputs. Choose another --out.")
    if out.exists() and not may_replace():
        raise PipelineError(
            f"{out} exists and does not hold scores as {command} writes them. Pass --overwrite, or choose another "
            "--out."
        )


def mark_as_ours(path: Path) -> None:
    """Note the file's size in an extended attribute, where the file system has those."""
    with suppress(AttributeError, OSError):
        os.setxattr(path, _MARK, str(path.stat().st_size).encode())


def written_by_predict(path: Path, keep: Sequence[str], outputs: Sequence[str]) -> bool:
    """Whether a file has our mark, or else is exactly in the form that the functions below write."""
    with suppress(AttributeError, OSError):
        if os.getxattr(path, _MARK) == str(path.stat().st_size).encode():
            return True
    try:
        if not path.stat().st_size:
            return True
        if path.suffix == ".csv":
            return _is_our_csv(path, outputs)
        schema = pyarrow.parquet.read_schema(path)
        if schema.metadata:
            return schema.metadata == _parquet_mark("predict")
        return schema.names == [*keep, *outputs] and schema.types[-1] == pa.float32()  # As the first release did.
    except (OSError, ValueError, csv.Error, pa.ArrowException):
        return False


def _is_our_csv(path: Path, outputs: Sequence[str]) -> bool:
    """The header is bare, every kept cell is quoted, and each score has the shortest digits of a float32."""
    with path.open("rb") as file:
        header, text = file.readline(_BYTES_TO_RECOGNISE), file.read(_BYTES_TO_RECOGNISE)
    kept = next(csv.reader([header.decode()]))[: -len(outputs)]
    if header != _header([*kept, *map(escape_formula, outputs)]):
        return False
    row = re.compile(_QUOTED_CELL * len(kept) + b",".join([_SCORE_CELL] * len(outputs)) + b"\n")
    position, scores = 0, list[str]()
    while found := row.match(text, position):
        position = found.end()
        scores += map(bytes.decode, found.groups())
    if position < len(text) and (len(text) < _BYTES_TO_RECOGNISE or position < len(text) // 2):
        return False
    # Numbers that a person typed or rounded are the shortest digits of a float32 too, but are much shorter.
    is_precise = bool(kept) or not scores or max(map(len, scores)) >= len("0.1234567")
    return is_precise and all(float(str(np.float32(score))) == float(score) for score in scores[:1000])


def _header(names: list[str]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerow(names)
    return text.getvalue().encode()


def write_parquet(tables: Iterator[Any], path: Path, kept: Sequence[str], outputs: Sequence[str], command: str) -> None:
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


def write_csv(
    tables: Iterable[Any], path: Path, kept: Sequence[str], outputs: Sequence[str], allow_formulas: bool
) -> None:
    names = [name if allow_formulas else escape_formula(name) for name in (*kept, *outputs)]
    changed = sum(new != old for new, old in zip(names, (*kept, *outputs), strict=True))
    with path.open("wb") as file:
        file.write(_header(names))
        for table in tables:
            for index in range(len(kept)):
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
