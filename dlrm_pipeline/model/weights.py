"""Weights in a snapshot folder, as safetensors files: one for the dense layers, and one for each table.

The library writes only tensors that are whole in memory. For torch it maps a file writable, which the system refuses if
there is not enough memory to copy it.
"""

import json
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from dlrm_pipeline.base.arrays import Arrays, write_at
from dlrm_pipeline.base.process import free_host_memory
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.model.architecture import Architecture, Table
from dlrm_pipeline.model.network import Network
from dlrm_pipeline.model.tables import TableGroup
from dlrm_pipeline.storage import migrations
from dlrm_pipeline.storage.run_folder import Snapshot

_TYPES = {"F32": np.dtype("<f4"), "I32": np.dtype("<i4")}
_LENGTH_BYTES, _CACHE_LINE = 8, 64
_SPLIT = {"trained": "split by rows"}


def write_header(path: Path, tensors: Mapping[str, tuple[np.dtype, tuple[int, ...]]], is_split: bool) -> dict[str, int]:
    """Begin the file of a table, for tensors of these types and shapes. Returns where each is to be written."""
    codes, starts, end = {dtype: code for code, dtype in _TYPES.items()}, {}, 0
    entries: dict[str, object] = {"__metadata__": _SPLIT} if is_split else {}
    for name, (dtype, shape) in tensors.items():
        starts[name], end = end, end + dtype.itemsize * math.prod(shape)
        entries[name] = {"dtype": codes[dtype], "shape": shape, "data_offsets": [starts[name], end]}
    header = json.dumps(entries).encode()
    header += b" " * (-(_LENGTH_BYTES + len(header)) % _CACHE_LINE)
    header = len(header).to_bytes(_LENGTH_BYTES, "little") + header
    path.unlink(missing_ok=True)  # A save that was killed may have left one.
    write_at(path, 0, [np.frombuffer(header, np.uint8)])
    return {name: len(header) + start for name, start in starts.items()}


def was_split(path: Path) -> bool:
    """Whether ranks wrote this table's file together. An unreadable file gives False, and loading reports it."""
    with suppress(OSError, SafetensorError), safe_open(path, "numpy") as file:
        return bool(file.metadata() == _SPLIT)
    return False


def map_tensors(path: Path, writable: bool = False) -> Arrays:
    """Each tensor as an array that is read from the file as it is used. Writing to one never changes the file."""
    with safe_open(path, "numpy") as checked:  # It refuses a header that does not fit the file.
        names = checked.keys()
    content = np.asarray(np.memmap(path, np.uint8, "c" if writable else "r"))
    data_start = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES].tobytes(), "little")
    entries, data = json.loads(content[_LENGTH_BYTES:data_start].tobytes()), content[data_start:]
    return {
        name: data[slice(*entries[name]["data_offsets"])]
        .view(_TYPES[entries[name]["dtype"]])
        .reshape(entries[name]["shape"])
        for name in names
    }


TableState = Callable[[TableGroup], Mapping[str, Tensor]]
"""An optimizer's tensors for a group, each with an entry for every row."""
DENSE_FILE = "dense.safetensors"
_CHUNK_BYTES = 8 << 20


def _no_state(_: TableGroup) -> dict[str, Tensor]:
    return {}


def table_file(architecture: Architecture, table: Table) -> str:
    # Column names are the user's text, so they stand inside the file and not in its name.
    return f"table-{architecture.tables.index(table)}.safetensors"


def save_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    try:
        safetensors.torch.save_file({name: value.detach().cpu().contiguous() for name, value in tensors.items()}, path)
    except SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes files that only their owner can read.


def save_dense(folder: Path, model: Network) -> list[str]:
    """Returns the names of the files written, as `save_tables` does."""
    save_tensors(folder / DENSE_FILE, {name: value.clone() for name, value in model.dense_state().items()})
    return [DENSE_FILE]


