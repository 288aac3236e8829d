"""What a run folder holds: the names of its files, and the records in run.json, metrics.json and history.json."""

import platform
import re
import sys
import uuid
from dataclasses import dataclass, field
from typing import Any

from dlrm_pipeline.options.recipe import Recipe
from dlrm_pipeline.storage import migrations
from dlrm_pipeline.storage.dataset import DataReference
from dlrm_pipeline.storage.encoder_files import ENCODER_FILES
from dlrm_pipeline.storage.folder import FolderFormat

METRICS_FILE, HISTORY_FILE, SCORES_FILE, REPORT_FILE = "metrics.json", "history.json", "scores.npy", "report.html"
IMPORTANCE_FILE, BACKGROUND_FILE, CONFIG_FILE = "importance.json", "background.npz", "config.toml"
TENSORBOARD_FOLDER = "tensorboard"
STATISTICS_FILE, SEARCH_FOLDER = "statistics.safetensors", ".search-"
REFIT_STATISTICS_FILE = "statistics-refit.safetensors"
"""Those of --refit. The first model's must stay until the run is finished, so these cannot replace them."""
SNAPSHOT = r"(step-\d{9,}(-unvalidated)?|member-\d+)"
SNAPSHOT_FILES = re.compile(rf"{SNAPSHOT}/((dense|optimizer|table-\d+)\.safetensors|state\.json)")


@dataclass(frozen=True)
class Origin:
    """The snapshot that a run started from."""

    path: str
    snapshot: str
    id: str | None = None
    rows: int = 0
    """The training rows of that run, and of all those that it started from."""


@dataclass(frozen=True)
class HeldOut:
    """The rows that scores.npy covers, identified whatever vocabulary they were encoded with."""

    split: str
    checksums: dict[str, str]


@dataclass(frozen=True)
class Member:
    """One model of a run."""

    recipe: Recipe
    factored: tuple[str, ...]
    snapshot: str
    """The folder of its weights. For a model yet to be trained, the one in the earlier run that it starts from."""


@dataclass(frozen=True)
class SearchSettings:
    """What a run does after it has trained its first model."""

    trials: int | None
    """None for as many as the default budget allows."""
    members: int | None
    """None for those of the trials that help."""
    fixed: tuple[str, ...]
    """The options that the search must leave as they are."""
    statistics: int = 0
    """How many click statistics a trial has, if it has any."""
    uses_folds: bool = False
    queued: tuple[Member, ...] = ()
    """With no search, the further members to train."""
    tries_regression: bool = False
    """Whether a linear model is among the trials."""
    refit: bool = False
    distill: bool = False
    first_recipe: Recipe | None = None
    """What the command asked for. Once the run is finished, its own recipe is that of its best member."""


@dataclass(frozen=True)
class CalibrationRecord:
    """What `calibrate` fitted. Each outcome's logit is multiplied by its slope, and its shift is added."""

    slopes: tuple[float, ...]
    shifts: tuple[float, ...]
    rows: int
    source: str
    """The folder of the run that was calibrated."""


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
    search: SearchSettings | None = None
    members: tuple[Member, ...] = ()
    """Set when a run with `search` is finished. They take the place of `best` and `checkpoint`."""
    replaces: str | None = None
    """The id of the run that --overwrite is to replace with this one."""
    calibration: CalibrationRecord | None = None

    @property
    def learned_rows(self) -> int:
        """Its own training rows, and those of all the runs that it started from."""
        return (self.data.rows["train"] if self.data else 0) + (self.init_from.rows if self.init_from else 0)

    @classmethod
    def new(
        cls, recipe: Recipe, factored: tuple[str, ...], data: DataReference | None, init_from: Origin | None = None
    ) -> "RunRecord":
        return cls(uuid.uuid4().hex, recipe, factored, _versions(), init_from, data, None, None, None, False)


RUN = FolderFormat(
    "run",
    "run.json",
    version=3,
    record_type=RunRecord,
    file_names=re.compile(
        rf"{ENCODER_FILES}|{SNAPSHOT_FILES.pattern}|(metrics|history|profile|importance)\.json|scores\.npy|report\.html"
        r"|background\.npz|config\.toml|statistics(-refit)?\.safetensors|tensorboard/events\.out\.tfevents\.[^/]+"
    ),
    remedy="Name a folder that train wrote.",
    migrate=migrations.check_run_marker,
)


@dataclass(frozen=True)
class _SplitMetrics:
    """A label has the first five metrics, and a target the other four."""

    rows: int
    auc: float | None = None
    logloss: float | None = None
    normalized_entropy: float | None = None
    pr_auc: float | None = None
    calibration: float | None = None
    rmse: float | None = None
    mae: float | None = None
    r2: float | None = None
    bias: float | None = None


@dataclass(frozen=True)
class MetricsFile:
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
    val_rmse: float | None = None
    """These three are of the first outcome."""
    val_loss: float | None = None
    """Of all outcomes together. The best weights are those where it is lowest."""
    more: dict[str, float] = field(default_factory=dict)
    """The validation metrics of a model that predicts no outcome."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "val_loss", migrations.validation_loss(self.val_loss, self.val_logloss))

    def as_row(self) -> dict[str, Any]:
        """As `run.history` and a callback show it."""
        row = {name: value for name, value in vars(self).items() if name != "more"}
        return row | {f"val_{name}": value for name, value in self.more.items()}
