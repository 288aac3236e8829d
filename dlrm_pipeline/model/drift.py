"""Measuring how the ids of a log turn over, and checking the options that adapt a model to a log's drift."""

import numpy as np

from dlrm_pipeline.errors import PipelineError, listing, suggestion
from dlrm_pipeline.options.automatic import two_digits
from dlrm_pipeline.options.recipe import Recipe
from dlrm_pipeline.storage.cut import HOUR, PLACES
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.storage.folds import FOLDS
from dlrm_pipeline.storage.stored_split import Split

# Of a column's values, the share that must be new: in all, or beyond what their rarity explains. Hiding new ids costs
# each id its first rows, which does not pay where few are new.
_MANY_NEW, _MIN_TURNOVER = 0.1, 0.03
_SAMPLE_ROWS = 100_000


def columns_with_turnover(data: Data) -> tuple[str, ...]:
    """The columns whose ids come and go with time or with the groups, the one with the most new ids first."""
    if PLACES not in data.record.arrays or data.encoder.hash_size:
        return ()
    shares = data.folds.new_id_shares(data.schema, data.splits["train"])
    names = [name for name, (new, by_rarity) in shares.items() if new > _MANY_NEW or new - by_rarity > _MIN_TURNOVER]
    return tuple(sorted(names, key=lambda name: -shares[name][0]))


def id_columns(data: Data) -> dict[str, int]:
    """The columns of ids, lists and words, each with its count of ids."""
    sizes, indices = data.encoder.table_sizes, data.encoder.vocabularies
    return {one.name: sizes[indices[one.name]] for one in data.schema.having("categorical", "list", "text")}


def training_hours(data: Data) -> float:
    """How long the training rows go on, by their middle folds, which a stray time cannot stretch."""
    starts = data.folds.starts or (0,)
    return (starts[-1] - starts[0]) * FOLDS / (FOLDS - 2) / HOUR


def hours_in_use(data: Data) -> float:
    """How long after its last training row a model is used: twice as long as the validation rows go on.

    Their last tenth may hold stray times. With no such rows, it is what the default split would give.
    """
    if not data.folds.is_timed:
        return 0.0
    if not data.rows["val"]:
        return two_digits(training_hours(data) / 4)
    train, val = (Split({PLACES: data.arrays[name][PLACES]}).sample(_SAMPLE_ROWS)[PLACES] for name in ("train", "val"))
    hours = float(np.quantile(val, 0.9) - np.quantile(train, 0.999)) / HOUR
    return two_digits(min(max(2 * hours, 0), training_hours(data) / 2))


def check_drift_options(recipe: Recipe, data: Data) -> None:
    schema, ids = data.schema, list(id_columns(data))
    for flag, names, known in (
        ("--new-ids", recipe.new_ids, ids),
        ("--leave-out", recipe.leave_out, [*ids, *schema.scalars]),
    ):
        if unknown := [name for name in names if name not in known]:
            raise PipelineError(f"{flag} cannot take the column {unknown[0]!r}. {suggestion(unknown[0], known)}")
    if recipe.numeric == "log" and (numbers := [name for name in recipe.leave_out if name in schema.scalars]):
        raise PipelineError(f"--leave-out takes numbers, such as {listing(numbers)}, only with --numeric standard.")
    if recipe.new_ids and (data.encoder.hash_size or PLACES not in data.record.arrays):
        raise PipelineError(
            "--new-ids needs a vocabulary, and rows that are cut by time or by groups. Preprocess with --split-by time "
            "or --group, and without --hash-size."
        )
    if not data.folds.is_timed and (recipe.half_life_hours or recipe.new_id_hours or recipe.row_order == "time"):
        raise PipelineError(
            f"--half-life-hours, --new-id-hours and --row-order time need rows that are cut by time, and those of "
            f"{data.path} are not. Preprocess with --split-by time."
        )
