"""The flags that name columns, parsed."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.options.data import NAMED_DELIMITERS, PreprocessOptions
from dlrm_pipeline.reading.binding import find_column
from dlrm_pipeline.schema import FORMS

_SEPARATORS = NAMED_DELIMITERS | {"caret": "^"}
_LIST_ENTRY = re.compile(
    rf"(?P<name>.+?):(?P<length>[0-9]{{1,9}})(?::(?P<end>first|last))?(?::(?P<mark>{'|'.join(_SEPARATORS)}|[\W_]+?))?"
    r"(?::(?P<later_end>first|last))?",
    re.DOTALL,
)


class Flag(NamedTuple):
    """One column that a flag names."""

    name: str
    option: str
    form: str = ""
    max_length: int = 1
    last: bool = False
    item: str = ""
    """For a history."""

    @property
    def role(self) -> str:
        return "weight" if self.option == "impressions" else self.option


def role_flags(options: PreprocessOptions, columns: Sequence[str] = ()) -> list[Flag]:
    """`columns` are those of the input, since the name of a label may hold a comma."""
    flags = [
        Flag(name, role) for role in ("dense", "categorical", "vector", "ignore") for name in getattr(options, role)
    ]
    for entry in options.label:
        names = entry.split(",") if "," in entry and find_column(entry, columns) is None else [entry]
        flags += [Flag(name.strip(), "label") for name in names if name.strip()]
    flags += [Flag(name, "target") for name in options.target]
    flags += [Flag(name, option) for option in ("weight", "impressions") if (name := getattr(options, option))]
    flags += map(_history_flag, options.history)
    flags += [_list_flag(entry, role) for role in ("list", "text") for entry in getattr(options, role)]
    for entry in options.time:
        name, _, form = entry.rpartition(":")
        flags.append(Flag(name, "time", form) if name and form in FORMS["time"] else Flag(entry, "time"))
    return flags


def _list_flag(entry: str, role: str) -> Flag:
    found = _LIST_ENTRY.fullmatch(entry)
    if not found or (role == "text" and found["mark"]):
        examples = "tags:8, tags:8:comma or history:20:last" if role == "list" else "title:8 or title:8:last"
        raise PipelineError(f"--{role} takes each column with its maximum length, as in {examples}, not {entry!r}.")
    separator = _SEPARATORS.get(found["mark"], found["mark"] or "")
    return Flag(found["name"], role, separator, int(found["length"]), "last" in (found["end"], found["later_end"]))


def _history_flag(entry: str) -> Flag:
    name, _, rest = entry.partition("=")
    found = _LIST_ENTRY.fullmatch(rest)
    if not name or not found or found["end"] or found["later_end"]:
        raise PipelineError(
            "--history takes the column, the column of its items and its maximum length, as in viewed=item_id:20 or "
            f"viewed=item_id:20:space, not {entry!r}."
        )
    return _list_flag(rest, "history")._replace(name=name.strip(), item=found["name"].strip())


def named_columns(options: PreprocessOptions) -> list[str]:
    """Every column name that the flags mention."""
    return [*(flag.name for flag in role_flags(options)), *options.label, *options.keep]


def named_times(options: PreprocessOptions) -> list[str]:
    return [flag.name for flag in role_flags(options) if flag.role == "time"]
