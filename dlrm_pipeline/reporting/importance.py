"""Which columns matter: how much each outcome's loss rises when one column's values are shuffled."""

from collections import defaultdict
from typing import Any

import numpy as np

from dlrm_pipeline.base.arrays import Arrays, count_rows
from dlrm_pipeline.columns.schema import Schema
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.metrics.collector import ScoreFunction
from dlrm_pipeline.metrics.scores import Scores, outcome_index
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.storage.run_folder import RunFolder
from dlrm_pipeline.storage.run_records import IMPORTANCE_FILE

Importance = dict[str, dict[str, float]]
"""For each outcome, each column's rise in log loss, or in RMSE for a target, largest first."""
_MAX_ROWS = 4096
_MAX_SCORINGS = 1 << 18


def column_importance(score: ScoreFunction, data: Data, split: str) -> Importance:
    """Measured on an even sample of the split."""
    columns = _shuffled_together(data.schema)
    sample = data.splits[split].sample(min(_MAX_ROWS, _MAX_SCORINGS // len(columns)))
    order = np.random.default_rng(0).permutation(count_rows(sample))

    def losses(arrays: Arrays) -> np.ndarray:
        scores = Scores.of(data.schema.outcomes, score(arrays), arrays)
        overall = [scores.predictions(task) for task in scores.tasks if not task.is_conditional]
        return np.array([one.mean_loss() ** 0.5 if one.is_regression else one.mean_loss() for one in overall])

    intact, rises = losses(sample), {}
    for (name, array), parts in columns.items():
        shuffled = sample[array].copy()
        for slots in parts:
            shuffled[:, slots] = sample[array][order, slots]
        rises[name] = (losses(sample | {array: shuffled}) - intact).tolist()
    return {
        outcome.name: dict(sorted(((name, rise[index]) for name, rise in rises.items()), key=lambda pair: -pair[1]))
        for index, outcome in enumerate(data.schema.outcomes)
    }


def run_importance(run: RunFolder, score: ScoreFunction, outcome: str | None) -> Any:
    """One outcome's rises as a pandas Series: those that the report saved, or else measured as it would have."""
    from dlrm_pipeline.reporting.importance_series import ImportanceSeries  # Its libraries are slow to import.

    chosen = run.encoder.schema.outcomes[outcome_index(run.encoder.schema, outcome)]
    if IMPORTANCE_FILE in run.folder.files:
        importance = run.folder.read_json(IMPORTANCE_FILE, Importance)
    elif (data := run.training_data()).rows["val"]:
        importance = column_importance(score, data, "val")
    else:
        raise PipelineError(
            f"Importance is measured on validation rows, and {data.path} has none. Preprocess with a --split that "
            "has some, or use explain."
        )
    name = f"rise in {'RMSE' if chosen.is_regression else 'log loss'}"
    rises = ImportanceSeries(importance[chosen.name], name=name)
    rises.index.name = "column"
    return rises


def _shuffled_together(schema: Schema) -> dict[tuple[str, str], list[slice]]:
    """The slots under each name and array. The features with which a column borrows vocabularies move together."""
    columns = defaultdict(list, {(name, "dense"): [slots] for name, slots in schema.arrays["dense"].columns.items()})
    for feature in schema.features:
        columns[feature.column if feature.is_borrowing else feature.name, "sparse"].append(feature.slots)
    return columns
