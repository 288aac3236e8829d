"""The metrics of every outcome. One that can only follow another is also measured among the rows where that holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dlrm_pipeline.base.arrays import Arrays
from dlrm_pipeline.columns.schema import Outcome, Schema
from dlrm_pipeline.errors import PipelineError, suggestion
from dlrm_pipeline.metrics.definitions import MetricAccumulator, Predictions, RegressionPredictions
from dlrm_pipeline.metrics.unknown_cells import known_shares, row_factors

_WEIGHTS = 2
_TINY = float(np.finfo(np.float32).tiny)


def table_rows(predictions: Any, arrays: dict[str, Any], library: Any = np) -> list[Any]:
    """The rows of `Scores.table`. `library` is numpy, or torch for tensors."""
    predicted = [predictions] if predictions.ndim == 1 else list(predictions.T)
    observed = [arrays["labels"], *(arrays["outcomes"].T if "outcomes" in arrays else ())]
    rows = [row for pair in zip(predicted, observed, strict=True) for row in pair]
    rows.insert(_WEIGHTS, arrays["weights"] if "weights" in arrays else library.ones_like(predicted[0]))
    return rows


def _pair(table: Any, index: int) -> Any:
    start = 2 * index + 1 if index else 0
    return table[start], table[start + 1]


@dataclass(frozen=True)
class Task:
    """What is measured: an outcome over all rows, or, if `is_conditional`, among those where its condition holds."""

    outcome: Outcome
    index: int
    condition: int | None
    """The index of the outcome that it can only follow."""
    is_conditional: bool = False

    @property
    def name(self) -> str:
        return f"{self.outcome.name} given {self.outcome.given}" if self.is_conditional else self.outcome.name

    @property
    def is_regression(self) -> bool:
        return self.outcome.is_regression

    def select(self, table: Any, library: Any = np) -> tuple[Any, Any, Any]:
        """Predictions, observed values and weights. The value is NaN in a row that does not count."""
        predicted, observed = _pair(table, self.index)
        if self.condition is not None:
            chance, happened = _pair(table, self.condition)
            if self.is_conditional:
                predicted, observed = predicted / chance.clip(_TINY), library.where(happened == 1, observed, np.nan)
                predicted = predicted if self.is_regression else predicted.clip(0, 1)
            else:
                observed = library.where(happened == 0, 0, observed)
        return predicted, observed, table[_WEIGHTS]

    def within(self, metrics: dict[str, Any]) -> dict[str, Any]:
        """This task's metrics, from those of a split."""
        own = metrics["outcomes"][self.outcome.name] if self.index else metrics
        own = own["given"] if self.is_conditional else own
        return {key: value for key, value in own.items() if key not in ("outcomes", "given")}


def tasks_of(outcomes: Sequence[Outcome]) -> list[Task]:
    names, tasks = [outcome.name for outcome in outcomes], []
    for index, outcome in enumerate(outcomes):
        condition = None if outcome.given is None else names.index(outcome.given)
        tasks.append(Task(outcome, index, condition))
        if condition is not None:
            tasks.append(Task(outcome, index, condition, is_conditional=True))
    return tasks


def nest(by_task: dict[Task, dict[str, Any]]) -> dict[str, Any]:
    """A split's metrics as metrics.json has them: the first outcome's, with the others' under `outcomes`."""
    metrics: dict[str, Any] = {}
    for task, found in by_task.items():
        own = metrics.setdefault("outcomes", {}).setdefault(task.outcome.name, {}) if task.index else metrics
        own.update({"given": found} if task.is_conditional else found)
    return metrics


