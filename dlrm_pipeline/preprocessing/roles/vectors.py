"""Telling vectors of numbers from lists of ids."""

import re
from collections import Counter
from itertools import islice

from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.preprocessing.roles.values import Guess, Values
from dlrm_pipeline.reading.values.vectors import ENCLOSING, SEPARATOR, SPARK_SPARSE
from dlrm_pipeline.schema import MAX_COLUMNS, Column

_FLOAT = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|nan|null|none)", re.IGNORECASE)
# Such as 1.234,5 or 1 234.5, which could also be split in two.
ONE_NUMBER = re.compile(r"[-+]?(\d*(,\d+)?|\d{1,3}([ ,.]\d{3})+([.,]\d+)?|\d+\.\d+)")


def _numbers_in(cell: str) -> list[str]:
    return re.split(SEPARATOR, text) if (text := cell.strip(ENCLOSING)) else []


def _is_fraction(number: str) -> bool:
    return number[-1].isdigit() and not float(number).is_integer()


def _vector_rows(values: Values) -> list[list[str]]:
    """The numbers of some cells, if nearly all cells hold the same count of them."""
    cells = [cell for cell in islice(values.counts, 200) if cell.strip(ENCLOSING)]
    rows = [row for row in map(_numbers_in, cells) if all(map(_FLOAT.fullmatch, row))]
    width, count = Counter(map(len, rows)).most_common(1)[0] if rows else (0, 0)
    return [row for row in rows if len(row) == width] if count >= 0.95 * len(cells) else []


def _spark_vector(values: Values) -> Column | None:
    if not (found := next(filter(None, map(re.compile(SPARK_SPARSE).match, islice(values.counts, 200))), None)):
        return None
    if (width := int(found["width"])) > MAX_COLUMNS:
        raise PipelineError(
            f"Column {values.name} holds Spark's sparse vectors of {width:,} numbers, over the limit of "
            f"{MAX_COLUMNS:,}. Save the columns that they were made from, or save them as libsvm text."
        )
    return Column(values.name, "vector", width=width)


def guess_vector(values: Values) -> Guess | None:
    if column := _spark_vector(values):
        return Guess(column, "Spark's vectors")
    rows = _vector_rows(values)
    if not rows or values.mostly(ONE_NUMBER.fullmatch) or (len(rows[0]) < 2 and values.example[0] != "["):
        return None
    numbers = {number for row in rows for number in row}
    is_binary = len(rows[0]) > 2 and {float(number) for number in numbers if number[-1] in ".0123456789"} == {0, 1}
    if not is_binary and not any(map(_is_fraction, numbers)):
        return None
    return Guess(Column(values.name, "vector", width=len(rows[0])), "lists of floats, all of one length")


def vector_column(values: Values) -> Column:
    """For --vector. Rows of another length than the commonest are reported when they are read."""
    if column := _spark_vector(values):
        return column
    widths = Counter(len(row) for cell in islice(values.counts, 200) if (row := _numbers_in(cell)))
    if not widths:
        raise PipelineError(f"Column {values.name} is empty, so --vector cannot tell its length. Pass --ignore for it.")
    return Column(values.name, "vector", width=widths.most_common(1)[0][0])


def holds_fractions(values: Values) -> bool:
    items = [item for cell in islice(values.counts, 200) for item in _numbers_in(cell)]
    return sum(bool(_FLOAT.fullmatch(item)) and _is_fraction(item) for item in items) > len(items) / 2
