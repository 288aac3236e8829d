"""The sampled softmax. A row's item competes with the other items of its batch, and with some that are drawn evenly.

Popular items are in more batches, and would be pushed down for that. The log-Q correction takes the log of each item's
chance to be a candidate from its logit.
"""

from typing import Any

import torch
from torch import Tensor

from dlrm_pipeline.base.arrays import hashed
from dlrm_pipeline.columns.schema import FIRST_ID, RARE_ID
from dlrm_pipeline.features.retrieval.catalogue import Catalogue
from dlrm_pipeline.features.retrieval.towers import TEMPERATURE, popularity
from dlrm_pipeline.loading.collate import Tensors, to_device, to_tensors
from dlrm_pipeline.loading.feed import FEED_IDS
from dlrm_pipeline.model.network import Network
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.training.loss import Loss

_HIDING = 0.5
"""An item with n training rows has its id hidden with the chance of this over n plus this."""
_DRAWS, _NEVER = 1 << 24, -1e4


class Sampler:
    """Turns a batch of rows into one of items, in which each is once: first the candidates, and then the others.

    Its draws are hashes of the batch, so they are the same on every device, and in a run that resumes.
    """

    def __init__(self, catalogue: Catalogue, model: Network, data: Data) -> None:
        self.history, self.seed = catalogue.history, str(model.architecture.recipe.stream_seed)
        self.id_slot = model.architecture.schema.feature(catalogue.column).start
        self.items = to_device(to_tensors(catalogue.arrays, FEED_IDS), model.device)
        self.counts = torch.from_numpy(catalogue.counts).float().to(model.device)
        self.trained, self.shares = self.counts.nonzero()[:, 0], self.counts / self.counts.sum()

    def __call__(self, batch: Tensors) -> None:
        targets = batch["sparse"][:, self.history.candidate.start].long()
        histories, rows = batch["sparse"][:, self.history.items.slots].long(), len(targets)
        draws = hashed(targets + (torch.arange(rows, device=targets.device) << 32), self.seed)
        digest = draws.sum()
        drawn = self.trained[(hashed(draws + digest, self.seed) >> 16) % len(self.trained)]
        reserved = torch.arange(FIRST_ID, device=targets.device)  # They come first, and so keep their numbers.
        wanted = torch.cat([reserved, targets, drawn, histories.flatten()])
        items, places, candidates = _distinct(wanted, FIRST_ID + 2 * rows)

        counts, sparse = self.counts[items], self.items["sparse"][items]
        # The rare id's row thus learns what new items are like, and their other columns learn to do without an id.
        is_hidden = (hashed(items + digest, self.seed) >> 16) % _DRAWS < _DRAWS * _HIDING / (_HIDING + counts)
        sparse[:, self.id_slot] = sparse[:, self.id_slot].masked_fill(is_hidden, RARE_ID)
        batch["sparse"], batch["dense"] = sparse, self.items["dense"][items]
        batch["labels"] = places[FIRST_ID : FIRST_ID + rows]
        batch["histories"] = places[-histories.numel() :].view(rows, -1)
        batch["shifts"] = self._shifts(items[:candidates], rows)

    def _shifts(self, candidates: Tensor, rows: int) -> Tensor:
        """What each candidate adds to its logit: its popularity, less the log of its chance to be in such a batch."""
        log_missed = (-self.shares[candidates]).log1p() + self.shares.new_tensor(-1 / len(self.trained)).log1p()
        log_q = (-(rows * log_missed).expm1()).log()
        shifts = popularity(self.counts[candidates]) / TEMPERATURE - log_q
        return shifts.masked_fill(candidates < FIRST_ID, _NEVER)


def _distinct(values: Tensor, leading: int) -> tuple[Tensor, Tensor, int]:
    """The distinct values, each value's place among them, and how many are among the `leading`. Those come first."""
    distinct, places = values.unique(return_inverse=True)
    is_other = torch.ones_like(distinct).index_fill_(0, places[:leading], 0)
    order = is_other.argsort(stable=True)
    return distinct[order], order.argsort()[places], len(distinct) - int(is_other.sum())


class SampledSoftmax(Loss):
    """It gets the items' directions in place of logits. A row with no item or no history adds nothing."""

    def __init__(self, model: Network, data: Data) -> None:
        super().__init__(model, data)
        self.towers: Any = model.body

    def __call__(self, logits: Tensor, batch: Tensors, shares: Tensor | None = None) -> Tensor:
        directions, histories, shifts = logits, batch["histories"], batch["shifts"]
        users = self.towers.user_vectors(directions, histories)[:, :-1]
        logits = torch.addmm(shifts, users / TEMPERATURE, directions[: len(shifts)].T)
        losses = torch.nn.functional.cross_entropy(logits, batch["labels"], reduction="none")
        losses = losses * ((batch["labels"] >= FIRST_ID) & (histories >= FIRST_ID).any(1))
        return losses.mean() if shares is None else (losses * shares).sum()
