"""What users see while they wait: messages, tables and progress."""

import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Console:
    quiet: bool = False

    def say(self, message: str = "") -> None:
        if not self.quiet:
            print(printable(message), flush=True)

    def progress(self, title: str, total: int | None, unit: str, done: int = 0) -> "Progress":
        return Progress(self, title, total, unit, done)


class Progress:
    """A bar on a terminal or in Jupyter, and a line now and then when output is redirected."""

    def __init__(self, console: Console, title: str, total: int | None, unit: str, done: int) -> None:
        self.console, self.title, self.total, self.unit = console, title, total, unit
        self.first = self.done = done
        self.started = self.last_line = time.monotonic()
        self.bar: Any = None
        if not console.quiet and (sys.stderr.isatty() or "ipykernel" in sys.modules):
            self.bar = _bar_class()(
                desc=title, total=total, initial=done, unit=f" {unit}", unit_scale=True, leave=False
            )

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
            self.bar.close()


def _bar_class() -> Any:
    import warnings

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Without ipywidgets tqdm warns, then draws a plain text bar.
        from tqdm.auto import tqdm

    # tqdm's monitor is a thread, which does not mix with forked loader workers.
    return type("Bar", (tqdm,), {"monitor_interval": 0})
