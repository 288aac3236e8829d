"""`preprocess`: raw logs to a dataset folder."""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from dlrm_pipeline import __version__
from dlrm_pipeline.base import files
from dlrm_pipeline.base.console import Console, format_bytes
from dlrm_pipeline.checks.review import review
from dlrm_pipeline.errors import Outage, PipelineError, listing, warn
from dlrm_pipeline.options.declaration import with_options
from dlrm_pipeline.options.preprocessing import DEFAULT_DATA, PreprocessOptions
from dlrm_pipeline.preprocessing.executor import FilesInMemory, WorkingFiles, memory_budget, open_executor
from dlrm_pipeline.preprocessing.job import Job, plan_job
from dlrm_pipeline.preprocessing.stages import Stages
from dlrm_pipeline.reading.input_file import is_log, natural_order
from dlrm_pipeline.reading.inputs import named_files
from dlrm_pipeline.storage import writing
from dlrm_pipeline.storage.dataset import DATASET, SCHEMA_FILE, SKIPPED_FILE, SPLITS, Data, open_data

RAW_FOLDER = Path("data/raw")
_GENERATED = Path("data/generated.txt")
# Increment this when the working files change, so that a job never goes on from those of an earlier layout.
_WORK_LAYOUT = 6
# At their peak the working files hold each row once, beside the keys of each chunk and their ids.
_WORKING_BYTES_PER_BYTE = 1.35


@with_options(PreprocessOptions)
def preprocess(
    inputs: Any = None, out: files.PathLike = DEFAULT_DATA, *, val: Any = None, test: Any = None, **keywords: Any
) -> Data:
    """Turn raw logs into a dataset folder, and return the open dataset.

    Args:
        inputs: A path, a glob, a folder, a DataFrame, or a list of them. By default the logs in data/raw are read, and
            if there are none, generated rows.
        out: The dataset folder to write.
        val: Inputs that hold the validation rows. By default those are cut from `inputs`.
        test: Inputs that hold the test rows, likewise.

    Example:
        >>> data = dp.preprocess("clicks.csv", "data/clicks", label="clicked", quiet=True)
    """
    if hasattr(keywords.get("extend"), "folder"):  # An open dataset or run.
        keywords["extend"] = keywords["extend"].current_path()
    options, out, started = PreprocessOptions.parse(keywords), files.as_path(out, "--out"), time.monotonic()
    console = Console(options.quiet)
    inputs = _default_inputs(console) if inputs is None else inputs
    job = plan_job(inputs, val, test, options, [name for name, value in keywords.items() if value is not None])
    with files.locked(out):
        if not options.overwrite and DATASET.holds(out) and (data := open_data(out)).record.job_digest == job.digest:
            shutil.rmtree(writing.build_path(out), ignore_errors=True)
            console.say(f"{out} is up to date.")
            return _with_findings_shown(data, job)
        writing.check_target(DATASET, out, options.overwrite, hint="as its inputs or options differ, ")
        named = (inputs, val, test, *options.tables)
        _check_inputs_are_outside(out, [path for given in named for path in named_files(given)])
        console.say(f"{job.roles_table}\n")
        _build(job, out, console)
        data = open_data(out)
    if data.record.skipped_rows:
        warn(f"Skipped {data.record.skipped_rows:,} bad rows. They are in {out / SKIPPED_FILE}.")
    console.say(f"\n{data.summary()}\n")
    if job.time and data.schema.has_classes and not (data.record.cut.doubt or data.schema.having("counter")):
        console.say(
            "If new events can reach the scorer, say how soon, as in --event-delay 10m, to add counters of them."
        )
    console.say(f"Wrote {out} in {time.monotonic() - started:.1f} s.")
    return _with_findings_shown(data, job)


def _with_findings_shown(data: Data, job: Job) -> Data:
    """A flag that only confirms a doubtful role leaves the dataset up to date, and ends that warning."""
    for finding in data.findings:
        if finding.kind != "role" or finding in job.doubts:
            warn(finding.message)
    return data


