"""The segments of the held-out rows on which a model does worst. A segment is one value or range of one column."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dlrm_pipeline.base.arrays import Arrays
from dlrm_pipeline.checks.drift import ValueCounts
from dlrm_pipeline.columns.schema import MISSING_ID, RARE_ID
from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.encoding.value_text import value_texts
from dlrm_pipeline.metrics.collector import Results
from dlrm_pipeline.metrics.definitions import Predictions, measure
from dlrm_pipeline.metrics.intervals import margins
from dlrm_pipeline.metrics.ranking import group_aucs
from dlrm_pipeline.metrics.scores import Scores, Task
from dlrm_pipeline.reporting.importance import Importance
from dlrm_pipeline.reporting.number_bins import NumberBins
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.storage.run_folder import sampled_rows
from dlrm_pipeline.storage.split import row_bytes

_MAX_COLUMNS, _MAX_TEXT = 50, 80
_SHOWN, _SHOWN_OF_A_COLUMN, _NUMBER_BINS = 5, 2, 8
_MIN_ROWS, _MIN_SHARE, _MIN_OF_EACH_CLASS = 50, 0.005, 10


@dataclass(frozen=True)
class Segment:
    column: str
    value: str
    metrics: dict[str, Any]
    margins: dict[str, float]


@dataclass(frozen=True)
class WorstSegments:
    weakest: list[Segment]
    """Those with the lowest AUC, or the highest RMSE, at the favourable end of its interval."""
    biased: list[Segment]
    """Those whose mean prediction is off by more than chance and the overall bias explain."""


class _Column(NamedTuple):
    name: str
    codes: np.ndarray
    """Each row's segment, numbered from 0."""
    describe: Callable[[int], str]


def worst_segments(encoder: Encoder, rows: Arrays, scores: Scores, ranked: list[str]) -> dict[Task, WorstSegments]:
    """`scores` are of `rows`. Of very many columns, those that come first in `ranked` are searched."""
    columns, found = list(_columns(encoder, rows, ranked)), {}
    for task in scores.tasks:
        predictions, counted = scores.predictions(task), scores.counted(task)
        if "undefined" in (overall := measure(predictions)):
            continue
        own = [column._replace(codes=column.codes[counted]) for column in columns]
        weakness = [_weakness(predictions, column.codes, overall) for column in own]
        bias = [_bias(predictions, column.codes) for column in own]
        # About one search in 100 finds so large a deviation by chance, among this many segments.
        limit = np.sqrt(2 * np.log(50 * max(sum(np.count_nonzero(~np.isnan(part)) for part in bias), 1)))
        found[task] = WorstSegments(_worst(predictions, own, weakness, -np.inf), _worst(predictions, own, bias, limit))
    return found


def _columns(encoder: Encoder, rows: Arrays, ranked: list[str]) -> Iterator[_Column]:
    schema = encoder.schema
    numbers = {name: index for index, name in enumerate(schema.scalars)}
    categories = {
        feature.name: feature.start for feature in schema.features if feature.length == 1 and not feature.is_borrowing
    }
    names = [name for name in dict.fromkeys([*ranked, *numbers, *categories]) if name in numbers or name in categories]
    for name in names[:_MAX_COLUMNS]:
        if name in numbers:
            values = rows["dense"][:, numbers[name]]
            bins = NumberBins.fit(values, _NUMBER_BINS)
            yield _Column(name, bins.codes(values), [*bins.names[:-1], "(missing)"].__getitem__)
        else:
            ids, codes = np.unique(rows["sparse"][:, categories[name]], return_inverse=True)
            yield _Column(name, codes, partial(_describe_id, encoder, name, ids))


def _describe_id(encoder: Encoder, feature: str, ids: np.ndarray, code: int) -> str:
    number = int(ids[code])
    if number in (MISSING_ID, RARE_ID):
        return "(missing)" if number == MISSING_ID else "(rare or unseen)"
    text = None if encoder.hash_size else next(value_texts(encoder, feature, [ids[code : code + 1]]))[0]
    if text is None:
        return f"(id {number})"
    return text if len(text) <= _MAX_TEXT else f"{text[:_MAX_TEXT]}…"


