"""The input columns of some rows: their profile, and their differences from an earlier profile."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dlrm_pipeline.base.arrays import Arrays
from dlrm_pipeline.checks.distances import (
    LIMITS,
    STANDARD_ERRORS,
    ColumnProfile,
    Difference,
    Distance,
    Quantiles,
    format_number,
    histogram_distance,
    histogram_of,
    quantile_distance,
    quantiles_of,
    share_distance,
    share_of,
)
from dlrm_pipeline.columns.schema import FIRST_ID, MISSING_ID, RARE_ID
from dlrm_pipeline.encoding.encoder import Encoder

# The names of columns that follow the calendar, and after how many values each starts again.
_CYCLES = {
    "week_?end|work_?day|holiday|is_?weekday": 2,
    "day_?time|day_?part|time_?of_?day": 3,
    "quarter|season": 4,
    "week_?day|day_?of_?week|dow": 7,
    "month": 12,
    "hour|hour_?of_?day": 24,
    "day|date|dt|ds|week|day_?of_?(month|year)": math.inf,
}
_MAX_PARTS_OF_DAY = 8
_CALENDAR_NAME = r"({})?(is|local|utc)?({})(_(id|name|num|number|utc|local))?"
# Counters have such names too, as in `clicks_prev_day`. So a number's name may begin only with these words.
_CALENDAR_PREFIX_OF_NUMBER = (
    r"((is|local|utc|current|event|click|impression|request|view|visit|order|session|log|time|timestamp|ts|date)_)+"
)
_NOT_CALENDAR = re.compile(r"(^|_)(per|birth|since|last|first|release|signup|\d+)_")
# A column that nearly always had one value, or none, shows nothing until so many others are expected.
_MIN_EXPECTED_VALUES = 20
# Few values make a closed set, such as a device's type, where a new value is more of a surprise than a new id.
_CLOSED_SET, _UNSEEN_LIMIT_OF_CLOSED_SET = 20, 0.3
# Ids that last less than this come and go, as news does. Their shares then say nothing, and a model may lose as many
# of them as it would in so many times the period of its training rows.
_LASTING, _PERIODS_IN_USE = 0.85, 3
# New ids have no row in yesterday's side table.
_MISSING_LIMIT_OF_JOINED_COLUMN = 1.2

Tested = tuple[str, Distance, str]


@dataclass(frozen=True)
class SampledColumn:
    """One input column, in a sample of rows."""

    name: str
    cells: np.ndarray
    """[rows, width]: a number, a vector's length, or ids."""
    known_values: int | None = None
    """The size of its vocabulary, if it has one."""
    cycle: float | None = None
    """If it follows the calendar, the count of its possible values. A new day then has other ones by its nature."""
    joined_on: str | None = None
    """The key of its side table, if it comes from one."""
    lasting: float = 1.0
    """As `EncoderRecord.lasting_shares` has it."""

    @property
    def is_numeric(self) -> bool:
        return self.cells.dtype.kind == "f"

    @cached_property
    def _has_value(self) -> np.ndarray:
        return ~np.isnan(self.cells) if self.is_numeric else self.cells != MISSING_ID

    @cached_property
    def filled_rows(self) -> int:
        return int(self._has_value.any(axis=1).sum())

    @cached_property
    def values(self) -> np.ndarray:
        """The numbers, or the ids of known values."""
        return self.cells[self._has_value if self.is_numeric else self.cells >= FIRST_ID]

    @cached_property
    def nonzero(self) -> Quantiles | None:
        """Zeros are counted apart: they would hide a change of unit in a column that is mostly 0."""
        return quantiles_of(self.values[self.values != 0]) if self.is_numeric else None

    @property
    def missing(self) -> float:
        return 1 - self.filled_rows / max(len(self.cells), 1)

    @property
    def unseen(self) -> float | None:
        if self.known_values is None or not self.filled_rows:
            return None
        return int((self.cells == RARE_ID).sum()) / int(self._has_value.sum())

    def profile(self, expected_unseen: float | None) -> ColumnProfile:
        histogram = histogram_of(self.values)
        zeros = None if self.nonzero is None else 1 - self.nonzero.count / max(len(self.values), 1)
        return ColumnProfile(self.missing, histogram, expected_unseen, zeros, self.nonzero)

    def differences(self, expected: ColumnProfile, profiled_rows: int) -> list[Difference]:
        measured = list(self._compare_missing(expected, profiled_rows))
        # An hour column that holds the date too has more than 24 values, and new ones every day.
        if self.cycle is None or self.cycle <= (self.known_values or 0) <= max(self.cycle, _MAX_PARTS_OF_DAY):
            measured += self._compare_unseen(expected)
        if self.cycle is None and len(self.values) and expected.histogram.count:
            measured += self._compare_constant(expected)
            if self.is_numeric:
                measured += self._compare_numbers(expected)
            elif self.lasting >= _LASTING:
                measured += self._compare_categories(expected)
        return [
            Difference(self.name, kind, distance, self._limit(kind, expected.drift.get(kind, 0)), description)
            for kind, distance, description in measured
        ]

    def _limit(self, kind: str, usual_drift: float) -> float:
        if kind == "unseen" and self.lasting < _LASTING:
            return 1 - (1 - LIMITS[kind]) * max(self.lasting**_PERIODS_IN_USE, 1e-6)
        if kind == "unseen" and (self.known_values or 0) <= _CLOSED_SET:
            return _UNSEEN_LIMIT_OF_CLOSED_SET + usual_drift
        return (_MISSING_LIMIT_OF_JOINED_COLUMN if kind == "missing" and self.joined_on else LIMITS[kind]) + usual_drift

    def _compare_missing(self, expected: ColumnProfile, profiled_rows: int) -> Iterator[Tested]:
        rows = len(self.cells)
        distance = share_distance(expected.missing, profiled_rows, self.missing, rows)
        if not self.filled_rows and rows * (1 - expected.missing) >= _MIN_EXPECTED_VALUES:
            distance = Distance(math.pi, 0)  # The largest there is, even for a column that was seldom filled.
        description = f"is empty in {self.missing:.1%} of rows, against {expected.missing:.1%} in training"
        if self.joined_on and self.missing > expected.missing:
            description += f". It is joined on {self.joined_on}: check that column, or give a newer table with --join"
        yield "missing", distance, description

    def _compare_unseen(self, expected: ColumnProfile) -> Iterator[Tested]:
        """The distance is the share that is lost of the values that should have been known."""
        if self.unseen is None or expected.unseen is None or expected.unseen == 1:
            return
        lost = max(self.unseen - expected.unseen, 0) / (1 - expected.unseen)
        noise = STANDARD_ERRORS / 2 / math.sqrt(self.filled_rows * (1 - expected.unseen))
        description = f"has {self.unseen:.1%} unseen values, where {expected.unseen:.1%} were expected"
        # However fast ids come and go, a few of the old ones always return.
        returning = self.filled_rows * (1 - expected.unseen) * self.lasting
        if self.unseen == 1 and returning >= _MIN_EXPECTED_VALUES:
            noise = 0.0
        yield "unseen", Distance(lost, noise), description

    def _compare_constant(self, expected: ColumnProfile) -> Iterator[Tested]:
        """The distance is the share that is lost of the values other than the commonest."""
        values, counts = np.unique(self.values, return_counts=True)
        commonest, share = float(values[counts.argmax()]), counts.max() / len(self.values)
        before = share_of(expected.histogram, commonest)
        others = min(self.filled_rows, len(self.values), expected.histogram.count) * (1 - before)
        if others < _MIN_EXPECTED_VALUES:
            return
        value = f"the value {commonest:.6g}" if self.is_numeric else "one value"
        description = f"has {value} in {share:.1%} of its cells, against at most {before:.1%} in training"
        yield "constant", Distance(max(float(share) - before, 0) / (1 - before), 1 / others), description

    def _compare_numbers(self, expected: ColumnProfile) -> Iterator[Tested]:
        assert expected.zeros is not None and expected.nonzero is not None and self.nonzero is not None
        nonzero = self.values[self.values != 0]
        zeros = 1 - len(nonzero) / len(self.values)
        distance = share_distance(expected.zeros, expected.histogram.count, zeros, len(self.values))
        yield "zeros", distance, f"is 0 in {zeros:.1%} of its cells, against {expected.zeros:.1%} in training"
        if len(nonzero) and expected.nonzero.count:
            now, before = _spread(self.nonzero.points), _spread(expected.nonzero.points)
            description = f"has numbers around {now}, against {before} in training"
            yield "numbers", quantile_distance(expected.nonzero, nonzero), description

    def _compare_categories(self, expected: ColumnProfile) -> Iterator[Tested]:
        rows = min(self.filled_rows, len(self.values))
        distance = histogram_distance(expected.histogram, self.values, rows)
        description = f"has its values in other proportions: {distance.size:.0%} would have to change to match training"
        yield "categories", distance, description


