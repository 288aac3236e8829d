"""--freeze: tables that training leaves as they are."""

from collections.abc import Collection
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dlrm_pipeline.columns.schema import Schema
from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.errors import PipelineError, warn
from dlrm_pipeline.features.pretrained.starting import split_entry
from dlrm_pipeline.model.architecture import Architecture, vocabulary_of
from dlrm_pipeline.model.tables import TableGroup
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.training.feature import TrainingFeature
from dlrm_pipeline.training.row_optimizers import DenseAdam, RowOptimizer
from dlrm_pipeline.training.step import Step


class Freezing(TrainingFeature):
    def complete_choices(self, choices: dict[str, Any], schema: Schema, data: Data | None) -> dict[str, Any]:
        names = (vocabulary_of(schema, column, "--freeze") for column in choices["freeze"])
        return choices | {"freeze": tuple(dict.fromkeys(names))}

    def check(self, architecture: Architecture, earlier: Encoder | None) -> None:
        pretrained = {split_entry(entry, architecture.schema)[0] for entry in architecture.recipe.pretrained}
        for name in (name for name in architecture.recipe.freeze if name not in pretrained):
            if not earlier or name not in earlier.vocabularies:
                raise PipelineError(
                    f"--freeze would keep the table of {name} at its random start. Give it vectors with --pretrained "
                    "or --init-from."
                )
            if count := _count_new_values(architecture.encoder, earlier, name):
                warn(
                    f"The table of {name} is frozen, so its {count:,} new values keep the vector of rare ones. Pass "
                    f"--pretrained {name}=FILE again, or --freeze ''."
                )

    def prepare(self, step: Step) -> None:
        step.wrap_row_optimizer = partial(_with_frozen_tables, step.recipe.freeze)
        step.tables = {group: step.wrap_row_optimizer(optimizer, group) for group, optimizer in step.tables.items()}


def _with_frozen_tables(names: Collection[str], optimizer: RowOptimizer, group: TableGroup) -> RowOptimizer:
    spans = [span for table, span in group.spans.items() if table.feature in names]
    return PartlyFrozen(optimizer, spans) if spans else optimizer


def _count_new_values(encoder: Encoder, earlier: Encoder, name: str) -> int:
    if encoder.hash_size:
        return 0
    new = encoder.keys(name)
    old = earlier.keys(name)[: len(new)]
    return int(np.count_nonzero((new != 0) & (new != np.pad(old, (0, len(new) - len(old))))))


class PartlyFrozen(RowOptimizer):
    """Gives the frozen rows a gradient of zero, which SGD and Adagrad take to mean that they were not used."""

    def __init__(self, inner: RowOptimizer, spans: list[slice]) -> None:
        self.inner, self.spans = inner, spans
        self.weight, self.state, self.rate, self.steps = inner.weight, inner.state, inner.rate, inner.steps

    def update_batch(self, rows: Tensor, gradient: Tensor) -> None:
        is_frozen = torch.stack([(rows >= span.start) & (rows < span.stop) for span in self.spans]).any(0)
        # Adam's penalty and momentum move every row, whatever its gradient.
        kept = [(span, self.weight[span].clone()) for span in self.spans if isinstance(self.inner, DenseAdam)]
        self.inner.update_batch(rows, gradient.masked_fill(is_frozen.unsqueeze(-1), 0))
        for span, values in kept:
            self.weight[span] = values

    def update(self, rows: Tensor, gradient: Tensor) -> None:
        self.update_batch(rows.unsqueeze(1), gradient.unsqueeze(1))
