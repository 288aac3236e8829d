"""--new-ids: in training, an id is hidden for as long as it would have been new. `storage/folds.py` has the rule."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from dlrm_pipeline.base.durations import HOUR
from dlrm_pipeline.columns.schema import FIRST_ID, RARE_ID
from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.errors import PipelineError, listing
from dlrm_pipeline.jit.compiling import kernel
from dlrm_pipeline.model.architecture import Architecture
from dlrm_pipeline.model.network import Network
from dlrm_pipeline.options.recipe import Recipe
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.storage.folds import FOLDS, PLACES, readable_folds
from dlrm_pipeline.training.feature import BatchChange, Plan, TrainingFeature
from dlrm_pipeline.training.recipes import check_columns, id_columns

_ALWAYS, _NEVER = -(2**31), 2**31 - 1
_BLOCK_ROWS = 1 << 16
_DRAWS, _GOLDEN_RATIO = 1 << 16, 40_503


class NewIds(TrainingFeature):
    def complete_recipe(self, recipe: Recipe, data: Data, is_continued: bool) -> Recipe:
        check_columns("--new-ids", recipe.new_ids, list(id_columns(data)))
        if data.encoder.hash_size or PLACES not in data.record.arrays:
            raise PipelineError(
                "--new-ids needs a vocabulary, and rows that are cut by time or by groups. Preprocess with --split-by "
                "time or --group, and without --hash-size."
            )
        return recipe

    def describe(self, model: Network, data: Data) -> list[str]:
        recipe = model.architecture.recipe
        age = f"for up to {recipe.new_id_hours:g} hours" if data.folds.is_timed else "unless other groups have it"
        return [f"Ids come and go in {listing(recipe.new_ids)}. Each counts as unseen {age}."]

    def batch_change(self, plan: Plan, model: Network, data: Data) -> BatchChange:
        origin = plan.origin_with_other_rows()
        known = _KnownIds(model.architecture, data, model.device, origin.encoder if origin else None)
        return lambda batch: batch.update(sparse=known.hide(batch["sparse"], batch[PLACES]))


class _KnownIds:
    """A row reads an id's own embedding only if the rows that it may read would have earned the id one.

    Any other id reads the rare id's embedding, as it would when scored. That one thus learns what new ids are like,
    and an id's own learns only from the rows in which it is no longer new.
    """

    def __init__(self, architecture: Architecture, data: Data, device: torch.device, earlier: Encoder | None) -> None:
        """`earlier` counts the rows that the model has learned from before these, with --init-from."""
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
