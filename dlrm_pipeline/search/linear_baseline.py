"""The linear model that the default search also fits, and which is kept unless a network is clearly better.

Its strongest penalty leaves next to nothing but the intercept, so it can also be as plain as a constant.
"""

import dataclasses
import math

import numpy as np

from dlrm_pipeline.features.regression.fitting import Regression
from dlrm_pipeline.features.statistics.selection import select_statistics
from dlrm_pipeline.metrics.scores import Scores
from dlrm_pipeline.model import inference
from dlrm_pipeline.model.architecture import Architecture
from dlrm_pipeline.model.network import Network
from dlrm_pipeline.model.tables import Placement
from dlrm_pipeline.options.recipe import Recipe
from dlrm_pipeline.search.budget import is_worth_searching
from dlrm_pipeline.search.cross_validation import Fold, pool, rows_of_rarer_class
from dlrm_pipeline.search.first_guess import USEFUL_GAIN, two_digits
from dlrm_pipeline.search.trials import Trial
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.training.recipes import choose_recipe
from dlrm_pipeline.training.validation import Objective

_PENALTIES = (1e5, 1000.0, 100.0, 30.0, 10.0, 3.0, 1.0, 0.3, 0.1)
_USUAL_PENALTY = 3.0
# Rows of the rarer class: with the first many a network can learn pairs of columns, and with the second all else.
_ENOUGH_FOR_PAIRS, _ENOUGH_FOR_A_NETWORK = 1_000, 10_000
_MAX_JUDGING_ROWS = 100_000
# In standard errors. A network's best weights are chosen on the rows that judge it, which flatters it if they are few.
_SLIGHT_LEAD, _CLEAR_LEAD, _CLEAR_LEAD_ON_FEW_ROWS = 1, 2, 4


def is_needed(data: Data, best: Trial) -> bool:
    """Whether the regression has a chance against the best network."""
    metrics, rarer = best.metrics or {}, rows_of_rarer_class(data, "train")
    beats_constant = (metrics.get("r2") or 0) > 0 or (metrics.get("normalized_entropy") or 1) < 1
    if not beats_constant or rarer < _ENOUGH_FOR_PAIRS:
        return True
    # Its penalty on ids would give the slots credit for the worth of the items that they usually hold.
    is_enough = rarer >= _ENOUGH_FOR_A_NETWORK or data.schema.having("position")
    return not (is_enough or select_statistics(data, best.recipe.hidden_columns).pair_gain > USEFUL_GAIN)


def regression_recipe(data: Data, first: Recipe, folds: list[Fold]) -> Recipe:
    """The baseline's recipe. Its penalty is chosen on the folds, or if there are none, on the validation rows."""
    kept = {name: getattr(first, name) for name in ("seed", "plain", "ignore")}
    recipe = choose_recipe(data, {"init": "regression", **kept})
    regressions = []
    for judge in [fold.data for fold in folds] or [data]:
        model = Network(Architecture.of(recipe, data.encoder), Placement()).eval()
        model.initialize(judge)
        regressions.append(
            (Regression(model, judge), judge.splits["val"].sample(judge.rows["val"] if folds else _MAX_JUDGING_ROWS))
        )
    objective = Objective(())
    tried: dict[float, Scores] = {}
    for penalty in _PENALTIES:
        scores = []
        for regression, rows in regressions:
            regression.fit(penalty)
            scores.append(Scores.of(data.schema.outcomes, inference.predictions(regression.model, rows), rows))
        tried[penalty] = pool(folds, scores) if folds else scores[0]
        best = min(tried, key=lambda one: objective.loss_of_scores(tried[one]))
        if _lead(tried[best], tried[penalty]) > _CLEAR_LEAD and penalty < best:
            break
    # With a few dozen clicks, the lowest loss is often luck. So go halfway to the usual penalty, as far as is as good.
    as_good = [penalty for penalty, scores in tried.items() if _lead(tried[best], scores) < _SLIGHT_LEAD]
    nearest = min(as_good, key=lambda one: abs(math.log(one / _USUAL_PENALTY)))
    return dataclasses.replace(recipe, regression_l2=two_digits(math.sqrt(nearest * min(best, 100 * nearest))))


def is_clearly_better(scores: Scores, baseline: Scores, data: Data) -> bool:
    return _lead(scores, baseline) > (_CLEAR_LEAD if is_worth_searching(data) else _CLEAR_LEAD_ON_FEW_ROWS)


def _lead(scores: Scores, other: Scores) -> float:
    """By how many standard errors the loss is lower than the other's on the same rows, in the outcome where most."""
    leads = [0.0]
    for task in scores.tasks:
        ours, theirs = scores.predictions(task), other.predictions(task)
        gains = ours.weights.astype(np.float64) * (theirs.losses() - ours.losses())
        leads.append(gains.mean() / gains.std() * len(gains) ** 0.5 if len(gains) and gains.std() else 0.0)
    return max(leads)
