"""Which implementation of the tables' optimizer to use."""

from torch import Tensor

from dlrm_pipeline.options.recipe import Recipe
from dlrm_pipeline.training.optim.rows import DenseAdam, RowOptimizer


def row_optimizer(weight: Tensor, recipe: Recipe, fast: bool) -> RowOptimizer:
    """On CUDA it is the plain one. The Triton kernel replaces that once it has been checked."""
    if recipe.table_optimizer == "adam":
        return DenseAdam(weight, recipe)
    if fast and weight.is_cpu:
        from dlrm_pipeline.training.optim.rows_numba import NumbaRowOptimizer

        return NumbaRowOptimizer(weight, recipe)
    return RowOptimizer(weight, recipe)