def table_tensors(table: Table, group: TableGroup, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A table's span of the weight and of the optimizer's state, under their names in its file."""
    tensors = {"weight": group.weight.detach(), **state}
    return {f"{table.name}/{name}": value[group.spans[table]] for name, value in tensors.items()}


def save_tables(folder: Path, model: Network, state: TableState = _no_state, replicated_too: bool = True) -> list[str]:
    """Write the tables that this rank holds whole."""
    names = []
    for table, group in model.embeddings.local_tables():
        if group.place.owner is not None or (replicated_too and group.place.is_replicated):
            names.append(table_file(model.architecture, table))
            _save_in_chunks(folder / names[-1], table_tensors(table, group, state(group)))
    return names


def _save_in_chunks(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """A table on a GPU may be larger than the host's free memory."""
    layout = {name: (tensor[:0].cpu().numpy().dtype, tuple(tensor.shape)) for name, tensor in tensors.items()}
    for name, start in write_header(path, layout, is_split=False).items():
        chunks = tensors[name].flatten().split(_CHUNK_BYTES // tensors[name].itemsize)
        write_at(path, start, (chunk.cpu().numpy() for chunk in chunks))


def read_tensors(snapshot: Snapshot, name: str) -> dict[str, Tensor]:
    """A small file's tensors, under the names that today's model gives them."""
    # torch opens the file a second time to map it, and reports a failure as a RuntimeError.
    errors = (SafetensorError, RuntimeError)
    with snapshot.folder.reading(f"{snapshot.name}/{name}", errors) as path, safe_open(path, "pt") as file:
        tensors = {migrations.tensor_name(key): file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        if any(tensor.isnan().any() for tensor in tensors.values()):
            raise ValueError("it holds NaN")
        return tensors


@contextmanager
def mapped_table(
    snapshot: Snapshot, architecture: Architecture, table: Table, writable: bool = False
) -> Iterator[Arrays]:
    """A saved table's `weight` and optimizer state. Within the block, a failure to use them is reported as damage."""
    errors = (SafetensorError, RuntimeError, KeyError)
    with snapshot.folder.reading(f"{snapshot.name}/{table_file(architecture, table)}", errors) as path:
        saved = {name.removeprefix(f"{table.name}/"): array for name, array in map_tensors(path, writable).items()}
        if saved["weight"].shape != (table.rows, table.width):
            raise ValueError("it and run.json disagree on its shape")
        yield saved


def split_tables(snapshot: Snapshot, architecture: Architecture) -> list[Table]:
    """The tables that were split by rows when the snapshot was saved."""
    folder = snapshot.folder.path / snapshot.name
    return [table for table in architecture.tables if was_split(folder / table_file(architecture, table))]


@torch.no_grad()
def load_weights(snapshot: Snapshot, model: Network, state: TableState = _no_state) -> None:
    """Fill the model and any optimizer state. Each rank copies its own rows, however the saved tables were placed."""
    load_dense(snapshot, model)
    for table, group in model.embeddings.local_tables():
        if group.place.is_mapped:
            _map_weight(snapshot, model.architecture, table, group)
        else:
            with mapped_table(snapshot, model.architecture, table) as saved:
                copy_table(saved, table, group, state(group))


@torch.no_grad()
def load_dense(snapshot: Snapshot, model: Network) -> None:
    saved, wanted = read_tensors(snapshot, DENSE_FILE), model.dense_state()
    for name in sorted(saved.keys() | wanted.keys()):
        if name not in saved or name not in wanted or saved[name].shape != wanted[name].shape:
            for option in model.architecture.recipe.user_module:
                raise PipelineError(f"The saved weights do not fit the layer {name}. Give the same {option}.")
            raise snapshot.folder.damaged(f"{snapshot.name}/{DENSE_FILE}", f"it and run.json disagree on {name}")
        wanted[name].copy_(saved[name])


def copy_table(saved: Arrays, table: Table, group: TableGroup, state: Mapping[str, Tensor]) -> None:
    """Copy the rows that both have, of the weight and of whatever optimizer state was saved."""
    for name, tensor in {"weight": group.weight, **state}.items():
        if name in saved:
            _copy_rows(group.local_part(table, tensor), group.held(saved[name]))


def _copy_rows(target: Tensor, source: np.ndarray) -> None:
    rows, size = min(len(target), len(source)), max(_CHUNK_BYTES // (source[:1].nbytes or 1), 1)
    for start in range(0, rows, size):
        if not np.isfinite(values := source[start : min(start + size, rows)].copy()).all():
            raise ValueError("it holds values that are not finite")
        target[start : start + len(values)] = torch.from_numpy(values)


def _map_weight(snapshot: Snapshot, architecture: Architecture, table: Table, group: TableGroup) -> None:
    """The table can be changed, as a user's own training would, only if there is the memory to copy it."""
    writable = 4 * table.rows * table.width < free_host_memory() // 4
    # torch warns of any array that is read-only.
    with mapped_table(snapshot, architecture, table, writable) as saved, warnings.catch_warnings(action="ignore"):
        group.weight = torch.nn.Parameter(torch.from_numpy(saved["weight"]), requires_grad=writable)
