"""Arrow structs as plain columns: the field `b` of the struct `a` is the column `a.b`.

A list of structs gives a list for each field.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa


def is_list_type(kind: Any) -> bool:
    return isinstance(
        kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType | pa.ListViewType | pa.LargeListViewType
    ) and not pa.types.is_map(kind)


def with_items(lists: Any, items: Any) -> Any:
    """Lists of the same lengths, with `items` in place of `lists.flatten()`."""
    import pyarrow.compute as pc

    offsets = np.append(0, np.cumsum(pc.list_value_length(lists).fill_null(0), dtype=np.int64))
    return pa.LargeListArray.from_arrays(offsets, items, mask=lists.is_null())


def _field_of(array: Any, index: int) -> Any:
    if isinstance(array, pa.ChunkedArray):
        return pa.chunked_array([_field_of(chunk, index) for chunk in array.chunks or [array.combine_chunks()]])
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
    if not pa.types.is_struct(kind):
        yield parent
        return
    for index, field in enumerate(kind):
        yield from _below(Leaf(f"{parent.name}.{field.name}", parent.column, (*parent.path, index)), field.type)


def flatten(table: Any) -> Any:
    """A table or a record batch, with a column for each field of its structs."""
    found = leaves(table.schema)
    return table.from_arrays([leaf.of(table.column(leaf.column)) for leaf in found], [leaf.name for leaf in found])
