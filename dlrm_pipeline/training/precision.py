"""Which number format a run's matrix products use."""

import torch

from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.model import devices
from dlrm_pipeline.options.recipe import Recipe

# On a CPU, bf16 runs in torch and not in the fused step. It pays only where matrix products are nearly all the work.
_MIN_BF16_WEIGHTS, _MIN_BF16_BATCH = 400_000, 1024


def uses_bf16(recipe: Recipe, device: torch.device, dense_weights: int = 0) -> bool:
    """The choice rests on the hardware and not on a timing, so that a resumed run makes the same one."""
    if recipe.precision == "bf16" and not devices.supports_bf16(device):
        hardware = "processor" if device.type == "cpu" else "GPU"
        raise PipelineError(f"This {hardware} has no bf16 arithmetic. Leave out --precision.")
    if recipe.precision or recipe.plain:
        return recipe.precision == "bf16"
    pays = device.type != "cpu" or (dense_weights >= _MIN_BF16_WEIGHTS and recipe.batch_size >= _MIN_BF16_BATCH)
    return pays and devices.supports_bf16(device)


def uses_tf32(recipe: Recipe, device: torch.device) -> bool:
    """--precision float32 and --plain both give an exact float32 run to compare with."""
    return device.type == "cuda" and recipe.precision != "float32" and not recipe.plain
