"""One cell of text to a number or a key. Every input form goes through these functions.

docs/reference/formats.md defines the key. Saved encoders depend on it, so it must never change.
"""

from typing import Any

import numpy as np

from dlrm_pipeline.jit.compiling import inline, kernel
from dlrm_pipeline.jit.intrinsics import load_word, lowest_bit, mix

SPACE, PLUS, COMMA, MINUS, POINT, ZERO, NINE = b" +,-.09"
LOWER_E, UPPER_E = b"eE"
ZEROS = np.uint64(0x3030303030303030)
HIGH_BITS = np.uint64(0x8080808080808080)
LOW_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)
ALL_BITS, MINUS_TO_ZERO = np.uint64(2**64 - 1), np.uint64(MINUS ^ ZERO)
HUNDRED_MILLION = np.uint64(10**8)
POWERS_OF_TEN = 10.0 ** np.arange(309)
MAX_FLOAT32 = float(np.finfo(np.float32).max)
MISSING_SPELLINGS = ("na", "n/a", "nan", "null", "none", "\\n", "<na>", "#n/a")


def _word(text: str) -> np.uint64:
    return np.uint64(int.from_bytes(text.encode(), "little"))


CASE_BITS = _word(" " * 8)
MISSING_WORDS = np.array([_word(text) | CASE_BITS for text in MISSING_SPELLINGS])
TRUE, TITLE_TRUE, UPPER_TRUE = map(_word, ("true", "True", "TRUE"))
FALSE, TITLE_FALSE, UPPER_FALSE = map(_word, ("false", "False", "FALSE"))


@inline
def trim(data: np.ndarray, start: int, end: int) -> tuple[int, int]:
    while start < end and data[start] <= SPACE:
        start += 1
    while start < end and data[end - 1] <= SPACE:
        end -= 1
    return start, end


@inline
def _skip_digits(data: np.ndarray, position: int, end: int) -> int:
    while position < end and ZERO <= data[position] <= NINE:
        position += 1
    return position


@inline
def _low_bytes(word: Any, count: int) -> Any:
    """The first bytes of a word, up to all eight. Two shifts are needed, since one of 64 bits is undefined."""
    bits = np.uint64(4 * min(count, 8))
    return word & ~(ALL_BITS << bits << bits)


@inline
def short_number(word: Any, length: int) -> tuple[float, bool]:
    """The value of a cell that is empty or an integer of up to eight bytes, and whether it is one.

    `word` holds the cell's first eight bytes. There are no branches, so that a loop over cells vectorizes.
    """
    negative = (word & np.uint64(0xFF) == np.uint64(MINUS)) & (length > 1)
    digits = _low_bytes(word ^ ZEROS ^ (MINUS_TO_ZERO if negative else np.uint64(0)), length)
    digits <<= np.uint64(-8 * length & 63)
    is_short = (length <= 8) & (((digits + np.uint64(0x7676767676767676)) | digits) & HIGH_BITS == 0)
    digits = (digits * np.uint64(2561) >> np.uint64(8)) & np.uint64(0x00FF00FF00FF00FF)
    digits = (digits * np.uint64(6553601) >> np.uint64(16)) & np.uint64(0x0000FFFF0000FFFF)
    value = np.int64(digits * np.uint64(42949672960001) >> np.uint64(32))
    return np.float64(np.int32(-value if negative else value)) if length else np.nan, is_short


@inline
def parse_number(data: np.ndarray, start: int, end: int, decimal: int, grouping: int) -> float:
    """The cell's value: NaN where it is missing, and infinity where it is no number."""
    value, is_short = short_number(load_word(data, start), end - start)
    if is_short:
        return value
    start, end = trim(data, start, end)
    return _parse_decimal(data, start, end, decimal, grouping) if start < end else np.nan


@inline
def _parse_decimal(data: np.ndarray, start: int, end: int, decimal: int, grouping: int) -> float:
    position = start + (data[start] == MINUS or data[start] == PLUS)
    mantissa, exponent, digits, in_fraction = 0, 0, 0, False
    while position < end:
        byte = data[position]
        if ZERO <= byte <= NINE:
            fits = mantissa < 10**17
            mantissa = mantissa * 10 + (byte - ZERO) if fits else mantissa
            exponent += int(not fits) - int(in_fraction)
            digits += 1
        elif byte == decimal and not in_fraction:
            in_fraction = True
        elif byte != grouping or in_fraction or _skip_digits(data, position + 1, end) != position + 4:
            break
        position += 1
    if digits == 0:
        return np.nan if _spells_missing(data, start, end) else np.inf
    if position < end:
        valid, written = _parse_exponent(data, position, end)
        if not valid:
            return np.inf
        exponent += written
    scale = POWERS_OF_TEN[min(abs(exponent), 308)]
    value = mantissa * scale if exponent >= 0 else mantissa / scale
    return -value if data[start] == MINUS and value else value


@inline
def _parse_exponent(data: np.ndarray, position: int, end: int) -> tuple[bool, int]:
    marked = data[position] == LOWER_E or data[position] == UPPER_E
    sign = data[position + 1]
    first = position + 1 + ((sign == MINUS) | (sign == PLUS))
    exponent = 0
    for index in range(first, end):
        exponent = min(exponent * 10 + (data[index] - ZERO), 9999)
    valid = marked and first < end and _skip_digits(data, first, end) == end
    return valid, -exponent if sign == MINUS else exponent


