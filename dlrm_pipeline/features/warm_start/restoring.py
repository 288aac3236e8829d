"""--init-from: starting from an earlier run, whose dataset may have fewer ids or columns, or ids since reused."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from dlrm_pipeline.columns.schema import FIRST_ID, RARE_ID
from dlrm_pipeline.encoding.encoder import added_inputs, reassigned_ids
from dlrm_pipeline.errors import warn
from dlrm_pipeline.features.warm_start.added_columns import AddedColumns
from dlrm_pipeline.model import weights
from dlrm_pipeline.model.architecture import Architecture, Table
from dlrm_pipeline.model.tables import TableGroup
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.storage.run_folder import Snapshot
from dlrm_pipeline.training import checkpoints
from dlrm_pipeline.training.schedule import TrainingState
from dlrm_pipeline.training.step import Step


@torch.no_grad()
def start_from(snapshot: Snapshot, step: Step, data: Data) -> TrainingState:
    model, earlier = step.model, Architecture.of(snapshot.recipe, snapshot.encoder, snapshot.factored)
    added = None
    if added_inputs(data.encoder, snapshot.encoder):
        model.initialize(data)
        added = AddedColumns(earlier, model)
        added.load_dense(weights.read_tensors(snapshot, weights.DENSE_FILE))
    else:
        weights.load_dense(snapshot, model)
    saved_tables = {(table.name, table.kind): table for table in earlier.tables}
    for table, group in model.embeddings.local_tables():
        saved, state = saved_tables.get((table.name, table.kind)), step.tables[group].state
        if added and table.kind != "remainder" and (saved is None or table.kind == "buckets"):
            group.local_part(table, group.weight).zero_()
        if saved and added and table.kind == "buckets":
            with weights.mapped_table(snapshot, earlier, saved) as arrays:
                _move_rows(arrays, added.bucket_rows(), table, group, state)
        elif saved:
            _load_grown_table(snapshot, earlier, saved, table, step, group)
    return checkpoints.restore_optimizers(snapshot, step, added.place if added else None)


def _move_rows(
    saved: Mapping[str, np.ndarray], rows: np.ndarray, table: Table, group: TableGroup, state: Mapping[str, Tensor]
) -> None:
    is_held, places = group.local_rows(table, rows)
    for name, tensor in {"weight": group.weight, **state}.items():
        if name in saved:
            tensor[places] = torch.from_numpy(saved[name][is_held]).to(tensor.device)


def _fresh_rows(architecture: Architecture, earlier: Architecture, table: Table) -> np.ndarray:
    """The rows that must keep nothing of what the earlier run learned, since their ids have changed hands."""
    if table.kind not in ("ids", "quotient"):
        return np.empty(0, np.int64)
    name = table.feature
    ids = reassigned_ids(architecture.encoder, earlier.encoder, name)
    if table.kind == "ids":
        return ids[ids < table.rows]
    collisions = architecture.recipe.qr_collisions
    rows, counts = np.unique(ids // collisions, return_counts=True)
    if (counts < collisions).any():
        warn(
            f"The ids of {name} share quotient rows, so some that --forget-after has freed or reused keep their "
            "vectors: a row starts fresh only if all its ids do."
        )
    return rows[(counts == collisions) & (rows < table.rows)]


def _load_grown_table(
    snapshot: Snapshot, earlier: Architecture, saved_table: Table, table: Table, step: Step, group: TableGroup
) -> None:
    """Rows that the earlier model did not use start as its rare id's. Those of reused ids get a fresh optimizer too."""
    fresh_rows, state = _fresh_rows(step.model.architecture, earlier, table), step.tables[group].state
    places = group.local_rows(table, fresh_rows)[1]
    fresh_state = {name: tensor[places] for name, tensor in state.items()}
    with weights.mapped_table(snapshot, earlier, saved_table) as saved:
        weights.copy_table(saved, table, group, state)
        for name, values in fresh_state.items():
            state[name][places] = values
        as_rare = _starts_as_rare(snapshot, table, len(saved["weight"]))
        as_rare[fresh_rows] = True
        if (as_rare := group.held(as_rare)).any():
            weight, rare = (
                group.local_part(table, group.weight),
                _rare_row(snapshot, earlier, saved_table, saved["weight"]),
            )
            weight[torch.from_numpy(as_rare).to(weight.device)] = torch.from_numpy(rare).to(weight.device)


def _starts_as_rare(snapshot: Snapshot, table: Table, saved_rows: int) -> np.ndarray:
    """For each row of the table, whether the saved model read its ids as rare."""
    as_rare = np.ones(table.rows, bool)
    as_rare[:saved_rows] = False
    if table.kind == "ids" and snapshot.recipe.min_count > 1:
        # An extended vocabulary has rows for ids that were too rare to use them, and now may not be.
        counts = snapshot.encoder.counts(table.name)[: table.rows]
        as_rare[FIRST_ID : len(counts)] |= counts[FIRST_ID:] < snapshot.recipe.min_count
    return as_rare


def _rare_row(snapshot: Snapshot, architecture: Architecture, table: Table, saved: np.ndarray) -> np.ndarray:
    """The row that gives the rare id's vector. It comes from the files, since another rank may hold it."""
    if table.kind != "quotient":
        return np.array(saved[RARE_ID])
    # The ids of one quotient row have different remainders, so they cannot all get that vector. This row is the
    # least-squares fit.
    partner = architecture.tables_of(table.feature)[1]
    with weights.mapped_table(snapshot, architecture, partner) as remainder:
        factors = remainder["weight"]
    rare = saved[RARE_ID // partner.rows] * factors[RARE_ID % partner.rows]
    return np.asarray(rare * factors.sum(0) / np.square(factors).sum(0).clip(min=1e-12))
