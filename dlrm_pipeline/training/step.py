"""One training step, in plain torch. It defines the result, and a back end may put something faster in its place.

Its shapes are fixed and it reads nothing back to the host, so a CUDA graph can hold it.
"""

import dataclasses
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch
from torch import Tensor, nn

from dlrm_pipeline.loading.collate import Tensors
from dlrm_pipeline.model import inference
from dlrm_pipeline.model.network import Network
from dlrm_pipeline.model.tables import TableGroup
from dlrm_pipeline.options.recipe import Recipe
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.training.loss import Loss
from dlrm_pipeline.training.optimizers import DenseAdam, DenseOptimizer, FlatParameters, RowOptimizer
from dlrm_pipeline.training.sparse_lookup import SparseLookup
from dlrm_pipeline.training.validation import ModelScorer
from dlrm_pipeline.training.world import World

StepFunction = Callable[[Tensors], Tensor]
"""Learns from a batch and returns its loss: a `Step`, or something faster that does the same."""


class Step:
    def __init__(self, model: Network, world: World, data: Data, bf16: bool = False) -> None:
        self.model, self.world, self.recipe = model, world, model.architecture.recipe
        self.dtype: torch.dtype = torch.bfloat16 if bf16 else torch.float32
        self.full_batch = min(self.recipe.batch_size, data.rows["train"])
        self.loss = Loss(model, data)
        self.has_fixed_shapes = True
        """Whether all batches of as many rows have the same shapes."""
        dense = model.dense_parameters().items()
        self.flat = FlatParameters((name, value) for name, value in dense if value.requires_grad)
        self.optimizer = DenseOptimizer(self.recipe.optimizer, self.flat.values, self.recipe.weight_decay)
        self.lookup, self.scoring_lookup = self.make_lookup(self.dtype), self.make_lookup(torch.float32)
        self.logits: Callable[[Network, Tensors, SparseLookup], Tensor] = Network.logits
        """The forward pass of training. A GPU's kernels replace it."""
        norms = (module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm))
        self._batch_norms = nn.ModuleList(norms)
        self.tables: dict[TableGroup, RowOptimizer] = {}
        self.wrap_row_optimizer: Callable[[RowOptimizer, TableGroup], RowOptimizer] = lambda optimizer, _: optimizer
        """Lets a feature change how the tables are updated, whichever implementation is in use."""
        self.use_fast_paths(False)

    def make_lookup(self, dtype: torch.dtype) -> SparseLookup:
        return SparseLookup(self.model.embeddings.groups, self.world.device, dtype)

    def use_fast_paths(self, fast: bool, host_optimizer: type[RowOptimizer] = RowOptimizer) -> None:
        """Switch the layers' fast paths, and give the tables their plain optimizers, or on a CPU `host_optimizer`."""
        self.model.use_fast_paths(fast)
        for group in (group for group in self.lookup.groups if group.is_local):
            if self.recipe.table_optimizer != "adam":
                self.set_row_optimizer(group, host_optimizer if group.weight.is_cpu else RowOptimizer)
            elif group not in self.tables:
                self.set_row_optimizer(group, DenseAdam)

    def set_row_optimizer(self, group: TableGroup, make: Callable[[Tensor, Recipe], RowOptimizer]) -> None:
        """Optimizer state and rates carry over."""
        new = make(group.weight.detach(), dataclasses.replace(self.recipe, batch_size=self.full_batch))
        if old := self.tables.get(group):
            new.state, new.rate, new.steps = old.state, old.rate, old.steps
        self.tables[group] = self.wrap_row_optimizer(new, group)

    def set_rates(self, factor: float) -> None:
        self.optimizer.rate.fill_(factor * self.recipe.learning_rate)
        for optimizer in self.tables.values():
            optimizer.rate.fill_(factor * self.recipe.table_learning_rate)

    def __call__(self, batch: Tensors) -> Tensor:
        """Learn from a batch, and return its mean loss."""
        rows = self._rows_of(batch)
        # One row has no variance, so batch norm uses its running statistics for it.
        norms = inference.evaluating(self._batch_norms) if rows == 1 else nullcontext()
        with self._autocast(), norms, self._forward_context(batch):
            logits = self.logits(self.model, batch, self.lookup).float()
        loss, embeddings = self.loss(logits, batch, self._weight_shares(batch)), self.lookup.embeddings
        gradients = torch.autograd.grad(loss, [*embeddings, *self.flat.parameters.values()], materialize_grads=True)
        self.optimizer.update(self.world.all_reduce(self.flat.gather(gradients[len(embeddings) :])))
        for group, (used, gradient) in self.lookup.route_gradients(gradients[: len(embeddings)]).items():
            # Adagrad multiplies by the full batch size to get the gradient of the summed loss.
            is_short = rows < self.full_batch and self.recipe.table_optimizer == "adagrad"
            self.tables[group].update_batch(used, gradient * (rows / self.full_batch) if is_short else gradient)
        return loss.detach()

    def _rows_of(self, batch: Tensors) -> int:
        return len(batch["labels"])

    def _forward_context(self, batch: Tensors) -> AbstractContextManager[object]:
        return nullcontext()

    def _weight_shares(self, batch: Tensors) -> Tensor | None:
        """Each row's share of the whole batch's weight, or None if all have the same."""
        if "weights" not in batch:
            return None
        weights = batch["weights"] / batch["weights"].max().clamp(min=1e-37)  # So that the sum cannot overflow.
        return weights / weights.sum().clamp(min=1e-30)

    def save_spread_tables(self, folder: Path) -> list[str]:
        """Write any table that no process holds whole. Returns the files whose checksums this process is to take."""
        return []

    def _autocast(self) -> AbstractContextManager[object]:
        if self.dtype == torch.float32:
            return nullcontext()
        # A cache of cast weights would outlive the capture of a graph.
        return torch.autocast(self.world.device.type, self.dtype, cache_enabled=False)

    @property
    def scorer(self) -> ModelScorer:
        return ModelScorer(self.model, [self.scoring_lookup])

    def dense_optimizer_state(self) -> dict[str, Tensor]:
        state = {
            f"{parameter}/{name}": view
            for name, flat in self.optimizer.state.items()
            for parameter, view in self.flat.views(flat).items()
        }
        return state | ({"steps": self.optimizer.steps} if self.optimizer.kind == "adamw" else {})
