"""RecBole's headers, in which each name ends in its type: `user_id:token`, `price:float`, `genres:token_seq`."""

import re
from collections.abc import Sequence

from dlrm_pipeline.reading.naming import LABEL_NAMES
from dlrm_pipeline.schema import Column

_TYPED = re.compile(r"(.+):(token|token_seq|float|float_seq)")


def is_typed(header: Sequence[str]) -> bool:
    return all(map(_TYPED.fullmatch, header))


def bare_name(name: str) -> str:
    return found[1] if (found := _TYPED.fullmatch(name)) else name


def parse(header: Sequence[str]) -> tuple[list[str], tuple[Column, ...]]:
    """The names without their types, and the roles that the types settle.

    RecBole has no type for a label or a time, and does not say how long a sequence of floats is.
    """
    names, declared = list(map(bare_name, header)), []
    for name, typed in zip(names, header, strict=True):
        if name.lower() in LABEL_NAMES or name.lower() == "timestamp":
            continue
        if typed.endswith(":token"):
            declared.append(Column(name, "categorical"))
        elif typed.endswith(":token_seq"):
            declared.append(Column(name, "list", " "))
        elif typed.endswith(":float"):
            declared.append(Column(name, "dense"))
    return names, tuple(declared)
