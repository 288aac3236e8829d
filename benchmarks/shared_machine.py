"""Several train.py processes at once, each with a thread for every core, beside the same with one thread each."""

import json
import statistics
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import dlrm_pipeline as dp
from benchmarks.measure import generated, in_turn, parser, run_process, script, seconds_of, workspace
from dlrm_pipeline.base.console import format_table
from dlrm_pipeline.base.process import available_cores

MODELS = {
    "fused step": ("--epochs", 3),
    "fused step, batch 64": ("--epochs", 1, "--batch-size", 64),
    "torch's step": ("--epochs", 1, "--model", "deepfm"),
}


def at_once(data: Path, jobs: int, threads: int, flags: tuple[object, ...]) -> tuple[float, float]:
    """The seconds until all processes have ended, and the mean seconds of their training steps."""
    runs = [data.with_name(f"run-{number}") for number in range(jobs)]
    common = "--data", data, "--overwrite", "--trials", 1, "--threads", threads, *flags
    with ThreadPoolExecutor(jobs) as pool:
        seconds = seconds_of(
            lambda: list(pool.map(run_process, (script("train", "--out", run, *common) for run in runs)))
        )
    return seconds, statistics.mean(json.loads((run / "metrics.json").read_bytes())["train"]["seconds"] for run in runs)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--log", type=Path, help="a log whose label is found by its name (default: generated rows)")
    arguments.add_argument("--jobs", type=int, nargs="+", default=[1, 3], help="how many trainings run at once")
    options, cores, table = arguments.parse_args(), available_cores(), []
    with workspace(options.work) as scratch:
        data = dp.preprocess(options.log or generated(scratch, 200_000), scratch / "data", quiet=True).path
        for name, flags in MODELS.items():
            at_once(data, 1, cores, flags)  # Compiles on the first use.
            for jobs in options.jobs:
                contenders = {str(threads): partial(at_once, data, jobs, threads, flags) for threads in (1, cores)}
                one, every = (np.median(own, axis=0) for own in in_turn(dict(contenders), options.repeats).values())
                table.append([name, str(jobs), f"{one[0]:.1f}", f"{every[0]:.1f}", *map("{:.2f}".format, every / one)])
    print(format_table(["model", "jobs", "seconds, 1 thread", f"{cores} threads", "ratio", "of the steps"], table))


if __name__ == "__main__":
    main()
