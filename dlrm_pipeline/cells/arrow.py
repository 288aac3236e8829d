"""Arrow arrays to text, numbers and keys, as if written in a CSV file. The field `b` of a struct `a` is `a.b`.

A list of structs gives a list for each field, and a map is a list of structs of a `key` and a `value`.
"""

import json
import re
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dlrm_pipeline.cells.parsing import FALSE, POWERS_OF_TEN, TRUE, keys_of_integers, parse_keys, parse_numbers
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.jit.intrinsics import PADDING

TEXT, _SHORT_TEXT = pa.large_string(), pa.string()
_FEW_ROWS = 1000
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0b\x0c\x0e-\x1f]")


def is_list(array: Any) -> bool:
    return is_list_type(array.type)


def values_and_rows(array: Any) -> tuple[Any, Any]:
    """Values to parse, and an index that gives each row's from the result. A dictionary's are parsed only once."""
    if pa.types.is_dictionary(array.type) and not array.null_count and len(array.dictionary) <= len(array):
        return array.dictionary, number_buffer(array.indices)
    return array, slice(None)


def from_values(values: Any) -> Any:
    """An array from a Series, a list or Arrow chunks. Objects and mixed types become the text that a CSV would hold."""
    try:
        array = values if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        return _from_mixed_values(values)
    if _holds_objects(array.type) and array is not values:
        return _from_mixed_values(values)
    if not isinstance(array, pa.ChunkedArray):
        return array
    # Joined chunks of text may be too long for 32-bit offsets.
    return (array.cast(TEXT) if array.type in (_SHORT_TEXT, pa.string_view()) else array).combine_chunks()


def _from_mixed_values(values: Any) -> Any:
    """Lists of plain values stay lists, so that each item keeps its place."""
    are_lists = all(value is None or type(value) is list for value in values)
    if are_lists and not any(isinstance(item, dict | list) for value in values for item in value or ()):
        return pa.array([value and list(map(_plain_text, value)) for value in values], pa.list_(TEXT))
    return pa.array(list(map(_plain_text, values)), TEXT)


def _holds_objects(kind: Any) -> bool:
    return any(leaf.path for leaf in _below(Leaf("", 0, ()), kind))


def _plain_text(value: Any) -> str | None:
    first = value[0] if isinstance(value, list | np.ndarray) and len(value) else value
    if isinstance(first, dict):
        return json.dumps(value, default=lambda other: other.tolist() if hasattr(other, "tolist") else str(other))
    if isinstance(value, list | tuple | np.ndarray):
        return f"[{', '.join(str(item) for item in value if item is not None)}]"
    is_missing = not isinstance(value, str) and str(value) in ("None", "nan", "NaT", "<NA>")
    return None if is_missing else str(value)


def as_text(array: Any) -> Any:
    """The text that the values would have in a CSV file. Null stays null."""
    kind = array.type
    if kind == TEXT:
        return array
    import pyarrow.compute as pc

    if pa.types.is_dictionary(kind):
        return as_text(array.dictionary).take(array.indices)
    if pa.types.is_run_end_encoded(kind):
        return as_text(pc.run_end_decode(array))
    if isinstance(kind, pa.BaseExtensionType):
        if kind.extension_name == "arrow.uuid":
            return pa.array([value and str(uuid.UUID(bytes=value)) for value in array.storage.to_pylist()], TEXT)
        return as_text(array.storage)
    if is_list(array):
        items = array.flatten()
        items = as_text(items).fill_null("nan" if pa.types.is_floating(items.type) else "")
        parts = [pa.scalar(text, TEXT) for text in ("[", ", ", "]", "")]
        return pc.binary_join_element_wise(parts[0], pc.binary_join(with_items(array, items), parts[1]), *parts[2:])
    if pa.types.is_floating(kind):
        # Arrow writes large floats with an exponent, and the id 1e10 must equal 10000000000.
        values = to_numbers(array).astype(np.float64)
        whole = _are_whole(values)
        integers = pa.array(np.where(whole, values, 0).astype(np.int64), mask=np.isnan(values)).cast(TEXT)
        return pc.if_else(pa.array(whole | np.isnan(values)), integers, array.cast(TEXT))
    if pa.types.is_decimal(kind):  # With over six decimals, Arrow writes zero as 0E-10.
        return pc.replace_substring_regex(array.cast(TEXT), r"^0E-\d+$", "0")
    if "binary" in str(kind) and not pa.types.is_nested(kind):
        return _binary_text(array.cast(pa.large_binary()))
    return array.cast(TEXT)


