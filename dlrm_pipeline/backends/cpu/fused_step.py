"""The fused step: a DLRM's whole training step as one compiled function on all cores, with hand-written gradients.

The batch is cut into as many shares as there are threads. Each is a task, and goes a tile at a time from stored values
to gradients. The later tasks each update one table, or one block of a layer's weights. Nothing is allocated on the way.

It works in the tensors of a `Step`, so checkpoints and scoring know nothing of it. Gradients are added in an order that
depends on the count of threads alone, so a run that resumes with as many gives the same bits.
"""

import math
import weakref
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dlrm_pipeline.backends.cpu import tiles
from dlrm_pipeline.backends.cpu.heads import describe_heads
from dlrm_pipeline.backends.cpu.inputs import HASHED_FOLD, Numbers, Statistics
from dlrm_pipeline.backends.cpu.layers import Tile
from dlrm_pipeline.backends.cpu.layout import DOT, Layout, lay_out
from dlrm_pipeline.backends.cpu.products import DotScratch
from dlrm_pipeline.backends.cpu.shared_weights import coded_columns, numeric_weights, statistics_weights, target_weights
from dlrm_pipeline.backends.cpu.team import NO_TASK, Team, next_task
from dlrm_pipeline.backends.cpu.tiles import Encoding
from dlrm_pipeline.backends.cpu.updates import (
    BLOCK_OUTPUTS,
    OPTIMIZERS,
    Parameters,
    RowScratch,
    RowSettings,
    RowState,
    pack_block,
    rates_at,
    row_state,
    update_block,
    update_rows,
)
from dlrm_pipeline.base.arrays import aligned_zeros
from dlrm_pipeline.jit.compiling import inline, kernel
from dlrm_pipeline.jit.simd import at
from dlrm_pipeline.loading.collate import Tensors, outcome_columns
from dlrm_pipeline.model.network import Network
from dlrm_pipeline.training.step import Step

_MAX_TILE_ROWS = 144
# With fewer rows each, adding up the threads' gradients costs more than another thread saves.
_MIN_ROWS_PER_THREAD = 24
_SETTINGS = np.dtype(
    [(name, np.int64) for name in ("rows", "dropout_seed", "table_step")]
    + [(name, np.float64) for name in ("rate", "step", "table_rate", "row_factor")]
)


class _Shared(NamedTuple):
    model: tiles.Model
    encoding: Encoding
    batch: tiles.Batch
    parameters: Parameters
    table_state: RowState
    table_tasks: np.ndarray
    """[tasks, 2]: the first slot and the end of each set of slots that shares no table row with another."""
    weight_tasks: np.ndarray
    """[tasks, 2]: a layer, and the first output of a block."""
    settings: np.ndarray
    """One record of `_SETTINGS`: all that changes from step to step, beside the batch."""
    losses: np.ndarray
    """Each share's part of the last step's loss."""


class _Own(NamedTuple):
    """What only one thread uses."""

    activations: np.ndarray
    deltas: np.ndarray
    codes: np.ndarray
    head_scratch: np.ndarray
    dot_scratch: DotScratch
    row_scratch: RowScratch


@inline
def _compute_gradients(shared: _Shared, own: _Own, share: int, shares: int) -> float:
    model, batch, parameters, settings = shared.model, shared.batch, shared.parameters, shared.settings[0]
    first, end = settings.rows * share // shares, settings.rows * (share + 1) // shares
    gradients, loss = at(parameters.gradients, share * parameters.gradients.shape[1]), 0.0
    values, panels = at(parameters.values, 0), at(parameters.panels, 0)
    for start in range(first, end, model.layout.tile_rows):
        rows, span = min(model.layout.tile_rows, end - start), tiles.Span(start, settings.rows)
        tile = Tile(rows, start == first, values, panels, at(own.activations, 0), at(own.deltas, 0), gradients)
        tiles.read_inputs(model, shared.encoding, batch, span, tile, own.codes)
        tiles.forward(model, batch, span, tile, own.dot_scratch, settings.dropout_seed)
        loss += tiles.loss(model, batch, span, tile, own.head_scratch)
        tiles.backward(model, batch, span, tile, own.dot_scratch, settings.row_factor)
    return loss


