"""The floor of the default search: a linear model, which is kept unless a network is clearly better.

Its strongest penalty leaves next to nothing but the intercept, so it is also the floor of a constant.
"""

import dataclasses

import numpy as np

from dlrm_pipeline.metrics.outcomes import Scores
from dlrm_pipeline.model import inference
from dlrm_pipeline.model.architecture import Architecture
from dlrm_pipeline.model.network import Network
from dlrm_pipeline.model.profile import choose_recipe
from dlrm_pipeline.model.regression import Regression
from dlrm_pipeline.model.tables import Placement
from dlrm_pipeline.options.recipe import Recipe
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.training.objective import Objective
from dlrm_pipeline.training.search.folds import rows_of_rarer_class
from dlrm_pipeline.training.search.trials import Trial

_PENALTIES = (1e5, 1000.0, 100.0, 30.0, 10.0, 3.0, 1.0, 0.3, 0.1)
# With more rows of each class, a network that beats a constant has beaten the regression on every log tried.
_MAX_OF_RARER_CLASS = 10_000
_MAX_JUDGING_ROWS = 100_000
_STANDARD_ERRORS = 2


def is_needed(data: Data, best: Trial) -> bool:
    metrics = best.metrics or {}
    beats_constant = (metrics.get("r2") or 0) > 0 or (metrics.get("normalized_entropy") or 1) < 1
    return rows_of_rarer_class(data, "train") <= _MAX_OF_RARER_CLASS or not beats_constant


def regression_recipe(data: Data, first: Recipe, judges: list[Data]) -> Recipe:
    """The one whose penalty does best on the validation rows of `judges`, which are the folds or else the dataset."""
    kept = {name: getattr(first, name) for name in ("seed", "plain")}
    recipe = choose_recipe(data, {"init": "regression", **kept}, None)
    regressions = []
    for judge in judges:
        model = Network(Architecture.of(recipe, data.encoder), Placement()).eval()
        model.initialize(judge)
        regressions.append((Regression(model, judge), judge.splits["val"].sample(_MAX_JUDGING_ROWS)))
    losses: list[float] = []
    for penalty in _PENALTIES:
        scores = []
        for regression, rows in regressions:
            regression.fit(penalty)
            scores.append(Scores.of(data.schema.outcomes, inference.predictions(regression.model, rows), rows))
        losses.append(Objective(()).loss_of_scores(Scores.join(data.schema.outcomes, scores)))
        if len(losses) - np.argmin(losses) > 2:
            break
    return dataclasses.replace(recipe, regression_l2=_PENALTIES[np.argmin(losses)])


def is_clearly_better(scores: Scores, floor: Scores) -> bool:
    """Whether some outcome's loss is lower than the floor's on the same rows, by more than luck would give."""
    for task in scores.tasks:
        ours, theirs = scores.predictions(task), floor.predictions(task)
        gains = ours.weights.astype(np.float64) * (theirs.losses() - ours.losses())
        if len(gains) and gains.mean() > _STANDARD_ERRORS * gains.std() / len(gains) ** 0.5:
            return True
    return False
