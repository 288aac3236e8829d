"""Weights in a snapshot folder: one file for the dense layers, and one for each table."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.model.architecture import Table
from dlrm_pipeline.model.embeddings import TableGroup
from dlrm_pipeline.model.network import Network, current_name
from dlrm_pipeline.options.recipe import CUSTOM
from dlrm_pipeline.schema import FIRST_ID, RARE_ID
from dlrm_pipeline.storage.run import Snapshot

TableState = Callable[[TableGroup], Mapping[str, Tensor]]
"""An optimizer's tensors for a group, each with an entry for every row."""
_DENSE_FILE = "dense.safetensors"
_CHUNK_ROWS = 1 << 18
_FACTORS = ("quotient", "remainder")


def _no_state(_: TableGroup) -> dict[str, Tensor]:
    return {}


def _table_file(model: Network, table: Table) -> str:
    # Column names are the user's text, so they stand inside the file and not in its name.
    return f"table-{model.architecture.tables.index(table)}.safetensors"


def save_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    try:
        safetensors.torch.save_file({name: value.detach().cpu().contiguous() for name, value in tensors.items()}, path)
    except SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes files that only their owner can read.


def save_dense(folder: Path, model: Network) -> list[str]:
    """Returns the names of the files written, as `save_tables` does."""
    save_tensors(folder / _DENSE_FILE, {name: value.clone() for name, value in model.dense_state().items()})
    return [_DENSE_FILE]


def save_tables(folder: Path, model: Network, state: TableState = _no_state, replicated_too: bool = True) -> list[str]:
    names = []
    for table, group in model.embeddings.local_tables():
        if replicated_too or group.place.owner is not None:
            tensors = {"weight": group.weight, **state(group)}
            names.append(_table_file(model, table))
            parts = {f"{table.name}/{name}": value[group.spans[table]] for name, value in tensors.items()}
            save_tensors(folder / names[-1], parts)
    return names


@contextmanager
def _opened(snapshot: Snapshot, name: str) -> Iterator[Any]:
    # torch opens the file a second time to map it, and reports a failure as a RuntimeError.
    errors = (SafetensorError, RuntimeError)
    with snapshot.folder.reading(f"{snapshot.name}/{name}", errors) as path, safe_open(path, "pt") as file:
        yield file


def read_tensors(snapshot: Snapshot, name: str) -> dict[str, Tensor]:
    """A small file's tensors, under the names that today's model gives them."""
    with _opened(snapshot, name) as file:
        tensors = {current_name(key): file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        if any(tensor.isnan().any() for tensor in tensors.values()):
            raise ValueError("it holds NaN")
        return tensors


@torch.no_grad()
def load_weights(snapshot: Snapshot, model: Network, state: TableState = _no_state) -> None:
    """Fill the model, and whatever optimizer state the snapshot has. Tables may be larger than those saved."""
    _load_dense(snapshot, model)
    saved_rows = {}
    for table, group in model.embeddings.local_tables():
        with _opened(snapshot, _table_file(model, table)) as file:
            saved_rows[table] = _copy_rows(group.weight[group.spans[table]], file.get_slice(f"{table.name}/weight"))
            for name, value in state(group).items():
                if f"{table.name}/{name}" in file.keys():  # noqa: SIM118
                    _copy_rows(value[group.spans[table]], file.get_slice(f"{table.name}/{name}"))
    for table, group in model.embeddings.local_tables():
        weight = group.weight[group.spans[table]]
        if saved_rows[table] < table.rows:
            weight[saved_rows[table] :] = _rare_row(snapshot, model, table, weight)
        if table.kind == "ids" and snapshot.recipe.min_count > 1:
            # An extended vocabulary has rows for ids that were too rare to use them, and now may not be.
            was_rare = torch.from_numpy(snapshot.encoder.counts(table.name)[: table.rows] < snapshot.recipe.min_count)
            was_rare[:FIRST_ID] = False
            weight[: len(was_rare)][was_rare.to(weight.device)] = weight[RARE_ID].clone()


def _load_dense(snapshot: Snapshot, model: Network) -> None:
    saved, wanted = read_tensors(snapshot, _DENSE_FILE), model.dense_state()
    for name in sorted(saved.keys() | wanted.keys()):
        if name not in saved or name not in wanted or saved[name].shape != wanted[name].shape:
            if model.architecture.recipe.interaction.startswith(CUSTOM):
                raise PipelineError(f"The saved weights do not fit the layer {name}. Give the same interaction.")
            raise snapshot.folder.damaged(f"{snapshot.name}/{_DENSE_FILE}", f"it and run.json disagree on {name}")
        wanted[name].copy_(saved[name])


def _copy_rows(target: Tensor, source: Any) -> int:
    rows = min(len(target), source.get_shape()[0])
    for start in range(0, rows, _CHUNK_ROWS):
        stop = min(start + _CHUNK_ROWS, rows)
        if not (values := source[start:stop]).isfinite().all():
            raise ValueError("it holds values that are not finite")
        target[start:stop] = values
    return int(rows)


def _rare_row(snapshot: Snapshot, model: Network, table: Table, weight: Tensor) -> Tensor:
    """The row for ids that the saved model lacks. It read them as rare, so they start with the rare id's vector."""
    if table.kind != "quotient":
        return weight[RARE_ID].clone()
    # The ids of one quotient row have different remainders, so they cannot all get that vector. This row is the
    # least-squares fit. The remainders are read from their file, since another rank may hold them.
    quotients, remainders = ([other for other in model.architecture.tables if other.kind == kind] for kind in _FACTORS)
    partner = remainders[quotients.index(table)]
    with _opened(snapshot, _table_file(model, partner)) as file:
        factors = file.get_tensor(f"{partner.name}/weight").to(weight.device)
    rare = weight[RARE_ID // partner.rows] * factors[RARE_ID % partner.rows]
    return rare * factors.sum(0) / factors.square().sum(0).clamp(min=1e-12)
