"""Planning a preprocessing job: its inputs, schema and split are all settled before the first row is read."""

import dataclasses
import hashlib
import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

from dlrm_pipeline import registry
from dlrm_pipeline.base.files import as_path
from dlrm_pipeline.columns.column import Column
from dlrm_pipeline.columns.schema import Schema, read_columns
from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.encoding.log_record import LogRecord
from dlrm_pipeline.errors import Finding, PipelineError, listing, suggestion, warn
from dlrm_pipeline.options.declaration import options_of
from dlrm_pipeline.options.preprocessing import ADDS_COLUMNS, CARRIED, NO_GROUPS, RECORDED, ROLE, PreprocessOptions
from dlrm_pipeline.preprocessing.cut.groups import group_column_by_name
from dlrm_pipeline.preprocessing.cut.times import is_named_as_attribute, likeliest_time
from dlrm_pipeline.preprocessing.feature import PreprocessingFeature
from dlrm_pipeline.preprocessing.roles.choice import Roles
from dlrm_pipeline.preprocessing.roles.extension import ExtendedRoles
from dlrm_pipeline.preprocessing.roles.flags import named_columns, named_times
from dlrm_pipeline.preprocessing.splits import SplitRule
from dlrm_pipeline.reading.binding import ColumnRequest, find_column
from dlrm_pipeline.reading.inputs import wrapped_opener
from dlrm_pipeline.reading.reader import Reader, share_decimal_marks
from dlrm_pipeline.reading.source import Source
from dlrm_pipeline.storage.dataset import DATASET, Manifest
from dlrm_pipeline.storage.encoder_files import open_encoder
from dlrm_pipeline.storage.folder import Folder
from dlrm_pipeline.storage.run_records import RUN, RunRecord
from dlrm_pipeline.storage.split import row_bytes


@dataclass(frozen=True)
class Job:
    inputs: list[list[Reader]]
    """For each input, the readers of its parts."""
    val: list[Reader]
    test: list[Reader]
    schema: Schema
    rule: SplitRule
    earlier: Encoder | None
    """The encoder that --extend names."""
    options: PreprocessOptions
    roles_table: str
    features: list[PreprocessingFeature]
    doubts: tuple[Finding, ...] = ()
    """What the choice of roles leaves for the review to report."""

    @property
    def composes_accents(self) -> bool:
        return self.readers[0].wanted.compose_accents

    @property
    def time(self) -> str | None:
        """The column that may tell when each row happened. The rows themselves decide, unless `is_time_stated`."""
        return self.readers[0].time_column

    @property
    def is_time_stated(self) -> bool:
        by_features = self.schema.event_time or any(feature.follows_time for feature in self.features)
        return bool(self.options.split_by == "time" or by_features)

    @property
    def log(self) -> LogRecord:
        """How rows are told apart. An extension keeps its ancestor's way, so that it recognises those rows."""
        if self.earlier and (log := self.earlier.record.log):
            return LogRecord(log.columns, log.time if log.time == self.time else None)
        source, borrowing = self.readers[0].source, {one.column for one in self.schema.features if one.is_borrowing}
        own = (one for one in self.schema.inputs if one.array and not (one.is_computed or source.table_of(one.name)))
        return LogRecord(tuple(column.name for column in own if column.name not in borrowing), self.time)

    @property
    def group(self) -> str | None:
        """The column of --group, or else one that is named like the id of a group."""
        return self.readers[0].wanted.group

    @property
    def is_group_stated(self) -> bool:
        return bool(self.options.group or any(feature.group for feature in self.features))

    @property
    def row_bytes(self) -> int:
        """About what a row will take in the dataset."""
        return row_bytes(self.schema) + 4 * self.readers[0].wanted.added_cells

    @property
    def file_sets(self) -> list[list[Reader]]:
        """The readers of each input, then those of --val, and then those of --test."""
        return [*self.inputs, self.val, self.test]

    @property
    def readers(self) -> list[Reader]:
        return [reader for readers in self.file_sets for reader in readers]

    @property
    def recorded_options(self) -> dict[str, Any]:
        return {name: getattr(self.options, name) for name in options_of(self.options, RECORDED)}

    @cached_property
    def identities(self) -> list[list[Any]]:
        return [[reader.source.identity() for reader in readers] for readers in self.file_sets]

    @cached_property
    def digest(self) -> str:
        """A digest of all that decides the output.

        Options at their defaults are left out, so a new one changes none.
        """
        options = {name: value for name, value in self.recorded_options.items() if self.options.changed_flags(name)}
        split_times = [reader.split_time for reader in self.readers]
        earlier = self.earlier.digest(with_archive=True) if self.earlier else None
        decisive = [self.identities, self.schema.to_json(), sorted(options.items()), split_times, earlier]
        return hashlib.sha256(json.dumps(decisive).encode()).hexdigest()[:32]


