"""The run folder: what it records, and which of its snapshots are the best and the last."""

import dataclasses
import platform
import re
import sys
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from dlrm_pipeline.base.files import files_below
from dlrm_pipeline.base.swap import remove_files
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.options.base import options_of
from dlrm_pipeline.options.recipe import CUSTOM, Recipe
from dlrm_pipeline.storage.dataset import Data, DataReference
from dlrm_pipeline.storage.encoder_files import ENCODER_FILES, open_encoder
from dlrm_pipeline.storage.folder import DamagedFile, Folder, FolderFormat, Json, retry_if_replaced
from dlrm_pipeline.storage.writing import Files, record_files, write_marker

Result = TypeVar("Result")
METRICS_FILE, HISTORY_FILE, SCORES_FILE, REPORT_FILE = "metrics.json", "history.json", "scores.npy", "report.html"
TENSORBOARD_FOLDER = "tensorboard"
_SNAPSHOT_FILES = re.compile(r"step-\d{9,}(-unvalidated)?/((dense|optimizer|table-\d+)\.safetensors|state\.json)")
# fmt: off
_VERSION_1_OPTIONS = (
    "preset", "embedding_dim", "bottom_mlp", "top_mlp", "batch_size", "seed", "interaction", "cross_layers",
    "cross_rank", "numeric", "numeric_buckets", "init", "max_ids", "qr_above", "qr_collisions", "epochs", "max_steps",
    "optimizer", "learning_rate", "weight_decay", "table_optimizer", "table_learning_rate", "table_l2", "schedule",
    "warmup_steps", "validations_per_epoch", "patience", "precision", "plain",
)
# fmt: on


@dataclass(frozen=True)
class Origin:
    """The snapshot that a run started from."""

    path: str
    snapshot: str
    id: str | None = None


@dataclass(frozen=True)
class HeldOut:
    """The rows that scores.npy covers, identified whatever vocabulary they were encoded with."""

    split: str
    checksums: dict[str, str]


def _versions() -> dict[str, str]:
    packages = {name: str(sys.modules[name].__version__) for name in ("dlrm_pipeline", "torch", "numpy")}
    return packages | {"python": platform.python_version()}


@dataclass(frozen=True)
class RunRecord:
    id: str
    recipe: Recipe
    factored: tuple[str, ...]
    """The features that have quotient and remainder tables."""
    versions: dict[str, str]
    init_from: Origin | None
    data: DataReference | None
    held_out: HeldOut | None
    best: str | None
    checkpoint: str | None
    finished: bool

    @classmethod
    def new(
        cls, recipe: Recipe, factored: tuple[str, ...], data: DataReference | None, init_from: Origin | None = None
    ) -> "RunRecord":
        return cls(uuid.uuid4().hex, recipe, factored, _versions(), init_from, data, None, None, None, False)


def _migrate(content: Json) -> Json:
    """Options that came after version 1 take their defaults. It had no checksum, so its own options are checked."""
    if content["format_version"] == 1:
        declared = options_of(Recipe)
        for name in _VERSION_1_OPTIONS:
            value, choices = content["recipe"][name], declared[name].choices
            if choices and value not in (*choices, None) and not str(value).startswith(CUSTOM):
                raise ValueError(f"{name} cannot be {value!r}")
    return content


RUN = FolderFormat(
    "run",
    "run.json",
    version=2,
    record_type=RunRecord,
    file_names=re.compile(
        rf"{ENCODER_FILES}|{_SNAPSHOT_FILES.pattern}|(metrics|history)\.json|scores\.npy|report\.html"
        r"|tensorboard/events\.out\.tfevents\.[^/]+"
    ),
    remedy="Name a folder that train wrote.",
    migrate=_migrate,
)


@dataclass(frozen=True)
class _SplitMetrics:
    rows: int
    auc: float | None
    logloss: float | None
    normalized_entropy: float | None
    pr_auc: float | None
    calibration: float | None


@dataclass(frozen=True)
class _Metrics:
    """What metrics.json must hold. Users get the whole of it, as a dict."""

    val: _SplitMetrics
    test: _SplitMetrics
    train: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Validation:
    """An entry of history.json."""

    step: int
    epoch: float
    seconds: float
    train_loss: float
    val_auc: float | None
    val_logloss: float | None


