"""The dataset folder: its manifest, and `Data`, the open dataset."""

import math
import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from dlrm_pipeline import registry
from dlrm_pipeline.base.arrays import Arrays
from dlrm_pipeline.base.console import DisplayTable, Summary, percent
from dlrm_pipeline.base.files import PathLike, as_path
from dlrm_pipeline.columns.schema import ArraySpec, Schema
from dlrm_pipeline.errors import Finding, PipelineError
from dlrm_pipeline.options.preprocessing import DEFAULT_DATA, PreprocessOptions
from dlrm_pipeline.storage.encoder_files import ENCODER_FILES, open_encoder
from dlrm_pipeline.storage.folder import Folder, FolderFormat, FolderReplaced, retry_if_replaced
from dlrm_pipeline.storage.folds import Cut, Folds
from dlrm_pipeline.storage.split import Split, StoredSplit

SPLITS = ("train", "val", "test")
SCHEMA_FILE, SKIPPED_FILE, KEPT_FILE = "schema.toml", "skipped_rows.txt", "kept.parquet"


@dataclass(frozen=True)
class ColumnStatistics:
    kind: str
    missing: float
    checksums: dict[str, str]
    """Of the raw values in the validation and in the test rows. They tell whether two datasets hold out the same."""
    distinct: int | None = None
    kept: int | None = None
    unseen: float | None = None


@dataclass(frozen=True)
class OutcomeStatistics:
    """The statistics of one outcome, in the rows of one split that have it."""

    rows: int
    mean: float | None = None
    """By the rows' weights."""
    least: float | None = None
    """This and `most` leave out the rows where --given rules the outcome out."""
    most: float | None = None


@dataclass(frozen=True)
class Manifest:
    rows: dict[str, int]
    clicks: dict[str, int]
    """Of the first label. All are 0 if there is none."""
    downsampled_rows: int = field(metadata={"key": "thinned_rows"})
    skipped_rows: int
    columns: dict[str, ColumnStatistics]
    fingerprint: str
    """A digest of the arrays and the encoder."""
    schema: Schema
    options: dict[str, Any]
    inputs: list[str]
    job_digest: str = field(metadata={"key": "recipe"})
    """A digest of the inputs and the options, which tells whether the dataset is up to date."""
    checksum_block_rows: int | None = None
    findings: tuple[Finding, ...] = ()
    weight_totals: dict[str, list[float]] | None = None
    """With a weight column: for each split, the total weight of its unclicked and of its clicked rows."""
    outcomes: dict[str, dict[str, OutcomeStatistics]] = field(default_factory=dict)
    """By outcome and split, unless there is just one label."""
    cut: Cut = field(default_factory=Cut)
    repeats_earlier: bool = False
    """Whether its training rows are all among those of the dataset that it extends."""

    def __post_init__(self) -> None:
        if not self.rows.keys() == self.clicks.keys() == set(SPLITS):
            raise ValueError("it does not describe the three splits")
        if missing := {"keep_negatives", "randomize", "keep"} - self.options.keys():
            raise KeyError(min(missing))

    @property
    def arrays(self) -> dict[str, ArraySpec]:
        return self.cut.arrays(self.schema)

    def class_totals(self, split: str) -> tuple[float, float]:
        """The stored unclicked and clicked rows of a split, each counted by its weight."""
        if self.weight_totals:
            return self.weight_totals[split][0], self.weight_totals[split][1]
        return self.rows[split] - self.clicks[split], self.clicks[split]

    def totals_before_downsampling(self, split: str) -> tuple[float, float]:
        unclicked, clicked = self.class_totals(split)
        stored = self.rows[split] - self.clicks[split]
        dropped = self.downsampled_rows if split == "train" else 0
        return unclicked + dropped * (unclicked / stored if stored else 1), clicked


DATASET = FolderFormat(
    "dataset",
    "manifest.json",
    version=3,
    record_type=Manifest,
    file_names=re.compile(
        rf"{ENCODER_FILES}|(train|val|test)/(dense|sparse|labels|outcomes|weights|places|checksums)\.npy"
        r"|(val|test)/kept\.parquet|schema\.toml|skipped_rows\.txt"
    ),
    remedy="Run preprocess first, or name the folder that it wrote.",
)


