"""`preprocess`: raw logs to a dataset folder."""

import dataclasses
import hashlib
import json
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from dlrm_pipeline import __version__
from dlrm_pipeline.base import files
from dlrm_pipeline.base.console import Console, format_bytes
from dlrm_pipeline.encoding.encoder import FOLDER as ENCODER_FOLDER
from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.errors import PipelineError, listing, warn
from dlrm_pipeline.options.base import takes
from dlrm_pipeline.options.data import DEFAULT_DATA, DEFAULT_MIN_COUNT, PreprocessOptions
from dlrm_pipeline.preprocessing.executor import ClusterFailure, open_executor
from dlrm_pipeline.preprocessing.roles import Roles, named_columns, named_times
from dlrm_pipeline.preprocessing.splits import SplitRule
from dlrm_pipeline.preprocessing.stages import Job, Stages
from dlrm_pipeline.reading.inputs import logs_in, open_inputs
from dlrm_pipeline.reading.reader import Reader
from dlrm_pipeline.schema import Schema
from dlrm_pipeline.storage.dataset import DATASET, SCHEMA_FILE, SKIPPED_FILE, Data, open_data
from dlrm_pipeline.storage.run import RUN

RAW_FOLDER = Path("data/raw")
_GENERATED = Path("data/generated.txt")
_ROLE_OPTIONS = ("label", "positive", "dense", "categorical", "list", "weight", "ignore", "schema")
# The schema and the encoder stand for the options that made them.
_RECORDED = (
    "min_count",
    "hash_size",
    "split",
    "split_by",
    "randomize",
    "seed",
    "keep_negatives",
    "keep",
    "skip_bad_rows",
    "delimiter",
    "header",
    "quoting",
    "decimal",
)


@takes(PreprocessOptions)
def preprocess(
    inputs: Any = None, out: files.PathLike = DEFAULT_DATA, *, val: Any = None, test: Any = None, **keywords: Any
) -> Data:
    """Turn raw logs into the dataset folder `out`, and open it.

    `inputs`, `val` and `test` each take a path, a glob, a folder, a DataFrame, or a list of them. With no
    inputs, the logs in data/raw are read; if there are none, generated rows are.
    """
    if isinstance(keywords.get("extend"), Data):
        keywords["extend"] = keywords["extend"].path
    options, out, started = PreprocessOptions.parse(keywords), Path(out), time.monotonic()
    console = Console(options.quiet)
    job, roles_table = _plan(_default_inputs(console) if inputs is None else inputs, val, test, options)
    recipe = _recipe(job)
    with files.locked(out):
        if not options.overwrite and _is_up_to_date(out, recipe):
            shutil.rmtree(files.beside(out, "partial"), ignore_errors=True)
            console.say(f"{out} is up to date.")
            return open_data(out)
        DATASET.check_target(out, options.overwrite, hint="as its inputs or options differ, ")
        console.say(f"{roles_table}\n")
        _build(job, out, recipe, console)
    data = open_data(out)
    if data.manifest["skipped_rows"]:
        warn(f"Skipped {data.manifest['skipped_rows']:,} bad rows. They are in {out / SKIPPED_FILE}.")
    console.say(f"\n{data.summary()}\n\nWrote {out} in {time.monotonic() - started:.1f} s.")
    return data


def _default_inputs(console: Console) -> list[Path]:
    logs = logs_in(RAW_FOLDER)
    unlabelled = [path for path in logs if path.name.startswith("test.txt")]
    if unlabelled and any(path.name.startswith("train.txt") for path in logs):
        console.say(f"Leaving out {listing(unlabelled)}: Kaggle's test file has no labels.")
        return [path for path in logs if path not in unlabelled]
    if logs:
        return [RAW_FOLDER]
    from dlrm_pipeline.preprocessing.generate import generate

    console.say(
        f"{RAW_FOLDER}/ holds no logs, so this uses GENERATED rows, shaped like Criteo's: {_GENERATED}.\n"
        "Results on them say nothing about real data. To use your own, name the files.\n"
    )
    return [_GENERATED if _GENERATED.exists() else generate(_GENERATED, quiet=True)]


def _plan(inputs: Any, val: Any, test: Any, options: PreprocessOptions) -> tuple[Job, str]:
    earlier = _earlier_encoder(Path(options.extend)) if options.extend else None
    options = _settle_options(options, earlier)
    expected = named_columns(options) + [column.name for column in (earlier.schema.columns if earlier else ())]
    groups, val_groups, test_groups = (
        [] if given is None else open_inputs(given, options, expected, options.max_ind_range, sort_days=True)
        for given in (inputs, val, test)
    )
    rule = SplitRule.parse(options, len(groups), bool(val_groups), bool(test_groups))
    if earlier:
        schema, table = earlier.schema, f"The columns and ids are those of {options.extend}, extended."
    else:
        roles = Roles([source for group in groups for source in group], options)
        schema, table = roles.schema, roles.table()
    split_time = _split_time(schema, options)
    if not schema.reads_raw_rows:
        warn(
            "These are a peer's prepared arrays: runs on them score arrays prepared alike, and cannot score raw "
            "rows. For the reference's files, --max-ind-range lifts that."
        )

    def readers(sources: list[Any], split_time: str | None = None) -> list[Reader]:
        return [
            Reader(
                source,
                schema,
                keep=options.keep,
                split_time=split_time,
                skip_bad_rows=options.skip_bad_rows,
                had_decimal_comma=bool(earlier and earlier.decimal_comma),
            )
            for source in sources
        ]

    job = Job(
        [readers(group, split_time) for group in groups],
        [reader for group in val_groups for reader in readers(group)],
        [reader for group in test_groups for reader in readers(group)],
        schema,
        rule,
        earlier,
        options,
    )
    for reader in job.readers:
        reader.report_layout()
        if unused := reader.unused_columns():
            warn(f"{reader.source.name} also has {listing(unused)}, which the schema lacks and the model leaves out.")
    return job, table


