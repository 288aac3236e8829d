"""How much to search by default. Costs are estimated and never timed, so that a search repeats on any machine."""

from itertools import pairwise

import numpy as np

from dlrm_pipeline.model.architecture import Architecture
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.training.search.folds import rows_of_rarer_class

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
    """Of training and validating one model. The constants were fitted to the DLRM in torch, on one x86 core.

    The fused step takes about half as long. All back ends get the same trials, so that they give the same model.
    """
    recipe, count, width = architecture.recipe, architecture.vectors, architecture.recipe.embedding_dim
    all_slots = sum(len(table.slots) for table in architecture.tables)
    slots = _pooled_cost(architecture, data) if data.schema.histories else all_slots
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
    """In slots a row. With a history, padding is skipped and ids are pooled as they are read."""
    sparse = data.splits["train"].sample(_SAMPLE_ROWS, in_runs=True)["sparse"]
    vectors = architecture.vectors + sum(history.items.length for history in data.schema.histories)
    return _POOLED_ID_COST * int(np.count_nonzero(sparse)) / len(sparse) + _POOLED_VECTOR_COST * vectors
