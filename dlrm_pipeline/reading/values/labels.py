"""Label cells to 0 and 1."""

import re
from collections import Counter
from dataclasses import dataclass

import numpy as np

from dlrm_pipeline.base.compiled import PADDING
from dlrm_pipeline.reading.source import FieldRequest, RowProblem, Source
from dlrm_pipeline.reading.values import cells

_SPELLINGS = (("1", ("1", "+1", "true", "yes", "Yes", "YES")), ("0", ("0", "false", "no", "No", "NO")), ("-1", ("-1",)))


def key_of(text: str, decimal: str = ".") -> int:
    encoded = text.encode()
    data, key = np.frombuffer(bytearray(encoded + bytes(PADDING)), np.uint8), np.empty(1, np.uint64)
    cells.parse_keys(data, np.array([0, len(encoded)]), ord(decimal), key)
    return int(key[0])


@dataclass(frozen=True)
class LabelRule:
    positives: tuple[int, ...]
    negatives: tuple[int, ...]
    problem: RowProblem

    @classmethod
    def find(cls, source: Source, field: int, positive: str | None) -> "LabelRule":
        """A source has one negative label: -1 among zeros, or a third value, is a bad row."""
        sample = source.sample(200)[field]
        seen = Counter(key_of(cell, source.decimal) for cell in sample if cell)
        if positive is None:
            clicks, zeros, minus_ones = (
                {*spellings, *_exponent_spellings(sample, value)} for value, spellings in _SPELLINGS
            )
            zero_count, minus_count = (sum(seen[key_of(text)] for text in texts) for texts in (zeros, minus_ones))
            others = zeros if zero_count >= minus_count else minus_ones
            if not zero_count and not minus_count:  # The sample holds clicks alone, so either may follow.
                others = zeros | minus_ones
            positives, negatives = (tuple(map(key_of, sorted(texts))) for texts in (clicks, others))
            description = "is not a label like the others: 0/1, -1/1, true/false or yes/no"
            return cls(
                positives, negatives, RowProblem(field, description, "Correct it, or name the click with --positive")
            )
        click = key_of(positive)
        other = next((key for key, _ in seen.most_common() if key != click), None)
        negative = other or _first_other(source, field, click)
        description = f"is a third label value, or an empty one, beside {positive!r} and the one for no click"
        return cls((click,), (negative,), RowProblem(field, description, "Correct it, or check --positive"))

    def apply(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The labels, and the rows whose label is neither."""
        clicked, unclicked = (
            (keys == np.array(known, np.uint64)[:, None]).any(axis=0) for known in (self.positives, self.negatives)
        )
        return clicked.view(np.uint8), np.flatnonzero(~(clicked | unclicked))


def _exponent_spellings(sample: list[str], value: str) -> set[str]:
    """`value` in any style such as NumPy's 1.000e+00 that the sample uses."""
    return {value + found[1] for cell in sample if (found := re.fullmatch(r"-?[01]((\.0+)?[eE]\+0+)", cell))}


def _first_other(source: Source, field: int, click: int) -> int:
    """Read on in a file that begins with clicks alone, as one sorted by label does."""
    for piece in source.pieces(1 << 24):
        for block in source.cells(piece, FieldRequest([], [field], [], len(source.columns))):
            if len(others := block.keys[0][(block.keys[0] != click) & (block.keys[0] != 0)]):
                return int(others[0])
    return click
