"""The first job on a machine beside the second: preprocess, train and predict, with numba's cache empty and full."""

import os
import shutil
import statistics
from pathlib import Path

from benchmarks.measure import generated, parser, run_process, script, workspace
from dlrm_pipeline.base.console import format_table

JOBS = {"--trials 1": ("--trials", 1), "with the search": ()}


def job(log: Path, folder: Path, cache: Path, flags: tuple[object, ...]) -> list[float]:
    """The seconds of each command."""
    data, run, environment = folder / "data", folder / "run", os.environ | {"NUMBA_CACHE_DIR": str(cache)}
    commands = (
        script("preprocess", log, "--out", data),
        script("train", "--data", data, "--out", run, *flags),
        script("predict", run, log, "--out", folder / "scores.csv"),
    )
    return [run_process(command, env=environment).seconds for command in commands]


def first_and_second(log: Path, folder: Path, flags: tuple[object, ...]) -> list[list[float]]:
    shutil.rmtree(folder, ignore_errors=True)
    seconds = [job(log, folder / name, folder / "cache", flags) for name in ("first", "second")]
    first, second = ((folder / name / "scores.csv").read_bytes() for name in ("first", "second"))
    if first != second:
        raise SystemExit("The first job and the second gave different scores.")
    return seconds


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--log", type=Path, help="a log whose label is found by its name (default: generated rows)")
    arguments.add_argument("--rows", type=int, default=5000)
    options, table = arguments.parse_args(), []
    with workspace(options.work) as scratch:
        log = options.log or generated(scratch, options.rows)
        for name, flags in JOBS.items():
            rounds = [first_and_second(log, scratch / "job", flags) for _ in range(options.repeats)]
            first, second = (sorted(times, key=sum)[len(times) // 2] for times in zip(*rounds, strict=True))
            ratio = statistics.median(sum(cold) / sum(warm) for cold, warm in rounds)
            parts = (f"{' + '.join(f'{part:.1f}' for part in times)} = {sum(times):.1f}" for times in (first, second))
            table.append([name, *parts, f"{ratio:.2f}"])
    print(format_table(["job", "first, seconds", "second, seconds", "ratio"], table))


if __name__ == "__main__":
    main()
