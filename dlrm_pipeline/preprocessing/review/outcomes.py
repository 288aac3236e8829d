"""What the outcomes hold, and those that a model can learn nothing of."""

from collections.abc import Iterator

import numpy as np

from dlrm_pipeline.base.arrays import Arrays
from dlrm_pipeline.errors import typed
from dlrm_pipeline.schema import Schema
from dlrm_pipeline.storage.dataset import Finding, Manifest, OutcomeStatistics
from dlrm_pipeline.storage.stored_split import Split


def outcome_values(arrays: Arrays, index: int) -> np.ndarray:
    """A view of one outcome in some rows."""
    return arrays["outcomes"][:, index - 1] if index else arrays["labels"]


def describe_outcomes(schema: Schema, splits: dict[str, Split]) -> dict[str, dict[str, OutcomeStatistics]]:
    """Empty for a single label, which the counts of clicks describe."""
    if len(schema.outcomes) == 1 and not schema.outcomes[0].is_amount:
        return {}
    return {
        outcome.name: {name: _describe(schema, index, split) for name, split in splits.items()}
        for index, outcome in enumerate(schema.outcomes)
    }


def _describe(schema: Schema, index: int, split: Split) -> OutcomeStatistics:
    names, given = [outcome.name for outcome in schema.outcomes], schema.outcomes[index].given
    rows, total, total_weight, ends = 0, 0.0, 0.0, list[float]()
    for block in split.blocks(1 << 20):
        values = outcome_values(block, index).astype(np.float64)
        known = ~np.isnan(values)
        weights = np.where(known, block.get("weights", 1), 0).astype(np.float64)
        rows += int(np.count_nonzero(known))
        total, total_weight = total + float(np.sum(weights[known] * values[known])), total_weight + float(weights.sum())
        possible = values[known & (outcome_values(block, names.index(given)) != 0) if given else known]
        ends += [float(possible.min()), float(possible.max())] if len(possible) else []
    mean = total / total_weight if total_weight else None
    return OutcomeStatistics(rows, mean, min(ends, default=None), max(ends, default=None))


def find_constant_outcomes(schema: Schema, manifest: Manifest) -> Iterator[Finding]:
    """A first label of one class has a warning of its own."""
    for index, outcome in enumerate(schema.outcomes):
        if not index and not outcome.is_amount:
            continue
        train, name = manifest.outcomes[outcome.name]["train"], outcome.name
        if train.least != train.most:
            continue
        problem = "is empty" if train.least is None else f"is {train.least:g} or empty"
        problem += " in every training row" + (f" with {outcome.given}" if outcome.given else "")
        remedy = f"Check the column. {manifest.cut.one_class_remedy}"
        if not outcome.is_amount and train.least == 1:
            remedy = (
                f"If an empty cell means no, name the value that means yes, as in {typed('--positive', name + '=1')}"
            )
        yield Finding("constant", (name,), f"The outcome {name} {problem}, so it cannot be learned. {remedy}.")