@dataclass(frozen=True)
class Snapshot:
    """A `step-N` folder of a run."""

    folder: Folder[RunRecord]
    name: str


def snapshot_name(step: int, validation_pending: bool = False) -> str:
    """A run that was stopped just before a validation saves that step again when it resumes, under the plain name."""
    return f"step-{step:09}" + ("-unvalidated" if validation_pending else "")


class RunFolder:
    """run.json names the snapshots that count. Replacing it is the one step that commits a checkpoint."""

    def __init__(self, path: Path) -> None:
        self.path, self.folder = path, Folder(RUN, path)
        self.encoder = open_encoder(self.folder)
        self.metrics: dict[str, Any] = {}
        if self.record.finished and self.record.data:
            self.folder.read_json(METRICS_FILE, _Metrics)
            self.metrics = self.folder.read_json(METRICS_FILE, dict[str, Any])

    @property
    def record(self) -> RunRecord:
        return self.folder.record

    def read_best(self, read: Callable[[Snapshot], Result]) -> Result:
        """Call `read` with the snapshot to score with: the best on validation rows, or else the last.

        A run that is still training may remove that snapshot meanwhile. `read` is then called with the next one.
        """
        folder = self.folder.current()
        while name := _best_snapshot(folder.record):
            try:
                return read(Snapshot(folder, name))
            except DamagedFile:
                folder = folder.current()
                if _best_snapshot(folder.record) == name:
                    raise
        raise PipelineError(f"{self.path} has no weights yet. Finish it: train --out {self.path} --resume")

    @property
    def history(self) -> list[Validation]:
        folder = self.folder.current()
        return folder.read_json(HISTORY_FILE, list[Validation]) if folder.record.checkpoint else []

    def held_out(self) -> HeldOut:
        if not self.record.finished:
            raise PipelineError(f"{self.path} is not finished. Finish it: train --out {self.path} --resume")
        if not self.record.held_out:
            raise PipelineError(f"{self.path} was scored on no held-out rows. Evaluate it on labelled files.")
        return self.record.held_out

    def held_out_metrics(self) -> dict[str, Any]:
        return dict(self.metrics[self.held_out().split])

    def scores(self) -> np.ndarray:
        """float32 [3, rows]: the probability, label and weight of held-out rows."""
        rows = self.held_out_metrics()["rows"]
        shape = 3, len(range(0, rows, scores_stride(rows)))
        return np.array(self.folder.map_array(SCORES_FILE, np.float32, shape))

    def training_data(self) -> Data:
        if not self.record.data:
            raise PipelineError(f"{self.path} was imported, and has no dataset. Give labelled files.")
        return self.record.data.open()

    def commit(self, added: Files, **changes: Any) -> None:
        """Replace run.json, then remove the snapshots that it no longer names. The caller holds the lock."""
        record = dataclasses.replace(self.record, **changes)
        files = (self.folder.files or self._record_version_1_files()) | added
        for name in _stale_snapshot_files(record, files):
            del files[name]
        write_marker(RUN, self.path, record, files)
        self.folder = Folder(RUN, self.path)
        self.remove_stale_snapshots()

    def reload(self) -> None:
        """Take up what another rank has committed."""
        self.folder = self.folder.current()

    def remove_stale_snapshots(self) -> None:
        remove_files(self.path, _stale_snapshot_files(self.record, files_below(self.path)))

    def _record_version_1_files(self) -> Files:
        """history.json is left out: until the run is finished, it is rewritten before each commit."""
        names = filter(RUN.file_names.fullmatch, files_below(self.path))
        return record_files(self.path, [name for name in names if name.startswith(("encoder/", "step-"))])


def open_run_folder(path: Path) -> RunFolder:
    return retry_if_replaced(lambda: RunFolder(path))


def scores_stride(rows: int) -> int:
    """scores.npy holds every row up to about a million, and beyond that every so many."""
    return max(-(-rows // (1 << 20)), 1)


def _best_snapshot(record: RunRecord) -> str | None:
    return record.best or record.checkpoint


def _stale_snapshot_files(record: RunRecord, names: Iterable[str]) -> list[str]:
    return [
        name
        for name in names
        if _SNAPSHOT_FILES.fullmatch(name) and name.partition("/")[0] not in (record.best, record.checkpoint)
    ]
