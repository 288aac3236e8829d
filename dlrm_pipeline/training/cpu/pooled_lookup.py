"""Training through the pooled lookup: the way back from its vectors to the table's rows."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from dlrm_pipeline.base.compiled import kernel
from dlrm_pipeline.base.simd import at, copy_scaled
from dlrm_pipeline.model.network import Network
from dlrm_pipeline.model.pooling import PooledLookup
from dlrm_pipeline.training.lookup import RowGradients, SparseLookup


@kernel
def _spread_gradient(gradient: np.ndarray, vectors: np.ndarray, shares: np.ndarray, out: np.ndarray) -> None:
    width = out.shape[1]
    for term in range(len(vectors)):
        copy_scaled(at(out, term * width), at(gradient, vectors[term] * width), width, shares[term])


class PooledSparseLookup(SparseLookup):
    pools = True

    def __init__(self, model: Network) -> None:
        super().__init__(model.embeddings.groups, model.device, torch.float32)
        self._pooled = PooledLookup(model)

    def fetch(self, indices: Tensor) -> list[Tensor]:
        return self._pooled(indices)

    def route_gradients(self, gradients: Sequence[Tensor]) -> RowGradients:
        (gradient,), (rows, vectors, shares) = gradients, self._pooled.terms
        of_rows = gradient.new_empty(len(rows), gradient.shape[2])
        _spread_gradient(gradient.contiguous().numpy(), vectors, shares, of_rows.numpy())
        return {self.groups[0]: (torch.from_numpy(rows).unsqueeze(1), of_rows.unsqueeze(1))}
