"""Choosing the counters and their spans, from training rows alone.

A logistic regression is fitted on what a model would know without counters. Counters of single columns and of pairs are
then added one at a time, each time the one that would lower that regression's loss the most.
"""

import dataclasses
import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from dlrm_pipeline.base.arrays import concatenate_rows
from dlrm_pipeline.base.durations import DAY, HOUR, MINUTE, format_duration, parse_duration
from dlrm_pipeline.columns.schema import Schema
from dlrm_pipeline.features.counters.column import FURTHER_NUMBERS, NUMBERS_PER_SPAN, Counter, counter_name
from dlrm_pipeline.features.counters.tables import ENTRY, Tables, table_of, write_counter_keys
from dlrm_pipeline.features.forward_selection import log_loss, logistic_regression, select_forward
from dlrm_pipeline.jit.intrinsics import mix_array
from dlrm_pipeline.preprocessing.chunks import Chunk
from dlrm_pipeline.preprocessing.cut.groups import combined, sample_rows, value_counts
from dlrm_pipeline.preprocessing.splits import Splitter

_SPANS, _MAX_SPANS = (10 * MINUTE, HOUR, 6 * HOUR, DAY, 7 * DAY, 30 * DAY, 365 * DAY), 4
MAX_NUMBERS = NUMBERS_PER_SPAN * (_MAX_SPANS + 1) + FURTHER_NUMBERS
# In a log of news, counters that lagged by more than this did worse than none.
_MIN_LAG = HOUR
_MAX_SHARE_OF_COPIES = 0.01
_SAMPLE_ROWS, _REGRESSION_ROWS = 250_000, 60_000
_MAX_COLUMNS, _MAX_PAIRED_COLUMNS, MAX_COUNTERS = 24, 7, 6
# An embedding learns the lasting rate of a column with so few values, so a counter must tell more than that.
_FEW_VALUES = 100
_ALL_TIME_RATE = -3
"""Its place among `_Sample.numbers`, which end with the two times."""
# A counter that tells nothing gains about half a nat for each of its numbers.
_NATS_PER_NUMBER, _SHARE_OF_LOSS = 1.2, 0.0005


