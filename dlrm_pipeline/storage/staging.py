"""Copying a dataset from slow shared storage to a local disk."""

import re
import shutil
from contextlib import suppress
from pathlib import Path

from dlrm_pipeline.base import files
from dlrm_pipeline.base.console import Console, format_bytes
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.storage import writing
from dlrm_pipeline.storage.dataset import DATASET, Data, open_data

_READ_BYTES = 16 << 20
_NETWORK_TYPES = re.compile(r"nfs\d?|lustre|cifs|smb3?|smbfs|gpfs|beegfs|ceph|panfs|wekafs|afs|9p|glusterfs|fuse\..+")


def stage(data: Data, cache: Path, console: Console) -> Data:
    """The dataset's copy under `cache`, made now unless it is there. Jobs that start together wait for one."""
    copy = cache / data.fingerprint
    with files.locked(copy, wait=True):
        with suppress(PipelineError):
            if (staged := open_data(copy)).fingerprint == data.fingerprint:
                console.say(f"Using the copy in {copy}.")
                return staged
        writing.check_target(DATASET, copy, overwrite=True)
        with writing.building(DATASET, copy) as built:
            _copy_files(data, built, console, copy)
    return open_data(copy)


def _copy_files(data: Data, built: Path, console: Console, final: Path) -> None:
    source = data.current_path()
    names = [DATASET.marker, *filter(DATASET.file_names.fullmatch, files.files_below(source))]
    size = sum((source / name).stat().st_size for name in names)
    files.require_space(final.parent, size, "Staging the dataset", "Choose another --cache-dir, or leave it out.")
    console.say(f"Copying {format_bytes(size)} to {final}.")
    with console.progress("copy", size, "bytes") as progress:
        for name in names:
            (built / name).parent.mkdir(exist_ok=True)
            with (source / name).open("rb") as reader, (built / name).open("wb") as writer:
                shutil.copyfileobj(reader, writer, _READ_BYTES)
            progress.advance((built / name).stat().st_size)
    data.folder.current()  # Raises if the dataset was replaced meanwhile.
    writing.record_files(built, checksums=False)


def network_file_system(path: Path) -> str | None:
    """The type of the file system that holds `path`, if it is one reached over a network."""
    mounts, path = files.mounted_file_systems(), path.resolve()
    kind = next((mounts[str(folder)] for folder in (path, *path.parents) if str(folder) in mounts), "")
    return kind if _NETWORK_TYPES.fullmatch(kind) else None