def plan_job(inputs: Any, val: Any, test: Any, options: PreprocessOptions, given: Collection[str] = ()) -> Job:
    """`given` names the options that the user has set, even if to their defaults."""
    extended = _extended_folder(options.extend) if options.extend else None
    earlier = open_encoder(extended) if extended else None
    stated = read_columns(Path(options.schema)) if options.schema else ()
    known = earlier.schema.columns if earlier else stated
    present = {column.role for column in stated} | (earlier.feature_keys if earlier else set())
    for kind in registry.find_wanted(registry.PREPROCESSING_FEATURES, options, present):
        options = kind.implied_options(options, val is not None or test is not None)
    options = _complete_options(options, earlier)
    kinds = registry.find_wanted(registry.PREPROCESSING_FEATURES, options, present)
    features = [kind(options, earlier, known) for kind in kinds]
    opener = wrapped_opener(feature.wrapper for feature in features)
    expected = [*named_columns(options), *(name for feature in features for name in feature.named_columns)]

    def open_groups(paths: Any, known: Sequence[Column]) -> list[list[Source]]:
        if paths is None:
            return []
        return opener(paths, options, expected, known=known, max_ind_range=options.max_ind_range, sort_days=True)

    groups = open_groups(inputs, known)
    counts = len(groups), val is not None, test is not None
    options = _with_earlier_options(options, given, extended.record, counts) if extended else options
    rule = SplitRule.parse(options, *counts)
    schema, table, doubts = _choose_roles([source for group in groups for source in group], options, features, earlier)
    _check_thinning(schema, options)
    val_groups, test_groups = open_groups(val, schema.columns), open_groups(test, schema.columns)
    sources = [source for group in (*groups, *val_groups, *test_groups) for source in group]
    wanted = ColumnRequest(
        schema,
        keep=options.keep,
        had_decimal_comma=bool(earlier and earlier.record.decimal_comma),
        compose_accents=not earlier or earlier.record.composed_accents,
        group=_group_column(sources, options, features),
        added_cells=sum(feature.added_cells for feature in features),
    )
    share_decimal_marks(sources, wanted)

    def time_reader(name: str) -> Reader:
        return Reader(sources[0], dataclasses.replace(wanted, time=name), skip_bad_rows=options.skip_bad_rows)

    times, known_time = (
        _time_columns(schema, options, sources[0]),
        earlier and earlier.record.log and earlier.record.log.time,
    )
    wanted = dataclasses.replace(
        wanted, time=likeliest_time([name for name in times if name == known_time] or times, time_reader)
    )
    for feature in features:
        feature.start(wanted, features)
    split_time = wanted.time if options.split_by == "time" else None

    def readers(sources: list[Source], split_time: str | None = None) -> list[Reader]:
        return [Reader(source, wanted, split_time, options.skip_bad_rows) for source in sources]

    job = Job(
        [readers(group, split_time) for group in groups],
        [reader for group in val_groups for reader in readers(group)],
        [reader for group in test_groups for reader in readers(group)],
        schema,
        rule,
        earlier,
        options,
        table,
        features,
        doubts,
    )
    _check_splits_differ(job)
    _warn_about_inputs(job)
    return job


def _choose_roles(
    sources: list[Source], options: PreprocessOptions, features: list[PreprocessingFeature], earlier: Encoder | None
) -> tuple[Schema, str, tuple[Finding, ...]]:
    """The schema, the table that explains it, and the doubts about it."""
    if earlier and not options.changed_flags(*options_of(options, ADDS_COLUMNS)):
        return earlier.schema, f"The columns and ids are those of {options.extend}, extended.", ()
    roles = ExtendedRoles(sources, options, features, earlier.schema) if earlier else Roles(sources, options, features)
    return roles.schema, roles.table(), roles.doubts


def _check_thinning(schema: Schema, options: PreprocessOptions) -> None:
    if schema.counts_clicks and options.keep_negatives < 1:
        raise PipelineError(
            "--keep-negatives would drop all unclicked impressions of a row at once, and counted rows are already "
            "compact. Leave it out."
        )
    if schema.outcomes[0].is_regression and options.keep_negatives < 1:
        raise PipelineError("--keep-negatives thins the rows by the first label, and there is none. Leave it out.")


def _check_splits_differ(job: Job) -> None:
    *inputs, val, test = job.identities
    training = [identity for group in inputs for identity in group]
    for name, readers, identities in (("val", job.val, val), ("test", job.test, test)):
        for reader, identity in zip(readers, identities, strict=True):
            if identity in training:
                problem = f"--{name} names {reader.source.name}, which is also a training input"
                if reader.source.size:
                    raise PipelineError(f"{problem}. Give other rows, or leave it out to hold out a part of the input.")
                warn(f"{problem}, so its metrics will be too good.")
            elif name == "test" and identity in val:
                warn(f"--val and --test both name {reader.source.name}, so the test metrics are not independent.")