def _large_enough(codes: np.ndarray) -> np.ndarray:
    """A segment that holds nearly all rows says nothing new."""
    sizes = np.bincount(codes)
    return (sizes >= max(_MIN_ROWS, _MIN_SHARE * len(codes))) & (sizes <= 0.9 * len(codes))


def _weakness(predictions: Predictions, codes: np.ndarray, overall: dict[str, Any]) -> np.ndarray:
    """For each segment, how bad it is at the least. NaN where it is too small to tell, or no worse than all rows."""
    weights = predictions.weights.astype(np.float64)
    with np.errstate(divide="ignore", invalid="ignore"):
        if predictions.is_regression:
            losses, total = predictions.losses(), np.bincount(codes, weights)
            mean = np.bincount(codes, weights * losses) / total
            weakness = mean - 2 * np.sqrt(np.bincount(codes, (weights * (losses - mean[codes])) ** 2)) / total
            is_worse = mean > overall["rmse"] ** 2
        else:
            clicks, others = np.bincount(codes, predictions.labels), np.bincount(codes, 1 - predictions.labels)
            aucs = group_aucs(predictions, codes)[0]
            is_worse = (aucs < overall["auc"]) & (np.minimum(clicks, others) >= _MIN_OF_EACH_CLASS)
            # The standard error of the AUC of random scores.
            weakness = -aucs - 2 * np.sqrt((1 / clicks + 1 / others) / 12)
    return np.where(_large_enough(codes) & is_worse, weakness, np.nan)


def _bias(predictions: Predictions, codes: np.ndarray) -> np.ndarray:
    """For each segment, by how many standard errors its predictions miss, once the overall bias is removed."""
    predicted, observed, weights = (part.astype(np.float64) for part in predictions)
    with np.errstate(divide="ignore", invalid="ignore"):
        if predictions.is_regression:
            predicted -= np.average(predicted - observed, weights=weights)
            expected = np.full_like(predicted, np.average((predicted - observed) ** 2, weights=weights))
        else:
            predicted = (predicted * (weights @ observed) / (weights @ predicted)).clip(max=1)
            expected = predicted * (1 - predicted)
        errors = weights * (predicted - observed)
        # Either estimate of the variance is too low in a segment with few clicks.
        variance = np.maximum(np.bincount(codes, errors**2), np.bincount(codes, weights**2 * expected))
        return np.where(_large_enough(codes), np.abs(np.bincount(codes, errors)) / np.sqrt(variance), np.nan)


def _worst(predictions: Predictions, columns: list[_Column], badness: list[np.ndarray], limit: float) -> list[Segment]:
    candidates = [
        (values[code], column, int(code))
        for column, values in zip(columns, badness, strict=True)
        for code in np.argsort(-values, kind="stable")[:_SHOWN_OF_A_COLUMN]
        if values[code] > limit
    ]
    segments: list[Segment] = []
    for _, column, code in sorted(candidates, key=lambda candidate: -candidate[0]):
        own = predictions.take(column.codes == code)
        metrics = measure(own)
        if all(metrics != other.metrics for other in segments):  # Two columns may pick out the same rows.
            segments.append(Segment(column.name, column.describe(code), metrics, margins(own, metrics["rows"])))
        if len(segments) == _SHOWN:
            break
    return segments


_MAX_INSPECTED_ROWS, _MAX_BYTES = 50_000, 32 << 20


class Inspection(NamedTuple):
    """What the report learns from the inputs of some held-out rows."""

    counts: ValueCounts
    segments: dict[Task, WorstSegments]


def inspect_held_out(data: Data, results: Results, importance: Importance) -> Inspection:
    """Count the values of some held-out rows and find their worst segments, from the run's own scores."""
    counts, scores = ValueCounts(data.encoder), results.scores
    if not results.split:
        return Inspection(counts, {})
    most = min(_MAX_INSPECTED_ROWS, _MAX_BYTES // row_bytes(data.schema))
    chosen = np.sort(np.random.default_rng(0).permutation(scores.rows)[:most])
    counts.add(rows := data.splits[results.split].take(sampled_rows(data.rows[results.split])[chosen]))
    ranked = list(next(iter(importance.values()), {}))
    return Inspection(counts, worst_segments(data.encoder, rows, scores.take(chosen), ranked))
