"""Training batches as they would have been when their rows were scored. `storage/folds.py` has the rule."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from dlrm_pipeline.base.compiled import kernel
from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.loading.collate import Tensors
from dlrm_pipeline.model.architecture import Architecture
from dlrm_pipeline.schema import FIRST_ID, RARE_ID
from dlrm_pipeline.storage.cut import HOUR, PLACES
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.storage.folds import FOLDS, readable_folds

_ALWAYS, _NEVER = -(2**31), 2**31 - 1
_BLOCK_ROWS = 1 << 16
_DRAWS, _GOLDEN_RATIO = 1 << 16, 40_503


class PointInTime:
    """Changes a batch, on its device: it adds each row's fold, hides new ids, and gives recent rows more weight."""

    def __init__(self, architecture: Architecture, data: Data, device: torch.device, earlier: Encoder | None) -> None:
        """`earlier` counts the rows that the model has learned from before these, with --init-from."""
        self.recipe, self.folds = architecture.recipe, data.folds
        self.new_ids = NewIds(architecture, data, device, earlier) if self.recipe.new_ids else None

    def __call__(self, batch: Tensors) -> Tensors:
        if PLACES not in batch:
            return batch
        places = batch.pop(PLACES)
        if self.recipe.click_statistics:
            batch["folds"] = self.folds.numbers(places)
        if self.new_ids:
            batch["sparse"] = self.new_ids.hide(batch["sparse"], places)
        if self.recipe.half_life_hours:
            # Only the ratios within a batch count. The bounds keep them within the range of float32.
            half_lives = (places.float() - self.folds.starts[-1]) / (HOUR * self.recipe.half_life_hours)
            batch["weights"] = batch.get("weights", 1) * half_lives.clamp(-30, 30).exp2()
        return batch


class NewIds:
    """A row reads an id's own embedding only if the rows that it may read would have earned the id one.

    Any other id reads the rare id's embedding, as it would when scored. That one thus learns what new ids are like,
    and an id's own learns only from the rows in which it is no longer new.
    """

    def __init__(self, architecture: Architecture, data: Data, device: torch.device, earlier: Encoder | None) -> None:
        recipe, self.folds = architecture.recipe, data.folds
        self.greatest_age = HOUR * recipe.new_id_hours
        tables: list[np.ndarray] = []
        ranges: dict[int, tuple[int, int]] = {}  # For each slot, where its ids begin in `known`, and its last id.
        for name in recipe.new_ids:
            slots = [slot for slot, owner in enumerate(data.schema.slot_vocabularies) if owner == name]
            needed = np.full(architecture.table_ids[name], recipe.min_count)
            if earlier and name in earlier.vocabularies:
                seen = earlier.counts(name)[: len(needed)]
                needed[: len(seen)] -= seen
            needed[:FIRST_ID] = 0
            ranges |= dict.fromkeys(slots, (sum(map(len, tables)), len(needed) - 1))
            rows = _occurrences(data, slots, len(needed))
            if self.folds.is_timed:
                tables.append(_earned_at(rows, needed))
            else:
                tables.append(_known_to_folds(((ids, self.folds.numbers(places)) for ids, places in rows), needed))
        self.known = torch.from_numpy(np.concatenate(tables).astype(np.int32)).to(device)
        self.slots = torch.tensor(list(ranges), device=device)
        self.offsets, self.last_ids = torch.tensor(list(ranges.values()), dtype=torch.int32, device=device).unbind(1)

    def hide(self, sparse: Tensor, places: Tensor) -> Tensor:
        ids, places = sparse.index_select(1, self.slots), places.unsqueeze(1)
        known = self.known.index_select(0, (ids.minimum(self.last_ids) + self.offsets).flatten()).view(ids.shape)
        if self.folds.is_timed:
            # A model in use has any age up to the greatest. Each row draws one, by a hash of its place and its id.
            shares = ((places.long() + ids) * _GOLDEN_RATIO % _DRAWS).float() / _DRAWS
            is_known = (places.long() - known) > shares * self.greatest_age
            is_known |= known == _ALWAYS
        else:
            is_known = ((known >> self.folds.numbers(places)) & 1) > 0
        return sparse.index_copy(1, self.slots, torch.where(is_known & (ids <= self.last_ids), ids, RARE_ID))


Occurrences = Iterator[tuple[np.ndarray, np.ndarray]]


def _occurrences(data: Data, slots: list[int], id_count: int) -> Occurrences:
    """Blocks of the ids that have an embedding, each with the place of its training row."""
    for block in data.splits["train"].blocks(_BLOCK_ROWS):
        ids = block["sparse"][:, slots]
        rows, columns = np.nonzero((ids >= FIRST_ID) & (ids < id_count))
        yield ids[rows, columns], block[PLACES][rows]


def _earned_at(occurrences: Occurrences, needed: np.ndarray) -> np.ndarray:
    """For each id, the place of the last of the rows that it needs."""
    earliest = np.full((len(needed), max(int(needed.max()), 1)), _NEVER, np.int32)
    for ids, places in occurrences:
        _keep_earliest(earliest, ids, places)
    return np.where(needed > 0, earliest[np.arange(len(needed)), needed.clip(min=1) - 1], _ALWAYS)


@kernel
def _keep_earliest(earliest: np.ndarray, ids: np.ndarray, places: np.ndarray) -> None:
    """Each row of `earliest` holds the lowest places of its id, in rising order."""
    for index in range(len(ids)):
        own, place = earliest[ids[index]], places[index]
        for rank in range(len(own) if place < own[-1] else 0):
            own[rank], place = min(own[rank], place), max(own[rank], place)


def _known_to_folds(occurrences: Occurrences, needed: np.ndarray) -> np.ndarray:
    """For each id, a bit for each fold that can read the rows that it needs."""
    counts = np.zeros((len(needed), FOLDS), np.float32)
    for ids, folds in occurrences:
        np.add.at(counts, (ids, folds), 1)
    return (counts @ readable_folds(is_timed=False).T >= needed[:, None]) @ (1 << np.arange(FOLDS))
