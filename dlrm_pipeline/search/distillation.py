"""--distill: one model, the student, learns an ensemble's predictions in place of the labels."""

import dataclasses

import torch

from dlrm_pipeline.loading.collate import Tensors
from dlrm_pipeline.options.recipe import Recipe
from dlrm_pipeline.storage.folds import PLACES
from dlrm_pipeline.storage.run_folder import Snapshot
from dlrm_pipeline.training.feature import BatchChange
from dlrm_pipeline.training.loss import down_sampling_shift
from dlrm_pipeline.training.trainer import Trainer


def student_recipe(best: Recipe) -> Recipe:
    """Predictions hold none of the labels' noise, so the student trains twice as long, with no table penalty."""
    epochs, max_steps = (limit and 2 * limit for limit in (best.epochs, best.max_steps))
    return dataclasses.replace(best, epochs=epochs, max_steps=max_steps, table_l2=0.0)


def taught_by(members: list[Snapshot], trainer: Trainer) -> BatchChange:
    """A change that puts these models' mean prediction in place of a batch's labels."""
    data, teacher = trainer.data, trainer.load(members)
    lookups, shift = trainer.backend.scoring_lookups(teacher), down_sampling_shift(data)
    # The parts that hold counts of labels must leave out a row's own fold, as they do for the student.
    for part in (part for network in teacher.networks for part in network.parts if part.is_stored_apart):
        part.train()

    @torch.no_grad()
    def teach(batch: Tensors) -> None:
        inputs = {**batch, "folds": data.folds.numbers(batch[PLACES])} if PLACES in batch else batch
        batch["labels"] = teacher.predictions(teacher.logits_with(inputs, lookups) + shift)[:, 0]

    return teach
