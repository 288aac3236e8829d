"""Arrow structs as plain columns: the field `b` of the struct `a` is the column `a.b`."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa


class Leaf(NamedTuple):
    """A column of a table, or a field of one of its structs that is no struct itself."""

    name: str
    column: int
    path: tuple[int, ...]
    """The field's position in each struct on the way to it."""

    def of(self, array: Any) -> Any:
        """Its values, given those of its column. A null struct has null fields."""
        for index in self.path:
            array = array.flatten()[index]
        return array


def leaves(schema: Iterable[Any]) -> list[Leaf]:
    return [leaf for column, field in enumerate(schema) for leaf in _below(Leaf(field.name, column, ()), field.type)]


def _below(parent: Leaf, kind: Any) -> Iterator[Leaf]:
    if not pa.types.is_struct(kind):
        yield parent
        return
    for index, field in enumerate(kind):
        yield from _below(Leaf(f"{parent.name}.{field.name}", parent.column, (*parent.path, index)), field.type)


def flatten(table: Any) -> Any:
    """A table or a record batch, with a column for each field of its structs."""
    found = leaves(table.schema)
    return table.from_arrays([leaf.of(table.column(leaf.column)) for leaf in found], [leaf.name for leaf in found])
