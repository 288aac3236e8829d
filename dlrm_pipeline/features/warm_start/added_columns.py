"""Placing a saved model's layers in a model with more input columns, so that it scores as the saved one did.

A new column's vector starts at zero. Most layers then ignore it, so their weights for it keep their random start, and
the vector gets a gradient from the first step. Where a new input is not zero, the weights that read it are.
"""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dlrm_pipeline.columns.schema import Schema
from dlrm_pipeline.errors import warn
from dlrm_pipeline.features.histories.attention import HistoryAttention
from dlrm_pipeline.features.histories.column import histories_of
from dlrm_pipeline.features.vectors.projection import Projection
from dlrm_pipeline.model.architecture import Architecture
from dlrm_pipeline.model.bodies.autoint import AutoInt
from dlrm_pipeline.model.bodies.dcnv3 import DCNv3, MaskedCross
from dlrm_pipeline.model.bodies.dlrm import Dot
from dlrm_pipeline.model.bodies.masknet import MaskNet
from dlrm_pipeline.model.constants import CODE_BITS
from dlrm_pipeline.model.network import Network

# A ReLU at exactly zero has no gradient, so a new bottom MLP starts small instead.
_NEW_BOTTOM_SCALE = 0.01
# With this, a new history's attention leaves all but about 2% of its weight to no item.
_NEW_HISTORY_NO_ITEM = 1.2


class Axis(NamedTuple):
    """How one axis of a tensor grew."""

    positions: Tensor
    """Where each saved entry goes, or -1 if it has no place."""
    starts_at_zero: bool = False
    """Whether the values that the new entries stand for are zero at first."""


