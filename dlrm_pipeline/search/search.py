"""Training the models after a run's first one: trials of other recipes, and the members of an ensemble.

Every result is kept in the run's `TrialStore`, and every choice depends on earlier results alone. A search that resumes
therefore starts from the top, finds the trials that are done, and ends as an unbroken one would. No test row is read.
"""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from dlrm_pipeline.base.arrays import concatenate_rows, count_rows, take_rows
from dlrm_pipeline.base.console import Console
from dlrm_pipeline.errors import NotEnoughRoom
from dlrm_pipeline.metrics.scores import Scores, measure_scores
from dlrm_pipeline.model.architecture import Architecture
from dlrm_pipeline.model.devices import is_out_of_memory
from dlrm_pipeline.options.recipe import Recipe
from dlrm_pipeline.search import budget, distillation, linear_baseline, racing
from dlrm_pipeline.search.cross_validation import make_folds, pool
from dlrm_pipeline.search.proposals import Proposer
from dlrm_pipeline.search.summary import describe_trial, repeating_flags, summarize
from dlrm_pipeline.search.trials import Trial, TrialStore, best_trial
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.storage.run_folder import RunFolder, Snapshot
from dlrm_pipeline.storage.run_records import Member, SearchSettings
from dlrm_pipeline.training.loop import Diverged, Loop
from dlrm_pipeline.training.trainer import Trainer
from dlrm_pipeline.training.validation import Objective

_FIRST, _STUDENT = "trial-1", "student"
Result = tuple[Trial, Scores | None]


@dataclass(frozen=True)
class SearchResult:
    members: list[Snapshot]
    summary: dict[str, Any]


class _Dropped(Exception):
    """Ends a trial early, with its learning curve."""


