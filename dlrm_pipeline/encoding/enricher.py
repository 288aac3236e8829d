"""`Enricher`: adds to raw rows what they do not hold themselves, from files that travel with the encoder."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar, Self

import numpy as np

from dlrm_pipeline.options.preprocessing import ReadOptions
from dlrm_pipeline.reading.source import Source


class Enricher:
    """By default it adds nothing. `registry.ENRICHERS` lists the subclasses."""

    name: ClassVar[str]
    open_inputs: Callable[..., list[list[Source]]] | None = None
    """Takes the place of `reading.inputs.open_inputs`, to give the sources further columns."""

    @classmethod
    def saved(cls, encoder: Any, earlier: Mapping[str, Any]) -> Self:
        """Read it from an `Encoder`. `earlier` holds the enrichers that are applied before it, by name."""
        raise NotImplementedError

    def with_options(self, options: ReadOptions, keep: Collection[str], earlier: Mapping[str, Any]) -> "Enricher":
        """As a call's options change it. `keep` names the columns that the call passes through."""
        return self

    def fill(self, keys: np.ndarray, seconds: np.ndarray | None, labelled: bool) -> Counter[str]:
        """Fill in slots of the parsed keys [S, rows]. Returns counts for warnings, as `RowBlock.notes` holds them."""
        return Counter()
