"""Whether a run is to search or to train several members, and how much a search may cost by default.

Costs are estimated and never timed, so that a search repeats on any machine.
"""

import dataclasses
from itertools import pairwise

import numpy as np

from dlrm_pipeline.errors import PipelineError, import_extra, warn
from dlrm_pipeline.features.statistics.selection import select_statistics
from dlrm_pipeline.model.architecture import Architecture
from dlrm_pipeline.options.declaration import options_of
from dlrm_pipeline.options.presets import is_whole_recipe
from dlrm_pipeline.options.recipe import FIXED, Recipe
from dlrm_pipeline.options.training import TrainOptions
from dlrm_pipeline.search.cross_validation import needs_folds, rows_of_rarer_class
from dlrm_pipeline.search.proposals import TRIALS_WITHOUT_OPTUNA
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.storage.run_records import Member, SearchSettings

# What a default search may cost: in estimated seconds of one processor core, and in runs of the first recipe.
_MAX_SECONDS, _MAX_RUNS = 125.0, 10
MIN_TRIALS, MAX_TRIALS = 3, 10
# With fewer rows or clicks, the differences between recipes are lost in the noise. With more rows, each trial is
# expensive and the first guess is rarely far off.
_MIN_ROWS, _MIN_OF_EACH_CLASS, _MAX_ROWS = 1_000, 50, 5_000_000
_MIN_ROWS_TO_COMPARE = 30
# In a model with a history, what an id and a pooled vector cost, as shares of another model's slot.
_POOLED_ID_COST, _POOLED_VECTOR_COST = 0.25, 0.75
_SAMPLE_ROWS = 4096


def is_affordable(data: Data) -> bool:
    """Whether more than one model is trained by default."""
    return _MIN_ROWS_TO_COMPARE <= data.rows["train"] <= _MAX_ROWS


def is_worth_searching(data: Data) -> bool:
    """Whether the first guess is varied by default."""
    return _MIN_ROWS <= data.rows["train"] <= _MAX_ROWS and rows_of_rarer_class(data, "train") >= _MIN_OF_EACH_CLASS


def allowed_seconds(first_recipe_seconds: float) -> float:
    return min(_MAX_SECONDS, _MAX_RUNS * first_recipe_seconds)


def estimated_seconds(architecture: Architecture, data: Data) -> float:
    """The time to train and validate one model. The constants were fitted to torch's DLRM on one x86 core.

    The fused step takes about half as long. All back ends get the same trials, so that they give the same model.
    """
    recipe, count, width = architecture.recipe, architecture.vectors, architecture.recipe.embedding_dim
    all_slots = sum(len(table.slots) for table in architecture.tables)
    slots = _pooled_cost(architecture, data) if data.schema.having("history") else all_slots
    pairs = count * (count - 1) // 2 if "dot" in recipe.interaction else 0
    weights = sum(left * right for left, right in pairwise([count * width + pairs, *recipe.top_mlp]))
    if recipe.model != "dlrm" or recipe.interaction == "cross":
        weights += count * width * recipe.cross_layers * (2 * recipe.cross_rank if recipe.model == "dlrm" else 256)
    nanoseconds = slots * (80 + 8 * width) + 13 * pairs + 0.13 * weights + 180 * recipe.click_statistics
    steps = recipe.total_steps(data.rows["train"])
    rows = steps * min(recipe.batch_size, data.rows["train"])
    validated = rows / data.rows["train"] * recipe.validations_per_epoch * data.rows["val"]
    return 0.5 + 2.5e-3 * steps + 1e-9 * nanoseconds * (rows + validated / 3)


def _pooled_cost(architecture: Architecture, data: Data) -> float:
    """The cost of a row with a history, in slots. Its padding is skipped, and ids are pooled as they are read."""
    sparse = data.splits["train"].sample(_SAMPLE_ROWS, in_runs=True)["sparse"]
    vectors = architecture.vectors + sum(history.max_length for history in data.schema.having("history"))
    return _POOLED_ID_COST * int(np.count_nonzero(sparse)) / len(sparse) + _POOLED_VECTOR_COST * vectors


# Any other option of the user's describes a network, and every trial must have it.
_KEEPING_THE_BASELINE = {"seed", "precision", "plain", "ignore"}


def plan_search(options: TrainOptions, data: Data, starts: list[Member]) -> SearchSettings | None:
    """`starts` holds the first model, and with --init-from one for each further member of the earlier run."""
    recipe = starts[0].recipe
    if options.init_from and recipe.init == "regression" and is_worth_searching(data):
        warn(
            f"{options.init_from} is a linear model, and so will this run be. On so many rows, also try training anew."
        )
    if options.refit and not data.rows["val"]:
        raise PipelineError(f"--refit adds the validation rows, and {data.path} has none. Leave it out.")
    # An earlier run may have been trained on the rows that a fold holds out.
    uses_folds = needs_folds(data) and data.has_both_classes("train") and not options.init_from
    is_settled = recipe.max_steps or options.init_from or options.trials or is_whole_recipe(options.choices)
    may_search = recipe.preset == "auto" and not is_settled
    describes_network = options.choices.keys() - _KEEPING_THE_BASELINE or recipe.user_module
    can_judge = data.has_both_classes("val") or (uses_folds and data.rows["val"] > 0)
    is_free = may_search and not (describes_network or options.members)
    tries_regression = is_free and can_judge and is_affordable(data)
    searches = tries_regression or (may_search and data.has_both_classes("val") and is_worth_searching(data))
    trials = options.trials or (None if searches else 1)
    members = options.members or (len(starts) if trials == 1 else None)
    if options.distill:
        _check_distillation(members, data)
    settings = SearchSettings(
        trials, members, tuple(options.choices), refit=options.refit, distill=options.distill, first_recipe=recipe
    )
    if trials == 1:
        queued = tuple(_replica(starts, number) for number in range(1, members or 1))
        return dataclasses.replace(settings, queued=queued) if queued or options.refit else None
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
    if data.schema.having("counter") and recipe.click_statistics:
        # Validation rows have fresh counters, so they cannot show what the model needs once those are stale.
        fixed.append("click_statistics")
    statistics = recipe.click_statistics or select_statistics(data, recipe.hidden_columns).useful
    return dataclasses.replace(
        settings,
        fixed=tuple(dict.fromkeys(fixed)),
        statistics=statistics,
        uses_folds=uses_folds,
        tries_regression=tries_regression,
    )


def _check_distillation(members: int | None, data: Data) -> None:
    if members == 1:
        raise PipelineError("--distill needs an ensemble to learn from, and this run has one model. Pass --members 3.")
    if len(data.schema.outcomes) > 1:
        raise PipelineError(
            f"--distill takes one outcome, and {data.path} has several. For one model, pass --members 1."
        )


def _replica(starts: list[Member], number: int) -> Member:
    start = starts[number % len(starts)]
    return dataclasses.replace(
        start, recipe=dataclasses.replace(start.recipe, replica=starts[0].recipe.replica + number)
    )
