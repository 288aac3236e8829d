"""The `encoder/` folder inside a dataset, run or export."""

import json
import re
import shutil
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dlrm_pipeline.base import records
from dlrm_pipeline.base.arrays import save_array
from dlrm_pipeline.base.files import write_json
from dlrm_pipeline.encoding.encoder import Encoder, EncoderRecord
from dlrm_pipeline.storage.folder import Folder

_FILE_NAME = r"[a-z]+-\d+(-[a-z0-9]+)*\.(npy|parquet|json)"
ENCODER_FILES = rf"encoder/(encoder\.json|{_FILE_NAME})"
_FOLDER, _RECORD_FILE = "encoder", "encoder/encoder.json"
# Larger files are checked when they are first read, so that opening a folder stays instant.
_CHECKED_ON_OPENING = 1 << 16


@dataclass(frozen=True)
class _CheckedFiles:
    folder: Folder[Any]

    @property
    def names(self) -> list[str]:
        paths = (name for name in self.folder.files if re.fullmatch(f"{_FOLDER}/{_FILE_NAME}", name))
        return sorted(name.removeprefix(f"{_FOLDER}/") for name in paths)

    def reading(self, name: str, verify: bool = True) -> AbstractContextManager[Path]:
        return self.folder.reading(f"{_FOLDER}/{name}", largest=np.inf if verify else 0)


@dataclass(frozen=True)
class _UncheckedFiles:
    """The files of a folder that is being built, and so has no marker to check them against."""

    parent: Path

    @property
    def names(self) -> list[str]:
        return sorted(path.name for path in (self.parent / _FOLDER).iterdir() if re.fullmatch(_FILE_NAME, path.name))

    def reading(self, name: str, verify: bool = True) -> AbstractContextManager[Path]:
        return nullcontext(self.parent / _FOLDER / name)


def open_encoder(folder: Folder[Any]) -> Encoder:
    encoder = Encoder(folder.read_json(_RECORD_FILE, EncoderRecord), _CheckedFiles(folder))
    keys = [] if encoder.hash_size else [f"keys-{index}.npy" for index in encoder.vocabularies.values()]
    for name in (*keys, *encoder.attachments, *encoder.archive):
        folder.check(f"{_FOLDER}/{name}", _CHECKED_ON_OPENING)
    return encoder


def encoder_file(parent: Path, name: str) -> Path:
    """Where to write a file of the encoder in a folder that is being built. Names are like `join-0-keys.npy`.

    The file gets a checksum, counts towards the dataset's fingerprint, and is copied to runs and exports.
    """
    if not re.fullmatch(_FILE_NAME, name):
        raise ValueError(f"{name} does not have the form {_FILE_NAME}")
    (parent / _FOLDER).mkdir(exist_ok=True)
    return parent / _FOLDER / name


def save_vocabulary(parent: Path, feature: int, keys: np.ndarray, counts: np.ndarray) -> None:
    """`counts` has an entry for every id, the missing and the rare one too."""
    save_array(encoder_file(parent, f"keys-{feature}.npy"), keys)
    save_array(encoder_file(parent, f"counts-{feature}.npy"), counts)


def copy_file(encoder: Encoder, name: str, parent: Path) -> None:
    target = encoder_file(parent, name)
    with encoder.files.reading(name) as path:
        source = path.open("rb")
    # Outside the block above, so that a full disk is not reported as damage to the source.
    with source, target.open("wb") as copy:
        shutil.copyfileobj(source, copy, 1 << 20)


def complete_encoder(parent: Path, record: EncoderRecord) -> Encoder:
    """Add the record to the saved vocabularies. The result is valid until `parent` is moved."""
    (parent / _FOLDER).mkdir(exist_ok=True)
    write_json(parent / _RECORD_FILE, records.to_json(record))
    return Encoder(record, _UncheckedFiles(parent))


def unfinished_encoder(parent: Path) -> Encoder:
    """The encoder of a folder that is being built."""
    record = records.from_json(EncoderRecord, json.loads((parent / _RECORD_FILE).read_bytes()))
    return Encoder(record, _UncheckedFiles(parent))


def save_encoder(encoder: Encoder, parent: Path, with_archive: bool = True, for_scoring: bool = False) -> None:
    """With `for_scoring`, each enricher leaves out what only evaluation reads."""
    path_of = partial(encoder_file, parent)
    enrichers = encoder.enrichers.values() if for_scoring else ()
    written = tuple(f"{one.name}-" for one in enrichers if one.save_for_scoring(path_of))
    for name, index in () if encoder.hash_size else encoder.vocabularies.items():
        # An export is handed on, and a key may spell out its value. The key 0 belongs to no value.
        is_withheld = for_scoring and name in encoder.record.ignored
        keys = np.zeros_like(encoder.keys(name)) if is_withheld else encoder.keys(name)
        save_vocabulary(parent, index, keys, encoder.counts(name))
    for name in encoder.attachments + (encoder.archive if with_archive else []):
        if not name.startswith(written):
            copy_file(encoder, name, parent)
    complete_encoder(parent, encoder.record)
