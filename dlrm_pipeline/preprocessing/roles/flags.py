"""The flags that name columns, parsed."""

from collections.abc import Sequence

from dlrm_pipeline import registry
from dlrm_pipeline.columns.column import Flag, role_class
from dlrm_pipeline.options.preprocessing import PreprocessOptions
from dlrm_pipeline.reading.binding import find_column


def role_flags(options: PreprocessOptions, columns: Sequence[str] = ()) -> list[Flag]:
    """A role's flag is the option of its name. `columns` are the input's, since a label's name may hold a comma."""
    flags: list[Flag | None] = []
    for entry in options.label:
        names = entry.split(",") if "," in entry and find_column(entry, columns) is None else [entry]
        flags += [Flag(name.strip(), "label") for name in names if name.strip()]
    flags += [Flag(name, option) for option in ("weight", "impressions") if (name := getattr(options, option))]
    for role in (role for role in registry.ROLES if role not in ("label", "weight")):
        given = getattr(options, role, None) or ()
        flags += [role_class(role).parse_flag(entry) for entry in ([given] if isinstance(given, str) else given)]
    return [flag for flag in flags if flag]


def named_columns(options: PreprocessOptions) -> list[str]:
    """Every column name that the flags mention."""
    return [*(flag.name for flag in role_flags(options)), *options.label, *options.keep]


def named_times(options: PreprocessOptions) -> list[str]:
    return [flag.name for flag in role_flags(options) if flag.role == "time"]