class Search:
    def __init__(self, trainer: Trainer, run: RunFolder, settings: SearchSettings, console: Console) -> None:
        self.trainer, self.run, self.settings, self.console = trainer, run, settings, console
        self.data, self.world, self.store, self.first = trainer.data, trainer.world, TrialStore(run), run.record.recipe
        self.folds = make_folds(self.data) if settings.uses_folds else []
        self.trials: list[Trial] = []

    def first_trial(self, loop: Loop) -> Trial:
        """`loop` has trained the first recipe, in the run's own folder."""
        return self._once(_FIRST, lambda: _result(_FIRST, loop))

    def complete(self, first: Trial) -> SearchResult:
        if self.settings.trials == 1:
            members = self.trials = [first]
            for number, member in enumerate(self.settings.queued, 2):
                members.append(self._train_member(f"member-{number}", member))
        else:
            self._race(first)
            if self.settings.tries_regression and linear_baseline.is_needed(self.data, best_trial(self.trials)):
                choose = partial(linear_baseline.regression_recipe, self.data, self.first, self.folds)
                self._try(self.world.run_on_leader(choose))
            members = self._choose_members(first)
        flags = repeating_flags(members[0].recipe, self.run.record)
        if self.settings.trials != 1:
            self.console.say(f"To train the best recipe alone: {flags}")
        final = self._refit(members) if self.settings.refit else members
        if self.settings.distill and len(final) > 1:
            final = members = [self._distill(final)]
        return SearchResult(self._snapshots(final), summarize(self.trials, members, flags, len(self.folds)))

    def _snapshots(self, members: list[Trial]) -> list[Snapshot]:
        runs = (self.run if one.name == _FIRST else RunFolder(self.store.run_path(one.name)) for one in members)
        return [run.read_best(lambda best: best[0]) for run in runs]

    def _race(self, first: Trial) -> None:
        judges = f"{len(self.folds)} folds of the training rows" if self.folds else "the validation rows"
        most = self.settings.trials or (budget.MAX_TRIALS if budget.is_worth_searching(self.data) else 1)
        tried = f"up to {most} recipes" if most > 1 else "a linear model too"
        tried = f"{most} recipes" if self.settings.trials else tried
        self.console.say(f"Trying {tried}, judged on {judges}. --trials sets how many.")
        self._add(self._cross_validate("folds-1", self.first) if self.folds else first)
        spent = self._cost(self.first)
        allowed = budget.allowed_seconds(spent)
        for recipe in Proposer(self.first, self.settings, self.data).proposals(self.trials):
            if len(self.trials) >= most:
                return
            is_optional = self.settings.trials is None and len(self.trials) >= budget.MIN_TRIALS
            if is_optional and spent + self._cost(recipe) > allowed:
                continue
            trial = self._try(recipe)
            spent += self._cost(recipe) * (trial.curve[-1][0] if trial.curve else 1)

    def _try(self, recipe: Recipe) -> Trial:
        name = f"{'folds' if self.folds else 'trial'}-{len(self.trials) + 1}"
        self._add(trial := self._cross_validate(name, recipe) if self.folds else self._train_trial(name, recipe))
        return trial

    def _add(self, trial: Trial) -> None:
        self.trials.append(trial)
        self.console.say(describe_trial(trial, self.first, self.data.schema, trial is best_trial(self.trials)))
        if self.world.is_leader:
            candidates = racing.candidates(self.trials, self.settings.members)
            for loser in (other for other in self.trials if other not in candidates):
                self.store.discard_weights(loser)

    def _cost(self, recipe: Recipe) -> float:
        architecture = Architecture.of(recipe, self.data.encoder)
        return sum(
            budget.estimated_seconds(architecture, data) for data in [fold.data for fold in self.folds] or [self.data]
        )

    def _choose_members(self, first: Trial) -> list[Trial]:
        wanted = self.settings.members
        chosen = self.world.run_on_leader(
            lambda: racing.choose_members(self.trials, self.store.scores, wanted, self.data)
        )
        recipes = [trial.recipe for trial in chosen]
        recipes += [
            dataclasses.replace(recipes[0], replica=len(self.trials) + extra)
            for extra in range(len(chosen), wanted or 0)
        ]
        members = []
        for number, recipe in enumerate(recipes, 1):
            if recipe == self.first and first not in members:
                members.append(first)
            elif not self.folds and number <= len(chosen):
                members.append(chosen[number - 1])
            else:
                members.append(self._train_member(f"member-{number}", self._as_member(recipe)))
        names = ", ".join(trial.name.partition("-")[2] for trial in chosen)
        if len(chosen) > 1:
            self.console.say(f"Keeping the mean of trials {names}.")
        else:
            reason = ", the linear model: no network is clearly better" if racing.is_linear_baseline(recipes[0]) else ""
            self.console.say(f"Keeping trial {names}{reason}.")
        return members

    def _refit(self, members: list[Trial]) -> list[Trial]:
        self.console.say(f"Training again, with the {self.data.rows['val']:,} validation rows too.")
        self.trainer.data = with_validation_rows(self.trainer.data)
        starts = [self._as_member(member.recipe) for member in members]
        starts[1 : 1 + len(self.settings.queued)] = self.settings.queued
        refits = []
        for number, (start, member) in enumerate(zip(starts, members, strict=True), 1):
            recipe = _unvalidated(member, self.trainer.data)
            refits.append(self._train_member(f"refit-{number}", dataclasses.replace(start, recipe=recipe)))
        return refits

    def _distill(self, members: list[Trial]) -> Trial:
        """The student of these members, unless the validation rows prefer one of them."""

        def train() -> Result:
            start = self._as_member(distillation.student_recipe(members[0].recipe))
            teach = distillation.taught_by(self._snapshots(members), self.trainer)
            loop = self.trainer.train_in(self.store.run_path(_STUDENT), start, _STUDENT, last_changes=[teach])
            return _result(_STUDENT, loop)

        self.console.say(f"Training one model on the predictions of those {len(members)}.")
        student = self._once(_STUDENT, train)
        self.console.say(describe_trial(student, self.first, self.data.schema, is_best=False))
        if (kept := best_trial([student, *members])) is not student:
            self.console.say(f"Keeping {kept.name.replace('-', ' ')}, which is better than the student.")
        return kept

    def _as_member(self, recipe: Recipe) -> Member:
        """A run that starts from another keeps the form of that one's tables."""
        if origin := self.run.record.init_from:
            return Member(recipe, self.run.record.factored, origin.snapshot)
        return Member(recipe, Architecture.of(recipe, self.data.encoder).factored, "")

    def _train_member(self, name: str, member: Member) -> Trial:
        trial = self._once(name, lambda: _result(name, self._train(name, member)))
        self.console.say(describe_trial(trial, self.first, self.data.schema, is_best=False))
        return trial

    def _train_trial(self, name: str, recipe: Recipe) -> Trial:
        def drop_if_losing(loop: Loop) -> None:
            if (curve := _curve(loop)) and racing.is_sure_loser(curve, self.trials):
                raise _Dropped(curve)

        def train() -> Result:
            return _result(name, self._train(name, self._as_member(recipe), drop_if_losing))

        return self._once(name, lambda: _attempt(name, recipe, train, self.world.size))

    def _train(self, name: str, member: Member, before_steps: Callable[[Loop], None] | None = None) -> Loop:
        return self.trainer.train_in(self.store.run_path(name), member, name.replace("-", " "), before_steps)

    def _cross_validate(self, name: str, recipe: Recipe) -> Trial:
        """Cross-validate one recipe. The trial's curve holds the mean loss after each fold."""

        def run_folds() -> Result:
            scores, curve, objective = [], [], Objective(recipe.task_weights)
            for number, fold in enumerate(self.folds, 1):
                scores.append(self.trainer.train_on(fold.data, self._as_member(recipe), f"fold {number}"))
                metrics = measure_scores(pooled := pool(self.folds, scores))
                curve.append([number / len(self.folds), objective.loss(metrics) or 0.0])
                may_drop = self.trials and number < len(self.folds) and not racing.is_linear_baseline(recipe)
                if may_drop and racing.loses_on_folds(curve, self.trials):
                    raise _Dropped(curve)
            return Trial(name, recipe, "finished", curve[-1][1], metrics.get("auc"), curve, metrics), pooled

        return self._once(
            name, (lambda: _attempt(name, recipe, run_folds, self.world.size)) if self.trials else run_folds
        )

    def _once(self, name: str, compute: Callable[[], Result]) -> Trial:
        if (trial := self.world.run_on_leader(lambda: self.store.load(name))) is None:
            result = compute()
            self.world.run_on_leader(lambda: self.store.save(*result))
            return result[0]
        return trial