class AddedColumns:
    """`model` must be initialized, so that whatever is new has its usual start."""

    def __init__(self, earlier: Architecture, model: Network) -> None:
        self.earlier, self.model, self.architecture = earlier, model, model.architecture
        self.vectors = _positions(earlier.vector_names, self.architecture.vector_names)
        self.scalars = _positions(earlier.schema.scalars, self.architecture.schema.scalars)
        self.numbers = _positions(earlier.schema.bottom_numbers, self.architecture.schema.bottom_numbers)
        self._body_axes = self._find_body_axes()

    @torch.no_grad()
    def load_dense(self, saved: Mapping[str, Tensor]) -> None:
        self._silence_new_inputs()
        self.place(saved, self.model.dense_state())
        self._renumber_frequent_values(saved)
        self._offset_normalization()

    def place(self, saved: Mapping[str, Tensor], targets: Mapping[str, Tensor]) -> None:
        """Copy the dense layers, or their optimizer's state, into the tensors of the larger model."""
        for saved_name, value in saved.items():
            if (target := targets.get(name := self._renamed(saved_name))) is None:
                continue
            if target.shape == value.shape:
                target.copy_(value)
                continue
            axes = [self._axis(name, old, new) for old, new in zip(value.shape, target.shape, strict=True)]
            if len(axes) == 2 and name.startswith(("bottom.", "body.")) and not axes[1].starts_at_zero:
                target[axes[0].positions] = 0
            kept = torch.meshgrid([torch.where(axis.positions >= 0)[0] for axis in axes], indexing="ij")
            places = torch.meshgrid([axis.positions[axis.positions >= 0] for axis in axes], indexing="ij")
            target[places] = value[kept].to(target.device)

    def bucket_rows(self) -> np.ndarray:
        """Where each row of the saved table of numeric buckets goes. Those of frequent values come last."""
        recipe, size = self.architecture.recipe, self.architecture.recipe.numeric_buckets + 1
        of_values = self.architecture.bucketed * size + np.arange(recipe.numeric_values)
        return np.concatenate([_blocks(self.scalars, size).numpy(), of_values])

    def _renamed(self, name: str) -> str:
        before, after = _numbered_modules(self.earlier.schema), _numbered_modules(self.architecture.schema)
        for prefix, columns in before.items():
            if found := re.fullmatch(rf"{prefix}\.(\d+)(\..*)", name):
                return f"{prefix}.{after[prefix].index(columns[int(found[1])])}{found[2]}"
        return name

    def _axis(self, name: str, old: int, new: int) -> Axis:
        if old == new:
            return Axis(torch.arange(old), True)
        if name == "numeric.edges":
            return Axis(self.scalars)
        if not name.startswith("body."):  # The numeric columns, and then any click statistics.
            return Axis(torch.cat([self.numbers, torch.arange(len(self.numbers), old) + new - old]))
        if (old, new) in self._body_axes:
            return self._body_axes[old, new]
        size = old // len(self.vectors)
        is_by_vector = (old, new) == (size * len(self.vectors), size * self.architecture.vectors)
        return Axis(_blocks(self.vectors, size) if is_by_vector else torch.arange(old))

    def _find_body_axes(self) -> dict[tuple[int, int], Axis]:
        """By their old and new sizes. Any other axis has an equal share for each vector, or holds hidden units."""
        width, count, body = self.architecture.recipe.embedding_dim, self.architecture.vectors, self.model.body
        flat = _blocks(self.vectors, width)
        layouts = {count * width: flat}
        for dot in (module for module in body.modules() if isinstance(module, Dot)):
            if dot.passed < count and self.vectors[0]:
                _warn_of_other_scores("--interaction dot passes on its first vector, which is now another")
                flat = torch.full_like(flat, -1)
            first, second = self.vectors[torch.tril_indices(len(self.vectors), len(self.vectors), -1)]
            pairs = dot.passed * width + first * (first - 1) // 2 + second
            layouts[dot.passed * width + len(dot.pairs)] = torch.cat([flat[: dot.passed * width], pairs])
        if isinstance(body, DCNv3):  # It puts the first halves of all vectors first.
            if width % 2:
                _warn_of_other_scores("DCNv3 pairs other numbers when --embedding-dim is odd")
            halves = _blocks(self.vectors, width - width // 2), _blocks(self.vectors, width // 2)
            flat = torch.cat([halves[0], halves[1] + count * (width - width // 2)])
            layouts = {count * width: flat, 2 * count * width: torch.cat([flat, flat + count * width])}
        return {(len(positions), size): Axis(positions, True) for size, positions in layouts.items()}

    def _silence_new_inputs(self) -> None:
        """This changes the start of every such module. `place` then overwrites what was saved."""
        if self.model.bottom and not self.earlier.bottom_inputs:
            for parameter in self.model.bottom.layers[-1].parameters():
                parameter.mul_(_NEW_BOTTOM_SCALE)
        for module in self.model.modules():
            if isinstance(module, Projection):
                module.linear.weight.zero_()
                module.linear.bias.zero_()
            elif isinstance(module, HistoryAttention):
                module.no_item.fill_(_NEW_HISTORY_NO_ITEM)
            elif isinstance(module, MaskNet):  # Its norm would blow a vector's first small change up to unit size.
                module.vector_norm.weight.zero_()

    def _renumber_frequent_values(self, saved: Mapping[str, Tensor]) -> None:
        """Give the frequent numbers' keys their columns' new positions, with which each key begins."""
        if self.model.numeric.frequent_values and (keys := saved.get("numeric.frequent_values.keys")) is not None:
            columns, codes = np.divmod(keys[keys >= 0].numpy(), 1 << CODE_BITS)
            self.model.numeric.frequent_values.fill((self.scalars.numpy()[columns] << CODE_BITS) + codes)

    def _offset_normalization(self) -> None:
        """A softmax or a layer norm over more entries gives the earlier ones other values, even if the new are 0."""
        growth = self.architecture.vectors / len(self.vectors)
        if isinstance(body := self.model.body, AutoInt):
            body.get_parameter("layers.0.value.weight").mul_(growth)
        for layer in (module for module in body.modules() if isinstance(module, MaskedCross) and growth > 1):
            units = layer.linear.out_features
            old = self._axis("body.", -(-len(self.vectors) * self.architecture.recipe.embedding_dim // 2), units)
            is_new = torch.ones(units, dtype=torch.bool).index_fill_(0, old.positions, False)
            # New units that equal the mean of the others leave that mean as it is, and only shrink the variance.
            for values in (layer.linear.weight, layer.linear.bias):
                values[is_new] = values[~is_new].mean(0)
            if isinstance(layer.batch_norm, nn.BatchNorm1d):
                layer.batch_norm.weight[is_new] = 0
                layer.batch_norm.bias[is_new] = layer.batch_norm.bias[~is_new].mean()
            layer.mask_norm.weight.div_(growth**0.5)


def _numbered_modules(schema: Schema) -> dict[str, list[str]]:
    """Each list of modules that has one for each of some columns, and those columns."""
    return {
        "projections": [one.name for one in schema.having("vector")],
        "histories.attentions": [one.items.name for one in histories_of(schema)],
    }


def _positions(old: Sequence[object], new: Sequence[object]) -> Tensor:
    return torch.tensor([new.index(name) for name in old], dtype=torch.int64)


def _blocks(positions: Tensor, size: int) -> Tensor:
    """The positions of the entries, where each of these positions stands for `size` entries."""
    return (positions.unsqueeze(1) * size + torch.arange(size)).flatten()


def _warn_of_other_scores(reason: str) -> None:
    warn(f"With the added columns, the model does not start from the earlier run's scores: {reason}.")
