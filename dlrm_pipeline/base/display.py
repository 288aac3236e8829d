"""Tables that read well as terminal text, as HTML and as DataFrames."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

from dlrm_pipeline.base.console import format_table


def percent(share: float) -> str:
    return f"{share:.2%}"


@dataclass(frozen=True)
class DisplayTable:
    formats: dict[str, Callable[[Any], str]]
    """Each column's heading, and how its values are written."""
    rows: list[list[Any]]
    text_columns: int = 1
    absent: str = "-"

    def _cells(self) -> list[list[str]]:
        writers = self.formats.values()
        return [
            [self.absent if value is None else write(value) for write, value in zip(writers, row, strict=True)]
            for row in self.rows
        ]

    def __str__(self) -> str:
        return format_table(list(self.formats), self._cells(), self.text_columns)

    def html(self) -> str:
        def row(tag: str, cells: Sequence[str]) -> str:
            sides = ("left" if index < self.text_columns else "right" for index in range(len(cells)))
            items = (
                f'<{tag} style="text-align:{side}">{escape(cell)}</{tag}>'
                for cell, side in zip(cells, sides, strict=True)
            )
            return f"<tr>{''.join(items)}</tr>"

        body = "".join(row("td", cells) for cells in self._cells())
        # The classes keep a notebook from reading dollar signs as mathematics.
        return f'<table class="tex2jax_ignore mathjax_ignore">{row("th", list(self.formats))}{body}</table>'

    def frame(self) -> Any:
        import pandas

        return pandas.DataFrame(self.rows, columns=list(self.formats)).set_index(next(iter(self.formats)))


class Summary:
    """Some tables and notes shown together. Each table is also an attribute, as a DataFrame."""

    def __init__(self, tables: dict[str, DisplayTable], notes: Sequence[str] = ()) -> None:
        self._tables, self.notes = tables, list(notes)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._tables:
            raise AttributeError(name)
        return self._tables[name].frame()

    def __dir__(self) -> list[str]:
        return [*self._tables, "notes"]

    def __repr__(self) -> str:
        parts = [str(table) for table in self._tables.values() if table.rows]
        return "\n\n".join(parts + (["\n".join(self.notes)] if self.notes else []))

    def _repr_html_(self) -> str:
        tables = "".join(table.html() for table in self._tables.values() if table.rows)
        return tables + "".join(f"<p>{escape(note)}</p>" for note in self.notes)
