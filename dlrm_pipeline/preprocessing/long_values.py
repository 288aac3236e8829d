"""Keeping the text of values over 8 bytes, whose keys are only hashes of it.

Each chunk writes its distinct long values to a working file. Once a vocabulary is chosen, the text of its ids is
gathered from those into a mapped file, so memory holds a few bytes for each id and none of the text.
"""

import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dlrm_pipeline.base.arrays import npy_header, save_array, write_at
from dlrm_pipeline.cells.key_text import KeyText
from dlrm_pipeline.columns.schema import FIRST_ID
from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.encoding.lookups import Dictionary, Vocabulary
from dlrm_pipeline.encoding.value_text import stored_text, text_files
from dlrm_pipeline.jit.compiling import kernel
from dlrm_pipeline.jit.intrinsics import prefetch
from dlrm_pipeline.preprocessing.executor import WorkingFiles
from dlrm_pipeline.storage.encoder_files import encoder_file

_IDS_AT_ONCE = 1 << 18
_ZEROS_AT_ONCE = 1 << 22
_LOOKAHEAD = 8


class Texts(NamedTuple):
    """The value with `keys[i]` is `data[offsets[i]:offsets[i + 1]]`, unless that is empty."""

    keys: np.ndarray
    offsets: np.ndarray
    data: np.ndarray


def distinct_texts(values: KeyText, dictionary: Dictionary) -> Texts | None:
    """The text of each distinct value of over 8 bytes, or None if there is none. `dictionary` is scratch space."""
    if not len(keys := values.keys()):
        return None
    dictionary.clear()
    codes, firsts = dictionary.add(keys), np.empty(dictionary.size, np.int64)
    _find_firsts(codes, firsts)
    data, spans = values.spans(firsts[:-1])
    offsets = np.concatenate([[0], np.cumsum(spans[:, 1] - spans[:, 0])])
    if not offsets[-1]:
        return None
    joined = np.empty(offsets[-1], np.uint8)
    _join_spans(data, spans, joined)
    return Texts(dictionary.keys[1:], offsets, joined)


def write_texts(
    written: Mapping[str, KeyText], dictionary: Dictionary, files: WorkingFiles, chunk: str
) -> dict[str, list[int]]:
    """Returns, for each column that has long values: their place in the chunk's file, their count and their bytes."""
    places, offset = {}, 0
    for name, values in written.items():
        if texts := distinct_texts(values, dictionary):
            parts = [*texts, np.zeros(-len(texts.data) % 8, np.uint8)]
            files.write(texts_file(chunk), offset, parts)
            places[name] = [offset, len(texts.keys), len(texts.data)]
            offset += sum(part.nbytes for part in parts)
    return places


def texts_file(chunk: str) -> str:
    return f"{chunk}.texts"


def read_texts(files: WorkingFiles, chunk: str, place: Sequence[int]) -> Texts:
    name, (offset, count, size) = texts_file(chunk), place
    keys, offsets = np.split(files.read(name, offset, np.uint64, 2 * count + 1), [count])
    return Texts(keys, offsets.view(np.int64), files.read(name, offset + 8 * (2 * count + 1), np.uint8, size))


def earlier_texts(encoder: Encoder, name: str) -> list[Texts]:
    """Views of mapped files."""
    if name not in encoder.vocabularies or not (stored := stored_text(encoder, name)):
        return []
    keys, (offsets, data) = encoder.keys(name), stored
    return [
        Texts(keys[start : start + _IDS_AT_ONCE], offsets[start : start + _IDS_AT_ONCE + 1], data)
        for start in range(0, len(keys), _IDS_AT_ONCE)
    ]


def save_texts(
    sources: Callable[[], Iterable[Texts]], vocabulary: Vocabulary, feature: int, folder: Path, work: Path
) -> None:
    """Write the text of a vocabulary's long values, if it has any. `sources` is called twice."""

    def with_places() -> Iterator[tuple[Texts, np.ndarray]]:
        return ((texts, vocabulary(np.array(texts.keys)) - FIRST_ID) for texts in sources())

    offsets = np.zeros(vocabulary.size + 1, np.int64)
    for texts, places in with_places():
        _note_lengths(np.array(texts.offsets), places, offsets[1:])
    if not np.cumsum(offsets, out=offsets)[-1]:
        return
    unfinished = work / f"text-{uuid.uuid4().hex}"  # A task may run twice at once.
    data, is_copied = _new_mapped_bytes(unfinished, int(offsets[-1])), np.zeros(vocabulary.size, np.bool_)
    for texts, places in with_places():
        _copy_texts(texts.data, np.array(texts.offsets), places, offsets, is_copied, data)
    offsets_name, data_name = text_files(feature)
    save_array(encoder_file(folder, offsets_name), offsets)
    unfinished.replace(encoder_file(folder, data_name))


def _new_mapped_bytes(path: Path, size: int) -> np.ndarray:
    """An .npy file. Plain writes take its space first: through a mapping, a full disk would kill the process."""
    header, zeros = npy_header(np.uint8, (size,)), np.zeros(min(size, _ZEROS_AT_ONCE), np.uint8)
    blocks = (zeros[: size - start] for start in range(0, size, len(zeros)))
    write_at(path, 0, [np.frombuffer(header, np.uint8), *blocks])
    return np.asarray(np.memmap(path, np.uint8, "r+", len(header), (size,)))


@kernel
def _find_firsts(codes: np.ndarray, firsts: np.ndarray) -> None:
    """Where each code from 1 on first comes, given that they first come in order. `firsts` has one spare entry."""
    found = 0
    for index in range(len(codes)):
        firsts[found] = index
        found += codes[index] > found


@kernel
def _join_spans(data: np.ndarray, spans: np.ndarray, out: np.ndarray) -> None:
    written = 0
    for index in range(len(spans)):
        prefetch(data, spans[min(index + _LOOKAHEAD, len(spans) - 1), 0])
        source, target = data[spans[index, 0] : spans[index, 1]], out[written:]
        for position in range(len(source)):
            target[position] = source[position]
        written += len(source)


@kernel
def _note_lengths(offsets: np.ndarray, places: np.ndarray, lengths: np.ndarray) -> None:
    for index in range(len(places)):
        if places[index] >= 0:
            lengths[places[index]] = max(lengths[places[index]], offsets[index + 1] - offsets[index])


@kernel
def _copy_texts(
    data: np.ndarray,
    offsets: np.ndarray,
    places: np.ndarray,
    starts: np.ndarray,
    is_copied: np.ndarray,
    out: np.ndarray,
) -> None:
    for index in range(len(places)):
        prefetch(starts, max(places[min(index + _LOOKAHEAD, len(places) - 1)], 0))
        place, source = places[index], data[offsets[index] : offsets[index + 1]]
        # Should two values have one key, the text is that of the longer.
        if place >= 0 and not is_copied[place] and len(source) == starts[place + 1] - starts[place]:
            is_copied[place], target = True, out[starts[place] :]
            for position in range(len(source)):
                target[position] = source[position]