def _binary_text(array: Any) -> Any:
    """Some writers store text as bytes. A value that is not text is written in hexadecimal."""
    import pyarrow.compute as pc

    with suppress(pa.ArrowInvalid):
        text = array.cast(TEXT)
        if not pc.any(pc.match_substring_regex(text, _CONTROL_BYTE.pattern.decode())).as_py():
            return text

    def spelled(value: bytes) -> str:
        with suppress(UnicodeDecodeError):
            return value.hex() if _CONTROL_BYTE.search(value) else value.decode()
        return value.hex()

    return pa.array([None if value is None else spelled(value) for value in array.to_pylist()], TEXT)


def has_text_form(array: Any) -> bool:
    """Whether an array can be written as text. A union cannot, for one."""
    try:
        return not pa.types.is_nested(array.type) or as_text(array.slice(0, 1)) is not None
    except pa.ArrowException:
        return False


def kept_text(array: Any, name: str) -> Any:
    """A column that is passed through, as text with "" for null."""
    try:
        return as_text(array).fill_null("")
    except pa.ArrowException as error:
        raise PipelineError(
            f"Column {name} has values of type {array.type}, which have no text form. Convert it, or leave it out."
        ) from error


def count_imprecise(array: Any) -> int:
    """Ids held as floats beyond the range where floats tell whole numbers apart."""
    if not pa.types.is_floating(array.type):
        return 0
    values = to_numbers(array)
    return int(np.count_nonzero(np.abs(values) > 2.0 ** (np.finfo(values.dtype).nmant + 1)))


def to_keys(arrays: Sequence[Any], rows: int, decimal: str = ".") -> tuple[np.ndarray, int]:
    """uint64 [arrays, rows], and the count of ids that a spreadsheet rounded."""
    keys = np.empty((len(arrays), rows), np.uint64)
    if not keys.size:
        return keys, 0
    if rows <= _FEW_ROWS and all(array.type == arrays[0].type for array in arrays) and is_text(arrays[0]):
        return keys, _write_keys(pa.concat_arrays(arrays), decimal, keys.ravel())  # Here the calls are the cost.
    return keys, sum(_write_keys(array, decimal, out) for array, out in zip(arrays, keys, strict=True))


def _write_keys(array: Any, decimal: str, out: np.ndarray) -> int:
    """Returns the count of rounded ids."""
    rounded = 0
    if pa.types.is_dictionary(array.type) and 0 < len(array.dictionary) <= len(array):
        distinct = np.empty(len(array.dictionary), np.uint64)
        if _write_keys(array.dictionary, decimal, distinct):  # Rounded ids are counted by the row.
            return _write_keys(as_text(array), decimal, out)
        distinct.take(number_buffer(array.indices), out=out, mode="clip")
    elif pa.types.is_boolean(array.type):
        np.array([FALSE, TRUE]).take(_bits(array, 1), out=out, mode="clip")
    elif (integers := whole_numbers(array)) is not None:
        out[:] = integers
        keys_of_integers(out, integers.dtype.kind == "i", np.zeros(4, np.uint64))
    else:
        array = array if is_text(array) else as_text(array)
        rounded = parse_keys(*text_buffers(array), ord(decimal), out)
    out[null_positions(array)] = 0
    return rounded


def to_numbers(array: Any, decimal: str = ".", grouping: bool = False) -> np.ndarray:
    """Floats, with NaN where a value is missing and infinity where it is no number. Only floats keep their width."""
    kind = array.type
    if pa.types.is_boolean(kind):
        numbers = _bits(array, 1).astype(np.float64)
    elif pa.types.is_integer(kind) or pa.types.is_floating(kind):
        numbers = number_buffer(array) + 0.0  # The sum turns -0.0 into 0.0, as parsing does.
    elif (digits := _decimal_digits(array)) is not None:
        numbers = digits / POWERS_OF_TEN[kind.scale]
    else:
        array, numbers = array if is_text(array) else as_text(array), np.empty(len(array), np.float64)
        group_mark = ord(".,".replace(decimal, "")) if grouping else -1
        parse_numbers(*text_buffers(array), ord(decimal), group_mark, numbers)
    numbers[null_positions(array)] = np.nan
    return numbers


def is_text(array: Any) -> bool:
    return bool(pa.types.is_string(array.type) or pa.types.is_large_string(array.type))


def whole_numbers(array: Any) -> np.ndarray | None:
    """An array's values as integers, or None unless all are. A null has any value.

    pandas saves ids as floats if one is missing, and some warehouses save all integers as decimals.
    """
    if pa.types.is_integer(array.type):
        return number_buffer(array)
    if pa.types.is_floating(array.type):
        values = number_buffer(array).astype(np.float64)
        values[null_positions(array)] = 0
        return values.astype(np.int64) if _are_whole(values).all() else None
    return _decimal_digits(array) if getattr(array.type, "scale", None) == 0 else None


def _are_whole(values: np.ndarray) -> np.ndarray:
    """Whether each float is read as an integer. Its key and its text must agree on that."""
    return np.asarray((values == np.trunc(values)) & (np.abs(values) < 2.0**63))


