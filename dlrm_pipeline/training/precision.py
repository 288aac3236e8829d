"""Which number format a run's matrix products use."""

import torch

from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.model import devices
from dlrm_pipeline.options.recipe import Recipe


def uses_bf16(recipe: Recipe, device: torch.device) -> bool:
    if recipe.precision == "bf16" and not devices.supports_bf16(device):
        hardware = "processor" if device.type == "cpu" else "GPU"
        raise PipelineError(f"This {hardware} has no bf16 arithmetic. Leave out --precision.")
    return recipe.precision == "bf16" or (uses_tf32(recipe, device) and devices.supports_bf16(device))


def uses_tf32(recipe: Recipe, device: torch.device) -> bool:
    """--precision float32 and --plain both give an exact float32 run to compare with."""
    return device.type == "cuda" and recipe.precision != "float32" and not recipe.plain
