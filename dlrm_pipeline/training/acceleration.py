"""Turning on the fast paths of the device that a step runs on."""

from dlrm_pipeline.loading.collate import Tensors
from dlrm_pipeline.training.cpu.choice import fastest_cpu_step
from dlrm_pipeline.training.gpu.choice import Tuner
from dlrm_pipeline.training.gpu.graph import GraphedStep, can_capture
from dlrm_pipeline.training.step import Step, StepFunction


def accelerate(step: Step, batch: Tensors) -> StepFunction:
    """The fastest way to take this step that works here. `batch` has the usual size; the weights stay as they are."""
    if step.recipe.plain or step.world.device.type == "mps":
        return step
    if step.world.device.type == "cpu":
        return fastest_cpu_step(step)
    return Tuner(step, batch, GraphedStep if can_capture(step) else None).fastest()
