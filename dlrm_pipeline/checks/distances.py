"""profile.json, with its summaries of columns and scores, and the distance of other values from such a summary.

Each distance comes with its noise: what chance alone could add to it, given the counts of values on both sides.
"""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dlrm_pipeline.base import records
from dlrm_pipeline.base.files import write_json
from dlrm_pipeline.errors import Finding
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


STANDARD_ERRORS = 3.5
"""Chance exceeds this about once in 2,000 tries."""
_QUANTILES, _EDGES = 100, 32
_TOLERATED_FACTOR, _TOLERATED_RANGES = 1.25, 2


class Distance(NamedTuple):
    size: float
    noise: float

    @property
    def beyond_chance(self) -> float:
        return max(self.size - self.noise, 0.0)


def quantiles_of(values: np.ndarray) -> Quantiles:
    return Quantiles(len(values), tuple(_middles(values, _QUANTILES).tolist()))


def histogram_of(values: np.ndarray) -> Histogram:
    """The edges are quantiles, so each common value has a bin to itself."""
    edges = np.unique(_middles(values, _EDGES))
    return Histogram(len(values), tuple(edges.tolist()), tuple(_shares(edges, values).tolist()))


def _middles(values: np.ndarray, parts: int) -> np.ndarray:
    places = (2 * np.arange(parts if len(values) else 0) + 1) * len(values) // (2 * parts)
    return np.sort(values)[places]


def _bins(edges: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.searchsorted(edges, values, "left") + np.searchsorted(edges, values, "right")


def _shares(edges: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.bincount(_bins(edges, values), minlength=2 * len(edges) + 1) / max(len(values), 1)


def median(quantiles: Quantiles) -> float | None:
    return quantiles.points[len(quantiles.points) // 2] if quantiles.points else None


def share_of(histogram: Histogram, value: float) -> float:
    """The share of the values that equal this one. For a value that is not common, an upper bound."""
    return histogram.shares[int(_bins(np.array(histogram.edges), np.array([value], np.float64))[0])]


def _unit_error(first_count: float, second_count: float) -> float:
    return math.sqrt(1 / first_count + 1 / second_count)


def share_distance(expected: float, expected_count: int, found: float, count: int) -> Distance:
    """Cohen's h, whose standard error is the same at any share."""
    size = 2 * abs(math.asin(math.sqrt(found)) - math.asin(math.sqrt(expected)))
    return Distance(size, STANDARD_ERRORS * _unit_error(expected_count, count))


def quantile_distance(expected: Quantiles, values: np.ndarray) -> Distance:
    """The Kolmogorov-Smirnov distance that is left when each value may grow or shrink by `_TOLERATED_FACTOR`.

    Without that tolerance, a small rise would count in full in a column whose values lie close together. In one
    such as a year, a quarter is no small rise, so no value may move by more than twice the whole range.
    """
    points, values = np.array(expected.points), np.sort(values).astype(np.float64)
    furthest = _TOLERATED_RANGES * (points[-1] - points[0]) or np.inf
    scaled = np.clip([points * _TOLERATED_FACTOR, points / _TOLERATED_FACTOR], points - furthest, points + furthest)
    risen = np.searchsorted(points, points, "right") / len(points)
    risen -= np.searchsorted(values, scaled.max(axis=0), "right") / len(values)
    fallen = np.searchsorted(values, scaled.min(axis=0), "left") / len(values)
    fallen -= np.searchsorted(points, points, "left") / len(points)
    size = float(max(risen.max(), fallen.max(), 0))
    return Distance(size, STANDARD_ERRORS * _unit_error(expected.count, len(values)) / 2)


def histogram_distance(expected: Histogram, values: np.ndarray, rows: int) -> Distance:
    """The total variation distance: the share of values that would have to change bins. They come from `rows` rows."""
    shares = np.array(expected.shares)
    size = float(np.abs(_shares(np.array(expected.edges), values) - shares).sum() / 2)
    # Even a sample of the same distribution is at some distance from it, which grows with the count of bins.
    mean_by_chance = float(np.sqrt(shares * (1 - shares) / (2 * np.pi)).sum())
    return Distance(size, (mean_by_chance + STANDARD_ERRORS / 3) * _unit_error(expected.count, rows))


LIMITS = {
    "missing": 0.6,
    "unseen": 0.5,
    "zeros": 0.8,
    "numbers": 0.3,
    "categories": 0.4,
    "constant": 0.9,
    "date": 0.2,
    "stuck": 0.3,
    "hours": 0.25,
    "scores": 0.25,
    "calibration": 0.3,
    "bias": 1.0,
    "ranking": 1 / 3,
}
"""For each kind of difference, the distance up to which it is ordinary drift. See docs/reference/metrics.md."""
_SHARE_OF_LIMIT_TO_NOTE = 0.5


@dataclass(frozen=True)
class Difference:
    column: str
    kind: str
    distance: Distance
    limit: float
    description: str
    """What was found and what was expected, in a sentence that follows the column's name."""

    @property
    def is_broken(self) -> bool:
        return self.distance.beyond_chance > self.limit

    @property
    def has_drifted(self) -> bool:
        return self.distance.beyond_chance > self.limit * _SHARE_OF_LIMIT_TO_NOTE

    @property
    def finding(self) -> Finding:
        return Finding(self.kind, (self.column,), f"{self.column} {self.description}.")


def format_number(value: float) -> str:
    """Four significant digits, with no exponent at the sizes that logs hold."""
    return f"{float(f'{value:.4g}'):,.12g}"
