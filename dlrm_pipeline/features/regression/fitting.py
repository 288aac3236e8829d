"""A linear model of one-hot ids and standardised numbers, fitted exactly, as the weights of a DLRM.

With no hidden layers and the concat interaction, a DLRM adds up one term for each column. So the regression needs no
forward pass, scorer or export of its own. Each outcome has two dimensions of the embeddings, which the top layer
subtracts: the bottom MLP ends in a ReLU, and x = relu(x) - relu(-x).
"""

import warnings
from typing import Any, cast

import numpy as np
import torch

from dlrm_pipeline.base.arrays import Arrays
from dlrm_pipeline.columns.schema import MISSING_ID
from dlrm_pipeline.loading.collate import outcome_columns, to_device, to_tensors
from dlrm_pipeline.model.constants import GAIN
from dlrm_pipeline.model.network import Network
from dlrm_pipeline.storage.dataset import Data, is_clicked
from dlrm_pipeline.training.feature import TrainingFeature

MAX_ROWS, _MAX_CELLS = 100_000, 2_000_000
# A number has a value in every row, so it can do with so many times less of a penalty than an id, down to 1.
_PENALTY_RATIO = 30


class Regression:
    """Fits logistic regression for each label, and ridge regression for each regression target."""

    @torch.no_grad()
    def __init__(self, model: Network, data: Data) -> None:
        """The model's scales must have been fitted to the data."""
        self.model = model
        rows, self.weights = _weighted_sample(data)
        tensors = to_tensors(rows)
        self.outcomes, inputs = outcome_columns(tensors).numpy().T, model.adapted(to_device(tensors, model.device))
        numbers = [model.numeric(inputs["dense"]), *(one.standardized(inputs["dense"]) for one in self._projections)]
        self.numbers = torch.cat(numbers, 1).cpu().numpy()
        ids = model.table_indices(inputs).cpu().numpy()
        self.ids, self.one_hot = {}, []
        for feature in model.architecture.pooled_features:
            self.ids[feature.name], one_hot = _one_hot(ids[:, feature.slots])
            self.one_hot.append(one_hot)
        self.controls = np.empty((len(self.weights), 0))
        """Further numbers for each row. Their slopes are fitted with the others, and then dropped."""
        if (effects := model.part("position")) is not None:
            self.row_slots = effects.slots(inputs["dense"], is_training=True).cpu().numpy()
            self.slots, self.slot_one_hot = _one_hot(self.row_slots[:, None])

    @property
    def _projections(self) -> list[Any]:
        return list(self.model.part("projections") or ())

    @torch.no_grad()
    def fit(self, penalty: float) -> None:
        """Set all weights. `penalty` is that of the ids, on the summed loss: 1 / C in scikit-learn's terms."""
        import scipy.sparse

        model, outcomes = self.model, len(self.outcomes)
        number_scale = float(np.clip(penalty, 1, _PENALTY_RATIO) ** 0.5)
        blocks, effects = [scipy.sparse.csr_matrix(self.numbers * number_scale), *self.one_hot], model.part("position")
        slot_scale = (_PENALTY_RATIO * penalty) ** 0.5  # What either could explain goes to a slot, not an id.
        blocks += [] if effects is None else [self.slot_one_hot * slot_scale]
        features = scipy.sparse.hstack([scipy.sparse.csr_matrix(self.controls), *blocks], "csr")
        fits = [self._fit_outcome(number, features, penalty) for number in range(outcomes)]
        slopes = torch.tensor(np.array([slope[self.controls.shape[1] :] for slope, _ in fits]), dtype=torch.float32)
        if effects is not None:
            slopes, of_slots = slopes.tensor_split([-len(self.slots)], 1)
            effects.fitted.zero_()[self.slots] = slot_scale * of_slots.T.to(model.device)
        layers = [*([model.bottom.layers[0]] if model.bottom else []), *(one.linear for one in self._projections)]
        parts = slopes.split([*(layer.in_features for layer in layers), *map(len, self.ids.values())], 1)

        for name, parameter in model.named_parameters():
            parameter.fill_(-1 / GAIN if name.endswith("match_weights") else 0)  # A history adds nothing.
        for layer, part in zip(layers, parts, strict=False):
            is_bottom = model.bottom is not None and layer is layers[0]
            layer.weight.copy_(number_scale * torch.cat([part, -part * is_bottom]))
        by_table = dict(zip(self.ids, parts[len(layers) :], strict=True))
        for table, group in model.embeddings.local_tables():
            is_held, rows = group.local_rows(table, self.ids[table.name])
            group.weight[rows, :outcomes] = by_table[table.name].T[is_held].to(group.weight.device)
        top, columns = cast(Any, model.body).top.layers[0], len(layers) + len(self.ids)
        top.weight[:, : 2 * outcomes * columns] = torch.cat([torch.eye(outcomes), -torch.eye(outcomes)] * columns, 1)
        top.bias.copy_(torch.tensor([intercept for _, intercept in fits]))

    def _fit_outcome(self, number: int, features: Any, penalty: float) -> tuple[np.ndarray, float]:
        """The slopes and the intercept of one head, on the rows that have a value and have what it is given."""
        from sklearn.linear_model import LogisticRegression, Ridge  # scikit-learn takes a second to import.

        outputs, values = self.model.outputs, self.outcomes[number]
        counted = ~np.isnan(values) & (self.weights > 0)
        counted &= self.outcomes[outputs.parents[number]] == 1 if number in outputs.parents else True
        values, weights = values[counted], self.weights[counted]
        rate, is_regression = (weights @ values + 0.5) / (weights.sum() + 1), outputs.outcomes[number].is_regression
        if is_regression:
            link = outputs.link(number)
            link.is_skewed.fill_(False)
            values, learner = 2 * (values - float(link.center)) / float(link.spread), Ridge(4 * penalty)
        else:
            # The gradient of the mean loss is small where clicks are rare.
            learner = LogisticRegression(C=1 / penalty, solver="newton-cg", tol=min(rate, 1 - rate) / 1000)
        if len(np.unique(values)) < 2:
            return np.zeros(features.shape[1]), 0.0 if is_regression else float(np.log(rate / (1 - rate)))
        with warnings.catch_warnings(action="ignore"):  # The line search warns once it has reached the rounding.
            learner.fit(features[counted], values, weights)
        return np.ravel(learner.coef_), float(np.ravel(learner.intercept_)[0])


