"""Weights in a snapshot folder: one file for the dense layers, and one for each table."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from dlrm_pipeline.base.files import flush_to_disk
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.model.architecture import Table
from dlrm_pipeline.model.embeddings import TableGroup
from dlrm_pipeline.model.network import Network
from dlrm_pipeline.schema import RARE_ID

DENSE_FILE = "dense.safetensors"
TableState = Callable[[TableGroup], Mapping[str, Tensor]]
"""An optimizer's tensors for a group, each with an entry for every row."""
_ROWS_AT_ONCE = 1 << 18


def _no_state(_: TableGroup) -> dict[str, Tensor]:
    return {}


def _table_path(folder: Path, model: Network, table: Table) -> Path:
    # Column names are the user's text, so they stand inside the file and not in its name.
    return folder / f"table-{model.architecture.tables.index(table)}.safetensors"


def save_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    try:
        safetensors.torch.save_file({name: value.detach().cpu().contiguous() for name, value in tensors.items()}, path)
    except SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes files that only their owner can read.
    flush_to_disk(path)


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise PipelineError(f"{path} is missing, truncated or damaged ({error}). Copy the run folder again.") from error


def save_dense(folder: Path, model: Network) -> None:
    save_tensors(folder / DENSE_FILE, {name: value.clone() for name, value in model.dense_state().items()})


def save_tables(folder: Path, model: Network, state: TableState = _no_state, replicated_too: bool = True) -> None:
    for table, group in model.embeddings.local_tables():
        if replicated_too or group.place.owner is not None:
            tensors = {"weight": group.weight, **state(group)}
            parts = {f"{table.name}/{name}": value[group.spans[table.name]] for name, value in tensors.items()}
            save_tensors(_table_path(folder, model, table), parts)


@torch.no_grad()
def load_weights(folder: Path, model: Network, state: TableState = _no_state) -> None:
    """Fill the model, and whatever optimizer state the snapshot has. Tables may be larger than those saved."""
    with opened(folder / DENSE_FILE) as file:
        for name, value in model.dense_state().items():
            if name not in file.keys() or file.get_slice(name).get_shape() != list(value.shape):  # noqa: SIM118
                raise PipelineError(f"The weights in {folder} do not fit the layer {name}. Give the same interaction.")
            value.copy_(file.get_tensor(name))
    for table, group in model.embeddings.local_tables():
        with opened(_table_path(folder, model, table)) as file:
            weight = group.weight[group.spans[table.name]]
            saved = _fill(weight, file.get_slice(f"{table.name}/weight"))
            # Until now the model read these values as rare, so that is where they start.
            weight[saved:] = weight[RARE_ID if table.kind == "ids" else 0].clone()
            for name, value in state(group).items():
                if f"{table.name}/{name}" in file.keys():  # noqa: SIM118
                    _fill(value[group.spans[table.name]], file.get_slice(f"{table.name}/{name}"))


def _fill(target: Tensor, source: Any) -> int:
    rows = min(len(target), source.get_shape()[0])
    for start in range(0, rows, _ROWS_AT_ONCE):
        stop = min(start + _ROWS_AT_ONCE, rows)
        target[start:stop] = source[start:stop]
    return int(rows)
