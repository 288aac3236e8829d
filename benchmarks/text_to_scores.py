"""10 M and 100 M generated rows from text to scores, under a hard memory cap. Needs Linux, root and 60 GB of disk.

The cap is a cgroup, so it counts the page cache too. Each command starts with its input out of the cache. The model is
small, and trains for one epoch: its size changes the time and not how time and memory grow with the rows.
"""

import shutil
from pathlib import Path

import pyarrow.parquet

import dlrm_pipeline as dp
from benchmarks.measure import parser, script, workspace
from benchmarks.memory_cap import cgroup, run_cold
from dlrm_pipeline.base.console import format_bytes, format_table

_FILE_ROWS = 10_000_000
_RECIPE = (
    *("--trials", 1, "--epochs", 1, "--interaction", "concat", "--embedding-dim", 8, "--bottom-mlp", 16),
    *("--top-mlp", 32, "--numeric-buckets", 0, "--click-statistics", 0),
)


def generated_files(folder: Path, count: int) -> list[Path]:
    paths = [folder / f"generated-part-{seed}.txt" for seed in range(count)]
    for seed, path in enumerate(paths):
        if not path.exists():
            dp.generate(path, rows=_FILE_ROWS, seed=seed, quiet=True)
    return paths


def size_of(paths: list[Path]) -> str:
    return format_bytes(sum(path.stat().st_size for path in paths))


def measure(logs: list[Path], work: Path, group: Path) -> None:
    data, run, scores, rows = work / "data", work / "run", work / "scores.parquet", len(logs) * _FILE_ROWS
    usages = {"preprocess": run_cold(script("preprocess", *logs, "--out", data, "--split", "98/1/1"), logs, group)}
    arrays = list(data.glob("*/*.npy"))
    usages["train"] = run_cold(script("train", "--data", data, "--out", run, *_RECIPE), arrays, group)
    usages["predict"] = run_cold(script("predict", run, *logs, "--out", scores), logs, group)
    assert pyarrow.parquet.read_metadata(scores).num_rows == rows
    print(
        f"{rows:,} rows: {size_of(logs)} of text, {size_of(arrays)} of arrays, "
        f"{sum(dp.open_data(data).encoder.table_sizes):,} ids, test AUC {dp.load(run).metrics['test']['auc']:.4f}"
    )
    table = [
        [name, f"{usage.seconds:.0f}", f"{rows / usage.seconds:,.0f}", format_bytes(usage.peak_bytes)]
        for name, usage in usages.items()
    ]
    print(format_table(["command", "seconds", "rows/s", "peak memory"], table), end="\n\n", flush=True)
    shutil.rmtree(work)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--files", type=int, nargs="+", default=[1, 10], help="counts of files of 10 M rows")
    arguments.add_argument("--cap", type=int, default=2000, help="megabytes")
    options = arguments.parse_args()
    with workspace(options.work) as scratch, cgroup(options.cap * 10**6) as group:
        for count in options.files:
            measure(generated_files(scratch.parent, count), scratch / "work", group)


if __name__ == "__main__":
    main()
