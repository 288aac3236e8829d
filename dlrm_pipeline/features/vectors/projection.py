"""Vector columns, each projected to one embedding."""

import numpy as np
import torch
from torch import Tensor, nn

from dlrm_pipeline.loading.collate import Tensors
from dlrm_pipeline.model.architecture import Architecture
from dlrm_pipeline.model.constants import CLIP_DEVIATIONS
from dlrm_pipeline.model.part import NetworkPart
from dlrm_pipeline.storage.split import Split

_SAMPLE_ROWS = 10_000


class Projection(nn.Module):
    """Standardises each number of one vector, and applies a linear layer. A missing number counts as its mean."""

    mean: Tensor
    scale: Tensor

    def __init__(self, slots: slice, embedding_dim: int) -> None:
        super().__init__()
        self.slots, width = slots, slots.stop - slots.start
        self.linear = nn.Linear(width, embedding_dim)
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))

    def fit(self, dense: np.ndarray) -> None:
        values = np.ma.masked_invalid(dense[:, self.slots].astype(np.float64))
        deviation = values.std(axis=0).filled(0)
        self.mean.copy_(torch.from_numpy(values.mean(axis=0).filled(0)))
        self.scale.copy_(torch.from_numpy(1 / np.where(deviation > 1e-30, deviation, 1)))

    def standardized(self, dense: Tensor) -> Tensor:
        values = dense[:, self.slots]
        standard = ((values - self.mean) * self.scale).clamp(-CLIP_DEVIATIONS, CLIP_DEVIATIONS)
        return standard.masked_fill(values.isnan(), 0)

    def forward(self, dense: Tensor) -> Tensor:
        return self.linear(self.standardized(dense))


class Projections(NetworkPart, nn.ModuleList):
    name = "projections"

    @classmethod
    def leading_vectors(cls, architecture: Architecture) -> list[str]:
        return [column.name for column in architecture.schema.having("vector")]

    def __init__(self, architecture: Architecture) -> None:
        places, width = architecture.schema.array_slices, architecture.recipe.embedding_dim
        super().__init__(Projection(places[name][1], width) for name in self.leading_vectors(architecture))

    def fit(self, training_rows: Split) -> None:
        sample = training_rows.sample(_SAMPLE_ROWS, in_runs=True)["dense"]
        for projection in self:
            assert isinstance(projection, Projection)
            projection.fit(sample)

    def computed_vectors(self, inputs: Tensors) -> list[Tensor]:
        return [torch.stack([projection(inputs["dense"]) for projection in self], 1)]
