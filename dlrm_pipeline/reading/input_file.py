"""The files that sources read: on this machine, in object storage or inside an archive."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any


class InputFile(ABC):
    """It is pickled for a cluster's workers, and several threads open it at once."""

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
