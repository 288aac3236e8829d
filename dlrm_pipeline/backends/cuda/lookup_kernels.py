"""Triton kernels that read an example's vectors straight from the tables: a gather, and the dot interaction.

An example has COUNT vectors of WIDTH numbers. The first COMPUTED are in `computed` [B, COMPUTED, WIDTH], and the
others are the rows `rows` [B, COUNT - COMPUTED] of `table`. A program holds them as one tile of VECTORS by LANES,
padded with zeros. All tensors are contiguous, and addresses are int64.
"""

# Triton reads annotations itself, and has none for pointers.
# mypy: allow-untyped-defs

import triton
import triton.language as tl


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
