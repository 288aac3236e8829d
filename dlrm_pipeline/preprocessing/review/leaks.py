"""Columns that give the label away."""

from collections.abc import Iterator

import numpy as np

from dlrm_pipeline.base.arrays import Arrays
from dlrm_pipeline.errors import typed
from dlrm_pipeline.preprocessing.review.sample import SampledInput
from dlrm_pipeline.storage.dataset import Finding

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


def find_restated_amounts(inputs: list[SampledInput], amounts: np.ndarray, target: str) -> Iterator[Finding]:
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
    """Of guessing each label from the other rows of its group. The weights of each class add up to a half."""
    signed = np.where(clicked, weights, -weights)
    votes = np.bincount(groups, signed)[groups] - signed
    return float((1 + (np.sign(votes) * signed).sum()) / 2)
