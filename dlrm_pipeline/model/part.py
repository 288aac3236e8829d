"""`NetworkPart`: what a feature adds to a network. Shapes: B rows, and vectors of width D."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from torch import Tensor, nn

from dlrm_pipeline.columns.column import Feature
from dlrm_pipeline.loading.collate import Tensors
from dlrm_pipeline.model.architecture import Architecture, Table
from dlrm_pipeline.model.tables import TableGroup
from dlrm_pipeline.storage.run_folder import RunFolder
from dlrm_pipeline.storage.split import Split


class NetworkPart(nn.Module):
    """Each method is one stage of the forward pass, and by default leaves that stage as it is.

    `registry.NETWORK_PARTS` lists the subclasses. A fast path runs only the networks whose parts it knows.
    """

    name: ClassVar[str]
    """Its attribute in the network, and so the start of its names in a state dict."""
    is_stored_apart: ClassVar[bool] = False
    """Whether its state has a file of its own. Such a part is built beforehand, and all of a run's models share it."""

    @classmethod
    def adapt_tables(cls, tables: list[Table], architecture: Architecture) -> list[Table]:
        return tables

    @classmethod
    def number_count(cls, architecture: Architecture) -> int:
        """How many inputs `numbers` gives."""
        return 0

    @classmethod
    def leading_vectors(cls, architecture: Architecture) -> list[str]:
        """A name for each of the vectors that `computed_vectors` gives."""
        return []

    @classmethod
    def trailing_vectors(cls, architecture: Architecture) -> list[str]:
        """A name for each of the vectors that `before_body` leaves after those of the tables."""
        return []

    @classmethod
    def saved(cls, run: RunFolder) -> "NetworkPart":
        """Read a part that is stored apart."""
        raise NotImplementedError

    def fit(self, training_rows: Split) -> None:
        """Take any scales from the data."""

    def shared_inputs(self, inputs: Tensors) -> Tensors:
        """Further inputs that are the same for all members of an ensemble, which then computes them once."""
        return {}

    def adapt_inputs(self, inputs: Tensors) -> Tensors:
        """What all later stages read."""
        return inputs

    def numbers(self, inputs: Tensors) -> list[Tensor]:
        """Further inputs [B, count] of the bottom MLP."""
        return []

    def computed_vectors(self, inputs: Tensors) -> list[Tensor]:
        """Vectors [B, count, D] that follow the bottom MLP's output."""
        return []

    def adapt_indices(self, indices: Tensor) -> Tensor:
        """Each slot's row in its table, [B, slots]."""
        return indices

    def adapt_rows(self, groups: Sequence[TableGroup], rows: list[Tensor]) -> list[Tensor]:
        """What each group of tables gave, [B, its slots, its width]."""
        return rows

    def adapt_slots(self, vectors: Tensor) -> Tensor:
        """Change the looked-up rows once they are in the order of their slots, [B, slots, D]."""
        return vectors

    def pool_borrowed(self, rows: Mapping[Feature, Tensor], sparse: Tensor) -> list[Tensor]:
        """Vectors [B, count, D] from the rows of the features that borrow a vocabulary. They go last."""
        return []

    def before_body(self, vectors: Tensor, inputs: Tensors) -> tuple[Tensor, Tensor | None]:
        """The vectors for the body, and any term to add to its output."""
        return vectors, None