def _default_inputs(console: Console) -> list[Path]:
    paths = (path for path in sorted(RAW_FOLDER.rglob("*"), key=natural_order) if path.is_file())
    logs = [path for path in paths if is_log(path.relative_to(RAW_FOLDER).as_posix())]
    unlabelled = [path for path in logs if path.name.startswith("test.txt")]
    if unlabelled and any(path.name.startswith("train.txt") for path in logs):
        console.say(f"Leaving out {listing(unlabelled)}: Kaggle's test file has no labels.")
        return [path for path in logs if path not in unlabelled]
    if logs:
        return [RAW_FOLDER]
    from dlrm_pipeline.generating.criteo import generate

    console.say(
        f"{RAW_FOLDER}/ holds no logs, so this uses GENERATED rows, shaped like Criteo's: {_GENERATED}.\n"
        "Results on them say nothing about real data. To use your own, name the files.\n"
    )
    return [_GENERATED if _GENERATED.exists() else generate(_GENERATED, quiet=True)]


def _check_inputs_are_outside(out: Path, inputs: list[Path]) -> None:
    for path in inputs:
        if path.resolve().is_relative_to(out.resolve()):
            raise PipelineError(f"The input {path} is inside {out}, which would be replaced. Choose another --out.")


def _build(job: Job, out: Path, console: Console) -> None:
    signature = f"{job.digest} {job.options.chunk_size} {__version__} {_WORK_LAYOUT} {_boot_id()}"
    rows = sum(reader.source.rows for reader in job.readers)
    fits = _WORKING_BYTES_PER_BYTE * rows * job.row_bytes < (budget := memory_budget(job.options))
    with (
        _working_files(out, signature, budget if fits else 0, console) as working,
        open_executor(job.options, working, console) as executor,
    ):
        _announce(job, rows, working, console)
        work = working.folder
        built = work / "dataset"
        built.mkdir(exist_ok=True)
        with files.flushing(built):
            manifest = review(job, Stages(job, executor, built).run(), built)
        (built / SCHEMA_FILE).write_text(manifest.schema.to_toml(), encoding="utf-8")
        # The results of finished tasks describe files that are about to move, so no later job may reuse them.
        (work / "signature").unlink(missing_ok=True)
        arrays = [f"{split}/{name}.npy" for split in SPLITS for name in manifest.arrays]
        contents = writing.record_files(built, arrays, checksums=False)
        contents |= writing.record_files(built, [name for name in files.files_below(built) if name not in contents])
        writing.write_marker(DATASET, built, manifest, contents)
        writing.publish(DATASET, built, out)


def _boot_id() -> str:
    """Working files are not flushed to the disk, so they cannot be trusted after this machine has restarted."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return str(round(psutil.boot_time()))


@contextmanager
def _working_files(out: Path, signature: str, budget: int, console: Console) -> Iterator[WorkingFiles]:
    """The job's working files, which are in memory if there is a budget for that.

    Otherwise they are in a hidden folder that outlives a kill or an interrupt, so that the same job can resume.
    """
    work, resumed = writing.build_path(out), False
    with suppress(OSError):
        resumed = (work / "signature").read_text() == signature
    if resumed:
        console.say(f"Going on from an interrupted job: {len(list(work.glob('*.done'))):,} finished tasks are kept.")
    else:
        shutil.rmtree(work, ignore_errors=True)
        work.mkdir()
    working = FilesInMemory(work, budget) if budget and not resumed else WorkingFiles(work)
    try:
        if working.durable and not resumed:
            (work / "signature").write_text(signature)
        yield working
    except BaseException as error:
        is_final = isinstance(error, PipelineError | OSError) and not isinstance(error, Outage)
        if is_final or not working.durable:
            shutil.rmtree(work, ignore_errors=True)
        raise
    shutil.rmtree(work, ignore_errors=True)


def _announce(job: Job, rows: int, working: WorkingFiles, console: Console) -> None:
    needed = int((1 + _WORKING_BYTES_PER_BYTE * working.durable) * rows * job.row_bytes)
    rounded = round(rows, 2 - len(str(rows)))
    console.say(
        f"Reading {listing((reader.source.name for reader in job.readers), 3)}: about {rounded:,} rows, which need "
        f"{format_bytes(needed)} of disk space at the peak."
    )
    written = sum(path.stat().st_size for path in working.folder.rglob("*"))
    files.require_space(working.folder.parent, needed - written, "Preprocessing", "Free some, or choose another --out.")