@inline
def _spells_missing(data: np.ndarray, start: int, end: int) -> bool:
    word = (load_word(data, start) & LOW_BYTES[min(end - start, 8)]) | CASE_BITS
    found = False
    for index in range(len(MISSING_WORDS)):
        found |= word == MISSING_WORDS[index]
    return found


@inline
def short_key(word: Any, length: int) -> tuple[Any, bool]:
    """As `short_number`, for the key of a cell of up to eight bytes that needs no trimming."""
    word = _low_bytes(word, length)
    # With no byte below "0" there is no space to trim, and no point or sign to look at.
    is_short = (length <= 8) & (_low_bytes((word - ZEROS) & ~word & HIGH_BITS, length) == 0)
    return _fold_booleans(word), is_short


@inline
def parse_key(data: np.ndarray, start: int, end: int, decimal: int) -> tuple[Any, bool]:
    """The cell's key, and whether it looks like an id that a spreadsheet rounded (`8.92E+12`)."""
    word, is_short = short_key(load_word(data, start), end - start)
    if is_short:
        return word, False
    start, end = trim(data, start, end)
    return _text_key(data, start, integer_end(data, start, end, decimal)), _is_rounded(data, start, end)


@inline
def _fold_booleans(word: Any) -> Any:
    word = TRUE if (word == TITLE_TRUE) | (word == UPPER_TRUE) else word
    return FALSE if (word == TITLE_FALSE) | (word == UPPER_FALSE) else word


@inline
def _text_key(data: np.ndarray, start: int, end: int) -> Any:
    if end - start <= 8:
        return _fold_booleans(load_word(data, start) & LOW_BYTES[end - start])
    key = mix(end - start)
    for position in range(start, end, 8):
        key = mix(key ^ (load_word(data, position) & LOW_BYTES[min(end - position, 8)]))
    return max(key, np.uint64(1))


@inline
def integer_end(data: np.ndarray, start: int, end: int, decimal: int) -> int:
    """Where the `7` of `7.0` ends. Any other text, `007.0` included, keeps its end."""
    first = start + (data[start] == MINUS)
    point = _skip_digits(data, first, end)
    if point == first or point >= end - 1 or (data[point] != POINT and data[point] != decimal):
        return end
    if data[first] == ZERO and point > first + 1:
        return end
    for position in range(point + 1, end):
        if data[position] != ZERO:
            return end
    return point


@inline
def _is_rounded(data: np.ndarray, start: int, end: int) -> bool:
    if end - start < 5 or _skip_digits(data, start, end) != start + 1:
        return False
    mark = start + 1
    if data[mark] == POINT or data[mark] == COMMA:
        mark = _skip_digits(data, mark + 1, end)
    signed = mark + 2 < end and data[mark] == UPPER_E and data[mark + 1] == PLUS
    return bool(signed and _skip_digits(data, mark + 2, end) == end)


@kernel
def parse_numbers(data: np.ndarray, offsets: np.ndarray, decimal: int, grouping: int, out: np.ndarray) -> None:
    """Cell i is `data[offsets[i]:offsets[i + 1]]`."""
    for index in range(len(out)):
        out[index] = parse_number(data, offsets[index], offsets[index + 1], decimal, grouping)


@kernel
def parse_keys(data: np.ndarray, offsets: np.ndarray, decimal: int, out: np.ndarray) -> int:
    """Cell i is `data[offsets[i]:offsets[i + 1]]`. Returns the count of rounded ids."""
    all_short, rounded = True, 0
    for index in range(len(out)):
        out[index] = load_word(data, offsets[index])
    for index in range(len(out)):
        out[index], is_short = short_key(out[index], offsets[index + 1] - offsets[index])
        all_short &= is_short
    for index in range(0 if all_short else len(out)):
        out[index], is_rounded = parse_key(data, offsets[index], offsets[index + 1], decimal)
        rounded += is_rounded
    return rounded


@inline
def _eight_digits(value: Any) -> Any:
    """The digits of a number below 10**8, one in each byte and the first in the lowest, by halving it three times."""
    digits = value // np.uint64(10_000) | value % np.uint64(10_000) << np.uint64(32)
    high = digits * np.uint64(10_486) >> np.uint64(20) & np.uint64(0x0000007F0000007F)
    digits = high | digits - high * np.uint64(100) << np.uint64(16)
    high = digits * np.uint64(103) >> np.uint64(10) & np.uint64(0x000F000F000F000F)
    return high | digits - high * np.uint64(10) << np.uint64(8)


@kernel
def keys_of_integers(values: np.ndarray, signed: bool, words: np.ndarray) -> None:
    """Replace the bits of each integer with the key of its decimal digits. `words` is room for four."""
    text = words.view(np.uint8)
    for index in range(len(values)):
        value = values[index]
        if value < HUNDRED_MILLION:
            digits = _eight_digits(value)
            values[index] = (digits | ZEROS) >> np.uint64(lowest_bit(digits | np.uint64(1 << 56)) & 56)
            continue
        negative = signed and np.int64(value) < 0
        value = np.uint64(0) - value if negative else value
        start = 0
        for word in (2, 1, 0):
            digits = _eight_digits(value % HUNDRED_MILLION)
            start = 8 * word + lowest_bit(digits) // 8 if digits else start
            words[word], value = digits | ZEROS, value // HUNDRED_MILLION
        text[start - 1] = MINUS
        values[index] = _text_key(text, start - int(negative), 24)


NOT_A_NUMBER = "is not a number that fits float32"
