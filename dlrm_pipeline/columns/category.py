"""The role `categorical`: a cell is one value, which gets an id."""

from dataclasses import dataclass

import numpy as np

from dlrm_pipeline.cells.numbers import keys_of
from dlrm_pipeline.columns.column import Input


@dataclass(frozen=True)
class Category(Input):
    modulo: int = 0
    """For the form `hex`, the --max-ind-range that a peer took its ids modulo."""

    role = "categorical"
    forms = ("text", "hex", "ids")

    @property
    def is_scanned(self) -> bool:
        return True

    def adjust(self, values: np.ndarray) -> None:
        if self.missing:
            values[(values[:, None] == keys_of(self.missing)).any(1)] = 0
        if self.form == "hex":
            values[:] = hex_keys(values, self.modulo)


def integer_keys(values: np.ndarray) -> np.ndarray:
    """Keys for ids and hexadecimal values. The peers store the latter as int32, so only 32 bits count."""
    return (values.astype(np.int64) & 0xFFFFFFFF).astype(np.uint64) + np.uint64(1)


def hex_keys(text_keys: np.ndarray, modulo: int) -> np.ndarray:
    """What `integer_keys` gives for hexadecimal text. The peers read an empty cell as the value 0."""
    digit_of = np.full(256, -1)
    for digit, letter in enumerate("0123456789abcdef"):
        digit_of[[ord(letter), ord(letter.upper())]] = digit
    values, valid = np.zeros(len(text_keys), np.int64), np.ones(len(text_keys), bool)
    for letters in np.ascontiguousarray(text_keys).view(np.uint8).reshape(-1, 8).T:
        values = np.where(letters == 0, values, values * 16 + digit_of[letters])
        valid &= (letters == 0) | (digit_of[letters] >= 0)
    unseen = np.uint64(2**64 - 1)
    return np.where(valid, integer_keys(values % modulo if modulo else values), unseen)
