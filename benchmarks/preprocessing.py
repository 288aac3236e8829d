"""The whole preprocess.py process beside pyarrow, for each form of a log; how it scales, and the time of --help."""

import compileall
import shutil
import statistics
import sys
from functools import partial
from pathlib import Path

import dlrm_pipeline as dp
from benchmarks import peer_scripts
from benchmarks.measure import (
    Usage,
    generated,
    in_turn,
    parser,
    print_rates,
    run_process,
    script,
    seconds_of,
    workspace,
)
from dlrm_pipeline.base.console import format_bytes, format_table

FORMS = {"text": "", "gzip": ".gz", "csv": ".csv", "parquet": ".parquet"}
BARE_READ = "pyarrow, reading only"


def ours(log: Path, out: Path, *flags: object) -> Usage:
    shutil.rmtree(out, ignore_errors=True)
    _load_into_cache(log)
    return run_process(script("preprocess", log, "--out", out, *flags))


def peer(name: str, log: Path, out: Path) -> Usage:
    shutil.rmtree(out, ignore_errors=True)
    _load_into_cache(log)
    usage = run_process([sys.executable, "-m", "benchmarks.peer_scripts", name, log, out])
    return usage._replace(seconds=float(usage.output.split()[0])) if name == "parse" else usage


def _load_into_cache(log: Path) -> None:
    with log.open("rb") as file:
        while file.read(1 << 20):
            pass


def report(title: str, usages: dict[str, list[Usage]], rows: dict[str, int], against: str) -> None:
    print_rates(title, {name: [rows[name] / usage.seconds for usage in own] for name, own in usages.items()}, against)
    peaks = [[name, format_bytes(max(usage.peak_bytes for usage in own))] for name, own in usages.items()]
    print(format_table(["", "peak memory"], peaks), end="\n\n")


def in_form(log: Path, form: str, scratch: Path) -> Path:
    """Other forms are kept beside the generated logs."""
    if form == "text":
        return log
    path = scratch.parent / f"{log.name}{FORMS[form]}"
    if not path.exists():
        peer_scripts.save_as(log, scratch / path.name)
        (scratch / path.name).rename(path)
    return path


def beside_peers(scratch: Path, log: Path, form: str, scripts: bool, repeats: int) -> None:
    out, log = scratch / "out", in_form(log, form, scratch)
    ours(log, out)  # Compiles on the first use.
    rows = sum(dp.open_data(out).rows.values())
    contenders = {"ours": partial(ours, log, out), BARE_READ: partial(peer, "parse", log, out)}
    if scripts and form == "text":
        contenders |= {f"{name} script": partial(peer, name, log, out) for name in ("pyarrow", "polars")}
    title = f"{form}: {rows:,} rows, {format_bytes(log.stat().st_size)}"
    report(title, in_turn(dict(contenders), repeats), dict.fromkeys(contenders, rows), BARE_READ)


def at_scale(scratch: Path, sizes: tuple[int, int], repeats: int) -> None:
    contenders, rows = {}, {}
    for flags in (("--hash-size", 1_000_000), ()):
        for size in sizes:
            name = f"{size:,} rows{', hashed' if flags else ''}"
            contenders[name], rows[name] = (partial(ours, generated(scratch, size), scratch / "out", *flags), size)
    report("scaling", in_turn(dict(contenders), repeats), rows, f"{sizes[0]:,} rows")
    distinct = dp.open_data(scratch / "out").summary().columns["distinct"]
    print(f"{sizes[1]:,} rows: {distinct.sum():,.0f} distinct values, {distinct.max():,.0f} in the largest column")
    print(f"Opening them takes {1000 * seconds_of(lambda: dp.open_data(scratch / 'out')):.1f} ms.\n")


def main() -> None:
    arguments = parser(__doc__, repeats=5)
    arguments.add_argument("--log", type=Path, help="a Criteo log (default: generated rows)")
    arguments.add_argument("--rows", type=int, default=4_000_000)
    arguments.add_argument("--scale", action="store_true", help="in place of the peers, run on ten times the rows")
    arguments.add_argument("--forms", nargs="+", choices=FORMS, default=list(FORMS), help="csv has its ids in quotes")
    arguments.add_argument("--scripts", action="store_true", help="also time whole scripts in pyarrow and polars")
    options = arguments.parse_args()
    compileall.compile_dir(Path(dp.__file__).parent, quiet=1)  # As installing the package does.
    with workspace(options.work) as scratch:
        if options.scale:
            at_scale(scratch, (options.rows, 10 * options.rows), options.repeats)
            return
        log = options.log or generated(scratch, options.rows)
        for form in options.forms:
            beside_peers(scratch, log, form, options.scripts, options.repeats)
        for name in ("preprocess", "train"):
            seconds = statistics.median(run_process(script(name, "--help")).seconds for _ in range(5))
            print(f"{name}.py --help: {seconds:.2f} s")


if __name__ == "__main__":
    main()
