"""Copying a dataset from slow shared storage to a local disk."""

import re
import shutil
from contextlib import suppress
from pathlib import Path

from dlrm_pipeline.base import files
from dlrm_pipeline.base.console import Console, format_bytes
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.storage.dataset import DATASET, Data, open_data

_READ_BYTES = 16 << 20
_NETWORK_TYPES = re.compile(r"nfs\d?|lustre|cifs|smb3?|smbfs|gpfs|beegfs|ceph|panfs|wekafs|afs|9p|glusterfs|fuse\..+")
MOUNTS = Path("/proc/mounts")


def stage(data: Data, cache: Path, console: Console) -> Data:
    """The dataset's copy under `cache`, made now unless it is there. Jobs that start together wait for one."""
    copy = cache / data.fingerprint
    with files.locked(copy, wait=True):
        with suppress(PipelineError):
            if (staged := open_data(copy)).fingerprint == data.fingerprint:
                console.say(f"Using the copy in {copy}.")
                return staged
        DATASET.check_target(copy, overwrite=True)
        paths = [path for path in data.path.rglob("*") if path.is_file()]
        size = sum(path.stat().st_size for path in paths)
        with files.building(copy) as partial, console.progress("copy", size, "bytes") as progress:
            files.require_space(cache, size, "Staging the dataset", "Choose another --cache-dir, or leave it out.")
            console.say(f"Copying {format_bytes(size)} to {copy}.")
            for path in paths:
                target = partial / path.relative_to(data.path)
                target.parent.mkdir(exist_ok=True)
                with path.open("rb") as source, target.open("wb") as destination:
                    shutil.copyfileobj(source, destination, _READ_BYTES)
                progress.advance(target.stat().st_size)
    return open_data(copy)


def network_file_system(path: Path) -> str | None:
    """The type of the file system that holds `path`, if it is one reached over a network."""
    mounts: dict[Path, str] = {}
    with suppress(OSError):
        for line in MOUNTS.read_text(errors="replace").splitlines():
            _, point, kind, *_ = line.split()
            mounts[Path(point.replace("\\040", " "))] = kind
    kind = next((mounts[folder] for folder in (path.resolve(), *path.resolve().parents) if folder in mounts), "")
    return kind if _NETWORK_TYPES.fullmatch(kind) else None
