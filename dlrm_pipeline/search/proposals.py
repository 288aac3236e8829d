"""Which recipe to try next: one change at a time to the best so far, and after those changes, Optuna's choice."""

import dataclasses
import math
from collections.abc import Callable, Generator
from typing import Any

from dlrm_pipeline.errors import import_extra
from dlrm_pipeline.options import presets
from dlrm_pipeline.options.declaration import options_of
from dlrm_pipeline.options.recipe import Recipe
from dlrm_pipeline.search.first_guess import two_digits
from dlrm_pipeline.search.trials import Trial, best_trial
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.storage.folds import PLACES
from dlrm_pipeline.storage.run_records import SearchSettings
from dlrm_pipeline.training.recipes import id_columns, reads_option

TRIALS_WITHOUT_OPTUNA = 16
_CLEAR_GAIN = 0.002
_MANY_IDS = 1000
Changes = dict[str, Any]
Move = Callable[[Recipe], Changes]


def _scaled(**factors: float) -> Move:
    def move(recipe: Recipe) -> Changes:
        return {name: _times(getattr(recipe, name), factor) for name, factor in factors.items()}

    return move


def _times(value: Any, factor: float) -> Any:
    if isinstance(value, tuple):
        return tuple(_times(item, factor) for item in value)
    if isinstance(value, int):
        return max(math.ceil(value * factor) if factor > 1 else math.floor(value * factor), 1)
    return value and two_digits(value * factor)


def _drift_moves(data: Data, first: Recipe) -> list[tuple[Move, ...]]:
    """Ways to trust the past less, for rows that are cut by time or by groups, and to do without running counts.

    How long an id is new stays as it is: the validation rows are fresher than most that a model will score.
    """
    moves: list[Move] = []
    # Counters follow the drift by themselves. The validation rows cannot show what is needed once they are stale.
    has_counters = bool(data.schema.having("counter"))
    if data.folds.is_timed and not has_counters:
        moves.append(lambda recipe: {"half_life_hours": two_digits(data.folds.hours / 3)})
        moves.append(lambda recipe: {"epochs": 1})
        moves.append(lambda recipe: {"epochs": 1, "row_order": "time"})
    sizes = {name: size for name, size in id_columns(data).items() if size >= _MANY_IDS and name not in first.ignore}
    if sizes and PLACES in data.record.arrays and not has_counters:
        moves.append(lambda recipe: {"leave_out": (*recipe.leave_out, max(sizes, key=sizes.__getitem__))})
    if counts := data.record.cut.running_counts:
        moves.insert(0, lambda recipe: {"leave_out": counts} if recipe.numeric == "standard" else {})
    return [(move,) for move in moves]


def _moves(settings: SearchSettings, data: Data, first: Recipe) -> list[tuple[Move, ...]]:
    """The changes that tend to matter most come first. Each has its opposite beside it, if it has one."""
    costly: list[tuple[Move, ...]] = [
        (_scaled(epochs=2, table_l2=2), _scaled(epochs=0.67)),
        (lambda recipe: {"click_statistics": 0 if recipe.click_statistics else settings.statistics},),
    ]
    others: list[tuple[Move, ...]] = [
        (_scaled(table_learning_rate=2), _scaled(table_learning_rate=0.5)),
        (_scaled(weight_decay=0.2), _scaled(weight_decay=5)),
        (_scaled(table_l2=0.4), _scaled(table_l2=2.5)),
        (_scaled(min_count=0.4), _scaled(min_count=3)),
        (_scaled(embedding_dim=2), _scaled(embedding_dim=0.5)),
        (_scaled(learning_rate=2), _scaled(learning_rate=0.5)),
        (lambda recipe: {"dropout": 0.0 if recipe.dropout else 0.2},),
        (_scaled(top_mlp=4),),
        (lambda recipe: {"interaction": "cross" if recipe.interaction != "cross" else "dot+concat"},),
    ]
    # A model with a history gains more from further members of the ensemble than from longer or larger trials.
    return _drift_moves(data, first) + (others + costly if data.schema.having("history") else costly + others)


