"""Preprocessing and training under a hard memory cap, beside the same without one. Needs Linux and root.

The cap is a cgroup, so it counts the page cache too. Both sides start with their input out of the cache.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import dlrm_pipeline as dp
from benchmarks.measure import Usage, generated, parser, print_rates, run_process, script, workspace
from dlrm_pipeline.base.console import format_bytes
from dlrm_pipeline.model.devices import CPU, supports_bf16


@contextmanager
def cgroup(limit: int) -> Iterator[Path]:
    """A memory cgroup below this process's own."""
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    root, name = (f"memory{own['memory']}", "memory.limit_in_bytes") if "memory" in own else (own[""], "memory.max")
    group = Path(f"/sys/fs/cgroup/{root}") / f"dlrm-benchmark-{os.getpid()}"
    group.mkdir()
    try:
        (group / name).write_text(str(limit))
        yield group
    finally:
        group.rmdir()


def run_cold(command: list[object], inputs: list[Path], group: Path | None) -> Usage:
    for path in inputs:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return run_process(command, preexec_fn=group and (lambda: (group / "cgroup.procs").write_text("0")))


def main() -> None:
    arguments = parser(__doc__, repeats=1)
    arguments.add_argument("--rows", type=int, default=16_000_000)
    arguments.add_argument("--cap", type=int, default=620, help="megabytes")
    options = arguments.parse_args()
    fastest = ["--precision", "bf16"] if supports_bf16(CPU) else []  # The faster the step, the more the disk matters.
    with workspace(options.work) as scratch, cgroup(options.cap * 10**6) as group:
        log, data, run = generated(scratch, options.rows), scratch / "data", scratch / "run"
        preprocessing: dict[str, list[float]] = {"uncapped": [], "capped": []}
        training: dict[str, list[float]] = {"uncapped": [], "capped": []}
        for name, cap in [("uncapped", None), ("capped", group)] * options.repeats:
            shutil.rmtree(data, ignore_errors=True)
            usage = run_cold(script("preprocess", log, "--out", data, "--split", "98/1/1"), [log], cap)
            preprocessing[name].append(options.rows / usage.seconds)
            arrays = list(data.glob("*/*.npy"))
            peak = run_cold(
                script("train", "--data", data, "--out", run, "--overwrite", "--epochs", 1, "--trials", 1, *fastest),
                arrays,
                cap,
            ).peak_bytes
            metrics = dp.load(run).metrics
            training[name].append(metrics["train"]["rows_per_second"])
            print(
                f"{name}: {format_bytes(sum(path.stat().st_size for path in arrays))} of arrays, "
                f"test AUC {metrics['test']['auc']:.5f}, "
                f"peak memory {format_bytes(usage.peak_bytes)} and {format_bytes(peak)}",
                flush=True,
            )
        print_rates("preprocessing", preprocessing, "uncapped")
        print_rates("training", training, "uncapped")


if __name__ == "__main__":
    main()
