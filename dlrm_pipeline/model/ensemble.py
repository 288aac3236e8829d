"""Several models that score as one: the mean of their predictions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dlrm_pipeline.loading.collate import Tensors
from dlrm_pipeline.model.network import ClickModel, Network
from dlrm_pipeline.model.tables import Lookup

_PARTS = ("numeric", "bottom", "embeddings", "body", "interaction", "top")


class Ensemble(ClickModel):
    """`members` holds the models, best first. Parts such as `embeddings` and `top` are those of the best."""

    def __init__(self, members: Sequence[Network]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)

    @property
    def networks(self) -> list[Network]:
        return [member for member in self.members if isinstance(member, Network)]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.members[0], name) if name in _PARTS else super().__getattr__(name)

    def uncalibrated_logits(self, inputs: Tensors, lookups: Sequence[Lookup]) -> Tensor:
        networks, lookup = self.networks, lookups[0]
        if shared := next((network for network in networks if network.statistics is not None), None):
            inputs = inputs if lookup.trusts_ids else shared.with_known_ids(inputs)
            inputs = inputs | {"statistics": shared.statistics_of(inputs)}
        logits = torch.stack(
            [network.logits(inputs, its_lookup) for network, its_lookup in zip(networks, lookups, strict=True)]
        )
        return networks[0].outputs.mean(logits)


def combine(networks: Sequence[Network]) -> ClickModel:
    return networks[0] if len(networks) == 1 else Ensemble(networks)
