"""Whether one model is worse than another on an outcome, by a rule that chance seldom meets."""

from typing import NamedTuple

import numpy as np

from dlrm_pipeline.evaluation.candidates import TaskResult
from dlrm_pipeline.metrics.definitions import metric_names
from dlrm_pipeline.metrics.intervals import margins

WORSE, BETTER, NO_WORSE, TOO_FEW_ROWS = "worse", "better", "no worse", "too few rows to tell"
_HIGHER_IS_BETTER = {"auc": True, "pr_auc": True, "r2": True}
_HIGHER_IS_BETTER |= dict.fromkeys(("logloss", "normalized_entropy", "rmse", "mae"), False)
_ROUNDING = 1e-6
_MARGINS_TO_DECIDE = 3 / 1.96
"""Three standard errors, as a multiple of a 95% interval's half width."""
_MIN_ROWS, _MIN_ROWS_PER_CLASS = 30, 10
_RISE_TO_RULE_OUT = 0.02


class Change(NamedTuple):
    """A paired difference in one metric."""

    metric: str
    before: float
    difference: float
    margin: float

    @property
    def harm(self) -> float:
        """The difference, with the sign that makes it positive if it is for the worse."""
        return -self.difference if _HIGHER_IS_BETTER[self.metric] else self.difference

    @property
    def verdict(self) -> str:
        """By the 95% interval alone."""
        if abs(self.difference) <= max(self.margin, _ROUNDING):
            return "within noise"
        if self.metric not in _HIGHER_IS_BETTER:
            return "higher" if self.difference > 0 else "lower"
        return WORSE if self.harm > 0 else BETTER

    def is_decisive(self, tolerance: float) -> bool:
        return abs(self.difference) > max(_MARGINS_TO_DECIDE * self.margin, tolerance * self.before, _ROUNDING)


def changes(before: TaskResult, after: TaskResult) -> dict[str, Change]:
    """For each metric that is defined."""
    return {
        name: Change(name, before.metrics[name], after.metrics[name] - before.metrics[name], margin)
        for name, margin in margins(after.sample, after.metrics["rows"], before.sample, after.counts_clicks).items()
    }


def judge(before: TaskResult, found: dict[str, Change], tolerance: float) -> tuple[str, str]:
    """The verdict on the later model, and its reason."""
    labels, names = before.sample.labels[before.sample.weights > 0], metric_names(before.metrics)
    if len(labels) < _MIN_ROWS:
        return TOO_FEW_ROWS, f"it takes {_MIN_ROWS} rows with a value, and there are {len(labels)}"
    if (
        not before.task.is_regression
        and (rarer := min(np.count_nonzero(labels), (labels == 0).sum())) < _MIN_ROWS_PER_CLASS
    ):
        return TOO_FEW_ROWS, f"it takes {_MIN_ROWS_PER_CLASS} rows of each class, and one has {rarer}"
    loss, *ranking = (found[name] for name in (("rmse",) if before.task.is_regression else ("logloss", "auc")))

    def described(chosen: list[Change]) -> str:
        return ", ".join(f"{names[one.metric]} {one.difference:+.4f} ± {one.margin:.4f}" for one in chosen)

    decisive = [one for one in (loss, *ranking) if one.is_decisive(tolerance)]
    if harmed := [one for one in decisive if one.harm > 0]:
        return WORSE, described(harmed)
    if decisive:
        return BETTER, described(decisive)
    if (rise := loss.harm + loss.margin) > max(_RISE_TO_RULE_OUT, tolerance) * loss.before + _ROUNDING:
        return TOO_FEW_ROWS, f"its {names[loss.metric]} could be {rise / (loss.before or 1):.1%} higher"
    return NO_WORSE, described([loss, *ranking])
