"""Counts of missing, unseen and far-off values, which show rows that are grossly unlike those of training.

Scoring, the review of a dataset and the report all compare columns through `ValueCounts`. `check` looks more closely.
"""

import itertools
import math
from collections.abc import Collection, Iterator

import numpy as np

from dlrm_pipeline.base.arrays import Arrays, concatenate_rows, count_rows
from dlrm_pipeline.columns.schema import FIRST_ID, MISSING_ID, RARE_ID, Schema
from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.errors import Finding, listing, typed, warn
from dlrm_pipeline.jit.compiling import kernel
from dlrm_pipeline.options.preprocessing import PreprocessOptions
from dlrm_pipeline.storage.dataset import Manifest
from dlrm_pipeline.storage.split import Split

MIN_ROWS = 20
"""Fewer rows than this can be unusual by chance."""
_MOSTLY, _NEARLY_ALL, _ABOVE_EXPECTED, _TURNOVER = 0.5, 0.9995, 0.3, 0.2
_MIN_VALUES_FOR_RANGE, _RANGE_FACTOR, _RANGE_ROWS_PER_BLOCK = 100, 2, 1_024
_POOLED_ROWS, _CALLS_PER_POOLED_ROW = 64, 16


def number_ranges(schema: Schema, dense: np.ndarray) -> dict[str, tuple[float, ...]]:
    """For `EncoderRecord.number_ranges`, from some training rows. Zero is left out: it is the same in any unit."""
    columns = {name: column[np.abs(column) > 0] for name, column in zip(schema.scalars, dense.T, strict=False)}
    return {
        name: tuple(np.quantile(values.astype(np.float64), [0.01, 0.99]).tolist())
        for name, values in columns.items()
        if len(values) >= _MIN_VALUES_FOR_RANGE
    }


def seldom_zero(schema: Schema, dense: np.ndarray) -> tuple[str, ...]:
    """For `EncoderRecord.seldom_zero`, from some training rows."""
    columns = zip(schema.scalars, dense.T, strict=False)
    return tuple(
        name for name, column in columns if np.count_nonzero(np.abs(column) > 0) > 4 * np.count_nonzero(column == 0)
    )


