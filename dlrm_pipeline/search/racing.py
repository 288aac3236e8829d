"""Judging trials: when to drop one early, and which ones to keep as an ensemble."""

from collections.abc import Callable

import numpy as np

from dlrm_pipeline.metrics.scores import Scores
from dlrm_pipeline.options.recipe import Recipe
from dlrm_pipeline.search.linear_baseline import is_clearly_better
from dlrm_pipeline.search.trials import Trial, best_trial, ranked
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.training.validation import Objective

DEFAULT_MAX_MEMBERS = 5
_CANDIDATES = 8
# Shares of the best loss.
_LOSING_MARGIN, _WORTH_A_MEMBER = 0.01, 0.0001
_EARLIEST_DROP = 0.3


def is_sure_loser(curve: list[list[float]], trials: list[Trial]) -> bool:
    """Whether a trial with this learning curve can no longer come near the best.

    Recipes with high rates or penalties look poor until their rate has fallen. So a trial is assumed to gain from
    here on twice as much as any finished one did, unless it is getting worse already.
    """
    (progress, loss), target = curve[-1], (best_trial(trials).loss or 0.0) * (1 + _LOSING_MARGIN)
    lowest = min(value for _, value in curve)
    if not _EARLIEST_DROP <= progress < 1 or lowest <= target:
        return False
    gains = [np.interp(progress, *np.transpose(done.curve)) - done.loss for done in trials if done.loss and done.curve]
    # A trial that is much further from the best than the others were also has more to gain.
    return loss > lowest * (1 + _LOSING_MARGIN) or loss - max(2 * max(gains), (loss - target) / 3) > target


def loses_on_folds(curve: list[list[float]], trials: list[Trial]) -> bool:
    """Whether a trial is clearly worse than the best one was on the same folds."""
    best = best_trial(trials).curve or []
    return curve[-1][1] > best[len(curve) - 1][1] * (1 + 2 * _LOSING_MARGIN)


def choose_members(trials: list[Trial], load: Callable[[Trial], Scores], count: int | None, data: Data) -> list[Trial]:
    """The best trial, then each time the one that lowers the loss of the mean the most.

    With no `count`, members are added only while they help. A linear model is kept alone, unless they clearly beat it.
    """
    waiting = candidates(trials, count)
    scores = {trial.name: load(trial) for trial in waiting}
    objective = Objective(waiting[0].recipe.task_weights)
    members = [waiting.pop(0)]

    def loss_of(chosen: list[Trial]) -> float:
        return objective.loss_of_scores(Scores.mean([scores[trial.name] for trial in chosen]))

    while waiting and len(members) < (count or DEFAULT_MAX_MEMBERS):
        best = min(waiting, key=lambda trial: loss_of([*members, trial]))
        if count is None and loss_of([*members, best]) > loss_of(members) * (1 - _WORTH_A_MEMBER):
            break
        members.append(best)
        waiting.remove(best)
    for linear in (trial for trial in ranked(trials) if is_linear_baseline(trial.recipe)):
        if not is_clearly_better(Scores.mean([scores[trial.name] for trial in members]), load(linear), data):
            return [linear]
    return members


def is_linear_baseline(recipe: Recipe) -> bool:
    return recipe.init == "regression"


def candidates(trials: list[Trial], members: int | None) -> list[Trial]:
    """The trials that may become members, and so keep their weights."""
    best = ranked(trials)[: max(_CANDIDATES, members or 0)]
    return best + [trial for trial in ranked(trials)[len(best) :] if is_linear_baseline(trial.recipe)]
