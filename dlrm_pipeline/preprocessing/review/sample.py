"""The training rows that the review looks at, column by column."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dlrm_pipeline.base.arrays import Arrays
from dlrm_pipeline.schema import MISSING_ID, Schema
from dlrm_pipeline.storage.stored_split import Split

_ROWS_PER_CLASS, _MAX_CELLS = 2_000, 1_000_000
_MAX_LABELS_TO_SEARCH = 4_000_000


@dataclass(frozen=True)
class SampledInput:
    """One input of the model, in some rows."""

    column: str
    name: str
    """The column's name, or for a time that of its hour or weekday."""
    values: np.ndarray
    """[rows, width]: numbers, or ids"""

    @property
    def is_numeric(self) -> bool:
        return self.values.dtype.kind == "f"

    @cached_property
    def filled(self) -> np.ndarray:
        first = self.values[:, 0]
        return ~np.isnan(first) if self.is_numeric else first != MISSING_ID

    @cached_property
    def codes(self) -> np.ndarray:
        """The rank of each row's value among the distinct values. A list or vector goes by its first item."""
        return np.unique(self.values[:, 0], return_inverse=True)[1]


def inputs_of(schema: Schema, rows: Arrays) -> list[SampledInput]:
    """Without the attributes of a history's items, which follow from the items."""
    owners = {name: column.name for column in schema.columns for name in column.feature_names}
    attributes = {feature.name for history in schema.histories for feature, _ in history.attributes}
    return [
        SampledInput(owners[name] if array == "sparse" else name, name, rows[array][:, slots])
        for array in schema.input_arrays
        for name, slots in (schema.arrays[array].columns or {}).items()
        if name not in attributes
    ]


def rows_per_class(train: Split) -> int:
    return max(min(_ROWS_PER_CLASS, _MAX_CELLS // sum(array[0].size for array in train.arrays.values())), 200)


def both_classes(train: Split, all_labels: np.ndarray, rarer: int, is_shuffled: bool) -> Arrays:
    """Up to the same count of rows of each class of a label, however rare one is. `rarer` counts that one's rows."""
    wanted, rarer = rows_per_class(train), max(rarer, 1)
    searched = min(train.rows, _MAX_LABELS_TO_SEARCH, wanted * train.rows // rarer)
    if is_shuffled or searched == train.rows:
        rows = np.arange(searched)
    else:
        rows = np.unique(np.random.default_rng(0).integers(0, train.rows, searched))
    labels = all_labels[rows]
    chosen = [rows[labels == label] for label in (0, 1)]
    chosen = [own[:wanted] if is_shuffled else own[:: max(-(-len(own) // wanted), 1)] for own in chosen]
    return train.take(np.sort(np.concatenate(chosen)))