@dataclass(frozen=True, eq=False)
class Scores:
    """Some rows' predictions of every outcome, beside what was observed."""

    outcomes: tuple[Outcome, ...]
    table: np.ndarray
    """float32 [2K + 1, rows], as in scores.npy: the first outcome's predictions and values, the weights, and then
    the predictions and values of each further outcome."""

    @classmethod
    def of(cls, outcomes: Sequence[Outcome], predictions: np.ndarray, arrays: Arrays) -> "Scores":
        """`predictions` is [rows, K], or [rows] for one outcome."""
        return cls(tuple(outcomes), np.array(table_rows(predictions, arrays), np.float32))

    @classmethod
    def join(cls, outcomes: Sequence[Outcome], parts: Sequence["Scores"]) -> "Scores":
        empty = np.zeros((2 * len(outcomes) + 1, 0), np.float32)
        return cls(tuple(outcomes), np.concatenate([empty, *(part.table for part in parts)], axis=1))

    @classmethod
    def mean(cls, models: Sequence["Scores"]) -> "Scores":
        """The mean of several models' predictions of the same rows."""
        table = models[0].table.copy()
        for index in range(len(models[0].outcomes)):
            _pair(table, index)[0][:] = np.mean([_pair(model.table, index)[0] for model in models], axis=0)
        return cls(models[0].outcomes, table)

    @property
    def weights(self) -> np.ndarray:
        return np.asarray(self.table[_WEIGHTS])

    @property
    def rows(self) -> int:
        return int(self.table.shape[1])

    @property
    def tasks(self) -> list[Task]:
        return tasks_of(self.outcomes)

    @property
    def first(self) -> Predictions:
        return self.predictions(self.tasks[0])

    def take(self, rows: Any) -> "Scores":
        return Scores(self.outcomes, self.table[:, rows])

    def counted(self, task: Task) -> np.ndarray:
        """Whether each row is among the task's `predictions`."""
        return np.asarray(~np.isnan(task.select(self.table)[1]))

    def weight_factors(self, task: Task) -> Any:
        """By the rule of `unknown_cells.py`. All are 1 unless some values that follow a label are not known yet."""
        if task.condition is None or task.is_conditional:
            return 1.0
        overall = [one for one in self.tasks if not one.is_conditional]
        values = np.array([one.select(self.table)[1] for one in overall])
        parents = {one.index: one.condition for one in overall if one.condition is not None}
        return row_factors(task.index, values, parents, known_shares(values, self.weights, parents))

    def predictions(self, task: Task) -> Predictions:
        predicted, observed, weights = task.select(self.table)
        found = (RegressionPredictions if task.is_regression else Predictions).of(
            predicted, observed, weights * self.weight_factors(task)
        )
        empty = np.isnan(found.labels)
        return found.take(~empty) if empty.any() else found


class OutcomeAccumulator:
    """A `MetricAccumulator` for each task. It can be pickled, to merge the rows of several ranks."""

    def __init__(self, outcomes: Sequence[Outcome]) -> None:
        self.parts = {task: MetricAccumulator(task.is_regression) for task in tasks_of(outcomes)}

    def add(self, scores: Scores) -> None:
        for task, part in self.parts.items():
            part.add(scores.predictions(task))

    def merge(self, other: "OutcomeAccumulator") -> None:
        for task, part in self.parts.items():
            part.merge(other.parts[task])

    def by_task(self) -> dict[Task, dict[str, Any]]:
        return {task: part.result() for task, part in self.parts.items()}

    def result(self) -> dict[str, Any]:
        return nest(self.by_task())


def outcome_index(schema: Schema, name: str | None) -> int:
    """The position of an outcome. The name None stands for the first."""
    names = [outcome.name for outcome in schema.outcomes]
    if name is not None and name not in names:
        raise PipelineError(f"The model has no outcome {name!r}. {suggestion(str(name), names)}")
    return 0 if name is None else names.index(name)


def measure_scores(scores: Scores) -> dict[str, Any]:
    accumulator = OutcomeAccumulator(scores.outcomes)
    accumulator.add(scores)
    return accumulator.result()


def as_arrays(scores: Scores) -> Arrays:
    """The arrays that `scores` were made of, with the predictions [rows, K] among them."""
    columns = [Task(outcome, index, None).select(scores.table) for index, outcome in enumerate(scores.outcomes)]
    predictions, values, weights = (np.column_stack(part) for part in zip(*columns, strict=True))
    return {"predictions": predictions, "labels": values[:, 0], "outcomes": values[:, 1:], "weights": weights[:, 0]}
