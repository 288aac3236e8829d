"""The `encoder/` folder inside a dataset, run or export."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dlrm_pipeline.base import records
from dlrm_pipeline.base.arrays import map_array, save_array
from dlrm_pipeline.base.files import write_json
from dlrm_pipeline.encoding.encoder import Encoder, EncoderRecord
from dlrm_pipeline.storage.folder import Folder

ENCODER_FILES = r"encoder/(encoder\.json|(keys|counts)-\d+\.npy)"
_FOLDER, _RECORD_FILE = "encoder", "encoder/encoder.json"
# Larger vocabularies are checked when they are first read, so that opening a folder stays instant.
_CHECKED_ON_OPENING = 1 << 16


def open_encoder(folder: Folder[Any]) -> Encoder:
    record = folder.read_json(_RECORD_FILE, EncoderRecord)
    for index in range(0 if record.hash_size else len(record.table_sizes)):
        folder.check(f"{_FOLDER}/keys-{index}.npy", _CHECKED_ON_OPENING)
    return Encoder(record, partial(_map_checked, folder))


def _map_checked(folder: Folder[Any], name: str, dtype: Any, shape: tuple[int, ...]) -> np.ndarray:
    return folder.map_array(f"{_FOLDER}/{name}", dtype, shape)


def save_vocabulary(parent: Path, feature: int, keys: np.ndarray, counts: np.ndarray) -> None:
    """`counts` has an entry for every id, the missing and the rare one too."""
    (parent / _FOLDER).mkdir(exist_ok=True)
    save_array(parent / _FOLDER / f"keys-{feature}.npy", keys)
    save_array(parent / _FOLDER / f"counts-{feature}.npy", counts)


def complete_encoder(parent: Path, record: EncoderRecord) -> Encoder:
    """Add the record to the saved vocabularies. The result is valid until `parent` is moved."""
    (parent / _FOLDER).mkdir(exist_ok=True)
    write_json(parent / _RECORD_FILE, records.to_json(record))
    return _unchecked(parent, record)


def unfinished_encoder(parent: Path) -> Encoder:
    """The encoder of a folder that is being built, and so has no marker to check it against."""
    return _unchecked(parent, records.from_json(EncoderRecord, json.loads((parent / _RECORD_FILE).read_bytes())))


def _unchecked(parent: Path, record: EncoderRecord) -> Encoder:
    return Encoder(record, lambda name, dtype, shape: map_array(parent / _FOLDER / name, dtype, shape))


def save_encoder(encoder: Encoder, parent: Path) -> None:
    for index, feature in enumerate(() if encoder.hash_size else encoder.schema.features):
        save_vocabulary(parent, index, encoder.keys(feature.name), encoder.counts(feature.name))
    complete_encoder(parent, encoder.record)