@dataclass(frozen=True)
class DataReference:
    """How a model remembers the dataset that it was made for."""

    path: str
    fingerprint: str
    rows: dict[str, int]
    options: dict[str, Any]
    findings: tuple[Finding, ...] = ()

    def open(self) -> "Data":
        path = Path(self.path)
        if not DATASET.holds(path) or (data := open_data(path)).fingerprint != self.fingerprint:
            raise PipelineError(
                f"The dataset that this model was trained on is no longer at {path}. Put it back, or give evaluate "
                "its new place with --data, or labelled files."
            )
        return data


class Data:
    """An open dataset folder. `train`, `val` and `test` are torch datasets."""

    def __init__(self, path: Path) -> None:
        self.path, self.folder = path, Folder(DATASET, path)
        self.record = record = self.folder.record
        self.schema, self.rows, self.fingerprint = record.schema, record.rows, record.fingerprint
        try:
            self.options = PreprocessOptions.parse(record.options)
        except PipelineError as error:
            raise self.folder.damaged(DATASET.marker, error) from error
        self.encoder = open_encoder(self.folder)
        self.splits: dict[str, Split] = {name: StoredSplit(self.folder, name, self.encoder) for name in self.rows}

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled mapping would hold all its data.
        return _reopen, (self.folder.path, self.fingerprint)

    @property
    def manifest(self) -> dict[str, Any]:
        """The content of manifest.json."""
        return dict(self.folder.content)

    @property
    def arrays(self) -> dict[str, dict[str, Any]]:
        """Each split's mapped arrays by name. Reading them directly checks nothing: call `verify` first."""
        return {name: split.arrays for name, split in self.splits.items()}

    @property
    def findings(self) -> tuple[Finding, ...]:
        """What the review at the end of preprocessing warned of."""
        return self.record.findings

    @property
    def click_log_odds(self) -> float:
        """The log odds of a click in the training rows, by their weights and before any down-sampling."""
        unclicked, clicked = self.record.totals_before_downsampling("train")
        half_a_row = 0.5 * (unclicked + clicked) / (self.rows["train"] + self.record.downsampled_rows) or 0.5
        return math.log((clicked + half_a_row) / (unclicked + half_a_row))

    @cached_property
    def folds(self) -> Folds:
        return Folds.of(self.record.cut, self.splits["train"])

    @property
    def reference(self) -> DataReference:
        return DataReference(str(self.folder.path), self.fingerprint, self.rows, self.record.options, self.findings)

    def current_path(self) -> Path:
        """The folder's absolute path. Raises if it no longer holds this dataset."""
        return self.folder.current().path

    def with_splits(self, splits: dict[str, Arrays]) -> "Data":
        """A copy with other rows, held in memory, in some of its splits. It cannot go to another process."""
        other = object.__new__(Data)
        other.__dict__ |= {name: value for name, value in vars(self).items() if name not in (*SPLITS, "folds")}
        other.splits = self.splits | {name: Split(arrays) for name, arrays in splits.items()}
        other.rows = {name: split.rows for name, split in other.splits.items()}
        clicks = self.record.clicks | {name: int(is_clicked(arrays).sum()) for name, arrays in splits.items()}
        dropped = self.record.downsampled_rows * other.rows["train"] // self.rows["train"]
        totals = self.record.weight_totals
        totals = totals and totals | {name: weight_totals(arrays) for name, arrays in splits.items()}
        other.record = replace(
            self.record, rows=other.rows, clicks=clicks, downsampled_rows=dropped, weight_totals=totals
        )
        return other

    def has_both_classes(self, split: str) -> bool:
        """Whether a split can judge a model. Where the outcome has no classes, any rows can."""
        if not self.schema.has_classes:
            return self.rows[split] > 0
        return 0 < self.record.clicks[split] < self.rows[split]

    def verify(self) -> None:
        """Read the whole dataset, and raise a `PipelineError` that names any damaged file."""
        for split in self.splits.values():
            split.verify()
        for name in self.folder.files.keys() - {SCHEMA_FILE, SKIPPED_FILE}:  # Those two are for people to edit.
            self.folder.check(name)

    def split(self, name: str) -> Any:
        """One split, as a torch dataset."""
        return registry.find(registry.TORCH_DATASET)(self, name)

    @cached_property
    def train(self) -> Any:
        return self.split("train")

    @cached_property
    def val(self) -> Any:
        return self.split("val")

    @cached_property
    def test(self) -> Any:
        return self.split("test")

    def summary(self) -> Summary:
        """Rows and clicks by split, and what each column holds: `.splits` and `.columns` are DataFrames."""
        count, totals = "{:,}".format, {name: self.record.class_totals(name) for name in SPLITS}
        rates = {name: total[1] / sum(total) if sum(total) else None for name, total in totals.items()}
        splits = DisplayTable(
            {"split": str, "rows": count, "clicks": count, "click rate": percent},
            [[name, rows, self.record.clicks[name], rates[name]] for name, rows in self.rows.items()],
        )
        if not self.schema.has_classes:
            splits = DisplayTable({"split": str, "rows": count}, list(map(list, self.rows.items())))
        columns = DisplayTable(
            {
                "column": str,
                "kind": str,
                "missing": percent,
                "distinct": count,
                "kept": count,
                "unseen in val": percent,
            },
            [
                [name, column.kind, column.missing, column.distinct, column.kept, column.unseen]
                for name, column in self._column_statistics().items()
            ],
            text_columns=2,
        )
        dropped = self.record.downsampled_rows
        notes = self.record.cut.describe()
        if dropped:
            notes.append(f"--keep-negatives left out {dropped:,} unclicked training rows.")
        if self.schema.counts_clicks:
            notes.append("Each raw row is stored as a clicked and an unclicked row, weighted by their impressions.")
        if self.record.weight_totals:
            notes.append("The click rate counts each row by its weight.")
        outcomes = {"outcomes": self._outcome_table()} if self.record.outcomes else {}
        return Summary({"splits": splits, **outcomes, "columns": columns}, notes)

    def _outcome_table(self) -> DisplayTable:
        rows = []
        for outcome in self.schema.outcomes:
            kind = ("target" if outcome.is_regression else "label") + (
                f", given {outcome.given}" if outcome.given else ""
            )
            splits = self.record.outcomes[outcome.name]
            empty = 1 - sum(split.rows for split in splits.values()) / sum(self.record.rows.values())
            rows.append([outcome.name, kind, empty, *(splits[name].mean for name in SPLITS)])
        means = {f"mean in {name}": "{:.4g}".format for name in SPLITS}
        return DisplayTable({"outcome": str, "kind": str, "empty": percent, **means}, rows, text_columns=2)

    def _column_statistics(self) -> dict[str, ColumnStatistics]:
        """With one entry for a column of several numbers, where the manifest has one for each number."""
        recorded, schema = self.record.columns, self.schema
        found = {name: recorded[name] for name in schema.scalars}
        for column in schema.numeric[len(found) :]:
            found[column.name] = replace(recorded[f"{column.name}[0]"], kind=column.role)
        return found | {feature.name: recorded[feature.name] for feature in schema.features}

    def __repr__(self) -> str:
        sizes = ", ".join(f"{rows:,} {name}" for name, rows in self.rows.items())
        return f"Data({str(self.path)!r}: {sizes} rows)"

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_() + Summary({}, [one.message for one in self.findings])._repr_html_()