def _earlier_encoder(folder: Path) -> Encoder:
    """A run holds its dataset's encoder, so it serves as well, and an imported run has no dataset."""
    (RUN if RUN.holds(folder) else DATASET).read(folder)
    return Encoder(folder.resolve() / ENCODER_FOLDER)


def _settle_options(options: PreprocessOptions, earlier: Encoder | None) -> PreprocessOptions:
    if options.hash_size and options.min_count:
        raise PipelineError("--hash-size keeps no vocabulary, so --min-count would do nothing. Keep one of the two.")
    if options.cluster and options.threads:
        raise PipelineError("A cluster's workers set their own threads. Leave out --threads.")
    if earlier is None:
        return dataclasses.replace(
            options, min_count=options.min_count or (None if options.hash_size else DEFAULT_MIN_COUNT)
        )
    clashing = options.given(*_ROLE_OPTIONS)
    if options.hash_size not in (None, earlier.hash_size) or (earlier.hash_size and options.min_count):
        clashing += options.given("hash_size", "min_count")
    if clashing:
        raise PipelineError(f"--extend keeps the columns and ids of {options.extend}. Leave out {listing(clashing)}.")
    min_count = None if earlier.hash_size else options.min_count or earlier.min_count or DEFAULT_MIN_COUNT
    return dataclasses.replace(options, hash_size=earlier.hash_size, min_count=min_count)


def _split_time(schema: Schema, options: PreprocessOptions) -> str | None:
    names = [column.name for column in schema.having("time")]
    if first := named_times(options)[:1]:
        names = [name for name in names if name.lower() == first[0].lower()]
    if (options.time or options.split_by == "time") and len(names) != 1:
        raise PipelineError(
            f"One time column is needed, and the schema has {listing(names) or 'none such'}. Name it with --time COL."
        )
    return names[0] if options.split_by == "time" else None


def _recorded_options(options: PreprocessOptions) -> dict[str, Any]:
    return {name: getattr(options, name) for name in _RECORDED}


def _recipe(job: Job) -> str:
    """A digest of all that decides the output."""
    decisive = [
        [[reader.source.identity() for reader in group] for group in job.groups],
        job.schema.to_json(),
        _recorded_options(job.options),
        [reader.split_time for reader in job.readers],
        job.earlier.digest() if job.earlier else None,
    ]
    return hashlib.sha256(json.dumps(decisive).encode()).hexdigest()[:32]


def _is_up_to_date(out: Path, recipe: str) -> bool:
    return DATASET.holds(out) and DATASET.read(out)["recipe"] == recipe


def _build(job: Job, out: Path, recipe: str, console: Console) -> None:
    signature = f"{recipe} {job.options.chunk_size} {__version__}"
    with _working_folder(out, signature, console) as work, open_executor(job.options, work, console) as executor:
        _announce(job, work, console)
        dataset = work / "dataset"
        dataset.mkdir(exist_ok=True)
        content = Stages(job, executor, dataset).run()
        (dataset / SCHEMA_FILE).write_text(job.schema.to_toml(), encoding="utf-8")
        names = [Path(reader.source.name).name for reader in job.readers]
        content |= {"schema": job.schema.to_json(), "options": _recorded_options(job.options), "inputs": names}
        # From here on a kill costs the finished work: its receipts would outlive the files that they vouch for.
        (work / "signature").unlink()
        DATASET.write(dataset, content | {"recipe": recipe})
        files.publish(dataset, out)


@contextmanager
def _working_folder(out: Path, signature: str, console: Console) -> Iterator[Path]:
    """A hidden folder that outlives a kill or an interrupt, so that the same job can go on from it."""
    work, resumed = files.beside(out, "partial"), False
    with suppress(OSError):
        resumed = (work / "signature").read_text() == signature
    if resumed:
        console.say(f"Going on from an interrupted job: {len(list(work.glob('*.done'))):,} finished tasks are kept.")
    else:
        shutil.rmtree(work, ignore_errors=True)
        work.mkdir()
    try:
        if not resumed:
            (work / "signature").write_text(signature)
        yield work
    except (PipelineError, OSError) as error:
        if not isinstance(error, ClusterFailure):
            shutil.rmtree(work, ignore_errors=True)
        raise
    shutil.rmtree(work, ignore_errors=True)


def _announce(job: Job, work: Path, console: Console) -> None:
    sources = [reader.source for reader in job.readers]
    rows = sum(source.estimated_rows() for source in sources)
    # At the peak each row is on disk twice, beside the ids of each chunk's keys.
    needed = int(2.3 * rows * 4 * (1 + job.schema.slot_count + len(job.schema.dense) + bool(job.schema.weight)))
    console.say(
        f"Reading {listing((source.name for source in sources), 3)}: about {rows:,} rows, which need "
        f"{format_bytes(needed)} of disk space at the peak."
    )
    written = sum(path.stat().st_size for path in work.rglob("*"))
    files.require_space(work.parent, needed - written, "Preprocessing", "Free some, or choose another --out.")
