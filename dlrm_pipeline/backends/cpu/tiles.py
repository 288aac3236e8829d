"""A tile of a batch from its stored values to its loss and gradients, while its activations stay in the cache."""

from typing import NamedTuple

import numpy as np

from dlrm_pipeline.backends.cpu.heads import row_loss
from dlrm_pipeline.backends.cpu.inputs import (
    Numbers,
    Statistics,
    bucket_row,
    capped_id,
    count_items,
    transformed,
    write_training_statistics,
)
from dlrm_pipeline.backends.cpu.layers import (
    Tile,
    cross_input,
    cross_input_backward,
    dot_backward,
    dot_forward,
    dropout_forward,
    linear_backward,
    linear_forward,
)
from dlrm_pipeline.backends.cpu.layout import CROSS, DOT, Layout
from dlrm_pipeline.backends.cpu.products import DotScratch
from dlrm_pipeline.base.arrays import FLOATS_PER_LINE
from dlrm_pipeline.columns.schema import MISSING_ID, RARE_ID
from dlrm_pipeline.jit.compiling import inline
from dlrm_pipeline.jit.intrinsics import prefetch
from dlrm_pipeline.jit.simd import add_scaled, at, copy_scaled


class Model(NamedTuple):
    layout: Layout
    tables: np.ndarray
    """All tables, end to end."""
    dropout: float
    heads: np.ndarray


class Batch(NamedTuple):
    """Arrays with room for a full batch. A batch of B rows uses the start of each."""

    dense: np.ndarray
    sparse: np.ndarray
    folds: np.ndarray
    outcomes: np.ndarray
    weights: np.ndarray
    """Both are [B, K]: each outcome's value, and its share of the loss."""
    table_rows: np.ndarray
    """[slots * B]: for each slot in turn, the row of `Model.tables` that each of the batch's rows reads."""
    row_gradients: np.ndarray
    """[slots * B, D]: their gradients."""


class Span(NamedTuple):
    """Where a tile is in its batch."""

    first: int
    batch_rows: int


class Encoding(NamedTuple):
    """What turns stored values into inputs. An absent part has empty arrays, so that all models share one kernel."""

    caps: np.ndarray
    wraps: bool
    first_ids: np.ndarray
    has_row: np.ndarray
    """Empty where every id below the cap has a row."""
    offsets: np.ndarray
    numbers: Numbers
    statistics: Statistics
    hashed_columns: np.ndarray


@inline
def _id_row(encoding: Encoding, slot: int, value: int) -> int:
    value = capped_id(value, at(encoding.caps, slot)[0], encoding.wraps)
    if len(encoding.has_row) and not encoding.has_row[value + encoding.first_ids[slot]]:
        value = RARE_ID
    return int(at(encoding.offsets, slot)[0] + value)


@inline
def read_inputs(model: Model, encoding: Encoding, batch: Batch, span: Span, tile: Tile, codes: np.ndarray) -> None:
    """Find the rows of the tables, which start to load, and fill the bottom MLP's input."""
    layout, slots, numbers = model.layout, batch.sparse.shape[1], batch.dense.shape[1]
    bottom, all_slots = layout.layers[0], layout.slot_starts[-1]
    for row in range(tile.rows):
        dense, sparse = at(batch.dense, (span.first + row) * numbers), at(batch.sparse, (span.first + row) * slots)
        for slot in range(all_slots):
            if slot < slots:
                found = _id_row(encoding, slot, sparse[slot])
            else:
                bucket = bucket_row(encoding.numbers, slot - slots, dense[slot - slots])
                found = at(encoding.offsets, slot)[0] + bucket
            at(batch.table_rows, slot * span.batch_rows + span.first)[row] = found
            prefetch(model.tables, found * layout.width)
        values = at(tile.activations, bottom.input + row * bottom.input_stride)
        for column in range(numbers):
            values[column] = transformed(encoding.numbers, column, dense[column])
        if len(encoding.statistics.columns):
            fold = batch.folds[span.first + row]
            write_training_statistics(
                encoding.statistics, encoding.hashed_columns, dense, sparse, numbers, fold, codes, at(values, numbers)
            )


