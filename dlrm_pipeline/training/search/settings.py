"""Whether a run is to search, or to train several members, and with what held fixed."""

import dataclasses

from dlrm_pipeline.errors import PipelineError, import_extra, warn
from dlrm_pipeline.model.statistics.selection import select_statistics
from dlrm_pipeline.options.base import options_of
from dlrm_pipeline.options.recipe import CUSTOM, FIXED, Recipe
from dlrm_pipeline.options.training import TrainOptions
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.storage.run_records import Member, SearchSettings
from dlrm_pipeline.training.search import budget, folds
from dlrm_pipeline.training.search.proposals import TRIALS_WITHOUT_OPTUNA

# Any other option of the user's describes a network, and every trial must have it.
_KEEPING_THE_FLOOR = {"seed", "precision", "plain"}


def plan_search(options: TrainOptions, data: Data, starts: list[Member]) -> SearchSettings | None:
    """`starts` holds the first model, and with --init-from one for each further member of the earlier run."""
    recipe = starts[0].recipe
    if options.refit and not data.rows["val"]:
        raise PipelineError(f"--refit adds the validation rows, and {data.path} has none. Leave it out.")
    # An earlier run may have been trained on the rows that a fold holds out.
    uses_folds = folds.needs_folds(data) and data.has_both_classes("train") and not options.init_from
    may_search = recipe.preset == "auto" and not (recipe.max_steps or options.init_from or options.trials)
    describes_network = options.choices.keys() - _KEEPING_THE_FLOOR or recipe.interaction.startswith(CUSTOM)
    can_judge = data.has_both_classes("val") or (uses_folds and data.rows["val"] > 0)
    is_free = may_search and not (describes_network or options.members)
    tries_regression = is_free and can_judge and budget.is_affordable(data)
    searches = tries_regression or (may_search and data.has_both_classes("val") and budget.is_worth_searching(data))
    trials = options.trials or (None if searches else 1)
    if trials == 1:
        queued = tuple(_replica(starts, number) for number in range(1, options.members or len(starts)))
        settings = SearchSettings(1, len(queued) + 1, tuple(options.choices), queued=queued, refit=options.refit)
        return settings if queued or options.refit else None
    if len(starts) > 1:
        warn(f"{options.init_from} is an ensemble. With --trials, every trial starts from its best member alone.")
    if not data.has_both_classes("val") and not uses_folds:
        raise PipelineError(
            f"--trials needs validation rows of both classes, which {data.path} lacks. Preprocess with another --split."
        )
    if (trials or 0) > TRIALS_WITHOUT_OPTUNA:
        import_extra("optuna", "tune")
    fixed = [*options.choices, *(options_of(Recipe, FIXED) if options.init_from else ())]
    if data.encoder.hash_size or data.encoder.min_count or not data.schema.features:
        fixed.append("min_count")
    statistics = recipe.click_statistics or select_statistics(data).useful
    return SearchSettings(
        trials,
        options.members,
        tuple(dict.fromkeys(fixed)),
        statistics,
        uses_folds,
        tries_regression=tries_regression,
        refit=options.refit,
    )


def _replica(starts: list[Member], number: int) -> Member:
    start = starts[number % len(starts)]
    return dataclasses.replace(
        start, recipe=dataclasses.replace(start.recipe, replica=starts[0].recipe.replica + number)
    )
