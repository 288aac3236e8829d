"""Safe writes: atomic replacement of a file, locks between jobs, and clear errors when the disk refuses."""

import ctypes
import fcntl
import json
import os
import shutil
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from dlrm_pipeline.base.console import format_bytes
from dlrm_pipeline.base.deflate import zlib
from dlrm_pipeline.errors import NotEnoughRoom, PipelineError

PathLike = str | os.PathLike[str]
_READ_BYTES = 1 << 20
_SECONDS_BETWEEN_FLUSHES = 0.05
_sync_file_range, _SYNC_FILE_RANGE_WRITE = getattr(ctypes.CDLL(None), "sync_file_range", None), 2


def as_path(path: Any, what: str) -> Path:
    """The path that a user gave for `what`, checked so that resolving it later cannot fail."""
    if not isinstance(path, str | os.PathLike):
        raise PipelineError(f"{what} must be a path, not a {type(path).__name__}.")
    try:
        with suppress(FileNotFoundError, NotADirectoryError):
            os.stat(path)
    except (OSError, ValueError) as error:
        raise PipelineError(f"{what} cannot be {path}: {getattr(error, 'strerror', error)}. Check the path.") from error
    return Path(path)


def hidden_sibling(path: Path, suffix: str) -> Path:
    """A hidden name on the same file system as `path`, so that it can be renamed into place.

    It is inside a folder that is a mount point or whose parent is read-only, and beside anything else.
    """
    path = path.resolve()
    if path.is_dir() and (not os.access(path.parent, os.W_OK) or str(path) in mounted_file_systems()):
        return path / f".dlrm-pipeline.{suffix}"
    return path.with_name(f".{path.name}.{suffix}")


def mounted_file_systems() -> dict[str, str]:
    """The type of the file system at each mount point."""
    return {partition.mountpoint: partition.fstype for partition in psutil.disk_partitions(all=True)}


def files_below(folder: Path) -> list[str]:
    """The relative names of all files and links below a folder, except hidden ones."""
    names = []
    for entry in sorted(folder.iterdir()):
        if not entry.name.startswith("."):
            is_folder = entry.is_dir() and not entry.is_symlink()
            names += [f"{entry.name}/{name}" for name in files_below(entry)] if is_folder else [entry.name]
    return names


def link_or_copy(source: Path, target: Path) -> None:
    """Both names may then be those of one file, so it must only ever be replaced, and never changed in place."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target)
    except OSError:  # As between two file systems.
        shutil.copyfile(source, target)
        fsync(target)


def crc32_of(path: Path) -> int:
    checksum = 0
    with path.open("rb", buffering=0) as file:
        while data := file.read(_READ_BYTES):
            checksum = zlib.crc32(data, checksum)
    return checksum


def fsync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # Some network file systems cannot flush a folder, and have no need to.
            raise
    finally:
        os.close(descriptor)


def start_writeback(path: Path) -> None:
    """Have Linux begin to write a file to the disk, without waiting. A later `fsync` then has little left to do."""
    if _sync_file_range:
        with path.open("rb") as file:
            _sync_file_range(file.fileno(), ctypes.c_int64(0), ctypes.c_int64(0), _SYNC_FILE_RANGE_WRITE)


@contextmanager
def flushing(folder: Path) -> Iterator[None]:
    """Flush the files below a folder while the block writes them, so that the flush after it has little left to do.

    `start_writeback` fills the disk's own cache, and only a flush makes the disk empty that.
    """
    finished, flushed_at = threading.Event(), dict[str, int]()

    def flush() -> None:
        pause = _SECONDS_BETWEEN_FLUSHES
        while not finished.wait(pause):
            started = time.thread_time()
            modified = {name: (folder / name).stat().st_mtime_ns for name in files_below(folder)}
            pause = max(_SECONDS_BETWEEN_FLUSHES, 20 * (time.thread_time() - started))  # There may be thousands.
            for name in modified:
                if flushed_at.get(name) != modified[name] and not finished.is_set():
                    flushed_at[name] = modified[name]
                    fsync(folder / name)

    with ThreadPoolExecutor(1) as thread:
        flushed = thread.submit(flush)
        try:
            yield
        finally:
            finished.set()
        flushed.result()  # The system reports a failed write to one flush only.


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to. It replaces `path` only if the block succeeds, and is on the disk by then."""
    path, partial = path.resolve(), hidden_sibling(path, "partial")
    try:
        yield partial
        fsync(partial)
        partial.replace(path)
        fsync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(content, indent=1, allow_nan=False) + "\n")


_held_locks: set[int] = set()


def _drop_inherited_locks() -> None:
    # A forked loader worker outlives a killed parent by seconds, and would keep its folder locked.
    while _held_locks:
        os.close(_held_locks.pop())


os.register_at_fork(after_in_child=_drop_inherited_locks)


@contextmanager
def locked(target: Path, wait: bool = False) -> Iterator[None]:
    """Keep other jobs from writing the file or folder `target`, and turn write failures into clear errors."""
    with writing_to(target):
        path = hidden_sibling(target, "lock")
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = _acquire(path, target, wait)
        _held_locks.add(descriptor)
        try:
            yield
        finally:
            path.unlink(missing_ok=True)
            _held_locks.discard(descriptor)
            os.close(descriptor)


def _acquire(path: Path, target: Path, wait: bool) -> int:
    while True:
        descriptor = os.open(path, os.O_CREAT | os.O_RDWR, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            os.close(descriptor)
            raise PipelineError(
                f"Another job is writing {target}. Wait for it to end, or choose another --out."
            ) from None
        # The previous holder removes the file when it ends, and a lock on a removed file excludes no one.
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                return descriptor
        os.close(descriptor)


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error, ConnectionError):
            raise
        remedy = "Free some space, fix the permissions, or choose another place."
        explained = PipelineError(f"Cannot write {path}: {error}. {remedy}")
        explained.on_every_rank = getattr(error, "on_every_rank", False)
        raise explained from error


def require_space(folder: Path, needed: int, purpose: str, remedy: str) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise NotEnoughRoom(
            f"{purpose} needs about {format_bytes(needed)} of disk space, and {folder} has "
            f"{format_bytes(free)} free. {remedy}"
        )
