"""Test AUC, log loss and time with no tuning by hand, beside other learners, on a folder of data sets.

Each set is a folder with train.csv, val.csv and test.csv, whose label column `preprocess` can find by its name. Each
contender runs as whole processes, from those files on. The time to LightGBM's AUC is when a contender first prints a
validation AUC as high as the one that LightGBM ends with.
"""

import re
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import dlrm_pipeline as dp
from benchmarks.measure import ROOT, parser, run_process, script, workspace
from benchmarks.peer_learners import LEARNERS
from dlrm_pipeline.base.console import format_table

OURS = {"first-guess": ("--trials", 1), "default": (), "best-trial": ("--members", 1), "distilled": ("--distill",)}
CONTENDERS = (*LEARNERS, *OURS)
Command = list[object]


class Result(NamedTuple):
    auc: float
    logloss: float
    seconds: float
    cpu_seconds: float
    validations: list[tuple[float, float]]
    """The seconds at which each validation AUC was printed, and that AUC."""


def measure_job(commands: list[Command]) -> Result:
    def cpu_seconds() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    started, cpu_started, lines = time.perf_counter(), cpu_seconds(), []
    for command in commands:
        words = [str(command[0]), "-u", *map(str, command[1:])]
        with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, cwd=ROOT) as process:
            lines += [(time.perf_counter() - started, line) for line in process.stdout or ()]
        if process.returncode:
            raise SystemExit(f"{command} failed:\n{''.join(line for _, line in lines[-20:])}")
    printed = "".join(line for _, line in lines)
    auc, logloss = re.findall(r"Test, .*: AUC ([\d.]+), log loss ([\d.]+)", printed)[0]
    validations = [(at, float(auc)) for at, line in lines for auc in re.findall(r"validation AUC ([\d.]+)", line)]
    return Result(float(auc), float(logloss), time.perf_counter() - started, cpu_seconds() - cpu_started, validations)


def measure_set(folder: Path, scratch: Path, contender: str, seeds: int) -> list[Result]:
    held_out = "--val", folder / "val.csv", "--test", folder / "test.csv"
    preprocess = script("preprocess", folder / "train.csv", *held_out, "--out", scratch / "data", "--overwrite")
    if contender in OURS:
        train = script("train", "--data", scratch / "data", "--out", scratch / "run", "--overwrite", *OURS[contender])
        return [measure_job([preprocess, [*train, "--seed", seed]]) for seed in range(seeds)]
    run_process(preprocess)
    schema, listed = dp.open_data(scratch / "data").schema, folder / "numeric.txt"
    numeric = listed.read_text().split() if listed.exists() else schema.scalars
    time_column = next((column.name for column in schema.having("time") if column.form == "iso"), "")
    peer = sys.executable, "-m", "benchmarks.peer_learners"
    return [measure_job([[*peer, contender, folder, schema.label.name, time_column, *numeric]])]


def seconds_to(target: float | None, results: list[Result]) -> str:
    if target is None:
        return ""
    times = [next((at for at, auc in result.validations if auc >= target), None) for result in results]
    return "not reached" if None in times else f"{statistics.mean(filter(None, times)):.1f}"


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument(
        "sets",
        type=Path,
        help="a set, or a folder of sets. The peers take the columns in a set's numeric.txt as numbers and all others "
        "as categories; with no such file they get our roles",
    )
    arguments.add_argument("--only", nargs="+", choices=CONTENDERS, default=(*LEARNERS, "first-guess", "default"))
    options, rows = arguments.parse_args(), []
    with workspace(options.work) as scratch:
        for folder in sorted(path.parent for path in options.sets.resolve().rglob("train.csv")):
            target = None
            for contender in (name for name in CONTENDERS if name in options.only):
                results = measure_set(folder, scratch, contender, options.repeats)
                target = results[0].validations[-1][1] if contender == "lightgbm" else target
                auc, logloss, seconds, cpu_seconds = map(statistics.mean, list(zip(*results, strict=True))[:4])
                times = f"{seconds:.1f}", f"{cpu_seconds:.0f}", seconds_to(target, results)
                by_seed = " ".join(f"{result.auc:.4f}/{result.logloss:.4f}" for result in results)
                rows.append([folder.name, contender, f"{auc:.4f}", f"{logloss:.4f}", *times, by_seed])
                print(*rows[-1], flush=True)
    header = ["set", "model", "AUC", "log loss", "seconds", "CPU seconds", "to LightGBM's AUC", "each seed"]
    print("\n" + format_table(header, rows, text_columns=2))


if __name__ == "__main__":
    main()