@inline
def _gather_vectors(model: Model, batch: Batch, span: Span, tile: Tile) -> None:
    layout, width, slots = model.layout, model.layout.width, batch.sparse.shape[1]
    vectors, stride = at(tile.activations, layout.vectors.start), layout.vectors.stride
    if layout.first_cross:
        bottom = layout.layers[layout.first_cross - 1]
        for row in range(tile.rows):
            output = at(tile.activations, bottom.output + row * bottom.output_stride)
            copy_scaled(at(vectors, row * stride), output, width, 1)
        vectors = at(vectors, width)
    for vector in range(len(layout.slot_starts) - 1):
        first_slot, end_slot = layout.slot_starts[vector], layout.slot_starts[vector + 1]
        rows = at(batch.table_rows, first_slot * span.batch_rows + span.first)
        for row in range(tile.rows):
            for column in range(FLOATS_PER_LINE, width, FLOATS_PER_LINE):
                prefetch(model.tables, rows[min(row + 8, tile.rows - 1)] * width + column)
            target = at(vectors, row * stride + vector * width)
            if end_slot == first_slot + 1:
                copy_scaled(target, at(model.tables, rows[row] * width), width, 1)
                continue
            share = 1 / count_items(at(batch.sparse, (span.first + row) * slots + first_slot), end_slot - first_slot)
            copy_scaled(target, at(model.tables, rows[row] * width), width, share)
            for slot in range(first_slot + 1, end_slot):
                if at(batch.sparse, (span.first + row) * slots)[slot] != MISSING_ID:
                    item = rows[(slot - first_slot) * span.batch_rows + row]
                    add_scaled(target, at(model.tables, item * width), width, share)


@inline
def _scatter_deltas(model: Model, batch: Batch, span: Span, tile: Tile, factor: float) -> None:
    """The backward pass of `_gather_vectors`. The gradients of table rows are multiplied by `factor`."""
    layout, width, slots = model.layout, model.layout.width, batch.sparse.shape[1]
    deltas, stride = at(tile.deltas, layout.vectors.start), layout.vectors.stride
    if layout.first_cross:
        bottom = layout.layers[layout.first_cross - 1]
        for row in range(tile.rows):
            output = at(tile.deltas, bottom.output + row * bottom.output_stride)
            copy_scaled(output, at(deltas, row * stride), width, 1)
        deltas = at(deltas, width)
    for vector in range(len(layout.slot_starts) - 1):
        first_slot, end_slot = layout.slot_starts[vector], layout.slot_starts[vector + 1]
        gradients = at(batch.row_gradients, (first_slot * span.batch_rows + span.first) * width)
        for row in range(tile.rows):
            delta = at(deltas, row * stride + vector * width)
            if end_slot == first_slot + 1:
                copy_scaled(at(gradients, row * width), delta, width, factor)
                continue
            share = factor / count_items(
                at(batch.sparse, (span.first + row) * slots + first_slot), end_slot - first_slot
            )
            for slot in range(first_slot, end_slot):
                counts = slot == first_slot or at(batch.sparse, (span.first + row) * slots)[slot] != MISSING_ID
                target = at(gradients, ((slot - first_slot) * span.batch_rows + row) * width)
                copy_scaled(target, delta, width, share * counts)


@inline
def _has_relu(layout: Layout, number: int) -> bool:
    return bool(number < layout.first_cross or layout.first_top <= number < len(layout.layers) - 1)


@inline
def _reads_crossed(layout: Layout, number: int) -> bool:
    in_range = layout.first_cross <= number <= layout.first_top
    return layout.interaction == CROSS and in_range and (number - layout.first_cross) % 2 == 0


@inline
def forward(model: Model, batch: Batch, span: Span, tile: Tile, scratch: DotScratch, seed: int) -> None:
    layout = model.layout
    for number in range(len(layout.layers)):
        layer = layout.layers[number]
        if number == layout.first_cross:
            _gather_vectors(model, batch, span, tile)
            if layout.interaction == DOT:
                dot_forward(layout, tile, scratch)
        if _reads_crossed(layout, number):
            cross_input(layout, tile, number)
        linear_forward(layer, tile, _has_relu(layout, number))
        if model.dropout and layout.first_top <= number < len(layout.layers) - 1:
            dropout_forward(layer, tile, model.dropout, seed + (number << 48) + span.first * layer.outputs)


@inline
def loss(model: Model, batch: Batch, span: Span, tile: Tile, scratch: np.ndarray) -> float:
    """The tile's share of the loss. Sets the deltas of the heads."""
    last, total = model.layout.layers[-1], 0.0
    for row in range(tile.rows):
        place, cells = last.output + row * last.output_stride, (span.first + row) * last.outputs
        observed, weights = at(batch.outcomes, cells), at(batch.weights, cells)
        total += row_loss(model.heads, at(tile.activations, place), observed, weights, at(tile.deltas, place), scratch)
    return total


@inline
def backward(model: Model, batch: Batch, span: Span, tile: Tile, scratch: DotScratch, row_factor: float) -> None:
    layout = model.layout
    for number in range(len(layout.layers) - 1, -1, -1):
        dropout, to_input = model.dropout * (number >= layout.first_top), number > 0 or not layout.first_cross
        linear_backward(layout.layers[number], tile, _has_relu(layout, number), dropout, to_input)
        if _reads_crossed(layout, number):
            cross_input_backward(layout, tile, number)
        if number == layout.first_cross:
            if layout.interaction == DOT:
                dot_backward(layout, tile, scratch)
            _scatter_deltas(model, batch, span, tile, row_factor)
