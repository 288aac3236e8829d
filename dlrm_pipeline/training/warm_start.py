"""--init-from: starting from an earlier run, whose dataset may have fewer ids or columns, or ids since reused."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from dlrm_pipeline.encoding.lineage import added_inputs, reassigned_ids
from dlrm_pipeline.errors import warn
from dlrm_pipeline.model import weights
from dlrm_pipeline.model.added_columns import AddedColumns
from dlrm_pipeline.model.architecture import Architecture, Table
from dlrm_pipeline.model.tables import TableGroup
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.storage.run import Snapshot
from dlrm_pipeline.training import checkpoints
from dlrm_pipeline.training.state import TrainingState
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
            fresh = _fresh_rows(model.architecture, earlier, table)
            weights.load_table(snapshot, earlier, saved, table, group, state, fresh)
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
    name = next(one.vocabulary for one in architecture.schema.features if one.start == table.slots[0])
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