def _spread(points: tuple[float, ...]) -> str:
    low, middle, high = (format_number(points[len(points) * tenths // 10]) for tenths in (1, 5, 9))
    return f"{middle} ({low} to {high})"


def sampled_columns(encoder: Encoder, rows: Arrays, tables: Sequence[Any] = ()) -> list[SampledColumn]:
    """The columns that the rows themselves or their side tables give, without derived ones and optional ones."""
    schema, columns = encoder.schema, []
    features = {
        feature.name: (feature, size) for feature, size in zip(schema.features, encoder.table_sizes, strict=True)
    }
    keys = {name: table.key for table in tables for name in table.columns}
    for column in schema.inputs:
        cycle = math.inf if column.role == "time" else _cycle(column.name, column.array == "dense")
        if column.is_computed or column.name in encoder.optional_columns:
            continue
        if column.array == "dense":
            numbers = rows["dense"][:, schema.arrays["dense"].columns[column.name]].astype(np.float64)
            cells = numbers if column.is_scalar else np.linalg.norm(numbers, axis=1, keepdims=True)
            columns.append(SampledColumn(column.name, cells, None, cycle, keys.get(column.name)))
        elif column.feature_names:
            feature, size = features[column.feature_names[0]]
            known = None if encoder.hash_size or column.role == "time" else size - FIRST_ID
            cells = rows["sparse"][:, feature.slots]
            lasting = encoder.record.lasting_shares.get(column.name, 1.0)
            columns.append(SampledColumn(column.name, cells, known, cycle, keys.get(column.name), lasting))
    return columns


def _cycle(name: str, is_number: bool) -> float | None:
    words = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", "_", name).lower()
    prefix = _CALENDAR_PREFIX_OF_NUMBER if is_number else ".*_"
    lengths = (length for names, length in _CYCLES.items() if re.fullmatch(_CALENDAR_NAME.format(prefix, names), words))
    return None if _NOT_CALENDAR.search(words) else next(lengths, None)
