"""--counter-dropout: some training rows lose their counters, as every row does once `refresh` has stopped."""

import torch

from dlrm_pipeline.base.arrays import hashed
from dlrm_pipeline.features.counters.state import CounterLayout
from dlrm_pipeline.loading.collate import Tensors
from dlrm_pipeline.model.devices import using_threads
from dlrm_pipeline.model.network import Network
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.training.feature import BatchChange, Plan, TrainingFeature

_DRAWS = 1 << 16


class CounterDropout(TrainingFeature):
    def batch_change(self, plan: Plan, model: Network, data: Data) -> BatchChange | None:
        recipe = model.architecture.recipe
        is_counter = torch.zeros(len(data.schema.dense), dtype=torch.bool, device=model.device)
        is_counter[CounterLayout(data.schema).numbers] = True

        def drop(batch: Tensors) -> None:
            # A row draws by a hash of its values, so a run that resumes, or has several ranks, drops the same rows.
            with using_threads(1):  # Torch's other threads would fight those of the step for the cores.
                values = batch["dense"].view(torch.int32).sum(1) + batch["sparse"].sum(1)
                draws = (hashed(values, f"counters {recipe.stream_seed}") >> 32) % _DRAWS
                is_dropped = (draws < recipe.counter_dropout * _DRAWS).unsqueeze(1)
                batch["dense"] = batch["dense"].masked_fill(is_dropped & is_counter, torch.nan)

        return drop if recipe.counter_dropout else None
