"""Telling when encoded rows are unlike those that the encoder was fitted on."""

import numpy as np

from dlrm_pipeline.base.arrays import Arrays, count_rows
from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.errors import listing, typed, warn
from dlrm_pipeline.schema import MISSING_ID, RARE_ID

MIN_ROWS = 20
"""Fewer rows than this can be unusual by chance."""
_MOSTLY, _ABOVE_EXPECTED = 0.5, 0.3


class ValueCounts:
    """Counts the values that are there, and those that have no id of their own."""

    def __init__(self, encoder: Encoder) -> None:
        self.schema, self.record, self.rows = encoder.schema, encoder.record, 0
        self._filled = {name: np.zeros(self.schema.arrays[name].width, np.int64) for name in ("dense", "sparse")}
        self._unseen = np.zeros(self.schema.slot_count, np.int64)

    def add(self, arrays: Arrays) -> None:
        self.rows += count_rows(arrays)
        self._filled["dense"] += (~np.isnan(arrays["dense"])).sum(axis=0)
        self._filled["sparse"] += (arrays["sparse"] != MISSING_ID).sum(axis=0)
        self._unseen += (arrays["sparse"] == RARE_ID).sum(axis=0)

    def unseen_shares(self, min_values: int = 1) -> dict[str, float | None]:
        """For each feature, the share of its values that are unseen or rare. None if it has too few values."""
        filled = {feature: int(self._filled["sparse"][feature.slots].sum()) for feature in self.schema.features}
        return {
            feature.name: int(self._unseen[feature.slots].sum()) / count if count >= min_values else None
            for feature, count in filled.items()
        }

    def mostly_unseen(self) -> dict[str, float]:
        """The columns with far more unseen values than training led to expect. A new hour or weekday is no surprise."""
        shares, expected = self.unseen_shares(MIN_ROWS), self.record.unseen_shares
        return {
            column.name: share
            for column in self.schema.having("categorical", "list", "text")
            if (share := shares[column.name] or 0) > max(_MOSTLY, expected.get(column.name, 1) + _ABOVE_EXPECTED)
        }

    def emptied(self) -> list[str]:
        """The columns that have no value at all, where training led to expect many."""
        owners = {name: column.name for column in self.schema.columns for name in column.feature_names}
        names = [
            owners.get(name, name)
            for array, filled in self._filled.items()
            for name, slots in (self.schema.arrays[array].columns or {}).items()
            if not filled[slots].any() and self.rows * self.record.filled_shares.get(name, 0) >= MIN_ROWS / 2
        ]
        return list(dict.fromkeys(names))

    def warn(self) -> None:
        if self.rows < MIN_ROWS:
            return
        if names := self.emptied():
            warn(
                f"These rows have no value in {listing(names)}, where the training rows had many. If that is filled in "
                f"only after the outcome, the scores are wrong: preprocess with {typed('--ignore', *names)} and train "
                "again."
            )
        if unseen := self.mostly_unseen():
            shares = listing(f"{name} ({share:.0%})" for name, share in unseen.items())
            warn(
                f"Most values are unseen in training in {shares}. Check that they are written as they were in the "
                "training rows: True and 1, for example, are two values."
            )
