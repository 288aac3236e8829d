"""Replacing some files of a folder with others, in one atomic step.

The folder itself stays, since it may be a mount point or hold files of the user's. The new files are built elsewhere,
and one rename to `FOLDER/.incoming` commits them. The old files are then removed and the new ones moved up. If a crash
interrupts that, whoever opens the folder next completes it.
"""

import fcntl
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dlrm_pipeline.base.files import files_below, fsync, write_json, writing_to

_INCOMING, _JOURNAL = ".incoming", ".journal"


def swap_in(built: Path, folder: Path, marker: str, old_files: list[str]) -> None:
    """Put the files of `built` in place of `old_files`. The file `marker` is removed first and arrives last."""
    if not folder.exists():
        built.rename(folder)
        fsync(folder.parent)
        return
    write_json(built / _JOURNAL, {"marker": marker, "remove": sorted({*old_files} - {*files_below(built)})})
    shutil.rmtree(folder / _INCOMING, ignore_errors=True)  # With no journal, it is what a finished swap left.
    with _locked_journal(built / _JOURNAL):
        built.rename(folder / _INCOMING)
        fsync(folder)
        _move_up(folder)


def complete_swap(folder: Path) -> None:
    """Wait for a swap that is under way, or complete one that was interrupted."""
    journal = folder / _INCOMING / _JOURNAL
    if os.path.exists(journal):
        with writing_to(folder), suppress(FileNotFoundError), _locked_journal(journal):
            _move_up(folder)


@contextmanager
def _locked_journal(journal: Path) -> Iterator[None]:
    writable = os.access(journal, os.W_OK)  # Over NFS, an exclusive lock needs a file that is open for writing.
    with journal.open("r+b" if writable else "rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX if writable else fcntl.LOCK_SH)
        if not os.path.samestat(os.fstat(file.fileno()), journal.stat()):
            raise FileNotFoundError(journal)  # That swap ended while this process waited, and another has begun.
        yield


def _move_up(folder: Path) -> None:
    incoming = folder / _INCOMING
    journal = json.loads((incoming / _JOURNAL).read_bytes())
    new_files = sorted(files_below(incoming), key=lambda name: name == journal["marker"])
    # All old files go before any new one comes, so that a program that opens them by name never gets a mixture.
    present = set(files_below(folder))
    remove_files(folder, [name for name in (*reversed(new_files), *journal["remove"]) if name in present])
    for name in new_files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (incoming / name).rename(folder / name)
    sync_folders(folder, new_files)
    for entry in incoming.iterdir():  # Empty folders, and any temporary files of a writer that was killed.
        if entry.name != _JOURNAL:
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
    (incoming / _JOURNAL).unlink()
    with suppress(OSError):
        incoming.rmdir()


def remove_files(folder: Path, names: list[str]) -> None:
    """Remove these files, and the subfolders that they leave empty."""
    for name in names:
        (folder / name).unlink(missing_ok=True)
    for parent in {(folder / name).parent for name in names} - {folder}:
        with suppress(OSError):
            parent.rmdir()


def sync_folders(folder: Path, names: Iterable[str]) -> None:
    """Flush the folder and the subfolders that hold these files, so that their names survive a power cut."""
    for parent in (*{(folder / name).parent for name in names} - {folder}, folder):
        fsync(parent)
