"""Timing contenders in turn, so that a noisy machine weighs on all alike."""

import argparse
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import dlrm_pipeline as dp
from dlrm_pipeline.base.console import format_table
from dlrm_pipeline.base.process import available_cores

ROOT = Path(__file__).resolve().parents[1]


def parser(description: str | None, repeats: int = 3) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description, allow_abbrev=False)
    arguments.add_argument("--work", type=Path, help="a folder that keeps generated logs between runs")
    arguments.add_argument("--repeats", type=int, default=repeats, help="rounds, or seeds")
    return arguments


@contextmanager
def workspace(work: Path | None) -> Iterator[Path]:
    """A scratch folder. Generated logs go to its parent, which outlives it if the user named that."""
    name = platform.machine()
    with suppress(OSError, IndexError):
        name = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    print(f"{name}, {available_cores()} cores, Python {platform.python_version()}\n")
    with tempfile.TemporaryDirectory() as temporary:
        parent = (work or Path(temporary)).resolve()
        parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=parent) as scratch:
            yield Path(scratch)


def generated(scratch: Path, rows: int, day: int = 0) -> Path:
    path = scratch.parent / f"generated-{rows}-{day}.txt"
    return path if path.exists() else dp.generate(path, rows=rows, day=day, quiet=True)


def in_turn(contenders: dict[str, Callable[[], Any]], repeats: int) -> dict[str, list[Any]]:
    results: dict[str, list[Any]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, contender in contenders.items():
            results[name].append(contender())
    return results


def seconds_of(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def print_rates(title: str, rates: dict[str, list[float]], against: str) -> None:
    base = statistics.median(rates[against])
    rows = [
        [
            name,
            f"{statistics.median(own):,.0f}",
            f"{min(own):,.0f} to {max(own):,.0f}",
            f"{statistics.median(own) / base:.2f}",
        ]
        for name, own in rates.items()
    ]
    print(format_table([title, "median rows/s", "range", f"ratio to {against}"], rows), end="\n\n", flush=True)


class Usage(NamedTuple):
    seconds: float
    peak_bytes: int
    """Anonymous memory alone: mapped files cost nothing. It is read from /proc, so on Linux only."""
    output: str


def run_process(command: Sequence[object], **keywords: Any) -> Usage:
    started, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen([*map(str, command)], stdout=output, stderr=output, **{"cwd": ROOT} | keywords)
        while process.poll() is None:
            with suppress(OSError, IndexError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak = max(peak, 1024 * int(re.findall(r"RssAnon:\s*(\d+)", status)[0]))
            time.sleep(0.02)
        seconds = time.perf_counter() - started
        output.seek(0)
        printed = output.read()
    if process.returncode:
        raise SystemExit(f"{command} ended with status {process.returncode}:\n{printed[-3000:]}")
    return Usage(seconds, peak, printed)


def script(name: str, *arguments: object) -> list[object]:
    return [sys.executable, ROOT / "scripts" / f"{name}.py", *arguments]
