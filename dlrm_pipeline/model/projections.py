"""Vector columns, each projected to one embedding."""

import numpy as np
import torch
from torch import Tensor, nn

from dlrm_pipeline.model.architecture import Architecture
from dlrm_pipeline.model.numeric import CLIP_DEVIATIONS
from dlrm_pipeline.schema import Feature
from dlrm_pipeline.storage.stored_split import Split

_SAMPLE_ROWS = 10_000


class Projection(nn.Module):
    """Standardises each number of one vector, and applies a linear layer. A missing number counts as its mean."""

    mean: Tensor
    scale: Tensor

    def __init__(self, vector: Feature, embedding_dim: int) -> None:
        super().__init__()
        self.slots = vector.slots
        self.linear = nn.Linear(vector.length, embedding_dim)
        self.register_buffer("mean", torch.zeros(vector.length))
        self.register_buffer("scale", torch.ones(vector.length))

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


class Projections(nn.ModuleList):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__(Projection(one, architecture.recipe.embedding_dim) for one in architecture.schema.vectors)

    def fit(self, training_rows: Split) -> None:
        sample = training_rows.sample(_SAMPLE_ROWS, in_runs=True)["dense"]
        for projection in self:
            assert isinstance(projection, Projection)
            projection.fit(sample)

    def forward(self, dense: Tensor) -> Tensor:
        """`dense` as it is stored, to [B, vector columns, D]."""
        return torch.stack([projection(dense) for projection in self], 1)
