"""What a search prints, and what it records in metrics.json."""

import shlex
from typing import Any

from dlrm_pipeline.base.records import to_json
from dlrm_pipeline.columns.schema import Schema
from dlrm_pipeline.metrics.definitions import describe_metrics
from dlrm_pipeline.options.declaration import flag, options_of
from dlrm_pipeline.options.recipe import FIXED, Recipe
from dlrm_pipeline.options.user_code import CUSTOM
from dlrm_pipeline.search.trials import Trial
from dlrm_pipeline.storage.run_records import RunRecord
from dlrm_pipeline.training.recipes import reads_option

_NOT_SHOWN = ("replica", "warmup_steps", "validations_per_epoch")
_SUMMARIZED = ("auc", "logloss", "rmse", "mae", "outcomes")


def as_flags(recipe: Recipe, names: list[str]) -> str:
    words = []
    for name in names:
        value = getattr(recipe, name)
        if options_of(Recipe)[name].repeatable:
            words += [word for entry in value for word in (flag(name), shlex.quote(entry))]
            continue
        text = ("-" if name.endswith("_mlp") else ",").join(map(str, value)) if isinstance(value, tuple) else str(value)
        if value is not None and value is not False and reads_option(recipe, name) and not text.startswith(CUSTOM):
            words += [flag(name)] if value is True else [flag(name), shlex.quote(text)]
    return " ".join(words)


def changed_options(recipe: Recipe, base: Recipe) -> list[str]:
    if recipe.init == "regression" != base.init:  # All other changes follow from this one.
        return ["init", "regression_l2"]
    return [name for name in options_of(Recipe) if getattr(recipe, name) != getattr(base, name)]


def describe_trial(trial: Trial, first: Recipe, schema: Schema, is_best: bool) -> str:
    changes = as_flags(trial.recipe, [name for name in changed_options(trial.recipe, first) if name not in _NOT_SHOWN])
    if trial.loss is not None:
        total = f"; loss {trial.loss:.4f}" if len(schema.outcomes) > 1 else ""
        outcome = describe_metrics(trial.all_metrics) + total + (" (best)" if is_best else "")
    elif trial.status == "dropped" and trial.curve:
        kind = "log loss" if [one.is_regression for one in schema.outcomes] == [False] else "loss"
        outcome = f"dropped at {trial.curve[-1][0]:.0%}, with {kind} {trial.curve[-1][1]:.4f}"
    else:
        outcome = trial.status
    return f"{trial.name.replace('folds', 'trial').replace('-', ' ')}: {outcome}; {changes or 'the first recipe'}"


def repeating_flags(winner: Recipe, run: RunRecord) -> str:
    """The user's own options and the search's changes. The first guess supplies the rest again."""
    changed, fixed = changed_options(winner, run.recipe), run.search.fixed if run.search else ()
    inherited = options_of(Recipe, FIXED) if run.init_from else {}
    names = [name for name in options_of(Recipe) if name in (*fixed, *changed) and name not in inherited]
    # --mixed-widths might choose other widths under the winner's --min-count.
    names = ["narrow" if name == "mixed_widths" and winner.narrow else name for name in names]
    origin = f" --init-from {shlex.quote(run.init_from.path)} --members 1" if run.init_from else ""
    return f"--trials 1{origin} {as_flags(winner, names)}".strip()


def summarize(trials: list[Trial], members: list[Trial], flags: str, folds: int) -> dict[str, Any]:
    return {
        "folds": folds,
        "flags": flags,
        "members": [member.name for member in members],
        "trials": [
            {"name": trial.name, "status": trial.status, "loss": trial.loss}
            | {name: value for name, value in trial.all_metrics.items() if name in _SUMMARIZED}
            | {"options": to_json(trial.recipe)}
            for trial in trials
        ],
    }
