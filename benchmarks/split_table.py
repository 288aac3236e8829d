"""A table that is larger than the memory of any one process: train, stop, resume on fewer ranks, and score.

Every process runs under RLIMIT_DATA. That caps all the memory that it can write to, Python and torch included, and
leaves out files that it maps to read. It needs Linux and no root.
"""

import re
import resource
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

import dlrm_pipeline as dp
from benchmarks.measure import ROOT, parser, run_process, script, workspace
from benchmarks.torchrun import torchrun
from dlrm_pipeline.base.console import format_bytes, format_table

_WIDTH, _STEPS, _STOP_AT = 64, 60, 20


def write_log(path: Path, rows: int) -> Path:
    random = np.random.default_rng(0)
    users, prices = random.zipf(1.2, rows) % 10**9, random.lognormal(0, 1, rows).round(2)
    clicked = random.random(rows) < 1 / (1 + np.exp(2 - 2 * (users % 2) - np.log1p(prices) / 2))
    pd.DataFrame({"label": clicked.astype(int), "price": prices, "user_id": users}).to_csv(path, index=False)
    return path


def run_capped(command: list[object], cap: int, stop_at: Path | None = None) -> tuple[list[str], str]:
    """The seconds and the most anonymous memory of any process, and what was printed.

    The command gets SIGTERM when `stop_at` appears.
    """
    started, peak = time.perf_counter(), 0
    limit = partial(resource.setrlimit, resource.RLIMIT_DATA, (cap, cap))
    process = psutil.Popen(
        [*map(str, command)], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, cwd=ROOT, preexec_fn=limit
    )
    while process.poll() is None:
        with suppress(OSError, IndexError, psutil.Error):
            for member in [process, *process.children(recursive=True)]:
                status = Path(f"/proc/{member.pid}/status").read_text()
                peak = max(peak, 1024 * int(re.findall(r"RssAnon:\s*(\d+)", status)[0]))
        if stop_at and stop_at.exists():
            process.send_signal(signal.SIGTERM)
            stop_at = None
        time.sleep(0.05)
    return [f"{time.perf_counter() - started:.0f}", format_bytes(peak)], process.stdout.read()


def main() -> None:
    arguments = parser(__doc__, repeats=1)
    arguments.add_argument("--table-rows", type=int, default=5_000_000)
    arguments.add_argument("--cap", type=int, default=1100, help="megabytes for each process")
    options = arguments.parse_args()
    cap, lines = options.cap * 10**6, []

    def stage(name: str, command: list[object], expected: str, stop_at: Path | None = None) -> None:
        usage, printed = run_capped(command, cap, stop_at)
        if expected not in printed:
            raise SystemExit(f"{name}: {expected!r} was not printed:\n{printed[-3000:]}")
        lines.append([name, *usage])

    with workspace(options.work) as scratch:
        log, run = write_log(scratch / "log.csv", 100_000), scratch / "run"
        data = dp.preprocess(log, scratch / "data", categorical="user_id", hash_size=options.table_rows, quiet=True)
        training = script("train", "--data", data.path, "--out", run, "--embedding-dim", _WIDTH, "--trials", 1)
        training += ["--max-steps", _STEPS, "--batch-size", 1024, "--optimizer", "sgd", "--validations-per-epoch", 1]
        on_ranks = [*training[1:], "--checkpoint-every"]
        stage("one process, which is refused", training, "of host memory")
        first = run / f"step-{_STOP_AT:09}"
        stage("4 ranks, stopped", [*torchrun(4), *on_ranks, _STOP_AT], "split by rows over 4 ranks", first)
        stage("3 ranks, resumed", [*torchrun(3), *on_ranks, _STEPS, "--resume"], "Resuming from step")
        stage("one process, scoring", script("predict", run, log, "--out", scratch / "scores.csv"), "scores.csv")
        auc = dp.load(run).metrics["test"]["auc"]
        shutil.rmtree(run)
        run_process(training)
        difference = np.abs(pd.read_csv(scratch / "scores.csv").probability - dp.load(run).predict(log)).max()
    size = format_bytes(4 * _WIDTH * options.table_rows)
    print(format_table([f"a table of {size}, a cap of {format_bytes(cap)}", "seconds", "peak memory"], lines))
    print(f"\nTest AUC {auc:.4f}. Scores differ by up to {difference:.1e} from those of one process with no cap.")


if __name__ == "__main__":
    main()
