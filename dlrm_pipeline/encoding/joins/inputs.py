"""Inputs as sources that have the columns of their side tables."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from dlrm_pipeline.options.data import ReadOptions
from dlrm_pipeline.reading.binding import find_column, names_by_position, spelled_as
from dlrm_pipeline.reading.inputs import open_inputs
from dlrm_pipeline.reading.source import Source
from dlrm_pipeline.schema import INPUT_ROLES, Column

if TYPE_CHECKING:
    from dlrm_pipeline.encoding.joins.table import SideTable


def open_joined(
    inputs: Any,
    tables: Sequence["SideTable"],
    options: ReadOptions,
    expected: Collection[str],
    known: Sequence[Column],
    **keywords: Any,
) -> list[list[Source]]:
    """As `open_inputs`. `known` holds the columns of the schema, if there is one yet."""
    if not tables:
        return open_inputs(inputs, options, expected, known=known, **keywords)
    added = {name for table in tables for name in table.added}
    own = [column for column in known if column.name not in added]
    expected = [*expected, *(table.key for table in tables), *(column.name for column in known)]
    groups = open_inputs(inputs, options, expected, known=own, **keywords)
    for source in (source for group in groups for source in group if own and not source.named):
        _name_by_position(source, (own, known))
    if not known:
        _spell_as_in(groups[0][0], tables)
    return [[_joined(source, tables, known) for source in group] for group in groups]


def _name_by_position(source: Source, layouts: Sequence[Sequence[Column]]) -> None:
    """Rows with no header come without the tables' columns, or with all of them."""
    for columns in layouts:
        names = names_by_position(columns, tuple(source.columns))
        if any(column.name in names for column in columns):
            source.columns, source.named = list(names), True
            return


def _spell_as_in(source: Source, tables: Sequence["SideTable"]) -> None:
    """Names match in any case. The schema will have those of the first input, so the tables take them too."""
    names = list(source.columns)
    for table in tables:
        table.key = spelled_as(table.key, names)
        table.columns = {spelled_as(name, names): own for name, own in table.columns.items()}
        names += table.columns


def _joined(source: Source, tables: Sequence["SideTable"], known: Sequence[Column]) -> Source:
    from dlrm_pipeline.encoding.joins.source import JoinedSource

    needed = {column.name for column in known if column.role in INPUT_ROLES}
    for table in tables:
        lacking = [name for name in table.columns if name in needed and find_column(name, source.columns) is None]
        # Rows that were joined elsewhere need no key.
        if lacking or not known or find_column(table.key, source.columns) is not None:
            source = JoinedSource(source, table)
    return source