class ValueCounts:
    """Counts the values that are there, those that have no id of their own, and numbers far out of their range."""

    def __init__(self, encoder: Encoder) -> None:
        self.schema, self.record, self.rows = encoder.schema, encoder.record, 0
        self._optional = encoder.optional_columns
        self._filled = {name: np.zeros(self.schema.arrays[name].width, np.int64) for name in ("dense", "sparse")}
        self._unseen = np.zeros(self.schema.slot_count, np.int64)
        ranges = [self.record.number_ranges.get(name, (-np.inf, np.inf)) for name in self.schema.scalars]
        low, high = np.reshape(ranges, (-1, 2)).T
        self._low = np.minimum(low * _RANGE_FACTOR, low / _RANGE_FACTOR)
        self._high = np.maximum(high * _RANGE_FACTOR, high / _RANGE_FACTOR)
        self._zeros, self._nonzero, self._below, self._above = np.zeros((4, len(ranges)), np.int64)

    def add(self, arrays: Arrays) -> None:
        dense, sparse = arrays["dense"], arrays["sparse"]
        self.rows += len(dense)
        self._filled["dense"] += (~np.isnan(dense)).sum(axis=0)
        self._filled["sparse"] += (sparse != MISSING_ID).sum(axis=0)
        self._unseen += (sparse == RARE_ID).sum(axis=0)
        numbers = dense[:: len(dense) // _RANGE_ROWS_PER_BLOCK + 1, : len(self._low)]
        nonzero = np.abs(numbers) > 0
        self._zeros += (numbers == 0).sum(axis=0)
        self._nonzero += nonzero.sum(axis=0)
        self._below += (nonzero & (numbers < self._low)).sum(axis=0)
        self._above += (nonzero & (numbers > self._high)).sum(axis=0)

    def unseen_shares(self, min_values: int = 1) -> dict[str, float | None]:
        """For each feature, the share of its values that are unseen or rare. None if it has too few values."""
        filled = {feature: int(self._filled["sparse"][feature.slots].sum()) for feature in self.schema.features}
        return {
            feature.name: int(self._unseen[feature.slots].sum()) / count if count >= min_values else None
            for feature, count in filled.items()
        }

    def mostly_unseen(self) -> dict[str, float]:
        """The columns with far more unseen values than training led to expect. A new hour or weekday is no surprise."""
        shares, expected = self.unseen_shares(MIN_ROWS), self.record.unseen_shares

        def limit(name: str) -> float:
            # Where ids come and go, the later that rows are, the more of theirs are new.
            usual = expected.get(name, 1)
            return max(_NEARLY_ALL if usual > _TURNOVER else _MOSTLY, usual + _ABOVE_EXPECTED)

        columns = self.schema.having("categorical", "list", "history", "text")
        return {one.name: share for one in columns if (share := shares[one.name] or 0) > limit(one.name)}

    def emptied(self) -> list[str]:
        """The columns that have no value at all, where training led to expect many."""
        owners = {feature.name: feature.column for feature in self.schema.features}
        names = [
            owners.get(name, name)
            for array, filled in self._filled.items()
            for name, slots in self.schema.arrays[array].columns.items()
            if not (filled[slots].any() or name in self.record.ignored)
            and self.rows * self.record.filled_shares.get(name, 0) >= MIN_ROWS / 2
        ]
        return list(dict.fromkeys(names))

    def zeroed(self) -> list[str]:
        """The numeric columns that are 0 throughout, and seldom were in training."""
        counted = zip(self.schema.scalars, self._zeros, self._nonzero, strict=True)
        return [
            name
            for name, zeros, others in counted
            if zeros >= MIN_ROWS and not others and name in self.record.seldom_zero
        ]

    def out_of_range(self) -> dict[str, str]:
        """The numeric columns whose values are mostly far from those of training, each with `above` or `below`."""
        counted = zip(self.schema.scalars, self._nonzero, self._below, self._above, strict=True)
        return {
            name: "above" if above > below else "below"
            for name, nonzero, below, above in counted
            if nonzero >= MIN_ROWS and below + above > _MOSTLY * nonzero
        }

    def drifts(self, known: Collection[tuple[str, str]] = ()) -> list[Finding]:
        """What is grossly wrong with the rows so far. `known` holds pairs of a kind and a column to leave out."""
        if self.rows < MIN_ROWS:
            return []
        found, kinds = [], ("missing", "zeros", "unseen", "range")
        known = {*known, *itertools.product(kinds, self._optional)}
        if names := [name for name in self.emptied() if ("missing", name) not in known]:
            message = (
                f"These rows have no value in {listing(names)}, where the training rows had many. Check where they "
                "come from. If that is filled in only after the outcome, the scores are wrong: preprocess with "
                f"{typed('--ignore', *names)} and train again."
            )
            found.append(Finding("missing", tuple(names), message))
        if names := [name for name in self.zeroed() if ("zeros", name) not in known]:
            message = (
                f"Every number is 0 in {listing(names)}, where few were in the training rows. Check that a missing "
                "value has not been filled in with 0."
            )
            found.append(Finding("zeros", tuple(names), message))
        if unseen := {name: share for name, share in self.mostly_unseen().items() if ("unseen", name) not in known}:
            shares = listing(f"{name} ({share:.0%})" for name, share in unseen.items())
            message = (
                f"Most values are unseen in training in {shares}. Check that they are written as they were in the "
                "training rows: True and 1, for example, are two values."
            )
            found.append(Finding("unseen", tuple(unseen), message))
        if sides := {name: side for name, side in self.out_of_range().items() if ("range", name) not in known}:
            ranges = listing(
                "{} (far {} {:.4g} to {:.4g})".format(name, side, *self.record.number_ranges[name])
                for name, side in sides.items()
            )
            message = (
                f"Most numbers are outside the range of training in {ranges}. Check that they have the unit that they "
                "had in the training rows, and not days for years or cents for dollars."
            )
            found.append(Finding("range", tuple(sides), message))
        return found


class DriftWatch:
    """Warns of each column at most once in the life of a loaded model. Threads can share it.

    A call of a few rows shows nothing by itself, nor does one whose rows share a user. Such calls give one row each,
    now and then, and those are judged together.
    """

    def __init__(self, encoder: Encoder) -> None:
        self._encoder, self._calls = encoder, itertools.count()
        self._warned: set[tuple[str, str]] = set()
        self._pooled: list[Arrays] = []

    def __reduce__(self) -> tuple[type["DriftWatch"], tuple[Encoder]]:
        return DriftWatch, (self._encoder,)

    def warn(self, counts: ValueCounts) -> None:
        for drift in counts.drifts(self._warned):
            self._warned.update((drift.kind, column) for column in drift.columns)
            warn(drift.message)

    def is_due(self) -> bool:
        """Whether this call should give a row to `add_row`."""
        call = next(self._calls)
        return call < _POOLED_ROWS or not call % _CALLS_PER_POOLED_ROW

    def add_row(self, arrays: Arrays) -> None:
        """Takes the first row. There is no lock, which a fork could leave held: a race only loses a row."""
        pooled = self._pooled
        pooled.append({name: arrays[name][:1].copy() for name in ("dense", "sparse")})
        if len(pooled) >= _POOLED_ROWS:
            self._pooled, counts = [], ValueCounts(self._encoder)
            counts.add(concatenate_rows(pooled[:_POOLED_ROWS]))
            self.warn(counts)


_SAMPLE_ROWS = 2_000
_FAR_OFF_ODDS, _STANDARD_ERRORS = 1.5, 4


def find_shifts(
    name: str, split: Split, manifest: Manifest, encoder: Encoder, options: PreprocessOptions, is_given: bool
) -> Iterator[Finding]:
    """`is_given` says that the split came from --val or --test."""
    if is_given:
        remedy = f"Check that --{name} names rows of the same kind, written in the same way."
    elif options.split_by == "random":
        return
    elif manifest.cut.time:
        remedy = "Check whether the logging changed at that time. If not, a model will need training often."
    else:
        remedy = "If the log has no order in time, and its rows are merely sorted, pass --split-by random."
    counts = ValueCounts(encoder)
    counts.add(split.sample(_SAMPLE_ROWS, in_runs=True))
    if unseen := counts.mostly_unseen():
        shares = listing(f"{column} ({share:.0%})" for column, share in unseen.items())
        yield Finding(
            "unseen", tuple(unseen), f"Most ids of the {name} rows are unseen in training in {shares}. {remedy}"
        )
    if rates := _rates_if_far_apart(manifest, name):
        message = f"The click rate of the {name} rows is {rates[1]:.2%}, far from the training rows' {rates[0]:.2%}."
        yield Finding("click rate", (manifest.schema.label.name,), f"{message} {remedy}")


def _rates_if_far_apart(manifest: Manifest, name: str) -> list[float] | None:
    totals = [manifest.totals_before_downsampling(split) for split in ("train", name)]
    counts = [
        count
        for split in ("train", name)
        for count in (manifest.clicks[split], manifest.rows[split] - manifest.clicks[split])
    ]
    if not (np.all(totals) and all(counts)):  # A split of one class has a warning of its own.
        return None
    train_odds, odds = (clicked / unclicked for unclicked, clicked in totals)
    error = math.sqrt(sum(1 / count for count in counts))
    if abs(math.log(odds / train_odds)) < max(math.log(_FAR_OFF_ODDS), _STANDARD_ERRORS * error):
        return None
    return [clicked / (unclicked + clicked) for unclicked, clicked in totals]


def find_changes(train: Split, encoder: Encoder, earlier: Encoder, source: str) -> list[Finding]:
    counts = ValueCounts(earlier)
    counts.add(_as_earlier(train.sample(_SAMPLE_ROWS, in_runs=True), encoder, earlier))
    return [Finding("drift", one.columns, f"Compared with {source}: {one.message}") for one in counts.drifts()]


def _as_earlier(rows: Arrays, encoder: Encoder, earlier: Encoder) -> Arrays:
    """The rows without any column that was added, and with the ids that were added as rare."""
    places = {name: place for place, name in enumerate(encoder.schema.dense)}
    features = {feature.name: feature for feature in encoder.schema.features}
    sparse = np.empty((count_rows(rows), earlier.schema.slot_count), np.int32)
    for feature in earlier.schema.features:
        ids = rows["sparse"][:, features[feature.name].slots].copy()
        if not encoder.hash_size:
            ids[_is_new(ids, encoder.keys(feature.name), earlier.keys(feature.name))] = RARE_ID
        sparse[:, feature.slots] = ids
    return {"dense": rows["dense"][:, [places[name] for name in earlier.schema.dense]], "sparse": sparse}


def _is_new(ids: np.ndarray, keys: np.ndarray, earlier_keys: np.ndarray) -> np.ndarray:
    """A value keeps its id. A new value has an id past the earlier ones, or that of a forgotten value."""
    is_new = ids >= FIRST_ID + len(earlier_keys)
    had_id = (ids >= FIRST_ID) & ~is_new
    is_new[had_id] = keys[ids[had_id] - FIRST_ID] != earlier_keys[ids[had_id] - FIRST_ID]
    return is_new


@kernel
def _count(dense: np.ndarray, sparse: np.ndarray, spans: np.ndarray, numeric: int, out: np.ndarray) -> None:
    """The first `numeric` spans are columns of `dense`, and the others of `sparse`."""
    for row in range(len(dense)):
        for feature in range(len(spans)):
            is_missing, is_unseen = True, False
            for slot in range(spans[feature, 0], spans[feature, 1]):
                if feature < numeric:
                    is_missing &= math.isnan(dense[row, slot])
                else:
                    is_missing &= sparse[row, slot] == MISSING_ID
                    is_unseen |= sparse[row, slot] == RARE_ID
            out[0, feature] += is_missing
            out[1, feature] += is_unseen


class FeatureCounter:
    def __init__(self, schema: Schema) -> None:
        numeric, categorical = (schema.arrays[name].columns for name in ("dense", "sparse"))
        self.names, self._numeric = (*numeric, *categorical), len(numeric)
        self._spans = np.array([(slots.start, slots.stop) for slots in (numeric | categorical).values()], np.int64)

    def __call__(self, arrays: Arrays) -> np.ndarray:
        """int64 [2, features]: the missing, and the unseen."""
        counts = np.zeros((2, len(self.names)), np.int64)
        _count(arrays["dense"], arrays["sparse"], self._spans, self._numeric, counts)
        return counts