def _warn_about_inputs(job: Job) -> None:
    if not job.schema.reads_raw_rows:
        warn(
            "These are a peer's prepared arrays: runs on them score arrays prepared alike, and cannot score raw "
            "rows. For the reference's files, --max-ind-range lifts that."
        )
    for reader in job.readers:
        reader.report_layout()
        for name, unused in groupby(reader.binding.unused, reader.source.table_of):
            hint = " To add a column, name it with --categorical, --dense or another role." if job.earlier else ""
            warn(
                f"{name or reader.source.name} also has {listing(unused)}, which the schema lacks and the model leaves "
                f"out.{hint}"
            )


def _extended_folder(given: str) -> Folder[Any]:
    """A run holds its dataset's encoder, so it can be extended too. An imported run has no dataset."""
    path = as_path(given, "--extend")
    return Folder(RUN, path) if RUN.holds(path) else Folder(DATASET, path)


def _with_earlier_options(
    options: PreprocessOptions, given: Collection[str], record: Manifest | RunRecord, inputs: tuple[int, bool, bool]
) -> PreprocessOptions:
    """An extension is cut and thinned as the dataset before it was, but for the options that are `given` anew.

    A way to cut is left behind if it does not fit today's flags, or `inputs` as `SplitRule.parse` takes them.
    """
    dataset = record.data if isinstance(record, RunRecord) else record
    recorded = PreprocessOptions.parse(dataset.options if dataset else {})
    for name in (name for name in options_of(options, CARRIED) if name not in given):
        changed = dataclasses.replace(options, **{name: getattr(recorded, name)})
        with suppress(PipelineError):
            SplitRule.parse(changed, *inputs)
            options = changed
    return options


def _complete_options(options: PreprocessOptions, earlier: Encoder | None) -> PreprocessOptions:
    if options.hash_size and options.min_count:
        raise PipelineError("--hash-size keeps no vocabulary, so --min-count would do nothing. Keep one of the two.")
    if options.cluster and options.threads:
        raise PipelineError("A cluster's workers set their own threads. Leave out --threads.")
    if options.forget_after and not earlier:
        raise PipelineError("--forget-after counts extensions. Add --extend, or leave it out.")
    if options.forget_after and earlier and earlier.hash_size:
        raise PipelineError("Hashed columns keep no ids for --forget-after to free. Leave it out.")
    if earlier is None:
        return options
    clashing = options.changed_flags(*options_of(options, ROLE))
    if options.hash_size not in (None, earlier.hash_size) or (earlier.hash_size and options.min_count):
        clashing += options.changed_flags("hash_size", "min_count")
    if clashing:
        raise PipelineError(f"--extend keeps the columns and ids of {options.extend}. Leave out {listing(clashing)}.")
    min_count = None if earlier.hash_size else options.min_count or earlier.min_count
    encoding = earlier.completed(options).encoding
    return dataclasses.replace(options, hash_size=earlier.hash_size, min_count=min_count, encoding=encoding)


def _time_columns(schema: Schema, options: PreprocessOptions, first: Source) -> list[str]:
    """The columns that may be the time of the log. A side table's dates are not, unless --time says so."""
    columns = [column for column in schema.having("time") if column.form != "clock"]
    if named := named_times(options)[:1]:
        columns = [column for column in columns if find_column(named[0], [column.name, column.clock]) is not None]
    names = [column.name for column in columns]
    if options.split_by != "time":
        own = [name for name in names if (named or not first.table_of(name)) and not is_named_as_attribute(name)]
        return [schema.event_time] if schema.event_time else own
    if len(names) != 1:
        raise PipelineError(
            f"One time column is needed, and the schema has {listing(names) or 'none such'}. Name it with --time COL."
        )
    if schema.event_time not in (None, names[0]):
        raise PipelineError(
            f"Columns are built from the rows that are earlier by {schema.event_time}, so the rows cannot be split by "
            f"{names[0]}. Pass --time {schema.event_time}."
        )
    return names


def _group_column(
    sources: list[Source], options: PreprocessOptions, features: list[PreprocessingFeature]
) -> str | None:
    columns = sources[0].columns
    if not options.group:
        shared = [name for name in columns if all(name in one.columns for one in sources)]
        return next((one.group for one in features if one.group in shared), None) or group_column_by_name(shared)
    if (index := find_column(options.group, columns)) is None and options.group != NO_GROUPS:
        raise PipelineError(
            f"--group names the column {options.group!r}, and {sources[0].name} has none such. "
            + suggestion(options.group, columns)
        )
    return None if index is None else columns[index]