def _attempt(name: str, recipe: Recipe, compute: Callable[[], Result], ranks: int) -> Result:
    try:
        return compute()
    except _Dropped as dropped:
        return Trial(name, recipe, "dropped", curve=dropped.args[0]), None
    except Diverged:
        return Trial(name, recipe, "diverged"), None
    except NotEnoughRoom:
        return Trial(name, recipe, "too large"), None
    except (RuntimeError, MemoryError) as error:
        # Other ranks would be left waiting in the middle of a step.
        if ranks > 1 or not is_out_of_memory(error):
            raise
        return Trial(name, recipe, "too large"), None


def _unvalidated(trial: Trial, data: Data) -> Recipe:
    """A trial's model for --refit. It trains for as long as it took to reach its best weights, or for one epoch."""
    recipe, rows = trial.recipe, data.rows["train"]
    share = min(trial.curve or [[1.0, 0.0]], key=lambda point: point[1])[0]
    steps = max(math.ceil(share * recipe.total_steps(rows)), math.ceil(rows / recipe.batch_size))
    if steps < recipe.total_steps(rows):
        recipe = dataclasses.replace(recipe, epochs=None, max_steps=steps)
    schedule = "linear" if recipe.schedule == "plateau" else recipe.schedule
    return dataclasses.replace(recipe, patience=0, schedule=schedule)


def _curve(loop: Loop) -> list[list[float]]:
    losses = {entry.step: entry.val_loss for entry in loop.state.history}
    return [[step / loop.schedule.steps, loss] for step, loss in losses.items() if loss is not None]


def _result(name: str, loop: Loop) -> Result:
    scored = loop.restore_best()
    metrics, scores = scored.metrics, scored.sample
    loss = loop.objective.loss(metrics) if loop.objective.can_judge(metrics) else None
    return Trial(name, loop.step.recipe, "finished", loss, metrics.get("auc"), _curve(loop), metrics), scores


def with_validation_rows(data: Data) -> Data:
    """Add the validation rows to the training rows, down-sampled and shuffled as those were."""
    train, val = (data.splits[name].view(0, data.rows[name]) for name in ("train", "val"))
    random = np.random.default_rng(data.options.seed)
    is_kept = (val["labels"] != 0) | (random.random(count_rows(val)) < data.options.keep_negatives)
    rows = concatenate_rows([train, take_rows(val, is_kept)])
    if data.options.randomize == "total":
        rows = take_rows(rows, random.permutation(count_rows(rows)))
    return data.with_splits({"train": rows, "val": take_rows(val, slice(0))})