def _weighted_sample(data: Data) -> tuple[Arrays, np.ndarray]:
    """Training rows, and how many rows each stands for. Of too many, those of the rarer class are kept first."""
    train = data.splits["train"]
    most = min(MAX_ROWS, _MAX_CELLS // (len(data.schema.dense) + data.schema.slot_count))
    clicked = is_clicked(train.arrays)
    by_class = sorted((np.flatnonzero(clicked == label) for label in (0, 1)), key=len)
    rarer = min(len(by_class[0]), most // 2)
    kept = [
        own[:: max(-(-len(own) // count), 1)] for own, count in zip(by_class, (rarer or 1, most - rarer), strict=True)
    ]
    stands_for = np.concatenate(
        [np.full(len(own), len(whole) / max(len(own), 1)) for own, whole in zip(kept, by_class, strict=True)]
    )
    rows = train.take(np.concatenate(kept))
    given = rows.get("weights", np.ones(1)).astype(np.float64)
    # The weights of counted rows are impressions. Any others have no unit.
    weights = stands_for * given / (1 if data.schema.counts_clicks else given.mean() or 1)
    return rows, weights / np.where(rows["labels"] == 0, data.options.keep_negatives, 1)


def _one_hot(ids: np.ndarray) -> tuple[np.ndarray, Any]:
    """The distinct ids of a feature [rows, slots], and a sparse matrix of each one's share in its row's mean."""
    import scipy.sparse

    distinct, columns = np.unique(ids, return_inverse=True)
    counted = (ids != MISSING_ID) | (np.arange(ids.shape[1]) == 0)
    shares, starts = counted / counted.sum(1, keepdims=True), np.arange(len(ids) + 1) * ids.shape[1]
    return distinct, scipy.sparse.csr_matrix((shares.ravel(), columns.ravel(), starts), (len(ids), len(distinct)))


class RegressionTraining(TrainingFeature):
    def start(self, model: Network, data: Data, is_continued: bool) -> None:
        if not is_continued:
            Regression(model, data).fit(model.architecture.recipe.regression_l2)