class Proposer:
    """Proposals depend only on the settings and on earlier results, so a search that resumes makes the same ones."""

    def __init__(self, first: Recipe, settings: SearchSettings, data: Data) -> None:
        self.first, self.settings, self.data = first, settings, data

    def proposals(self, trials: list[Trial]) -> Generator[Recipe, None, None]:
        """The caller adds each result to `trials` before it asks for the next recipe. It may also skip one."""
        opposites: list[Move] = []
        for move, *opposite in _moves(self.settings, self.data, self.first):
            if not (yield from self._follow(move, trials)):
                opposites += opposite
        for move in opposites:
            yield from self._follow(move, trials)
        while len(trials) < (self.settings.trials or 0):
            best = best_trial(trials).recipe
            is_large = (self.settings.trials or 0) > TRIALS_WITHOUT_OPTUNA
            yield self._apply(best, self._ask_optuna(trials) if is_large else {}, len(trials))

    def _follow(self, move: Move, trials: list[Trial]) -> Generator[Recipe, None, bool]:
        """Make a move from the incumbent, unless that was tried. Returns whether it gave a new incumbent."""
        best = _incumbent(trials)
        recipe = self._apply(best.recipe, move(best.recipe), len(trials))
        if all(_without_replica(recipe) != _without_replica(trial.recipe) for trial in trials):
            yield recipe
        return _incumbent(trials) is not best

    def _apply(self, recipe: Recipe, changes: Changes, number: int) -> Recipe:
        """Each trial is another replica, so that the trials err differently and make a good ensemble."""
        changes = {name: value for name, value in changes.items() if self._can_change(name)}
        if "warmup_steps" not in self.settings.fixed:
            changes["warmup_steps"] = presets.warmup_steps(
                dataclasses.replace(recipe, **changes), self.data.rows["train"]
            )
        if "replica" not in self.settings.fixed:
            changes["replica"] = number
        if "validations_per_epoch" not in self.settings.fixed and not recipe.patience and recipe.schedule == "linear":
            # A rate that falls to 0 gives its best weights late, so a few validations are enough.
            changes["validations_per_epoch"] = max(4 // (changes.get("epochs", recipe.epochs) or 1), 1)
        return dataclasses.replace(recipe, **changes)

    def _can_change(self, name: str) -> bool:
        if name in self.settings.fixed or not reads_option(self.first, name):
            return False
        if self.first.user_module:  # A module of the user's may be built for one shape.
            return name not in ("interaction", "embedding_dim", "click_statistics")
        return name != "table_l2" or self.first.table_optimizer != "sgd"

    def _ask_optuna(self, trials: list[Trial]) -> Changes:
        """A new study is told all results each time, so Optuna keeps no state that a kill could lose."""
        optuna = import_extra("optuna", "tune")
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        space = {name: choice for name, choice in self._space(optuna.distributions).items() if self._can_change(name)}
        sampler = optuna.samplers.TPESampler(seed=(self.first.seed + len(trials)) % 2**32, n_startup_trials=0)
        study = optuna.create_study(sampler=sampler)
        worst = max(trial.loss for trial in trials if trial.loss is not None)
        for trial in trials:
            values = {name: _nearest(choice, getattr(trial.recipe, name)) for name, choice in space.items()}
            loss = worst if trial.loss is None else trial.loss
            study.add_trial(optuna.trial.create_trial(params=values, distributions=space, value=loss))
        chosen = study.ask(space).params
        return {name: two_digits(value) if isinstance(value, float) else value for name, value in chosen.items()}

    def _space(self, distributions: Any) -> dict[str, Any]:
        """Wide ranges around the first guess."""
        first = self.first
        space = {
            name: distributions.FloatDistribution(value / factor, value * factor, log=True)
            for name, factor in {
                "learning_rate": 5,
                "table_learning_rate": 8,
                "weight_decay": 30,
                "table_l2": 10,
            }.items()
            if (value := getattr(first, name))
        }
        for name, (low, high) in {"embedding_dim": (0.25, 4), "epochs": (0.5, 4), "min_count": (0.2, 8)}.items():
            if value := getattr(first, name):
                space[name] = distributions.IntDistribution(_times(value, low), _times(value, high), log=True)
        space["dropout"] = distributions.FloatDistribution(0.0, 0.4, step=0.1)
        space["click_statistics"] = distributions.CategoricalDistribution(sorted({0, self.settings.statistics}))
        return {name: space[name] for name in options_of(Recipe) if name in space}


def _incumbent(trials: list[Trial]) -> Trial:
    """The trial that moves start from. Another takes its place only by a gain that a lucky draw would not give."""
    incumbent = trials[0]
    for trial in trials[1:]:
        if trial.loss is not None and trial.loss < (incumbent.loss or 0.0) * (1 - _CLEAR_GAIN):
            incumbent = trial
    return incumbent


def _nearest(distribution: Any, value: Any) -> Any:
    return value if hasattr(distribution, "choices") else min(max(value, distribution.low), distribution.high)


def _without_replica(recipe: Recipe) -> Recipe:
    return dataclasses.replace(recipe, replica=0, validations_per_epoch=1, warmup_steps=0)
