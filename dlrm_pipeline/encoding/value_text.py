"""Ids back to the text of their values."""

import re
from collections.abc import Iterable, Iterator

import numpy as np

from dlrm_pipeline.columns.schema import FIRST_ID
from dlrm_pipeline.encoding.encoder import Encoder

# Without the text of long values, a key may be a hash. Only about one hash in 40,000 matches this by chance.
_UNLIKE_A_HASH = re.compile(rb"[\w .-]{8}|[^\x00-\x1f\x7f]{1,7}")


def text_files(feature: int) -> tuple[str, str]:
    return f"text-{feature}-offsets.npy", f"text-{feature}-bytes.npy"


def stored_text(encoder: Encoder, name: str) -> tuple[np.ndarray, np.ndarray] | None:
    """Offsets and bytes: the text of each id from 2 on, which is empty if its key holds it. None if all are empty."""
    feature = encoder.vocabularies[name]
    offsets_name, data_name = text_files(feature)
    if offsets_name not in encoder.files.names:
        return None
    offsets = encoder.array(offsets_name, np.int64, (len(encoder.keys(name)) + 1,))
    return offsets, encoder.array(data_name, np.uint8, (int(offsets[-1]),))


def value_texts(encoder: Encoder, name: str, batches: Iterable[np.ndarray]) -> Iterator[list[str | None]]:
    """For each batch of ids, the text of their values. It is None where the encoder never kept it."""
    keys, stored = encoder.keys(name), stored_text(encoder, name)
    form = next((column.form for column in encoder.schema.having("categorical") if column.name == name), "text")
    for ids in batches:
        places = ids - FIRST_ID
        texts = [_text_in_key(key, form, encoder.record.keeps_text) for key in keys[places].tolist()]
        if stored:
            offsets, data = stored
            starts, ends = offsets[places], offsets[places + 1]
            for index in np.flatnonzero(ends > starts).tolist():
                texts[index] = data[starts[index] : ends[index]].tobytes().decode(errors="replace")
        yield texts


def _text_in_key(key: int, form: str, is_no_hash: bool) -> str | None:
    if form != "text":
        return f"{key - 1:08x}" if form == "hex" else str(key - 1)
    data = key.to_bytes(8, "little").rstrip(b"\0")
    try:
        return data.decode() if is_no_hash or _UNLIKE_A_HASH.fullmatch(data) else None
    except UnicodeDecodeError:
        return None