def choose_timing(chunks: list[Chunk], splitter: Splitter, time: str, delay: str) -> dict[str, Any]:
    """Task: the settings that all counters share. They follow from the times alone."""
    moments = np.empty(0)
    for chunk in chunks:
        is_training = ~chunk.held_out(splitter) & ~np.isnan(chunk.seconds())
        moments = np.union1d(moments, chunk.seconds()[is_training] // MINUTE * MINUTE)
    gaps, delay_seconds = np.diff(moments, prepend=moments[:1]), parse_duration(delay, "--event-delay")
    usual_gap, long_gap = np.quantile(gaps, [0.5, 0.99]) if len(moments) else (0, 0)
    duration = np.ptp(np.quantile(moments, [0.01, 0.99])) if len(moments) else 0
    shortest, *longer = [span for span in _SPANS if span >= max(delay_seconds, usual_gap)] or _SPANS[-1:]
    spans = [shortest, *(span for span in longer if span <= duration / 2)][:_MAX_SPANS]
    return {
        "time": time,
        "delay": delay,
        "spans": list(map(format_duration, spans)),
        "max_lag": format_duration(math.ceil(max(_MIN_LAG, 2 * delay_seconds, 2 * long_gap) / HOUR) * HOUR),
        "counts_copies": chunks[0].schema.counts_clicks or splitter.cut.copies > _MAX_SHARE_OF_COPIES,
    }


def make_counter(columns: tuple[str, ...], settings: dict[str, Any]) -> Counter:
    return dataclasses.replace(Counter(counter_name(columns), **settings), of=columns)


def choose_counters(chunks: list[Chunk], splitter: Splitter, settings: dict[str, Any]) -> list[tuple[str, ...]]:
    """Task: the columns of each counter, the most useful first. There is at least one."""
    sample = _Sample.of(chunks, splitter, make_counter((), settings))
    sizes = {name: len(np.unique(keys)) for name, keys in sample.keys.items()}
    by_variety = sorted(sizes, key=lambda name: -sizes[name])
    if len(np.unique(sample.labels)) < 2:
        return [(by_variety[0],)]
    numbers: dict[tuple[str, ...], np.ndarray] = {(name,): sample.numbers((name,)) for name in by_variety}
    lasting_rates = [numbers[name,][None, _ALL_TIME_RATE] for name in by_variety if sizes[name] <= _FEW_VALUES]
    base = np.concatenate([np.ones((1, len(sample.labels)), np.float32), sample.scalars, *lasting_rates])
    predicted = logistic_regression(base, sample.labels, sample.weights)

    def select(
        candidates: list[tuple[str, ...]], known: np.ndarray, fitted: np.ndarray
    ) -> dict[tuple[str, ...], float]:
        design = np.concatenate([known, *(numbers[one] for one in candidates)])
        gains = select_forward(design, len(known), fitted, sample.labels, sample.weights, len(numbers[candidates[0]]))
        return {candidates[index]: gain for index, gain in gains.items()}

    # A column of few values may gain nothing alone and much in a pair, if its own rate matters.
    singles = list(select(list(numbers), base, predicted))
    strongest = list(select(singles, base[:1], logistic_regression(base[:1], sample.labels, sample.weights)))
    paired = list(dict.fromkeys(name for both in zip(singles, strongest, strict=True) for (name,) in both))
    for pair in itertools.combinations(paired[:_MAX_PAIRED_COLUMNS], 2):
        # A pair adds nothing if one of its columns follows from the other, as an item's brand does.
        if len(value_counts(combined([sample.keys[name] for name in pair]))) > 1.01 * max(map(sizes.__getitem__, pair)):
            numbers[pair] = sample.numbers(pair)
    gains = select(list(numbers), base, predicted)
    least = max(
        _NATS_PER_NUMBER * len(numbers[singles[0]]), _SHARE_OF_LOSS * log_loss(predicted, sample.labels, sample.weights)
    )
    best, *others = list(gains)[:MAX_COUNTERS]
    return [best, *(one for one in others if gains[one] > least)]


@dataclass(frozen=True)
class _Sample:
    """Some training rows. All are counted, and the regression reads those at `used`."""

    counter: Counter
    keys: dict[str, np.ndarray]
    events: np.ndarray
    used: np.ndarray
    scalars: np.ndarray
    """float32 [N, used rows], standardised."""

    @classmethod
    def of(cls, chunks: list[Chunk], splitter: Splitter, counter: Counter) -> "_Sample":
        """A large log is thinned by its most varied column, such as the user, whose counts thus stay whole.

        A value with very many rows would make the sample far too large or too small, so it is thinned row by row.
        """
        schema, surveyed = chunks[0].schema, sample_rows(chunks).keys
        repeated = {
            one.name: np.count_nonzero(value_counts(surveyed[one.name]) > 1) for one in schema.having("categorical")
        }
        names = sorted(repeated, key=lambda name: -repeated[name])[:_MAX_COLUMNS]
        kept_share = _SAMPLE_ROWS / splitter.day_ends[-1]
        values, counts = np.unique(surveyed[names[0]], return_counts=True)
        crowded, parts = values[counts > max(2, counts.sum() * kept_share / 100)], []
        for chunk in chunks:
            keys = combined([chunk.slot_keys(names[0])[0]])
            draws = np.where(np.isin(keys, crowded), mix_array(chunk.raw_rows()), keys) / 2**64
            is_training = ~chunk.held_out(splitter) & ~np.isnan(chunk.seconds())
            rows = np.flatnonzero(is_training & (draws < kept_share))
            parts.append(
                {
                    "keys": np.concatenate([chunk.slot_keys(name, rows) for name in names]).T,
                    "scalars": chunk.array("dense")[rows, : len(schema.scalars)],
                    "events": _events(schema, chunk, rows),
                }
            )
        joined = concatenate_rows(parts)
        # Clicks are few and tell the most, so each class gives half the rows. That moves only the intercept.
        views, clicks = joined["events"]["views"], joined["events"]["clicks"]
        by_class = (np.flatnonzero((views > 0) & ((clicks > 0) == is_click)) for is_click in (False, True))
        used = np.concatenate([own[:: 2 * len(own) // _REGRESSION_ROWS + 1] for own in by_class])
        keys_by_name = dict(zip(names, np.ascontiguousarray(joined["keys"].T), strict=True))
        return cls(counter, keys_by_name, joined["events"], used, _standardised(np.arcsinh(joined["scalars"][used])))

    @property
    def labels(self) -> np.ndarray:
        return (self.events["clicks"][self.used] > 0).astype(np.float64)

    @property
    def weights(self) -> np.ndarray:
        views = self.events["views"][self.used]
        return np.asarray(views / views.mean())

    def numbers(self, columns: tuple[str, ...]) -> np.ndarray:
        """float32 [numbers, used rows]: a counter's numbers, standardised. Clicks are left out, as they add little."""
        keys, slots = np.stack([self.keys[name] for name in columns]), np.arange(len(columns))[None]
        own, counter_keys = self.events.copy(), np.empty((1, len(self.events)), np.uint64)
        write_counter_keys(keys, slots, counter_keys)
        own["key"] = counter_keys[0]
        tables = Tables([table_of(np.concatenate([self.events, own]))], self.counter.timing._replace(max_lag=2**40))
        out = np.full((len(self.used), self.counter.number_count), np.nan, np.float32)
        tables.fill(slots, keys.take(self.used, 1), self.events["second"][self.used].astype(np.float64), out, 0)
        clicks, constant = range(1, out.shape[1] - FURTHER_NUMBERS, NUMBERS_PER_SPAN), out.shape[1] - 1
        return _standardised(np.delete(out, [*clicks, constant], axis=1))


def _events(schema: Schema, chunk: Chunk, rows: np.ndarray) -> np.ndarray:
    """Those of the whole log's key."""
    events = np.zeros(len(rows), ENTRY)
    events["second"] = chunk.seconds()[rows]
    events["views"] = chunk.array("weights")[rows].round() if schema.counts_clicks else 1
    events["clicks"] = events["views"] * chunk.clicked()[rows]
    return events


def _standardised(values: np.ndarray) -> np.ndarray:
    """[rows, N] to float32 [N, rows], with 0 for a missing value."""
    masked = np.ma.masked_invalid(values.T.astype(np.float64))
    centred = masked - masked.mean(1, keepdims=True)
    return np.ascontiguousarray((centred / centred.std(1, keepdims=True)).filled(0), np.float32)