def is_clicked(arrays: Arrays) -> np.ndarray:
    """uint8 [rows]: the first label, or 0 where `labels` holds a target."""
    labels = arrays["labels"]
    return labels if labels.dtype == np.uint8 else np.zeros(len(labels), np.uint8)


def weight_totals(arrays: Arrays) -> list[float]:
    """The total weight of the unclicked and of the clicked rows."""
    totals = np.zeros(2)
    for rows in Split(arrays).blocks(1 << 20):
        totals += np.bincount(is_clicked(rows), rows["weights"], minlength=2)
    return [float(total) for total in totals]


def open_data(path: PathLike = DEFAULT_DATA) -> Data:
    """Open the dataset folder `path`, and return the dataset. No row is read, so this is instant at any size.

    Example:
        >>> dense, sparse, label = dp.open_data("data/processed").train[0]
    """
    return retry_if_replaced(lambda: Data(as_path(path, "A dataset")))


def as_data(data: Data | PathLike) -> Data:
    if not isinstance(data, Data | str | Path):
        raise PipelineError(f"This takes a dataset or its folder, not a {type(data).__name__}. Call preprocess first.")
    return data if isinstance(data, Data) else open_data(data)


def _reopen(path: Path, fingerprint: str) -> Data:
    data = open_data(path)
    if data.fingerprint != fingerprint:
        raise FolderReplaced(f"{path} was replaced by another dataset after it was opened. Open it again.")
    return data
