"""The baseline that a model must beat: for each outcome, a linear model on one-hot ids and numeric buckets."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import scipy.special
from sklearn.linear_model import LogisticRegression, Ridge

from dlrm_pipeline.base.arrays import Arrays, count_rows
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.metrics.definitions import Predictions
from dlrm_pipeline.metrics.scores import Scores, Task, tasks_of
from dlrm_pipeline.storage.dataset import Data

MAX_ROWS = 2_000_000
_BUCKETS = 32
_STRENGTHS = (0.003, 0.01, 0.02, 0.05, 0.1, 0.3, 1.0)
_STRENGTH_WITHOUT_VALIDATION = 0.05


class _Fit(NamedTuple):
    coefficients: np.ndarray
    intercept: float
    is_regression: bool

    def __call__(self, features: Any) -> np.ndarray:
        linear = features @ self.coefficients + self.intercept
        return np.asarray(linear if self.is_regression else scipy.special.expit(linear))


class LinearBaseline:
    """Logistic regression for a label, and ridge regression for a target.

    Each is fitted on up to `MAX_ROWS` training rows, with the penalty that does best on the validation rows.
    """

    def __init__(self, data: Data) -> None:
        self.data = data
        train, val = (data.splits[name].sample(MAX_ROWS) for name in ("train", "val"))
        levels = np.linspace(0, 1, _BUCKETS + 1)[1:-1]
        present = [column[~np.isnan(column)] for column in train["dense"].T]
        self.edges = [np.unique(np.quantile(column, levels)) if len(column) else column for column in present]
        lengths = [feature.length for feature in data.schema.features]
        starts = np.cumsum([0, *data.encoder.table_sizes, *[_BUCKETS + 1] * len(self.edges)])
        self.width = int(starts[-1])
        self.offsets = np.repeat(starts[:-1], [*lengths, *[1] * len(self.edges)])
        self.fits = [
            self._best_fit(task, train, val) for task in tasks_of(data.schema.outcomes) if not task.is_conditional
        ]

    def _best_fit(self, task: Task, train: Arrays, val: Arrays) -> _Fit:
        features, observed = self._counted(task, val)
        fits = self._fits(task, train, _STRENGTHS if len(observed.labels) else (_STRENGTH_WITHOUT_VALIDATION,))
        best, least = next(fits), np.inf
        for fit in itertools.chain([best], fits):
            if (loss := observed._replace(probabilities=fit(features)).mean_loss()) >= least:
                break
            best, least = fit, loss
        return best

    def _fits(self, task: Task, train: Arrays, strengths: tuple[float, ...]) -> Iterator[_Fit]:
        """--keep-negatives is undone by a shift for the first label, which it thinned by, and by weights for others."""
        rate = self.data.options.keep_negatives
        if task.index and rate < 1:
            train = train | {"weights": train.get("weights", 1) * np.where(train["labels"] == 0, 1 / rate, 1)}
        features, (_, values, weights) = self._counted(task, train)
        if len(np.unique(values[weights > 0])) < 2:
            kind = "value" if task.is_regression else "class"
            raise PipelineError(
                f"The training rows of {self.data.path} hold one {kind} only of {task.name}. Leave out --baseline."
            )
        weights = weights / weights.mean(dtype=np.float64)
        model = LogisticRegression(max_iter=500, warm_start=True)
        for strength in strengths:
            model = Ridge(1 / strength) if task.is_regression else model.set_params(C=strength)
            model.fit(features, values, weights)
            intercept = np.ravel(model.intercept_)[0] + (0 if task.index else np.log(rate))
            yield _Fit(np.ravel(model.coef_).copy(), intercept, task.is_regression)

    def _counted(self, task: Task, rows: Arrays) -> tuple[Any, Predictions]:
        """The features and the observed values of the rows that have a value."""
        outcomes = self.data.schema.outcomes
        scores = Scores.of(outcomes, np.zeros((count_rows(rows), len(outcomes))), rows)
        return self._one_hot(rows)[scores.counted(task)], scores.predictions(task)

    def _one_hot(self, rows: Arrays) -> Any:
        buckets = [
            np.where(np.isnan(column), 0, 1 + np.searchsorted(edges, column))
            for column, edges in zip(rows["dense"].T, self.edges, strict=True)
        ]
        columns = np.column_stack([rows["sparse"], *buckets]) + self.offsets
        row_starts = np.arange(len(columns) + 1) * columns.shape[1]
        return scipy.sparse.csr_matrix((np.ones(columns.size), columns.ravel(), row_starts), (len(columns), self.width))

    def __call__(self, rows: Arrays) -> np.ndarray:
        features = self._one_hot(rows)
        return np.column_stack([fit(features) for fit in self.fits])
