"""The tables' update on a GPU, as Triton kernels.

Rows are sorted, and each program adds up a block of them in registers. A frequent row therefore costs one
atomic add for each block that it fills, and not one for each use. Addresses are int64 throughout,
since a table may hold more than 2**31 elements.
"""

# Triton reads annotations itself, and has none for pointers.
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from dlrm_pipeline.training.optimizers import RowOptimizer, segment

BLOCK_SIZE = 16


@triton.jit(do_not_specialize=["count"])
def add_segments(
    out,
    targets,
    order,
    gradient,
    factor,
    count,
    SLOTS: tl.constexpr,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    """out[targets[i]] += factor * gradient[order[i]], where equal targets are adjacent.

    `order` counts the vectors of `gradient` [B, SLOTS, WIDTH], whose examples are STRIDE elements apart.
    """
    first = tl.program_id(0).to(tl.int64) * BLOCK_SIZE
    columns = tl.arange(0, LANES)
    end, scale = tl.minimum(first + BLOCK_SIZE, count), tl.load(factor)
    total = tl.zeros([LANES], tl.float32)
    for step in tl.static_range(BLOCK_SIZE):
        index = first + step
        live = columns < tl.where(index < count, WIDTH, 0)
        target = tl.load(targets + index, mask=index < count, other=-1).to(tl.int64)
        following = tl.load(targets + index + 1, mask=index + 1 < end, other=-1).to(tl.int64)
        source = tl.load(order + index, mask=index < count, other=0).to(tl.int64)
        start = source * WIDTH
        if STRIDE != SLOTS * WIDTH:
            start += source // SLOTS * (STRIDE - SLOTS * WIDTH)
        total += tl.load(gradient + start + columns, mask=live, other=0.0).to(tl.float32)
        ends = tl.zeros([LANES], tl.int64) + following != target
        tl.atomic_add(out + target * WIDTH + columns, total * scale, mask=live & ends, sem="relaxed")
        total = tl.where(ends, 0.0, total)


@triton.jit(do_not_specialize=["count"])
def apply_adagrad(
    weight,
    squares,
    last_used,
    rows,
    segments,
    summed,
    steps,
    rate,
    penalty,
    scale,
    count,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    """The first entry of each segment of sorted `rows` updates that row, so no two programs write the same one."""
    index = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    columns = tl.arange(0, LANES)[None, :]
    row = tl.load(rows + index, mask=index < count, other=-1).to(tl.int64)
    is_first = (index < count) & (row != tl.load(rows + index - 1, mask=(index > 0) & (index < count), other=-1))
    segment_of = tl.load(segments + index, mask=is_first, other=0).to(tl.int64)
    gradient = tl.load(
        summed + segment_of[:, None] * WIDTH + columns, mask=is_first[:, None] & (columns < WIDTH), other=0.0
    )
    used = tl.sum((gradient != 0).to(tl.int32), axis=1) > 0
    places, live = weight + row[:, None] * WIDTH + columns, used[:, None] & (columns < WIDTH)
    values = tl.load(places, mask=live, other=0.0)
    step, last = tl.load(steps), tl.load(last_used + row, mask=used, other=0)
    lazy_l2 = tl.where(last > 0, step - last, 0).to(tl.float32) * penalty
    gradient = (gradient + values * lazy_l2[:, None]) * scale
    square = tl.load(squares + row, mask=used, other=1.0) + tl.sum(gradient * gradient, axis=1) / WIDTH
    tl.debug_barrier()  # Several warps may read one row's state, and all must do so before it is written.
    tl.store(places, values - (tl.load(rate) / tl.sqrt(square))[:, None] * gradient, mask=live)
    tl.store(squares + row, square, mask=used)
    tl.store(last_used + row, step + tl.zeros_like(last), mask=used)


class TritonRowOptimizer(RowOptimizer):
    def update(self, rows: Tensor, gradient: Tensor) -> None:
        self.update_batch(rows.unsqueeze(1), gradient.unsqueeze(1))

    def update_batch(self, rows: Tensor, gradient: Tensor) -> None:
        """A slice of a wider gradient is read in place."""
        count, (_, slots, width) = rows.numel(), gradient.shape
        grid, gradient = (
            (triton.cdiv(count, BLOCK_SIZE),),
            gradient if gradient[0].is_contiguous() else gradient.contiguous(),
        )
        shape = {"WIDTH": width, "LANES": triton.next_power_of_2(width), "BLOCK_SIZE": BLOCK_SIZE}
        adding = shape | {"SLOTS": slots, "STRIDE": gradient.stride(0), "num_warps": 1}
        keys = (rows.int() if len(self.weight) < 2**31 else rows).flatten()  # A radix sort of half the bits is faster.
        if not self.adagrad:
            ordered, order = keys.sort()
            add_segments[grid](self.weight, ordered, order, gradient, -self.rate, count, **adding)
            return
        self.steps += 1
        ordered, order, segments = segment(keys)
        summed = self.weight.new_zeros(count, width)
        add_segments[grid](summed, segments, order, gradient, torch.ones_like(self.rate), count, **adding)
        state = self.weight, self.state["squares"], self.state["last_used"]
        apply_adagrad[grid](
            *state, ordered, segments, summed, self.steps, self.rate, self.penalty, self.scale, count, **shape
        )
