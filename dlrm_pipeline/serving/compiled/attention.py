"""`HistoryAttention`: the items of a history, weighted by their match with the candidate and their recency."""

import math

import numpy as np

from dlrm_pipeline.base.compiled import kernel
from dlrm_pipeline.base.simd import add_scaled, at
from dlrm_pipeline.schema import MISSING_ID


@kernel
def _attend(
    candidates: np.ndarray,
    items: np.ndarray,
    ids: np.ndarray,
    by_age: np.ndarray,
    sharpness: float,
    work: np.ndarray,
    out: np.ndarray,
    mean_matches: np.ndarray,
) -> None:
    (histories, length, width), matches, scores = items.shape, work[0], work[1]
    for row in range(len(candidates)):
        history, present, highest = min(row, histories - 1), 0, np.float32(0)
        for item in range(length):
            matches[item] = 0
            present += ids[history, item] != MISSING_ID
        for index in range(width):
            for item in range(length):
                matches[item] += candidates[row, 0, index] * items[history, item, index]
        for item in range(length):
            score = matches[item] * sharpness + by_age[max(present - 1 - item, 0)]
            scores[item] = score if ids[history, item] != MISSING_ID else -np.inf
            highest = max(highest, scores[item])
        total = math.exp(-highest)  # The entry for no item has the score 0.
        for item in range(length):
            scores[item] = math.exp(scores[item] - highest)
            total += scores[item]
        for item in range(length):
            weight = scores[item] / total
            add_scaled(at(out, 2 * row * width), at(items, (history * length + item) * width), width, weight)
            mean_matches[row, 0] += weight * matches[item]
        for index in range(width):
            out[row, 1, index] = out[row, 0, index] * candidates[row, 0, index]


def attend(
    candidates: np.ndarray, items: np.ndarray, ids: np.ndarray, by_age: np.ndarray, sharpness: float
) -> tuple[np.ndarray, np.ndarray]:
    """The two vectors [rows, 2, D] and the weighted match [rows, 1] of `candidates` [rows, 1, D].

    `items` [rows, L, D] and their `ids` [rows, L] may have a single row, which all candidates then share.
    """
    rows, _, width = candidates.shape
    out, matches = np.zeros((rows, 2, width), np.float32), np.zeros((rows, 1), np.float32)
    _attend(candidates, items, ids, by_age, sharpness, np.empty((2, len(by_age)), np.float32), out, matches)
    return out, matches
