"""Writing folders safely: one job at a time, all or nothing, and never over someone else's files."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dlrm_pipeline.base.console import format_bytes
from dlrm_pipeline.errors import PipelineError, listing

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class FolderFormat:
    """A kind of folder that the product writes, known by the JSON file that marks it."""

    kind: str
    marker: str
    version: int
    entries: tuple[str, ...]
    """Glob patterns for all that the product puts in such a folder."""
    remedy: str
    is_renamed: bool = True
    """Whether it is built elsewhere and renamed into place."""

    @property
    def stamp(self) -> dict[str, Any]:
        return {"format": f"dlrm-pipeline {self.kind}", "format_version": self.version}

    def holds(self, folder: Path) -> bool:
        try:
            return bool(json.loads((folder / self.marker).read_bytes())["format"] == self.stamp["format"])
        except (OSError, ValueError, KeyError, TypeError):
            return False

    def read(self, folder: Path) -> dict[str, Any]:
        if not self.holds(folder):
            found = "is damaged" if (folder / self.marker).exists() else "does not exist"
            raise PipelineError(f"No {self.kind} at {folder}: {folder / self.marker} {found}. {self.remedy}")
        content = read_json(folder / self.marker)
        if content["format_version"] > self.version:
            raise PipelineError(
                f"{folder} has format version {content['format_version']}, and this release reads up to "
                f"{self.version}. Upgrade dlrm-pipeline to open the newer format."
            )
        return content

    def write(self, folder: Path, content: dict[str, Any]) -> None:
        write_json(folder / self.marker, content | self.stamp)

    def owns(self, entry: Path) -> bool:
        return any(entry.match(pattern) for pattern in (self.marker, *self.entries, ".*.partial"))

    def check_target(self, folder: Path, overwrite: bool, hint: str = "") -> None:
        """Refuse a target unless it is absent, empty, or ours and to be overwritten."""
        if self.is_renamed and folder.exists() and (folder.resolve().is_mount() or folder.samefile(".")):
            raise PipelineError(f"{folder} is a mount point or the current folder. Give --out a new folder inside it.")
        if not folder.exists() or (folder.is_dir() and not any(map(_is_content, folder.iterdir()))):
            return
        if not self.holds(folder):
            raise PipelineError(
                f"{folder} exists and is not a {self.kind} that dlrm-pipeline wrote, so it is never "
                "replaced. Choose another --out."
            )
        if not overwrite:
            raise PipelineError(
                f"{folder} already holds a {self.kind}. Pass --overwrite to replace it, {hint}or choose another --out."
            )
        if foreign := [entry.name for entry in folder.iterdir() if not self.owns(entry)]:
            raise PipelineError(
                f"{folder} also holds {listing(foreign)}, which dlrm-pipeline did not write. Move that away, "
                "or choose another --out."
            )


def _is_content(entry: Path) -> bool:
    return not entry.match(".*.partial")


def beside(path: Path, suffix: str) -> Path:
    """A hidden neighbour, which is on the same file system and so can be renamed into place."""
    path = path.resolve()
    return path.with_name(f".{path.name}.{suffix}")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise PipelineError(f"Cannot read {path}: {error}. Copy the folder again, or make it anew.") from error


def write_json(path: Path, content: Any) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(content, indent=1, allow_nan=False) + "\n")
        flush_to_disk(partial)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to. It takes the place of `path` only if the block ends well."""
    partial = beside(path, "partial")
    try:
        yield partial
        partial.replace(path.resolve())
    finally:
        partial.unlink(missing_ok=True)


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(finished: Path, target: Path) -> None:
    """Put a finished folder in place of `target`. `locked` undoes a kill between the two renames."""
    target, old = target.resolve(), beside(target, "old")
    if target.exists():
        target.rename(old)
    finished.rename(target)
    shutil.rmtree(old, ignore_errors=True)


@contextmanager
def building(target: Path) -> Iterator[Path]:
    """Yield an empty folder that replaces `target` if the block ends well. The caller holds the lock."""
    partial = beside(target, "partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        yield partial
        publish(partial, target)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


_held_locks: set[int] = set()


def _drop_inherited_locks() -> None:
    # A forked loader worker outlives a killed parent by seconds, and would keep its folder locked.
    while _held_locks:
        os.close(_held_locks.pop())


os.register_at_fork(after_in_child=_drop_inherited_locks)


@contextmanager
def locked(folder: Path, wait: bool = False) -> Iterator[None]:
    """Hold `folder` against other jobs, and turn failures to write into clear errors."""
    with writing_to(folder):
        path = beside(folder, "lock")
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = _acquire(path, folder, wait)
        _held_locks.add(descriptor)
        try:
            _recover(folder)
            yield
        finally:
            path.unlink(missing_ok=True)
            _held_locks.discard(descriptor)
            os.close(descriptor)


def _acquire(path: Path, folder: Path, wait: bool) -> int:
    while True:
        descriptor = os.open(path, os.O_CREAT | os.O_RDWR, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            os.close(descriptor)
            raise PipelineError(
                f"Another job is writing {folder}. Wait for it to end, or choose another --out."
            ) from None
        # The last holder removes the file as it leaves, and a lock on a removed file excludes no one.
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                return descriptor
        os.close(descriptor)


def _recover(folder: Path) -> None:
    old = beside(folder, "old")
    if old.exists() and not folder.exists():
        old.rename(folder.resolve())
    shutil.rmtree(old, ignore_errors=True)


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error, ConnectionError):
            raise
        raise PipelineError(
            f"Cannot write {path}: {error}. Free some space, mend the permissions, or choose another place."
        ) from error


def require_space(folder: Path, needed: int, purpose: str, remedy: str) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise PipelineError(
            f"{purpose} needs about {format_bytes(needed)} of disk space, and {folder} has "
            f"{format_bytes(free)} free. {remedy}"
        )
