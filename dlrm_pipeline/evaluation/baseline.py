"""The baseline that a click model must beat: logistic regression on one-hot ids and numeric buckets."""

from typing import Any

import numpy as np
import scipy.sparse
from sklearn.linear_model import LogisticRegression

from dlrm_pipeline.base.arrays import Arrays
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.metrics.held_out import score_split
from dlrm_pipeline.storage.dataset import Data

MAX_ROWS = 2_000_000
_BUCKETS = 32
_STRENGTHS = (0.003, 0.01, 0.02, 0.05, 0.1, 0.3, 1.0)
_STRENGTH_WITHOUT_VALIDATION = 0.05


class LogisticBaseline:
    """Fitted on up to `MAX_ROWS` training rows, with the penalty that does best on the validation rows."""

    def __init__(self, data: Data) -> None:
        train = data.splits["train"].sample(MAX_ROWS)
        if train["labels"].min() == train["labels"].max():
            raise PipelineError(f"The training rows of {data.path} hold one class only. Leave out --baseline.")
        levels = np.linspace(0, 1, _BUCKETS + 1)[1:-1]
        present = [column[~np.isnan(column)] for column in train["dense"].T]
        self.edges = [np.unique(np.quantile(column, levels)) if len(column) else column for column in present]
        lengths = [feature.length for feature in data.schema.features]
        starts = np.cumsum([0, *data.encoder.table_sizes, *[_BUCKETS + 1] * len(self.edges)])
        self.width = int(starts[-1])
        self.offsets = np.repeat(starts[:-1], [*lengths, *[1] * len(self.edges)])
        self.correction = np.log(data.options.keep_negatives)
        self._fit(data, self._one_hot(train), train)

    def _fit(self, data: Data, features: Any, train: Arrays) -> None:
        weights = train["weights"] / train["weights"].mean(dtype=np.float64) if "weights" in train else None
        model, best = LogisticRegression(max_iter=500, warm_start=True), (np.inf, None, None)
        for strength in _STRENGTHS if data.rows["val"] else (_STRENGTH_WITHOUT_VALIDATION,):
            model.set_params(C=strength).fit(features, train["labels"], weights)
            self.coefficients, self.intercept = model.coef_[0].copy(), model.intercept_[0]
            loss = score_split(self, data, "val")[0]["logloss"] or 0.0
            if loss >= best[0]:
                break
            best = (loss, self.coefficients, self.intercept)
        _, self.coefficients, self.intercept = best

    def _one_hot(self, rows: Arrays) -> Any:
        buckets = [
            np.where(np.isnan(column), 0, 1 + np.searchsorted(edges, column))
            for column, edges in zip(rows["dense"].T, self.edges, strict=True)
        ]
        columns = np.column_stack([rows["sparse"], *buckets]) + self.offsets
        row_starts = np.arange(len(columns) + 1) * columns.shape[1]
        return scipy.sparse.csr_matrix((np.ones(columns.size), columns.ravel(), row_starts), (len(columns), self.width))

    def __call__(self, rows: Arrays) -> np.ndarray:
        logits = self._one_hot(rows) @ self.coefficients + self.intercept + self.correction
        return 1 / (1 + np.exp(-logits))
