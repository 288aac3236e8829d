"""The flags that name columns, parsed."""

import re
from typing import NamedTuple

from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.options.data import NAMED_DELIMITERS, PreprocessOptions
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

    @property
    def role(self) -> str:
        return "weight" if self.option == "impressions" else self.option


def role_flags(options: PreprocessOptions) -> list[Flag]:
    flags = [
        Flag(name, role) for role in ("dense", "categorical", "vector", "ignore") for name in getattr(options, role)
    ]
    flags += [Flag(name, option) for option in ("label", "weight", "impressions") if (name := getattr(options, option))]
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


def named_columns(options: PreprocessOptions) -> list[str]:
    """Every column name that the flags mention."""
    return [*(flag.name for flag in role_flags(options)), *options.keep]


def named_times(options: PreprocessOptions) -> list[str]:
    return [flag.name for flag in role_flags(options) if flag.role == "time"]