@inline
def _apply_update(shared: _Shared, own: _Own, task: int, shares: int) -> None:
    batch, settings, tables = shared.batch, shared.settings[0], len(shared.table_tasks)
    if task < tables:
        first, end = shared.table_tasks[task, 0] * settings.rows, shared.table_tasks[task, 1] * settings.rows
        rows, gradients = batch.table_rows[first:end], batch.row_gradients[first:end]
        row_settings = RowSettings(settings.table_rate, settings.table_step)
        update_rows(shared.table_state, rows, gradients, row_settings, own.row_scratch)
    else:
        layer, first = shared.weight_tasks[task - tables, 0], shared.weight_tasks[task - tables, 1]
        rates = rates_at(settings.rate, settings.step)
        update_block(shared.parameters, shared.model.layout.layers[layer], first, shares, rates)


@kernel
def _take_steps(shared: _Shared, own: _Own, queue: np.ndarray, polls: int) -> None:
    """A member of the `Team`. Tasks touch different memory, so the result is the same whichever thread takes which."""
    most_shares, finished = len(shared.losses), 0
    while True:
        task = next_task(queue, finished > 0, polls)
        if task == NO_TASK:
            return
        shares = min(most_shares, shared.settings[0].rows)
        if task < most_shares:
            shared.losses[task] = _compute_gradients(shared, own, task, shares) if task < shares else 0
        else:
            _apply_update(shared, own, task - most_shares, shares)
        finished += 1


