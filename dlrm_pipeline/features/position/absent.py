"""A row with no position is scored at the top slot. That suits a ranking, and misleads wherever labels are read."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from dlrm_pipeline.base.arrays import Arrays
from dlrm_pipeline.columns.schema import Schema
from dlrm_pipeline.encoding.encoder import Encoder, Enricher
from dlrm_pipeline.errors import PipelineError

_HARMLESS_SHARE = 0.01


class AbsentPositions(Enricher):
    name = "position"

    def __init__(self, schema: Schema) -> None:
        (column,) = schema.having("position")
        self.column, self.place = column.name, schema.array_slices[column.name][1]

    @classmethod
    def saved(cls, encoder: Encoder, earlier: Mapping[str, Any]) -> Self:
        return cls(encoder.schema)

    def fill(self, keys: np.ndarray, dense: np.ndarray, seconds: np.ndarray | None, labelled: bool) -> Counter[str]:
        """It only counts such rows."""
        if not labelled:
            return Counter()
        words = f"labelled rows have no {self.column}, so they are taken to be from the top slot"
        return Counter({words: int(np.isnan(dense[:, self.place]).sum())})

    def check_for_calibration(self, sample: Arrays) -> None:
        if (share := np.isnan(sample["dense"][:, self.place]).mean()) > _HARMLESS_SHARE:
            raise PipelineError(
                f"{share:.0%} of the rows have no {self.column}, so the clicks that lower slots lose would lower "
                f"every score. Calibrate on rows that have their {self.column}."
            )
