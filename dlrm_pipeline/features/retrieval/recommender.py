"""A model and a catalogue, ready to recommend. Validation and `recommend` both go through this."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dlrm_pipeline.base.arrays import take_rows
from dlrm_pipeline.features.retrieval.catalogue import Catalogue, Pasts
from dlrm_pipeline.features.retrieval.search import best_items
from dlrm_pipeline.features.retrieval.towers import popularity
from dlrm_pipeline.loading.collate import to_device, to_tensors
from dlrm_pipeline.model import inference
from dlrm_pipeline.model.devices import tensor_float
from dlrm_pipeline.model.network import ClickModel
from dlrm_pipeline.training.backend import choose_backend
from dlrm_pipeline.training.world import World

_ITEMS_AT_ONCE = 2048


class Recommender:
    def __init__(self, model: ClickModel, catalogue: Catalogue) -> None:
        self.model, self.catalogue, self.device = model, catalogue, model.device
        self._towers: Any = model.networks[0].body
        self.items = torch.empty(
            len(catalogue), model.networks[0].architecture.recipe.embedding_dim, device=self.device
        )
        """A vector for each number of the catalogue. One that belongs to no item scores minus infinity."""
        lookups = choose_backend(World(self.device)).scoring_lookups(model)
        with self._scoring():
            for start in range(0, len(catalogue), _ITEMS_AT_ONCE):
                rows = slice(start, start + _ITEMS_AT_ONCE)
                inputs = to_device(to_tensors(take_rows(catalogue.arrays, rows)), self.device)
                self.items[rows, :-1] = model.logits_with(inputs, lookups)
        counts, is_item = self._tensor(catalogue.counts).float(), self._tensor(catalogue.is_item)
        self.items[:, -1] = popularity(counts).masked_fill(~is_item, -torch.inf)

    def user_vectors(self, histories: np.ndarray) -> Tensor:
        items, places = np.unique(np.append(histories, [0, 1]), return_inverse=True)  # Padding keeps its number.
        with self._scoring():
            directions = self.items[self._tensor(items), :-1]
            vectors: Tensor = self._towers.user_vectors(directions, self._tensor(places[:-2].reshape(histories.shape)))
        return vectors

    def best(self, pasts: Pasts, k: int, includes_seen: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Scores and numbers [users, up to k]. Where a user has fewer items left, the last score minus infinity."""
        excluded = [self._tensor(part[:0] if includes_seen else part) for part in (pasts.users, pasts.items)]
        with self._scoring():
            scores, items = best_items(self.user_vectors(pasts.histories), self.items, k, (excluded[0], excluded[1]))
        return scores.cpu().numpy(), items.cpu().numpy()

    @contextmanager
    def _scoring(self) -> Iterator[None]:
        in_float32 = tensor_float(False) if self.device.type == "cuda" else nullcontext()
        with torch.no_grad(), inference.evaluating(self.model), in_float32:
            yield

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)
