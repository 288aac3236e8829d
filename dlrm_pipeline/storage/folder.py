"""Reading a dataset, run or export folder, so that neither damage nor a replacement can give a wrong answer.

Each folder has a marker: a JSON file with the format's version, a typed record, the size and CRC-32 of each other
file, and a checksum of itself. An open `Folder` is tied to the generation that its marker described. Every read
goes through `Folder.reading`, which checks both the file and the generation.
"""

import json
import os
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from dlrm_pipeline.base import records
from dlrm_pipeline.base.arrays import map_array
from dlrm_pipeline.base.files import crc32_of
from dlrm_pipeline.base.folder_swap import complete_swap
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.storage import migrations

Record = TypeVar("Record")
Result = TypeVar("Result")
Json = dict[str, Any]
_RETRIES = 3


class FolderReplaced(PipelineError):
    """The folder now holds another generation than the one that was opened."""


class DamagedFile(PipelineError):
    """A file of the folder is missing, or is not as it was written."""


@dataclass(frozen=True)
class FileEntry:
    size: int
    crc32: int | None
    """None for a dataset's arrays, which have a checksum for each block of rows."""


@dataclass(frozen=True)
class FolderFormat(Generic[Record]):
    """A kind of folder."""

    kind: str
    marker: str
    version: int
    record_type: type[Record]
    file_names: re.Pattern[str]
    """Matches every file that such a folder may get from us, beside the marker."""
    remedy: str
    """What to do when a path holds no such folder."""
    migrate: Callable[[Json], Json] = dict
    """Turns the marker of any earlier release into today's."""

    @property
    def name(self) -> str:
        return f"dlrm-pipeline {self.kind}"

    @property
    def one(self) -> str:
        """The kind with its article."""
        return f"{'an' if self.kind[0] in 'aeiou' else 'a'} {self.kind}"

    def holds(self, path: Path) -> bool:
        """Whether the path has a marker of this kind. It may still be damaged."""
        try:
            return bool(_read_marker(path / self.marker)[0]["format"] == self.name)
        except (OSError, ValueError, KeyError, TypeError):
            return False


def marker_checksum(content: Json) -> int:
    """A checksum of a marker's values, which does not depend on how the JSON is laid out."""
    values = {key: value for key, value in content.items() if key != "checksum"}
    return zlib.crc32(json.dumps(values, sort_keys=True).encode())


def _read_marker(path: Path) -> tuple[Any, tuple[int, ...]]:
    def read() -> tuple[Any, tuple[int, ...]]:
        complete_swap(path.parent)
        with path.open("rb") as file:
            return json.loads(file.read()), _identity(os.fstat(file.fileno()))

    for _ in range(_RETRIES):
        with suppress(FileNotFoundError):  # A swap may begin just before the file is opened, and remove it.
            return read()
    return read()


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_ctime_ns


class Folder(Generic[Record]):
    """One generation of a folder, as its marker described it when it was opened."""

    def __init__(self, form: FolderFormat[Record], path: Path) -> None:
        self.form, self.path = form, path.resolve()
        try:
            self.content, self._marker_identity = _read_marker(self.path / form.marker)
            self._check_marker()
            self.record = records.from_json(form.record_type, form.migrate(self.content))
            listed = migrations.listed_files(self.content, self.path, form.file_names)
            self.files = records.from_json(dict[str, FileEntry], listed)
        except (FileNotFoundError, NotADirectoryError):
            raise PipelineError(
                f"No {form.kind} at {path}: {path / form.marker} does not exist. {form.remedy}"
            ) from None
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise self.damaged(form.marker, error) from error
        # A run's marker changes with each checkpoint, so a run has an id. Other markers never change.
        self.generation = self.content.get("id") or (marker_checksum(self.content), self.content.get("fingerprint"))

    def _check_marker(self) -> None:
        form, content = self.form, self.content
        if content["format"] != form.name:
            raise ValueError(f"it is not the marker of a {form.kind}")
        if content["format_version"] > form.version:
            raise PipelineError(
                f"{self.path / form.marker} has format version {content['format_version']}, and this release reads up "
                f"to {form.version}. Upgrade dlrm-pipeline to open the newer format."
            )
        if "checksum" in content and content["checksum"] != marker_checksum(content):
            raise ValueError("its checksum does not match")

    def damaged(self, name: str, reason: object) -> DamagedFile:
        if isinstance(reason, OSError) and reason.strerror:
            reason = reason.strerror
        elif isinstance(reason, KeyError):
            reason = f"the key {reason} is missing"
        return DamagedFile(
            f"{self.path / name} is truncated, damaged or missing: {str(reason).splitlines()[0].rstrip('.')}. Copy the "
            f"{self.form.kind} again, or make it anew with --overwrite."
        )

    def current(self) -> "Folder[Record]":
        """The same folder with its marker as it is now. Raises if it was replaced or removed."""
        with suppress(OSError):
            if _identity((self.path / self.form.marker).stat()) == self._marker_identity:
                return self
        if self.form.holds(self.path) and (folder := Folder(self.form, self.path)).generation == self.generation:
            return folder
        raise FolderReplaced(
            f"{self.path} was replaced by another {self.form.kind}, or removed, after it was opened. Open it again."
        )

    @contextmanager
    def reading(self, name: str, errors: tuple[type[Exception], ...] = (), largest: float = np.inf) -> Iterator[Path]:
        """Yield the path of a file after `check`. A failure to read it, or one of `errors`, is reported as damage."""
        signs_of_damage: tuple[type[Exception], ...] = (OSError, ValueError, EOFError, *errors)
        try:
            self._check(name, largest)
            yield self.path / name
        except signs_of_damage as error:
            raise self._failure(name, error) from error
        self.current()

    def check(self, name: str, largest: float = np.inf) -> None:
        """Check that a file is there and has its size, and unless it is over `largest` bytes, its checksum."""
        try:
            self._check(name, largest)
        except (OSError, ValueError) as error:
            raise self._failure(name, error) from error

    def _failure(self, name: str, error: Exception) -> PipelineError:
        """A folder that is replaced by an equal one keeps its generation, but its files are gone for a moment."""
        if self.current() is not self and isinstance(error, FileNotFoundError) and (self.path / name).exists():
            return FolderReplaced(f"{self.path} was replaced while {name} was read. Open it again.")
        return self.damaged(name, error)

    def _check(self, name: str, largest: float = np.inf) -> None:
        size = (self.path / name).stat().st_size
        if (entry := self.files.get(name)) is None:
            return
        if size != entry.size:
            raise ValueError(f"it has {size:,} of {entry.size:,} bytes")
        if entry.crc32 is not None and size <= largest and crc32_of(self.path / name) != entry.crc32:
            raise ValueError("its checksum does not match")

    def read_json(self, name: str, kind: type[Result]) -> Result:
        with self.reading(name) as path:
            return records.from_json(kind, json.loads(path.read_bytes()))

    def map_array(self, name: str, dtype: Any, shape: tuple[int, ...]) -> np.ndarray:
        """The mapping stays valid if the folder is replaced later."""
        with self.reading(name) as path:
            return map_array(path, dtype, shape)


def retry_if_replaced(open_folder: Callable[[], Result]) -> Result:
    """Open the new generation if the folder is replaced while it is being opened."""
    while True:
        with suppress(FolderReplaced):
            return open_folder()
