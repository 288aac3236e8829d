"""The files that sources read, wherever they are stored, and what their names say."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from urllib.parse import unquote


class InputFile(ABC):
    """A file to read. It is pickled for a cluster's workers, and several threads open it at once."""

    name: str
    """What messages call it."""
    size: int
    random_access: bool = True
    """False where a seek costs as much as reading all that comes before."""

    @abstractmethod
    def identity(self) -> Any:
        """JSON that changes when the content does."""

    @abstractmethod
    def open(self) -> AbstractContextManager[Any]:
        """A buffered, seekable binary file. Its failures are OSErrors."""


class LocalFile(InputFile):
    def __init__(self, path: Path) -> None:
        self.name, self.path, self.size = str(path), path.absolute(), path.stat().st_size

    def identity(self) -> Any:
        status = self.path.stat()
        return [str(self.path.resolve()), status.st_size, status.st_mtime_ns]

    def open(self) -> AbstractContextManager[Any]:
        return self.path.open("rb")


# Markers, checksums and notes for people, and the descriptions that Hugging Face datasets save beside their rows.
_NOT_A_LOG = re.compile(
    r"[._].*|(readme|licen[cs]e)(?!.*\.(csv|tsv|jsonl?|parquet|arrow)\b).*|.*\.(md|crc|toml)|.*_\$folder\$"
    r"|(dataset_info|dataset_dict|state)\.json|thumbs\.db|desktop\.ini",
    re.IGNORECASE,
)
_HIDDEN_FOLDER = re.compile(r"\..*|_[^=]*")


def is_log(path: str) -> bool:
    """`path` is relative to the folder that was given. A partition such as `_date=1` is not a hidden folder."""
    *folders, name = path.split("/")
    return not _NOT_A_LOG.fullmatch(name) and not any(map(_HIDDEN_FOLDER.fullmatch, folders))


def natural_order(path: object) -> list[Any]:
    """Sorts day_2 before day_10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]{1,30})", str(path)))]


def partition_values(folders: Iterable[str]) -> dict[str, str]:
    """The columns in folder names such as `day=3`."""
    pairs = [folder.split("=", 1) for folder in folders if "=" in folder[1:]]
    return {unquote(name): unquote(value).replace("__HIVE_DEFAULT_PARTITION__", "") for name, value in pairs}
