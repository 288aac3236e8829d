"""One side table: held in memory, indexed by its key, and saved as a Parquet file of the encoder."""

import json
import uuid
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from dlrm_pipeline.cells import accents, arrow
from dlrm_pipeline.encoding.lookups import Dictionary
from dlrm_pipeline.errors import BadValue, PipelineError
from dlrm_pipeline.options.preprocessing import ReadOptions
from dlrm_pipeline.reading.input_file import LocalFile
from dlrm_pipeline.reading.parquet import ParquetSource
from dlrm_pipeline.reading.source import FieldRequest, Source

_PIECE_BYTES = 16 << 20


@dataclass
class _Loaded:
    """What one process has read and parsed of a table. Threads may fill in the same entry twice."""

    arrays: dict[str, Any] = field(default_factory=dict)
    derived: dict[Any, Any] = field(default_factory=dict)


@lru_cache(maxsize=16)
def _loaded_in_worker(token: str) -> _Loaded:
    """Every task of a cluster's worker gets a copy of a table's description. They all share one copy of its rows."""
    return _Loaded()


class SideTable:
    """Columns go by their joined names. Row -1 stands for a key that the table lacks, and has no values."""

    def __init__(
        self, parts: Sequence[Source], key: str, own_key: str, columns: dict[str, str], unread: Collection[str] = ()
    ) -> None:
        """`key` is the column of the joined rows that holds the values of the table's column `own_key`.

        `columns` maps each joined name to the table's own. Those in `unread` are not loaded until they are asked for.
        """
        self.parts, self.key, self.own_key, self.columns, self.unread = parts, key, own_key, columns, unread
        self.name = parts[0].name + (" and the files beside it" if len(parts) > 1 else "")
        self.added = list(columns)
        """The columns that the training rows got from this table, and did not have themselves."""
        self.decimal, self.grouping, self._has_decimal_mark = ".", False, False
        self.token, self._loaded = uuid.uuid4().hex, _Loaded()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_loaded"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _loaded=_loaded_in_worker(state["token"]))

    def cached(self, name: Any, compute: Any) -> Any:
        """The result of `compute()`, worked out once in each process."""
        if name not in self._loaded.derived:
            self._loaded.derived[name] = compute()
        return self._loaded.derived[name]

    @cached_property
    def identity(self) -> Any:
        return [[part.identity() for part in self.parts], self.key, self.own_key, self.columns]

    def __len__(self) -> int:
        return len(self.key_text)

    @property
    def key_text(self) -> Any:
        return self._own_array(self.own_key)

    @property
    def own_keys(self) -> np.ndarray:
        """uint64 [rows]"""
        return _keys(self.key_text, ".", True)

    def key_of(self, row: int) -> str:
        """A row's key as text, for a message."""
        return str(arrow.as_text(self.key_text.slice(row, 1))[0].as_py()[:60])

    def array(self, name: str) -> Any:
        """A column as Arrow holds it: text, if the file is text."""
        return self._own_array(self.columns[name])

    def _own_array(self, own: str) -> Any:
        if own not in self._loaded.arrays:
            self.load([name for name in self.columns if name not in self.unread or self.columns[name] == own])
        return self._loaded.arrays[own]

    def load(self, names: Sequence[str]) -> None:
        arrays = self._read([self.own_key, *(self.columns[name] for name in names)])
        if not arrays[self.own_key].equals(self._loaded.arrays.get(self.own_key, arrays[self.own_key])):
            raise PipelineError(f"{self.name} changed while it was being read. Run the command again.")
        self._loaded.arrays = arrays | self._loaded.arrays

    def _read(self, names: list[str]) -> dict[str, Any]:
        """The rows that have a key. The key's column comes first."""
        blocks = []
        for part in self.parts:
            request = FieldRequest((), (), [part.columns.index(name) for name in names], len(part.columns))
            for cells in (cells for piece in part.pieces(_PIECE_BYTES) for cells in part.cells(piece, request)):
                for row, problem in sorted(cells.problems.items()):
                    if any(cells.values(row)):
                        raise BadValue(f"{cells.place(row)}: {problem.description}. {problem.remedy}.")
                if part.delimiter == ";" or part.options.decimal == "comma":
                    cells.texts[0] = _without_decimal_comma(cells.texts[0])
                has_key = _keys(cells.texts[0], ".", True) != 0
                has_key[list(cells.problems)] = False
                blocks.append(cells.texts if has_key.all() else [array.filter(has_key) for array in cells.texts])
        if not any(len(block[0]) for block in blocks):
            raise PipelineError(f"{self.name} has no row with a value in its key {self.own_key}. Check the file.")
        return {name: _concatenated(arrays) for name, arrays in zip(names, zip(*blocks, strict=True), strict=True)}

    @property
    def index(self) -> Dictionary:
        """A dictionary from each key to the number of its row, counted from 1."""
        index: Dictionary = self.cached("index", self._build_index)
        return index

    def _build_index(self) -> Dictionary:
        index = Dictionary()
        codes = index.add(self.own_keys)
        if repeats := len(codes) + 1 - index.size:
            row = int(np.flatnonzero(codes != np.arange(1, len(codes) + 1))[0])
            raise PipelineError(
                f"{self.name} has more than one row whose {self.own_key} is {self.key_of(row)!r}: {repeats:,} of "
                "its rows repeat a key. Keep one row for each key, or for a table of clicks, pass --clicks."
            )
        return index

    def rows(self, keys: np.ndarray) -> np.ndarray:
        """The row of each of some uint64 keys, or -1."""
        return np.maximum(self.index.find(np.ascontiguousarray(keys)), 0) - 1

    def has_any(self, keys: Any) -> bool:
        """Whether it has a row for any key of an Arrow array."""
        return bool((self.rows(_keys(keys, ".", True)) >= 0).any())

    def choose_decimal_mark(self, names: Collection[str]) -> None:
        """Find the table's own decimal mark from these columns. It may differ from that of the rows."""
        if not self._has_decimal_mark:
            first = self.parts[0]
            first.choose_decimal_mark([first.columns.index(self.columns[name]) for name in names], False)
            self.decimal, self.grouping, self._has_decimal_mark = first.decimal, first.grouping, True

    def numbers(self, name: str) -> np.ndarray:
        """float32 [rows + 1], with infinity where a value is no number."""

        def parse() -> np.ndarray:
            with np.errstate(over="ignore"):
                return np.append(arrow.to_numbers(self.array(name), self.decimal, self.grouping), np.nan).astype("f4")

        return np.asarray(self.cached(("numbers", name, self.decimal, self.grouping), parse))

    def keys(self, name: str, compose_accents: bool) -> np.ndarray:
        """uint64 [rows + 1]"""

        def parse() -> np.ndarray:
            return np.append(_keys(self.array(name), self.decimal, compose_accents), np.uint64(0))

        return np.asarray(self.cached(("keys", name, self.decimal, compose_accents), parse))

    def take(self, name: str, rows: np.ndarray) -> Any:
        return self.array(name).take(pa.array(rows, mask=rows < 0))

    def text(self, name: str, rows: np.ndarray) -> list[str]:
        return [(cell or "").strip() for cell in arrow.as_text(self.take(name, rows)).to_pylist()]


