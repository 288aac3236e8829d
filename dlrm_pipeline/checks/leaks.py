"""Columns that give the label away, and models that are too good to be true."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from dlrm_pipeline.base.arrays import Arrays
from dlrm_pipeline.checks.useless_columns import SampledInput
from dlrm_pipeline.errors import Finding, typed
from dlrm_pipeline.reading.reader import Reader
from dlrm_pipeline.storage.dataset import DataReference, Manifest
from dlrm_pipeline.storage.split import Split

_TELLING_ACCURACY = 0.95
_COMMON_CLASS = 0.6
TELLING_CORRELATION = 0.98
_MIN_ROWS, _MIN_RANKED = 10, 30
_NUMBER_BINS = 64


def leak_finding(column: str, evidence: str, outcome: str = "the label") -> Finding:
    remedy = f"Unless it is known before the outcome, pass {typed('--ignore', column)}."
    return Finding("leak", (column,), f"Column {column} may leak {outcome}: {evidence}. {remedy}")


def find_leaks(
    inputs: list[SampledInput], rows: Arrays, clicked: np.ndarray, click_rate: float, further: str | None
) -> Iterator[Finding]:
    """`rows` hold both classes alike, and `click_rate` is that of all training rows.

    `further` is the label's name, unless it is the first.
    """
    weights = rows["weights"].astype(np.float64) if "weights" in rows else np.ones(len(clicked))
    if min(np.count_nonzero(weights[clicked]), np.count_nonzero(weights[~clicked])) < _MIN_ROWS:
        return
    balanced = weights / np.where(clicked, weights[clicked].sum(), weights[~clicked].sum()) / 2
    reported, words = set(), ("positive", "negative") if further else ("clicked", "unclicked")
    for sampled in inputs:
        if sampled.column not in reported and (evidence := _evidence(sampled, clicked, balanced, click_rate, words)):
            reported.add(sampled.column)
            yield leak_finding(sampled.column, evidence, f"the label {further}" if further else "the label")


def find_restated_targets(inputs: list[SampledInput], amounts: np.ndarray, target: str) -> Iterator[Finding]:
    known = ~np.isnan(amounts)
    for sampled in inputs:
        is_scalar = sampled.is_numeric and sampled.values.shape[1] == 1
        if is_scalar and rank_correlation(sampled.values[known, 0], amounts[known]) > TELLING_CORRELATION:
            yield leak_finding(sampled.column, "the two rise and fall together", f"the target {target}")


def rank_correlation(values: np.ndarray, outcomes: np.ndarray) -> float:
    known = ~np.isnan(values)
    ranks = [np.searchsorted(np.sort(part[known]), part[known]) for part in (values, outcomes)]
    return abs(float(np.corrcoef(ranks)[0, 1])) if known.sum() >= _MIN_RANKED and all(map(np.any, ranks)) else 0.0


def _evidence(
    sampled: SampledInput, clicked: np.ndarray, weights: np.ndarray, click_rate: float, words: tuple[str, str]
) -> str | None:
    # Many honest values rule the rare outcome out, as a child has no income. None guarantees it.
    classes = ((words[0], clicked, click_rate), (words[1], ~clicked, 1 - click_rate))
    rare = {word: own for word, own, rate in classes if rate < _COMMON_CLASS}
    for word, own in ({words[0]: clicked} | rare).items():
        if share := share_if_exclusive(sampled.filled, own, 0.01):
            return f"it has a value only in {word} rows ({share:.0%} of them)"
    for word, own in rare.items():
        if share := share_if_exclusive(~sampled.filled, own, 0.05):
            return f"it is empty only in {word} rows ({share:.0%} of them)"
    if sampled.is_numeric and sampled.values.shape[1] > 1:
        return None
    if (accuracy := _accuracy(_binned(sampled, clicked, weights), clicked, weights)) >= _TELLING_ACCURACY:
        return f"it alone tells the label of {accuracy:.0%} of the rows"
    for word, own in rare.items():
        if share := share_if_exclusive(sampled.codes != np.bincount(sampled.codes[~own]).argmax(), own, 0.05):
            return f"it departs from its usual value only in {word} rows ({share:.0%} of them)"
    return None


def share_if_exclusive(marked: np.ndarray, own: np.ndarray, least: float) -> float:
    """The marked share of one class, if chance would mark many rows of the other class and next to none are."""
    count, others = np.count_nonzero(marked & own), np.count_nonzero(marked & ~own)
    share = count / np.count_nonzero(own)
    expected = share * np.count_nonzero(~own)
    # The chance that all marked rows fall in this class, which holds `own.mean()` of all rows.
    is_significant = count >= _MIN_ROWS and count * -np.log(own.mean()) >= 12
    return float(share) if share >= least and is_significant and others <= expected / 100 else 0.0


def _binned(sampled: SampledInput, clicked: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Numbers in bins of equal weight, few enough for each to hold several rows of the rarer class."""
    codes, bins = sampled.codes, min(_NUMBER_BINS, int(np.bincount(clicked).min()) // 3)
    if not sampled.is_numeric or codes.max() < bins:
        return codes
    totals = np.bincount(codes, weights)
    return np.where(sampled.filled, ((np.cumsum(totals) - totals / 2) * bins).astype(int)[codes], bins + 1)


def _accuracy(groups: np.ndarray, clicked: np.ndarray, weights: np.ndarray) -> float:
    """The accuracy of guessing each label from the other rows of its group. Each class weighs a half."""
    signed = np.where(clicked, weights, -weights)
    votes = np.bincount(groups, signed)[groups] - signed
    return float((1 + (np.sign(votes) * signed).sum()) / 2)


_MIN_REPORT_ROWS, _MAX_REPORT_ROWS = 30, 20_000


def find_restated_clicks(reader: Reader) -> Iterator[Finding]:
    """Columns such as CTR and cost. The first rows are read again, since the shuffle separates each pair."""
    block = reader.first_block()
    if block is None or len(last := np.flatnonzero(block.arrays["labels"] == 0)[:_MAX_REPORT_ROWS]) < _MIN_REPORT_ROWS:
        return
    labels, weights = block.arrays["labels"], block.arrays["weights"].astype(np.float64)
    clicks = np.append(0, labels * weights)[last]
    rates = clicks / (clicks + weights[last])
    for name, values in zip(reader.schema.scalars, block.arrays["dense"][last].T, strict=False):
        if max(rank_correlation(values, clicks), rank_correlation(values, rates)) > TELLING_CORRELATION:
            yield leak_finding(name, "it rises and falls with the clicks or their rate")
        elif 0 < np.mean(clicks > 0) < 1 and share_if_exclusive(np.nan_to_num(values) != 0, clicks > 0, 0.05):
            yield leak_finding(name, "it is 0 or empty in the rows that have no clicks, and not in others")


def find_total_row(manifest: Manifest, splits: dict[str, Split]) -> Iterator[Finding]:
    total = sum(sum(manifest.totals_before_downsampling(name)) for name in splits)
    largest = max(float(split.arrays["weights"].max(initial=0)) for split in splits.values())
    if manifest.schema.weight and largest >= max(0.15 * total, 20 * (total - largest) / sum(manifest.rows.values())):
        name = manifest.schema.weight.name
        message = (
            f"One row holds {largest / total:.0%} of all that column {name} counts. If it is a report's row of totals, "
            "remove it from the input."
        )
        yield Finding("total row", (name,), message)


_SUSPICIOUS = {"auc": ("AUC", 0.995), "r2": ("R²", 0.999)}
_MIN_SCORED_ROWS = 30


def find_suspicious_metrics(
    metrics: dict[str, Any], data: DataReference, importance: Mapping[str, dict[str, float]]
) -> Finding | None:
    """`metrics` is the content of metrics.json. `importance` is empty if it was not measured."""
    for split in ("test", "val"):
        first = metrics.get(split, {})
        for outcome, found in {"": first, **first.get("outcomes", {})}.items():
            for key, (heading, limit) in _SUSPICIOUS.items():
                if (found.get(key) or 0) >= limit and found["rows"] >= _MIN_SCORED_ROWS:
                    columns = importance.get(outcome) or next(iter(importance.values()), {})
                    return Finding(
                        "too good to be true",
                        (),
                        f"The {split} {heading}{f' of {outcome}' if outcome else ''} is {found[key]:.4f}. So near 1, "
                        f"the {'label' if key == 'auc' else 'target'} has usually leaked, through a column that is "
                        f"filled in after the outcome or through rows that are also in training. "
                        f"{_remedy(data, columns)}.",
                    )
    return None


def _remedy(data: DataReference, columns: dict[str, float]) -> str:
    if leaks := [name for finding in data.findings if finding.kind == "leak" for name in finding.columns]:
        return f"The review of the data suspects {', '.join(leaks)}: preprocess with {typed('--ignore', *leaks)}"
    if columns:
        return f"The model leans most on {next(iter(columns))}: if that is one, preprocess with --ignore"
    return "Look for one, and preprocess with --ignore"