def _decimal_digits(array: Any) -> np.ndarray | None:
    """Decimals without their point, as int64. None if they are of another type, or one has over 18 digits."""
    if not pa.types.is_decimal128(array.type) or array.type.scale < 0 or not len(array):
        return None
    words = np.frombuffer(array.buffers()[1], np.int64, 2 * (array.offset + len(array))).reshape(-1, 2)
    low, high = words[array.offset :].T
    fits = (high == low >> 63) & (low > -(10**18)) & (low < 10**18)
    fits[null_positions(array)] = True
    return low if fits.all() else None


def null_positions(array: Any) -> np.ndarray:
    """The positions of the nulls."""
    return np.flatnonzero(_bits(array, 0) == 0) if array.null_count else np.empty(0, np.intp)


def _bits(array: Any, buffer: int) -> np.ndarray:
    """A byte for each bit of one of the array's buffers. The first tells which values are valid."""
    first_byte, first_bit = divmod(array.offset, 8)
    packed = np.frombuffer(array.buffers()[buffer] or b"", np.uint8)[first_byte:]
    return np.unpackbits(packed, count=first_bit + len(array), bitorder="little")[first_bit:]


def number_buffer(array: Any) -> np.ndarray:
    """A view of integers or floats. A null has any value."""
    kind = "f" if pa.types.is_floating(array.type) else "i" if pa.types.is_signed_integer(array.type) else "u"
    data = array.buffers()[1] or b""
    return np.frombuffer(data, f"{kind}{array.type.byte_width}", array.offset + len(array) if len(array) else 0)[
        array.offset :
    ]


def text_buffers(array: Any) -> tuple[np.ndarray, np.ndarray]:
    """The cells of text end to end, as padded bytes and their offsets. A null has any bytes."""
    if not len(array):
        return np.empty(PADDING, np.uint8), np.zeros(1, np.int64)
    _, offset_buffer, data_buffer = array.buffers()
    offset_type = np.int32 if pa.types.is_string(array.type) else np.int64
    offsets = np.frombuffer(offset_buffer, offset_type, array.offset + len(array) + 1)[array.offset :]
    start, stop = int(offsets[0]), int(offsets[-1])
    data = np.empty(stop - start + PADDING, np.uint8)
    data[: stop - start] = np.frombuffer(data_buffer or b"", np.uint8)[start:stop]
    return data, np.subtract(offsets, start, dtype=np.int64)


def is_list_type(kind: Any) -> bool:
    return isinstance(
        kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType | pa.ListViewType | pa.LargeListViewType
    ) and not pa.types.is_map(kind)


def with_items(lists: Any, items: Any) -> Any:
    """Lists of the same lengths, with `items` in place of `lists.flatten()`."""
    import pyarrow.compute as pc

    offsets = np.append(0, np.cumsum(pc.list_value_length(lists).fill_null(0), dtype=np.int64))
    return pa.LargeListArray.from_arrays(offsets, items, mask=lists.is_null())


def _entries(kind: Any) -> Any:
    return pa.struct([kind.key_field.with_name("key"), kind.item_field.with_name("value")])


def _field_of(array: Any, index: int) -> Any:
    if isinstance(array, pa.ChunkedArray):
        return pa.chunked_array([_field_of(chunk, index) for chunk in array.chunks or [array.combine_chunks()]])
    if pa.types.is_map(array.type):
        array = array.cast(pa.list_(_entries(array.type)))
    if is_list_type(array.type):
        return with_items(array, _field_of(array.flatten(), index))
    return array.flatten()[index]


class Leaf(NamedTuple):
    """A column of a table, or a field of one of its structs that is no struct itself."""

    name: str
    column: int
    path: tuple[int, ...]
    """The field's position in each struct on the way to it."""

    def of(self, array: Any) -> Any:
        """This leaf's values, from those of its column. A null struct has null fields."""
        for index in self.path:
            array = _field_of(array, index)
        return array


def leaves(schema: Iterable[Any]) -> list[Leaf]:
    return [leaf for column, field in enumerate(schema) for leaf in _below(Leaf(field.name, column, ()), field.type)]


def _below(parent: Leaf, kind: Any) -> Iterator[Leaf]:
    while is_list_type(kind):
        kind = kind.value_type
    kind = _entries(kind) if pa.types.is_map(kind) else kind
    if not pa.types.is_struct(kind):
        yield parent
        return
    for index, field in enumerate(kind):
        yield from _below(Leaf(f"{parent.name}.{field.name}", parent.column, (*parent.path, index)), field.type)


def flatten(table: Any) -> Any:
    """A table or a record batch, with a column for each field of its structs."""
    found = leaves(table.schema)
    return table.from_arrays([leaf.of(table.column(leaf.column)) for leaf in found], [leaf.name for leaf in found])
