"""Which implementation of the tables' optimizer to use."""

from torch import Tensor

from dlrm_pipeline.options.recipe import Recipe
from dlrm_pipeline.training.optim.rows import DenseAdam, RowOptimizer


def row_optimizer(weight: Tensor, recipe: Recipe, fast: bool) -> RowOptimizer:
    if recipe.table_optimizer == "adam":
        return DenseAdam(weight, recipe)
    # Each compiler is slow to import, and Triton is absent without a GPU.
    if fast and weight.is_cpu:
        from dlrm_pipeline.training.optim.rows_numba import NumbaRowOptimizer

        return NumbaRowOptimizer(weight, recipe)
    if fast and weight.is_cuda:
        from dlrm_pipeline.training.optim.rows_triton import TritonRowOptimizer

        return TritonRowOptimizer(weight, recipe)
    return RowOptimizer(weight, recipe)
