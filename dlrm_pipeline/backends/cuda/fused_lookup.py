"""Triton kernels that read an example's vectors straight from the tables, and the forward passes that use them.

An example has COUNT vectors of WIDTH numbers. The first COMPUTED are in `computed` [B, COMPUTED, WIDTH], and the
others are the rows `rows` [B, COUNT - COMPUTED] of `table`. A program holds them as one tile of VECTORS by LANES,
padded with zeros. All tensors are contiguous, and addresses are int64.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from dlrm_pipeline.backends.ported import has_only
from dlrm_pipeline.loading.collate import Tensors
from dlrm_pipeline.model.bodies.dlrm import DLRMBody, Dot
from dlrm_pipeline.model.mlp import TENSOR_CORE_MULTIPLE
from dlrm_pipeline.model.network import Network
from dlrm_pipeline.training.sparse_lookup import SparseLookup

# Triton reads annotations itself, and has none for pointers.
# mypy: allow-untyped-defs


@triton.jit
def _load_vectors(
    computed, table, rows, example, numbers, column, COMPUTED: tl.constexpr, COUNT: tl.constexpr, WIDTH: tl.constexpr
):
    """The vectors `numbers` [VECTORS] at `column` [1, LANES]. The tile has the type of `computed`."""
    is_row = (numbers >= COMPUTED) & (numbers < COUNT)
    row = tl.load(rows + example * (COUNT - COMPUTED) + (numbers - COMPUTED), mask=is_row, other=0).to(tl.int64)
    vector, in_table = numbers[:, None], is_row[:, None]
    tile = tl.load(table + row[:, None] * WIDTH + column, mask=in_table & (column < WIDTH), other=0.0)
    tile = tile.to(computed.dtype.element_ty)
    if COMPUTED > 0:
        places = computed + (example * COMPUTED + vector) * WIDTH + column
        tile = tl.where(in_table, tile, tl.load(places, mask=(vector < COMPUTED) & (column < WIDTH), other=0.0))
    return tile


@triton.jit
def gather_vectors(
    out,
    computed,
    table,
    rows,
    COMPUTED: tl.constexpr,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    VECTORS: tl.constexpr,
    LANES: tl.constexpr,
):
    """Fills `out` [B, COUNT, WIDTH]. An example with more than VECTORS vectors takes several programs."""
    example, numbers = tl.program_id(0).to(tl.int64), tl.program_id(1) * VECTORS + tl.arange(0, VECTORS)
    vector, column = numbers[:, None], tl.arange(0, LANES)[None, :]
    tile = _load_vectors(computed, table, rows, example, numbers, column, COMPUTED, COUNT, WIDTH)
    tl.store(out + (example * COUNT + vector) * WIDTH + column, tile, mask=(vector < COUNT) & (column < WIDTH))


@triton.jit
def dot_forward(
    features,
    computed,
    table,
    rows,
    COMPUTED: tl.constexpr,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    VECTORS: tl.constexpr,
    LANES: tl.constexpr,
    PASSED: tl.constexpr,
    FEATURES: tl.constexpr,
):
    """Fills `features` [B, FEATURES]: the first PASSED vectors, the product of each pair, and up to 8 zeros."""
    example, numbers = tl.program_id(0).to(tl.int64), tl.arange(0, VECTORS)
    vector, other, column = numbers[:, None], numbers[None, :], tl.arange(0, LANES)[None, :]
    tile = _load_vectors(computed, table, rows, example, numbers, column, COMPUTED, COUNT, WIDTH)
    out = features + example * FEATURES
    tl.store(out + vector * WIDTH + column, tile, mask=(vector < PASSED) & (column < WIDTH))
    products = tl.dot(tile, tl.trans(tile), input_precision="ieee")
    pair = vector * (vector - 1) // 2 + other
    tl.store(out + PASSED * WIDTH + pair, products.to(tile.dtype), mask=(other < vector) & (vector < COUNT))
    padding = PASSED * WIDTH + COUNT * (COUNT - 1) // 2 + tl.arange(0, 8)
    tl.store(out + padding, tl.zeros([8], tl.float32).to(tile.dtype), mask=padding < FEATURES)


@triton.jit
def dot_backward(
    computed_gradient,
    row_gradient,
    feature_gradient,
    computed,
    table,
    rows,
    COMPUTED: tl.constexpr,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    VECTORS: tl.constexpr,
    LANES: tl.constexpr,
    PASSED: tl.constexpr,
    FEATURES: tl.constexpr,
):
    """Fills the gradients of `computed`, and of each use of a row [B, COUNT - COMPUTED, WIDTH].

    The rows are read again. That moves no more than saving them in bf16 would, and frequent rows are in the cache.
    """
    example, numbers = tl.program_id(0).to(tl.int64), tl.arange(0, VECTORS)
    vector, other, column = numbers[:, None], numbers[None, :], tl.arange(0, LANES)[None, :]
    tile = _load_vectors(computed, table, rows, example, numbers, column, COMPUTED, COUNT, WIDTH)
    given = feature_gradient + example * FEATURES
    later, earlier = tl.maximum(vector, other), tl.minimum(vector, other)
    pair = later * (later - 1) // 2 + earlier
    symmetric = tl.load(given + PASSED * WIDTH + pair, mask=(earlier < later) & (later < COUNT), other=0.0)
    passed = tl.load(given + vector * WIDTH + column, mask=(vector < PASSED) & (column < WIDTH), other=0.0)
    gradient = (tl.dot(symmetric, tile, input_precision="ieee") + passed.to(tl.float32)).to(tile.dtype)
    places = row_gradient + (example * (COUNT - COMPUTED) + (vector - COMPUTED)) * WIDTH + column
    tl.store(places, gradient, mask=(vector >= COMPUTED) & (vector < COUNT) & (column < WIDTH))
    if COMPUTED > 0:
        computed_places = computed_gradient + (example * COMPUTED + vector) * WIDTH + column
        tl.store(computed_places, gradient, mask=(vector < COMPUTED) & (column < WIDTH))


# tl.dot takes no smaller side. The largest tile of bf16 still fits the registers.
_MIN_SIDE, _MAX_VECTORS, _MAX_TILE = 16, 64, 4096
# With fewer than four warps, sm_90 uses the same tensor-core instructions as sm_80.
_WARPS = 2


def can_fuse_dot(model: Network) -> bool:
    if not has_only(model, ("projections", "statistics", "widening", "quotients")):
        return False
    if not isinstance(model.body, DLRMBody) or not isinstance(model.body.interaction, Dot):
        return False
    vectors, lanes = _side(model.architecture.vectors), _side(model.architecture.recipe.embedding_dim)
    return vectors <= _MAX_VECTORS and vectors * lanes <= _MAX_TILE


def gather(table: Tensor, rows: Tensor, dtype: torch.dtype) -> Tensor:
    """A `Gather` that casts as it copies."""
    return _gathered(table.new_empty((len(rows), 0, table.shape[1]), dtype=dtype), table, rows.contiguous())


def defer(table: Tensor, rows: Tensor, dtype: torch.dtype) -> Tensor:
    """A `Gather` that leaves the reading to a later kernel. Its result takes no memory, and only gets a gradient."""
    return table.new_full((), torch.nan, dtype=dtype).expand(*rows.shape, table.shape[1])


def gathered_logits(model: Network, batch: Tensors, lookup: SparseLookup) -> Tensor:
    """`Network.logits`, with all vectors written once, into the tensor that the body reads."""
    return model.outputs(model.body(GatherVectors.apply(*_operands(model, batch, lookup))))


def fused_dot_logits(model: Network, batch: Tensors, lookup: SparseLookup) -> Tensor:
    """`Network.logits` of a DLRM, with one kernel from the rows to the top MLP's input."""
    body: Any = model.body
    features = FusedDot.apply(*_operands(model, batch, lookup), body.interaction.passed)
    return model.outputs(body.top(features).squeeze(1))


