"""The rule for an outcome that follows another, and whose value is not known yet. Training and metrics share it.

With no click, a purchase is a known 0, but after a click it may not be known yet. Leaving out only those rows would
lower the rate of purchases. So the rows with no click are weighted down, to the share of clicked rows that are known.

`values` has an array or a tensor for each outcome, with NaN where it is not known. `parents` gives the outcome that
each can only follow.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np


def known_shares(values: np.ndarray, weights: np.ndarray, parents: Mapping[int, int]) -> dict[int, float]:
    """For each outcome that has a parent: among the rows where that one is 1, the share that are not empty."""
    shares = {}
    for number, parent in parents.items():
        followed = weights.astype(np.float64) * (values[parent] == 1)
        shares[number] = 1 - float(followed @ np.isnan(values[number]) / followed.sum()) if followed.any() else 1.0
    return shares


def row_factors(
    number: int, values: Any, parents: Mapping[int, int], shares: Mapping[int, float], library: Any = np
) -> Any:
    """What each row's weight is multiplied by for one outcome. `library` is numpy, or torch for tensors."""
    if (parent := parents.get(number)) is None:
        return 1.0
    own = library.where(values[parent] == 0, shares[number], 1.0)
    return own * row_factors(parent, values, parents, shares, library)