class FusedStep:
    """A `StepFunction`. It keeps its own copy of the dense weights, so make a new one after loading others."""

    def __init__(self, step: Step) -> None:
        self.step, (self.table_optimizer,) = step, step.tables.values()
        threads = max(min(torch.get_num_threads(), step.full_batch // _MIN_ROWS_PER_THREAD), 1)
        thread_rows = math.ceil(step.full_batch / threads)
        layout = lay_out(step.model, step.flat, math.ceil(thread_rows / math.ceil(thread_rows / _MAX_TILE_ROWS)))
        self.shared = shared = _shared(step, layout, threads)
        for layer, first in shared.weight_tasks.tolist():
            pack_block(shared.parameters.values, shared.parameters.panels, layout.layers[layer], first)
        members = [partial(_take_steps, shared, _own(shared)) for _ in range(threads)]
        self.team = Team(members, threads, len(shared.table_tasks) + len(shared.weight_tasks))
        weakref.finalize(self, self.team.close)
        # Reading these through NumPy saves several microseconds on each.
        self._rate, self._steps = step.optimizer.rate.numpy(), step.optimizer.steps.numpy()
        self._table_rate, self._table_steps = self.table_optimizer.rate.numpy(), self.table_optimizer.steps.numpy()

    def __call__(self, batch: Tensors) -> Tensor:
        step, recipe, shared, rows = self.step, self.step.recipe, self.shared, self._copy_in(batch)
        is_adagrad = recipe.table_optimizer == "adagrad"
        self._steps += recipe.optimizer == "adamw"
        self._table_steps += is_adagrad
        seed = int(torch.randint(2**62, ())) if recipe.dropout else 0
        # Adagrad multiplies by the full batch size to get the gradient of the summed loss.
        row_factor = rows / step.full_batch if is_adagrad else 1.0
        shared.settings[0] = rows, seed, self._table_steps, self._rate, self._steps, self._table_rate, row_factor
        self.team.take_step()
        if not len(shared.table_tasks):
            used = rows * shared.model.layout.slot_starts[-1]
            self.table_optimizer.update(*(torch.from_numpy(array[:used]) for array in shared.batch[-2:]))
        return torch.scalar_tensor(sum(shared.losses.tolist()))

    def _copy_in(self, batch: Tensors) -> int:
        target, rows = self.shared.batch, len(batch["labels"])
        for name in ("dense", "sparse"):
            getattr(target, name)[:rows] = batch[name].numpy()
        target.folds[:rows] = batch["folds"].numpy() if "folds" in batch else HASHED_FOLD
        if "weights" in batch:
            row_weights = batch["weights"].numpy()
            np.divide(row_weights, row_weights.sum(dtype=np.float64) or 1, out=target.weights[:rows, 0])
        else:
            target.weights[:rows, 0] = 1 / rows
        if "outcomes" in batch:
            values = outcome_columns(batch)
            target.outcomes[:rows] = values.nan_to_num().numpy()
            target.weights[:rows] = target.weights[:rows, :1] * self.step.loss.cell_weights(values).numpy()
        else:
            target.outcomes[:rows, 0] = batch["labels"].numpy()
        return rows


def _shared(step: Step, layout: Layout, threads: int) -> _Shared:
    recipe, schema, (table_optimizer,) = step.recipe, step.model.encoder.schema, step.tables.values()
    heads = describe_heads(schema.outcomes, target_weights(step.model), step.loss.logit_shift)
    model = tiles.Model(layout, table_optimizer.weight.numpy(), float(recipe.dropout), heads)
    rows, slots = step.full_batch, int(layout.slot_starts[-1])
    batch = tiles.Batch(
        np.zeros((rows, len(schema.dense)), np.float32),
        np.zeros((rows, schema.slot_count), np.int32),
        np.zeros(rows, np.int64),
        np.zeros((rows, len(schema.outcomes)), np.float32),
        np.zeros((rows, len(schema.outcomes)), np.float32),
        np.zeros(slots * rows, np.int64),
        aligned_zeros(slots * rows, layout.width),
    )
    state: dict[str, Any] = {name: tensor.numpy() for name, tensor in step.optimizer.state.items()}
    parameters = Parameters(
        OPTIMIZERS.index(recipe.optimizer),
        float(recipe.weight_decay),
        step.flat.values.numpy(),
        state.get("mean", aligned_zeros(0)),
        state.get("variance", state.get("squares", aligned_zeros(0))),
        aligned_zeros(layout.panel_size),
        aligned_zeros(threads, layout.gradient_size),
    )
    # Adam updates every row of every table, which torch does as fast. The longest lists go first, to end evenly.
    spans = [] if recipe.table_optimizer == "adam" else zip(layout.slot_starts, layout.slot_starts[1:], strict=False)
    table_tasks = np.array(sorted(spans, key=lambda span: span[0] - span[1]), np.int64).reshape(-1, 2)
    weight_tasks = [
        (number, first)
        for number, layer in enumerate(layout.layers)
        for first in range(0, layer["outputs"], BLOCK_OUTPUTS)
    ]
    table_state, settings = row_state(table_optimizer), np.zeros(1, _SETTINGS)
    return _Shared(
        model,
        _encoding(step.model),
        batch,
        parameters,
        table_state,
        table_tasks,
        np.array(weight_tasks),
        settings,
        np.zeros(threads),
    )


def _own(shared: _Shared) -> _Own:
    layout = shared.model.layout
    longest_task = int(np.diff(layout.slot_starts).max()) * len(shared.batch.outcomes)
    return _Own(
        aligned_zeros(layout.activation_size),
        aligned_zeros(layout.activation_size),
        np.zeros(shared.batch.dense.shape[1] + shared.batch.sparse.shape[1] + 1, np.int64),
        np.zeros((len(shared.model.heads), 4)),
        DotScratch.of(layout.vector_count if layout.interaction == DOT else 0, layout.width),
        RowScratch.of(longest_task, layout.width),
    )


def _encoding(model: Network) -> tiles.Encoding:
    embeddings, layer = model.embeddings, model.part("statistics")
    numbers, no_floats = Numbers.of(numeric_weights(model.numeric)), np.zeros(0, np.float32)
    hashed = np.zeros((0, 2), np.int64)
    statistics = Statistics(hashed, numbers.frequent_values, np.zeros((0, 2), np.float32), no_floats, no_floats)
    if layer:
        statistics = Statistics.of(statistics_weights(layer) | {"totals": layer.out_of_fold_totals().numpy()})
        hashed = np.column_stack([coded_columns(layer), layer.codes.multipliers.numpy()])[:-1]
    has_row = np.zeros(0, np.bool_) if embeddings.has_row is None else embeddings.has_row.numpy()
    ids = embeddings.caps.numpy(), bool(model.encoder.hash_size), embeddings.first_ids.numpy(), has_row
    return tiles.Encoding(*ids, embeddings.groups[0].offsets.numpy(), numbers, statistics, hashed)
