"""What users see: messages, progress, and tables that read well as text, as HTML and as DataFrames."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from html import escape
from typing import Any

SECONDS_BETWEEN_LINES = 10.0


def printable(text: str) -> str:
    """Column names and values come from users' files, so control characters are escaped.

    So are characters that the output's encoding lacks.
    """
    text = "".join(letter if letter.isprintable() or letter == "\n" else repr(letter)[1:-1] for letter in text)
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def format_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} {unit}" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def format_table(header: Sequence[str], rows: Sequence[Sequence[object]], text_columns: int = 1) -> str:
    """Aligned columns: the first `text_columns` to the left, the rest to the right."""
    cells = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(len(row[index]) for row in cells) for index in range(len(header))]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if index < text_columns else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    )


@dataclass
class Console:
    quiet: bool = False

    def say(self, message: str = "") -> None:
        if not self.quiet:
            print(printable(message), flush=True)

    def progress(self, title: str, total: int | None, unit: str, done: int = 0) -> "Progress":
        return Progress(self, title, total, unit, done)

    def open_bar(self, title: str, total: int | None, unit: str, done: int) -> Any:
        """A tqdm bar, or None where none can be shown."""
        if self.quiet or not (sys.stderr.isatty() or _is_in_notebook()):
            return None
        return _bar_class()(desc=title, total=total, initial=done, unit=f" {unit}", unit_scale=True, leave=False)

    def close_bar(self, bar: Any) -> None:
        bar.close()

    @contextmanager
    def as_one_bar(self) -> Iterator["Console"]:
        """In a notebook, a console that shows all of a long job as one bar. Elsewhere, this one."""
        if self.quiet or not _is_in_notebook():
            yield self
            return
        console = _OneBar()
        try:
            yield console
        except (KeyboardInterrupt, SystemExit):
            self.say(console.last_message)  # It says how to go on.
            raise
        finally:
            if console.bar is not None:
                console.bar.close()


class _OneBar(Console):
    """Prints no lines, and gives each stage the same bar."""

    bar: Any = None
    last_message = ""

    def say(self, message: str = "") -> None:
        self.last_message = message

    def open_bar(self, title: str, total: int | None, unit: str, done: int) -> Any:
        if self.bar is None:
            self.bar = super().open_bar(title, total, unit, done)
        else:
            self.bar.set_description(title, refresh=False)
            self.bar.reset(total)
            self.bar.update(done)
        return self.bar

    def close_bar(self, bar: Any) -> None:
        """It stays for the next stage."""


def _is_in_notebook() -> bool:
    return "ipykernel" in sys.modules


class Progress:
    """A bar on a terminal or in Jupyter, and a line now and then when output is redirected."""

    def __init__(self, console: Console, title: str, total: int | None, unit: str, done: int) -> None:
        self.console, self.title, self.total, self.unit = console, title, total, unit
        self.first = self.done = done
        self.started = self.last_line = time.monotonic()
        self.bar = console.open_bar(title, total, unit, done)

    def advance(self, amount: int, note: str = "") -> None:
        self.done += amount
        if self.bar is not None:
            self.bar.set_postfix_str(note, refresh=False)
            self.bar.update(amount)
        elif time.monotonic() - self.last_line >= SECONDS_BETWEEN_LINES:
            self.last_line = time.monotonic()
            self.console.say(self._line(note))

    def say(self, message: str) -> None:
        if self.bar is not None:
            self.bar.clear()
        self.console.say(message)

    def _line(self, note: str) -> str:
        rate = max(self.done - self.first, 1) / (self.last_line - self.started)
        parts = [f"{self.done:,} {self.unit}", f"{rate:,.0f} {self.unit}/s", note]
        if self.total:
            minutes, seconds = divmod(int((self.total - self.done) / rate), 60)
            parts += [f"{self.done / self.total:.0%} done", f"{minutes}:{seconds:02} left"]
        return f"{self.title}: " + ", ".join(part for part in parts if part)

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self.bar is not None:
            self.console.close_bar(self.bar)


def _bar_class() -> Any:
    import warnings

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Without ipywidgets tqdm warns, then draws a plain text bar.
        from tqdm.auto import tqdm

    # tqdm's monitor is a thread, which does not mix with forked loader workers.
    return type("Bar", (tqdm,), {"monitor_interval": 0})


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