def _keys(array: Any, decimal: str, compose_accents: bool) -> np.ndarray:
    keys: np.ndarray = arrow.to_keys([accents.compose(array) if compose_accents else array], len(array), decimal)[0][0]
    return keys


def _without_decimal_comma(keys: Any) -> Any:
    """The key 7,0 is 7."""
    import pyarrow.compute as pc

    return pc.replace_substring_regex(arrow.as_text(keys), r"^(-?\d+),0+$", r"\1")


def _concatenated(arrays: Sequence[Any]) -> Any:
    """Columns of text, and those whose blocks differ in type, become plain text."""
    kind = arrays[0].type
    is_encoded = pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind)
    if is_encoded or kind in (pa.string(), pa.string_view()) or any(array.type != kind for array in arrays):
        arrays = list(map(arrow.as_text, arrays))
    return pa.concat_arrays(arrays)


_METADATA_KEY = b"dlrm_pipeline"


def save_table(table: SideTable, names: Collection[str], path: Path, with_rows: bool = True) -> None:
    """Write the key, and those of its columns that are among `names`.

    With no rows it still says which columns it adds, and so which ones a file with no header lacks.
    """
    arrays = {table.key: table.key_text} | {name: table.array(name) for name in table.columns if name in names}
    metadata = {"decimal": "comma" if table.decimal == "," else "point", "added": table.added}
    written = pa.table(arrays, metadata={_METADATA_KEY: json.dumps(metadata)})
    pyarrow.parquet.write_table(written if with_rows else written.slice(0, 0), path, compression="zstd")


def read_table(path: Path, ignored: Collection[str]) -> SideTable:
    """All its rows are read at once, so that the folder is no longer needed."""
    metadata = json.loads(pyarrow.parquet.read_schema(path).metadata[_METADATA_KEY])
    source = ParquetSource(LocalFile(path), ReadOptions(decimal=metadata["decimal"]))
    key, *names = source.columns
    table = SideTable([source], key, key, dict(zip(names, names, strict=True)), ignored)
    # The digest of the encoder stands for its content.
    table.name, table.added, table.identity = f"the saved table of {key}", metadata["added"], None
    if source.rows:
        table.load(names)
        table.choose_decimal_mark(())
    return table
