"""Each slot adds a number of its own to the heads, and no other layer reads the position.

The rest of the model then has nothing to gain from which slots an item happened to get. This is the shallow tower of
Zhao et al., "Recommending What Video to Watch Next" (RecSys 2019).
"""

import numpy as np
import torch
from torch import Tensor, nn

from dlrm_pipeline.loading.collate import Tensors
from dlrm_pipeline.model.architecture import Architecture
from dlrm_pipeline.model.constants import GAIN
from dlrm_pipeline.model.part import NetworkPart
from dlrm_pipeline.storage.split import Split

_MAX_SLOTS, _MIN_ROWS_PER_SLOT, _SAMPLE_ROWS = 64, 30, 200_000


class SlotEffects(NetworkPart):
    """A row with no position is scored at the top slot. In training its slot is unknown, and has an effect too."""

    edges: Tensor
    """The position at which each slot but the top one begins. Those that are not needed are infinite."""
    fitted: Tensor
    """[slots + 1, K]: the effects that are estimated before training. The last is that of an unknown slot."""
    is_learned: Tensor
    """[K]: whether training finds an outcome's effects instead. A linear model's would not fit a target's log link."""

    name = "position"

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        schema = architecture.schema
        (column,) = schema.having("position")
        self.place, self.is_ignored = schema.array_slices[column.name][1], column.name in architecture.hidden
        self.register_buffer("edges", torch.full((_MAX_SLOTS - 1,), torch.inf))
        self.register_buffer("fitted", torch.zeros(_MAX_SLOTS + 1, len(schema.outcomes)))
        is_learned = [self.is_ignored or outcome.is_regression for outcome in schema.outcomes]
        self.register_buffer("is_learned", torch.tensor(is_learned), persistent=False)
        self.learned = nn.Parameter(torch.zeros_like(self.fitted))

    def fit(self, training_rows: Split) -> None:
        edges = _slot_edges(training_rows.sample(_SAMPLE_ROWS, in_runs=True)["dense"][:, self.place])
        self.edges[: len(edges)] = torch.tensor(edges)

    def slots(self, dense: Tensor, is_training: bool) -> Tensor:
        """Each row's place among the effects, [B]."""
        positions = dense[:, self.place]
        slots = (positions >= self.edges).sum(1)
        return slots.masked_fill(positions[:, 0].isnan(), _MAX_SLOTS) if is_training and not self.is_ignored else slots

    def before_body(self, vectors: Tensor, inputs: Tensors) -> tuple[Tensor, Tensor]:
        effects = self.fitted + GAIN * self.learned * self.is_learned
        return vectors, effects.index_select(0, self.slots(inputs["dense"], self.training)).squeeze(1)


def _slot_edges(positions: np.ndarray) -> list[float]:
    """A position with few rows shares a slot with those after it, so a stray 0 or -1 does not become the top slot.

    Each slot needs more rows than the one before, since the effects differ most near the top.
    """
    values, counts = np.unique(positions[~np.isnan(positions)], return_counts=True)
    unit, edges, rows = counts.sum() / sum(range(_MAX_SLOTS)), list[float](), 0
    for value, count, left in zip(values.tolist(), counts, np.cumsum(counts[::-1])[::-1], strict=True):
        if rows >= max(_MIN_ROWS_PER_SLOT, unit * (len(edges) + 1)) and left >= _MIN_ROWS_PER_SLOT:
            edges.append(value)
            rows = 0
        rows += count
    return edges
