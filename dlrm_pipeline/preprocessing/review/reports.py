"""The faults of a report, whose rows count clicks and impressions."""

from collections.abc import Iterator

import numpy as np

from dlrm_pipeline.preprocessing.review.leaks import (
    TELLING_CORRELATION,
    leak_finding,
    rank_correlation,
    share_if_exclusive,
)
from dlrm_pipeline.reading.reader import Reader
from dlrm_pipeline.storage.dataset import Finding, Manifest
from dlrm_pipeline.storage.stored_split import Split

_MIN_ROWS, _MAX_ROWS = 30, 20_000


def find_restated_clicks(reader: Reader) -> Iterator[Finding]:
    """Columns such as CTR and cost. The first rows are read again, since the shuffle separates each pair."""
    block = reader.first_block()
    if block is None or len(last := np.flatnonzero(block.arrays["labels"] == 0)[:_MAX_ROWS]) < _MIN_ROWS:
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
