"""The embedding of an unseen id, in a column whose every training value has its own.

Such an id reads the rare id's row, which no training row reads. Left at its random start, that row would shift the
score of every new item, or of every row on the day after a log of less than a week. It gets the mean of the others.
"""

import numpy as np
import torch

from dlrm_pipeline.columns.schema import FIRST_ID, RARE_ID
from dlrm_pipeline.model.network import Network
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.training.world import World

_SAMPLE_ROWS = 20_000


class UnseenIds:
    def __init__(self, model: Network, data: Data, world: World) -> None:
        architecture, self.world = model.architecture, world
        encoder, recipe = architecture.encoder, architecture.recipe
        names = {name for column in encoder.schema.having("time") for name in column.feature_names}
        names = set(encoder.vocabularies) if recipe.unseen_ids == "mean" else names
        # The counts are those of the vocabulary's rows, and --refit trains on more.
        is_read = (data.splits["train"].sample(_SAMPLE_ROWS, in_runs=True)["sparse"] == RARE_ID).any(axis=0)
        self._tables = []
        for table, group in () if encoder.hash_size else model.embeddings.local_tables():
            if table.kind == "ids" and table.name in names - {*recipe.freeze, *recipe.new_ids}:
                counts = encoder.counts(table.name)
                has_own_rows = FIRST_ID < len(counts) == table.rows and counts[FIRST_ID:].min() >= recipe.min_count
                if has_own_rows and not counts[RARE_ID] and not is_read[table.slots[0]]:
                    shares = group.held(counts / counts.sum()).astype(np.float32)
                    self._tables.append((table, group, torch.from_numpy(shares).to(group.weight.device)))

    @torch.no_grad()
    def set_to_mean(self) -> None:
        for table, group, shares in self._tables:
            mean = shares @ group.local_part(table, group.weight)
            if group.place.is_split:
                mean = self.world.all_reduce(mean.to(self.world.device)).to(mean.device)
            for row in group.local_rows(table, np.array([RARE_ID]))[1].tolist():
                group.weight[row] = mean
