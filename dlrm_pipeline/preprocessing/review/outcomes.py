"""What the outcomes hold, and those that a model can learn nothing of."""

from collections.abc import Iterator

import numpy as np

from dlrm_pipeline.base.arrays import Arrays
from dlrm_pipeline.errors import typed
from dlrm_pipeline.schema import Schema
from dlrm_pipeline.storage.dataset import Finding, OutcomeStatistics
from dlrm_pipeline.storage.stored_split import Split


def outcome_values(arrays: Arrays, index: int) -> np.ndarray:
    """A view of one outcome in some rows."""
    return arrays["outcomes"][:, index - 1] if index else arrays["labels"]


def describe_outcomes(schema: Schema, splits: dict[str, Split]) -> dict[str, dict[str, OutcomeStatistics]]:
    """Empty for a single label, which the counts of clicks describe."""
    if len(schema.outcomes) == 1 and not schema.outcomes[0].is_amount:
        return {}
    return {
        outcome.name: {name: _describe(split, index) for name, split in splits.items()}
        for index, outcome in enumerate(schema.outcomes)
    }


def _describe(split: Split, index: int) -> OutcomeStatistics:
    rows, total, ends = 0, 0.0, list[float]()
    for block in split.blocks(1 << 20):
        values = outcome_values(block, index)
        if len(values := values[~np.isnan(values)]):
            rows, total = rows + len(values), total + float(values.sum(dtype=np.float64))
            ends += [float(values.min()), float(values.max())]
    return OutcomeStatistics(rows, total / rows, min(ends), max(ends)) if rows else OutcomeStatistics(0)


def find_constant_outcomes(schema: Schema, statistics: dict[str, dict[str, OutcomeStatistics]]) -> Iterator[Finding]:
    """A first label of one class has a warning of its own."""
    for index, outcome in enumerate(schema.outcomes):
        if not index and not outcome.is_amount:
            continue
        train, name = statistics[outcome.name]["train"], outcome.name
        if train.least != train.most:
            continue
        problem = f"is {train.least:g} in every training row that has it" if train.rows else "is empty in training"
        remedy = "Check the column, or pass --split-by random if the rows are sorted"
        if not outcome.is_amount and train.least == 1:
            remedy = (
                f"If an empty cell means no, name the value that means yes, as in {typed('--positive', name + '=1')}"
            )
        yield Finding("constant", (name,), f"The outcome {name} {problem}, so it cannot be learned. {remedy}.")
