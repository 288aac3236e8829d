"""One training step. Its shapes are fixed and it reads nothing back to the host, so a CUDA graph can hold it."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

from dlrm_pipeline.loading.collate import Batch
from dlrm_pipeline.model.embeddings import TableGroup
from dlrm_pipeline.model.network import Network
from dlrm_pipeline.training.distributed.lookup import Lookup
from dlrm_pipeline.training.distributed.world import World
from dlrm_pipeline.training.optim.dense import Elementwise, FlatParameters
from dlrm_pipeline.training.optim.rows import RowOptimizer, row_optimizer


class Step:
    def __init__(self, model: Network, world: World, keep_negatives: float = 1.0, bf16: bool = False) -> None:
        self.model, self.world, self.recipe = model, world, model.architecture.recipe
        self.dtype: torch.dtype = torch.bfloat16 if bf16 else torch.float32
        # Thinning multiplies the odds of a click. The loss allows for that, so the model's own logits are true.
        self.thinning_shift = -math.log(keep_negatives)
        dense = ((name, value) for name, value in model.named_parameters() if not name.startswith("embeddings."))
        self.flat = FlatParameters((name, value) for name, value in dense if value.requires_grad)
        self.optimizer = Elementwise(self.recipe.optimizer, self.flat.values, self.recipe.weight_decay)
        self.lookup = Lookup(list(model.embeddings.groups), world)
        self.tables: dict[TableGroup, RowOptimizer] = {}
        self.use_fast_paths(False)

    def use_fast_paths(self, fast: bool) -> None:
        """Optimizer state and rates carry over."""
        self.model.use_fast_paths(fast)
        for group in self.lookup.groups:
            old = self.tables.get(group)
            if group.is_here and not (old and self.recipe.table_optimizer == "adam"):
                self.tables[group] = new = row_optimizer(group.weight.detach(), self.recipe, fast)
                if old:
                    new.state, new.rate, new.steps = old.state, old.rate, old.steps

    def set_rates(self, factor: float) -> None:
        self.optimizer.rate.fill_(factor * self.recipe.learning_rate)
        for optimizer in self.tables.values():
            optimizer.rate.fill_(factor * self.recipe.table_learning_rate)

    def __call__(self, batch: Batch) -> Tensor:
        """Learn from a whole batch. Returns this rank's part of its mean loss."""
        found, rows = self.lookup.fetch(self.model.row_numbers(batch.dense, batch.sparse), self.dtype)
        loss = self._loss(batch, [vectors.requires_grad_() for vectors in found])
        gradients = torch.autograd.grad(loss, [*found, *self.flat.parameters.values()], materialize_grads=True)
        self.optimizer.update(self.world.add_up(self.flat.gather(gradients[len(found) :])))
        for group, (used, gradient) in self.lookup.deliver(list(gradients[: len(found)]), rows).items():
            self.tables[group].update(used, gradient)
        return loss.detach()

    def _loss(self, batch: Batch, found: list[Tensor]) -> Tensor:
        share = self.world.share
        with self._autocast():
            logits = self.model.head(share(batch.dense), share(batch.sparse), found).float()
        logits = logits + self.thinning_shift if self.thinning_shift else logits
        if batch.weight is None and self.world.size == 1:
            return torch.nn.functional.binary_cross_entropy_with_logits(logits, batch.label)
        weight = torch.ones_like(batch.label) if batch.weight is None else batch.weight
        weight = share(weight / weight.sum().clamp(min=1e-30))  # Rows added to fill a share get the weight 0.
        return torch.nn.functional.binary_cross_entropy_with_logits(logits, share(batch.label), weight, reduction="sum")

    def _autocast(self) -> AbstractContextManager[object]:
        if self.dtype == torch.float32:
            return nullcontext()
        # A cache of cast weights would outlive the capture of a graph.
        return torch.autocast(self.world.device.type, self.dtype, cache_enabled=False)

    def logits(self, dense: Tensor, sparse: Tensor) -> Tensor:
        """The float32 logits of all these rows, on every rank."""
        found, _ = self.lookup.fetch(self.model.row_numbers(dense, sparse), torch.float32)
        own = self.model.head(self.world.share(dense), self.world.share(sparse), found)
        return self.world.join_shares(own, len(dense))

    def dense_optimizer_state(self) -> dict[str, Tensor]:
        state = {
            f"{parameter}/{name}": view
            for name, flat in self.optimizer.state.items()
            for parameter, view in self.flat.views(flat).items()
        }
        return state | ({"steps": self.optimizer.steps} if self.optimizer.kind == "adamw" else {})

    @contextmanager
    def trial(self, batch: Batch) -> Iterator[list[tuple[Tensor, Tensor | None]]]:
        """Steps on `batch` within this block are undone. Yields what they change: tensors, with the rows if not all."""
        numbers = self.world.padded(self.model.row_numbers(batch.dense, batch.sparse))
        changed: list[tuple[Tensor, Tensor | None]] = [(self.flat.values, None)]
        whole = [self.flat.values, *self.optimizer.state.values(), self.optimizer.steps, *self.model.buffers()]
        for group, optimizer in self.tables.items():
            tensors, rows = (optimizer.weight, *optimizer.state.values()), group.rows(numbers).unique()
            changed += [(tensor, rows) for tensor in tensors]
            whole += [optimizer.steps, *(tensors if self.recipe.table_optimizer == "adam" else ())]
        watched = changed + [(tensor, None) for tensor in whole]
        before = read(watched)
        try:
            with torch.random.fork_rng([self.world.device] if self.world.device.type == "cuda" else []):
                yield changed
        finally:
            for (tensor, rows), values in zip(watched, before, strict=True):
                tensor.copy_(values) if rows is None else tensor.index_copy_(0, rows, values)


def read(tensors: list[tuple[Tensor, Tensor | None]]) -> list[Tensor]:
    return [tensor.clone() if rows is None else tensor[rows] for tensor, rows in tensors]
