"""What it costs to keep the text of values over 8 bytes: preprocessing as it is, beside the same without that."""

import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import pandas as pd

import dlrm_pipeline as dp
from benchmarks.measure import generated, in_turn, parser, workspace
from dlrm_pipeline.base.console import format_bytes, format_table
from dlrm_pipeline.columns.schema import CRITEO_CATEGORICAL, CRITEO_DENSE


def with_long_ids(log: Path, columns: tuple[str, ...], out: Path) -> Path:
    """The same rows, with 32 bytes for each id of these columns."""
    names = ["label", *CRITEO_DENSE, *CRITEO_CATEGORICAL]
    frame = pd.read_csv(log, sep="\t", names=names, dtype=str, keep_default_na=False)
    frame.assign(**{name: frame[name] * 4 for name in columns}).to_csv(out, sep="\t", index=False)
    return out


def cpu_seconds(action: Callable[[], object], keep_text: bool) -> float:
    with nullcontext() if keep_text else mock.patch("dlrm_pipeline.preprocessing.chunks.write_texts", lambda *_: {}):
        started = time.process_time()
        action()
        return time.process_time() - started


def main() -> None:
    arguments = parser(__doc__, repeats=7)
    arguments.add_argument("--rows", type=int, default=500_000)
    options, rows = arguments.parse_args(), []
    with workspace(options.work) as scratch:
        log, out = generated(scratch, options.rows), scratch / "data"
        for title, path in {
            "Criteo's ids of 8 bytes": log,
            "32 bytes in the 3 largest columns": with_long_ids(log, ("C3", "C12", "C21"), scratch / "three.tsv"),
            "32 bytes in all 26 columns": with_long_ids(log, CRITEO_CATEGORICAL, scratch / "all.tsv"),
        }.items():
            action = partial(dp.preprocess, path, out, overwrite=True, quiet=True)
            encoder = action().encoder
            size = sum((out / "encoder" / name).stat().st_size for name in encoder.archive if name.startswith("text"))
            contenders = {"without": partial(cpu_seconds, action, False), "with": partial(cpu_seconds, action, True)}
            without, kept = map(statistics.median, in_turn(contenders, options.repeats).values())
            rows.append([title, f"{without:.2f}", f"{kept:.2f}", f"{kept / without:.2f}", format_bytes(size)])
    print(format_table(["rows", "CPU seconds without text", "with text", "ratio", "text kept"], rows))


if __name__ == "__main__":
    main()
