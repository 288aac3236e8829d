"""profile.json, in a run or an export: what the training rows and their scores were like."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dlrm_pipeline.base import records
from dlrm_pipeline.base.files import write_json
from dlrm_pipeline.storage.folder import Folder

PROFILE_FILE = "profile.json"


@dataclass(frozen=True)
class Quantiles:
    count: int
    points: tuple[float, ...]
    """The middle value of each of some equal parts of the sorted values. Empty if there are no values."""


@dataclass(frozen=True)
class Histogram:
    count: int
    edges: tuple[float, ...]
    shares: tuple[float, ...]
    """Of the values below the first edge, equal to it, between it and the next, and so on."""


@dataclass(frozen=True)
class ColumnProfile:
    missing: float
    """The share of rows with no value."""
    histogram: Histogram
    """Of the numbers, or of the ids of known values."""
    unseen: float | None = None
    """For a column with a vocabulary, the share of values to expect without an id."""
    zeros: float | None = None
    """For numbers, the share that are 0."""
    nonzero: Quantiles | None = None
    drift: dict[str, float] = field(default_factory=dict)
    """For each kind of difference, how far the held-out rows were from the training rows beyond chance."""


@dataclass(frozen=True)
class OutcomeProfile:
    scores: Quantiles
    mean_score: float | None
    predicted: float | None = None
    """The weighted mean over held-out rows with a value. From here on, None stands for no such rows."""
    observed: float | None = None
    auc: float | None = None
    auc_error: float | None = None
    """The standard error of `auc`."""
    magnitude: float | None = None
    """For a target, the mean of its absolute values."""
    deviation: float | None = None
    """For a target, its standard deviation."""


@dataclass(frozen=True)
class Profile:
    rows: int
    """The size of the sample that `columns` describes."""
    columns: dict[str, ColumnProfile]
    outcomes: dict[str, OutcomeProfile]


def save_profile(profile: Profile, parent: Path) -> None:
    write_json(parent / PROFILE_FILE, records.to_json(profile))


def read_profile(folder: Folder[Any]) -> Profile | None:
    """The folder's profile. An imported or unfinished run has none."""
    return folder.read_json(PROFILE_FILE, Profile) if PROFILE_FILE in folder.files else None
