"""--qr-above (Shi et al., arXiv:1909.02107): an id's vector is the product of a quotient row and a remainder row."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from dlrm_pipeline.model.architecture import Architecture, Table
from dlrm_pipeline.model.part import NetworkPart


class QuotientRemainder(NetworkPart):
    name = "quotients"

    divisors: Tensor
    factored_slots: Tensor
    partners: Tensor

    @classmethod
    def adapt_tables(cls, tables: list[Table], architecture: Architecture) -> list[Table]:
        """The remainders get slots of their own, after all others."""
        collisions, end = architecture.recipe.qr_collisions, sum(len(table.slots) for table in tables)
        adapted, remainders = [], []
        for table in tables:
            if table.feature in architecture.factored:
                name, slots = table.name, tuple(range(end, end := end + len(table.slots)))
                table = replace(table, width=architecture.recipe.embedding_dim)
                remainders.append(
                    replace(table, name=f"{name} (remainder)", rows=collisions, slots=slots, kind="remainder")
                )
                table = replace(table, name=f"{name} (quotient)", rows=-(-table.rows // collisions), kind="quotient")
            adapted.append(table)
        return adapted + remainders

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.collisions, slots = (
            architecture.recipe.qr_collisions,
            architecture.schema.slot_count + architecture.bucketed,
        )
        factored = [slot for table in architecture.tables if table.kind == "quotient" for slot in table.slots]
        partners = torch.zeros(slots, dtype=torch.int64)
        partners[factored] = torch.arange(1, len(factored) + 1)
        self.register_buffer("partners", partners, persistent=False)
        self.register_buffer("divisors", torch.where(partners > 0, self.collisions, 1), persistent=False)
        self.register_buffer("factored_slots", torch.tensor(factored), persistent=False)

    def adapt_indices(self, indices: Tensor) -> Tensor:
        return torch.cat([indices // self.divisors, indices.index_select(1, self.factored_slots) % self.collisions], 1)

    def adapt_slots(self, vectors: Tensor) -> Tensor:
        """A slot that is not factored has the partner 0, which is a vector of ones."""
        vectors, remainders = vectors[:, : len(self.partners)], vectors[:, len(self.partners) :]
        return vectors * nn.functional.pad(remainders, (0, 0, 1, 0), value=1.0).index_select(1, self.partners)
