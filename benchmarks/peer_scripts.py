"""What a practitioner would write with pyarrow or polars: `python -m benchmarks.peer_scripts NAME LOG OUT`.

The two whole scripts parse, number each column's values, shuffle and save. They check nothing.
"""

import gzip
import shutil
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.dataset  # `parquet.read_table` would import it while it is timed.
from pyarrow import csv, parquet

NUMBERS, CATEGORIES = [f"I{number}" for number in range(1, 14)], [f"C{number}" for number in range(1, 27)]
NAMES = ["label", *NUMBERS, *CATEGORIES]


def read_table(log: str) -> Any:
    """A Criteo log in any of the forms that `save_as` writes, with declared types."""
    if log.endswith(".parquet"):
        return parquet.read_table(log)
    types = {name: pyarrow.string() if name in CATEGORIES else pyarrow.int32() for name in NAMES}
    if log.endswith(".csv"):
        return csv.read_csv(log, convert_options=csv.ConvertOptions(column_types=types))
    return csv.read_csv(
        log,
        csv.ReadOptions(column_names=NAMES),
        csv.ParseOptions(delimiter="\t", quote_char=False),
        csv.ConvertOptions(column_types=types),
    )


def save_as(log: Path, path: Path) -> None:
    """A plain log as gzip at the usual level, as CSV with every id in quotes, or as Parquet, by the suffix."""
    if path.suffix == ".gz":
        with log.open("rb") as plain, gzip.open(path, "wb", compresslevel=6) as packed:
            shutil.copyfileobj(plain, packed, 1 << 20)
    else:
        {".csv": csv.write_csv, ".parquet": parquet.write_table}[path.suffix](read_table(str(log)), path)


def parse_only(log: str, _: Path) -> Any:
    """Prints the seconds of the call alone, without starting Python or importing."""
    started = time.perf_counter()
    table = read_table(log)
    print(time.perf_counter() - started)
    return table


def with_pyarrow(log: str, out: Path) -> None:
    table = parse_only(log, out)
    ids = [table[name].dictionary_encode().combine_chunks().indices.to_numpy() for name in CATEGORIES]
    _save(out, table["label"].to_numpy(), [table[name].to_numpy() for name in NUMBERS], ids)


def with_polars(log: str, out: Path) -> None:
    import polars

    types = {name: polars.Categorical if name in CATEGORIES else polars.Int32 for name in NAMES}
    frame = polars.read_csv(log, separator="\t", has_header=False, schema=types, quote_char=None)
    ids = [frame[name].to_physical().fill_null(0).to_numpy() for name in CATEGORIES]
    _save(out, frame["label"].to_numpy(), [frame[name].to_numpy() for name in NUMBERS], ids)


def _save(out: Path, labels: np.ndarray, numbers: list[np.ndarray], ids: list[np.ndarray]) -> None:
    order = np.random.default_rng(0).permutation(len(labels))
    out.mkdir()
    np.save(out / "labels.npy", labels.astype(np.uint8)[order])
    np.save(out / "dense.npy", np.stack(numbers, 1, dtype=np.float32).take(order, 0))
    np.save(out / "sparse.npy", np.stack(ids, 1, dtype=np.int32).take(order, 0))


if __name__ == "__main__":
    {"parse": parse_only, "pyarrow": with_pyarrow, "polars": with_polars}[sys.argv[1]](sys.argv[2], Path(sys.argv[3]))