def _operands(model: Network, batch: Tensors, lookup: SparseLookup) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The computed vectors, the embedded ones, and the table and rows to read the latter from."""
    parts, embedded = model.vector_parts(batch, lookup)
    assert embedded is not None
    size, slots, width = embedded.shape
    computed = parts[0] if len(parts) == 1 else torch.cat(parts, 1) if parts else embedded.new_empty(size, 0, width)
    if lookup.gather_on_device is defer:
        ((group, rows),) = lookup.rows.items()
        table = group.weight.detach()
    else:  # They are already pooled or exchanged, and serve as a table whose rows are read in order.
        table = embedded.detach().contiguous().view(-1, width)
        rows = torch.arange(len(table), device=table.device).view(size, slots)
    return computed.to(lookup.dtype).contiguous(), embedded, table, rows.contiguous()


class GatherVectors(torch.autograd.Function):
    """The second input is not read. It stands for `table[rows]`, and gets their gradient."""

    @staticmethod
    def forward(context: Any, computed: Tensor, _: Tensor, table: Tensor, rows: Tensor) -> Tensor:
        context.computed = computed.shape[1]
        return _gathered(computed, table, rows)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        return gradient[:, : context.computed], gradient[:, context.computed :], None, None


class FusedDot(torch.autograd.Function):
    """The lookup and the dot products in one kernel. The table must not change between the two passes."""

    @staticmethod
    def forward(context: Any, computed: Tensor, _: Tensor, table: Tensor, rows: Tensor, passed: int) -> Tensor:
        count, width = computed.shape[1] + rows.shape[1], table.shape[1]
        used = passed * width + count * (count - 1) // 2
        features = computed.new_empty(len(rows), used + -used % TENSOR_CORE_MULTIPLE)
        context.save_for_backward(computed, table, rows)
        context.settings = _settings(computed, rows, _side(count), _side(width))
        context.settings |= {"PASSED": passed, "FEATURES": features.shape[1]}
        dot_forward[(len(rows),)](features, computed, table, rows, **context.settings)
        return features

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None, None]:
        computed, table, rows = context.saved_tensors
        of_computed, of_rows = torch.empty_like(computed), computed.new_empty(*rows.shape, table.shape[1])
        arguments = of_computed, of_rows, gradient.contiguous(), computed, table, rows
        dot_backward[(len(rows),)](*arguments, **context.settings)
        return of_computed, of_rows, None, None, None


def _gathered(computed: Tensor, table: Tensor, rows: Tensor) -> Tensor:
    count, width = computed.shape[1] + rows.shape[1], table.shape[1]
    lanes = triton.next_power_of_2(width)
    vectors = min(triton.next_power_of_2(count), max(_MAX_TILE // lanes, 1))
    out, grid = computed.new_empty(len(rows), count, width), (len(rows), triton.cdiv(count, vectors))
    gather_vectors[grid](out, computed, table, rows, **_settings(computed, rows, vectors, lanes))
    return out


def _settings(computed: Tensor, rows: Tensor, vectors: int, lanes: int) -> dict[str, int]:
    return {
        "COMPUTED": computed.shape[1],
        "COUNT": computed.shape[1] + rows.shape[1],
        "WIDTH": computed.shape[2],
        "VECTORS": vectors,
        "LANES": lanes,
        "num_warps": _WARPS,
    }


def _side(size: int) -> int:
    return max(int(triton.next_power_of_2(size)), _MIN_SIDE)
