"""Writing a folder: it is built under a hidden name, flushed to the disk, and then swapped in.

The caller holds the target's lock throughout. Only files that we wrote are ever removed.
"""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from dlrm_pipeline.base import records
from dlrm_pipeline.base.files import crc32_of, files_below, fsync, hidden_sibling, start_writeback, write_json
from dlrm_pipeline.base.folder_swap import swap_in, sync_folders
from dlrm_pipeline.errors import PipelineError, listing
from dlrm_pipeline.storage.folder import DamagedFile, FileEntry, Folder, FolderFormat, marker_checksum

Files = dict[str, FileEntry]


def check_target(form: FolderFormat[Any], target: Path, overwrite: bool, hint: str = "") -> None:
    """Refuse a target unless it is absent, empty, or wholly ours and to be overwritten."""
    ours = _own_files(form, target)
    if ours and not overwrite:
        raise PipelineError(
            f"{target} already holds {form.one}. Pass --overwrite to replace it, {hint}or choose another --out."
        )
    if ours and (foreign := sorted({*files_below(target)} - {*ours})):
        raise PipelineError(
            f"{target} also holds {listing(foreign)}, which dlrm-pipeline did not write. Move that away, "
            "or choose another --out."
        )


def _own_files(form: FolderFormat[Any], target: Path) -> list[str]:
    if not form.holds(target):
        if target.exists() and (not target.is_dir() or files_below(target)):
            raise PipelineError(
                f"{target} exists and is not {form.one} that dlrm-pipeline wrote, or its {form.marker} is missing "
                "or damaged, so it is never replaced. Choose another --out."
            )
        return []
    with suppress(DamagedFile):
        folder = Folder(form, target)
        if folder.content.get("finished", True):
            return [form.marker, *folder.files]
    # An unfinished run and a damaged marker have no full list of their files.
    return [form.marker, *filter(form.file_names.fullmatch, files_below(target))]


def build_path(target: Path) -> Path:
    """Where the next generation of `target` is built."""
    return hidden_sibling(target, "partial")


@contextmanager
def building(form: FolderFormat[Any], target: Path) -> Iterator[Path]:
    """Yield an empty folder that replaces `target` if the block succeeds. The block must write the marker."""
    built = build_path(target)
    shutil.rmtree(built, ignore_errors=True)
    built.mkdir()
    try:
        yield built
        publish(form, built, target)
    finally:
        shutil.rmtree(built, ignore_errors=True)


def record_files(folder: Path, names: Iterable[str] | None = None, checksums: bool = True) -> Files:
    """Flush some files of a folder to the disk, or all of them, and describe them for the marker."""
    files, names = {}, files_below(folder) if names is None else list(names)
    for name in names:
        start_writeback(folder / name)
    for name in names:
        fsync(folder / name)
        files[name] = FileEntry((folder / name).stat().st_size, crc32_of(folder / name) if checksums else None)
    sync_folders(folder, files)
    return files


def write_marker(form: FolderFormat[Any], folder: Path, record: Any, files: Files) -> None:
    content = records.to_json(record) | {
        "format": form.name,
        "format_version": form.version,
        "files": records.to_json(dict(sorted(files.items()))),
    }
    write_json(folder / form.marker, content | {"checksum": marker_checksum(content)})


def publish(form: FolderFormat[Any], built: Path, target: Path) -> None:
    """Swap a complete folder in. Files that the user has added to the target since it was checked stay there."""
    swap_in(built, target.resolve(), form.marker, _own_files(form, target))
