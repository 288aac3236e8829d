"""One training step. Its shapes are fixed and it reads nothing back to the host, so a CUDA graph can hold it.

The one exception is the lookup of a table that is split over ranks.
"""

import dataclasses
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from dlrm_pipeline.base.arrays import Arrays
from dlrm_pipeline.loading.collate import Tensors
from dlrm_pipeline.loading.shares import LocalBatch
from dlrm_pipeline.model import inference
from dlrm_pipeline.model.network import Network
from dlrm_pipeline.model.tables import TableGroup
from dlrm_pipeline.options.recipe import CUSTOM, Recipe
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.training.distributed.lookup import ShardedLookup
from dlrm_pipeline.training.distributed.whole_batch import AcrossWholeBatch
from dlrm_pipeline.training.distributed.world import World
from dlrm_pipeline.training.lookup import SparseLookup
from dlrm_pipeline.training.loss import Loss
from dlrm_pipeline.training.optim.choice import row_optimizer
from dlrm_pipeline.training.optim.dense import DenseOptimizer, FlatParameters
from dlrm_pipeline.training.optim.frozen import with_frozen_tables
from dlrm_pipeline.training.optim.rows import RowOptimizer

StepFunction = Callable[[Tensors], Tensor]
"""Learns from a batch and returns its loss: a `Step`, or something faster that does the same."""


def make_lookup(model: Network, world: World, dtype: torch.dtype = torch.float32) -> SparseLookup:
    groups = model.embeddings.groups
    return SparseLookup(groups, world.device, dtype) if world.size == 1 else ShardedLookup(groups, world, dtype)


class Step:
    def __init__(self, model: Network, world: World, data: Data, bf16: bool = False) -> None:
        self.model, self.world, self.recipe = model, world, model.architecture.recipe
        self.dtype: torch.dtype = torch.bfloat16 if bf16 else torch.float32
        self.full_batch = min(self.recipe.batch_size, data.rows["train"])
        self.loss = Loss(model, data)
        dense = model.dense_parameters().items()
        self.flat = FlatParameters((name, value) for name, value in dense if value.requires_grad)
        self.optimizer = DenseOptimizer(self.recipe.optimizer, self.flat.values, self.recipe.weight_decay)
        self.lookup, self.scoring_lookup = make_lookup(model, world, self.dtype), make_lookup(model, world)
        self.logits: Callable[[Network, Tensors, SparseLookup], Tensor] = Network.logits
        """The forward pass of training. A GPU's kernels replace it."""
        norms = (module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm))
        self._batch_norms = nn.ModuleList(norms)
        self.tables: dict[TableGroup, RowOptimizer] = {}
        self.use_fast_paths(False)

    def use_fast_paths(self, fast: bool) -> None:
        self.fast = fast
        self.model.use_fast_paths(fast)
        for group in self.lookup.groups:
            if group.is_local and not (group in self.tables and self.recipe.table_optimizer == "adam"):
                self.set_row_optimizer(group, partial(row_optimizer, fast=fast))

    def set_row_optimizer(self, group: TableGroup, make: Callable[[Tensor, Recipe], RowOptimizer]) -> None:
        """Optimizer state and rates carry over."""
        new = make(group.weight.detach(), dataclasses.replace(self.recipe, batch_size=self.full_batch))
        if old := self.tables.get(group):
            new.state, new.rate, new.steps = old.state, old.rate, old.steps
        self.tables[group] = with_frozen_tables(new, group, self.model.architecture)

    def set_rates(self, factor: float) -> None:
        self.optimizer.rate.fill_(factor * self.recipe.learning_rate)
        for optimizer in self.tables.values():
            optimizer.rate.fill_(factor * self.recipe.table_learning_rate)

    def __call__(self, batch: Tensors) -> Tensor:
        """Learn from a batch, or with other ranks from a `LocalBatch`. Returns this rank's part of the mean loss."""
        rows = batch.share.batch_rows if isinstance(batch, LocalBatch) else len(batch["labels"])
        # One row has no variance, so batch norm uses its running statistics for it.
        norms = inference.evaluating(self._batch_norms) if rows == 1 else nullcontext()
        with self._autocast(), norms, self._across_ranks(batch):
            logits = self.logits(self.model, batch, self.lookup).float()
        loss, embeddings = self.loss(logits, batch, self._weight_shares(batch)), self.lookup.embeddings
        gradients = torch.autograd.grad(loss, [*embeddings, *self.flat.parameters.values()], materialize_grads=True)
        self.optimizer.update(self.world.all_reduce(self.flat.gather(gradients[len(embeddings) :])))
        for group, (used, gradient) in self.lookup.route_gradients(gradients[: len(embeddings)]).items():
            # Adagrad multiplies by the full batch size to get the gradient of the summed loss.
            is_short = rows < self.full_batch and self.recipe.table_optimizer == "adagrad"
            self.tables[group].update_batch(used, gradient * (rows / self.full_batch) if is_short else gradient)
        return loss.detach()

    def _weight_shares(self, batch: Tensors) -> Tensor | None:
        """Each row's share of the whole batch's weight, or None if all have the same. Padding has none."""
        if isinstance(batch, LocalBatch):
            weights = batch["weights"] if "weights" in batch else torch.ones_like(batch["labels"])
            own = weights[: len(batch.share.positions)].double()  # So that the sum cannot overflow.
            total = self.world.all_reduce(own.sum()).clamp(min=1e-300) if "weights" in batch else batch.share.batch_rows
            return nn.functional.pad((own / total).float(), (0, len(weights) - len(own)))
        if "weights" not in batch:
            return None
        weights = batch["weights"] / batch["weights"].max().clamp(min=1e-37)  # Likewise. MPS has no float64.
        return weights / weights.sum().clamp(min=1e-30)

    def _across_ranks(self, batch: Tensors) -> AbstractContextManager[object]:
        """It adds some Python to every operation, so a model without batch norm and dropout goes without."""
        if not isinstance(batch, LocalBatch):
            return nullcontext()
        is_needed = self._batch_norms or self.recipe.dropout or self.recipe.interaction.startswith(CUSTOM)
        return AcrossWholeBatch(self.world, batch.share) if is_needed else nullcontext()

    def _autocast(self) -> AbstractContextManager[object]:
        if self.dtype == torch.float32:
            return nullcontext()
        # A cache of cast weights would outlive the capture of a graph.
        return torch.autocast(self.world.device.type, self.dtype, cache_enabled=False)

    def score_arrays(self, arrays: Arrays) -> np.ndarray:
        """The predictions [rows, K] of all these rows, in float32, on every rank."""
        with inference.evaluating(self.model):
            return inference.predictions(self.model, arrays, [self.scoring_lookup])

    def score_tensors(self, batch: Tensors) -> Tensor:
        """As `score_arrays`, for rows on the device."""
        with inference.evaluating(self.model):
            return inference.predictions_on_device(self.model, batch, [self.scoring_lookup])

    def dense_optimizer_state(self) -> dict[str, Tensor]:
        state = {
            f"{parameter}/{name}": view
            for name, flat in self.optimizer.state.items()
            for parameter, view in self.flat.views(flat).items()
        }
        return state | ({"steps": self.optimizer.steps} if self.optimizer.kind == "adamw" else {})
