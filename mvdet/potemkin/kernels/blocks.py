"""The launch grid and the outputs of the warp kernels. One program computes one square block of one view."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK_SIDE = tl.constexpr(16)
WARP_COUNT = 4


def count_blocks(size: Sequence[int]) -> int:
    """The number of blocks in an image of `size` (height, width)."""
    return triton.cdiv(size[0], BLOCK_SIDE.value) * triton.cdiv(size[1], BLOCK_SIDE.value)


def allocate_outputs(index: Tensor, size: Sequence[int], dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Uninitialised colour (V, 3, H, W) and alpha (V, 1, H, W) of `dtype`, and int8 labels, for `index` (V,)."""
    view_count = index.shape[0]
    return (
        index.new_empty((view_count, 3, *size), dtype=dtype),
        index.new_empty((view_count, 1, *size), dtype=dtype),
        index.new_empty((view_count, *size), dtype=torch.int8),
    )


def launch_kernel(kernel: Any, index: Tensor, size: Sequence[int], *tensors: Tensor, **scalars: int) -> None:
    """Run `kernel(index, *tensors, height, width, **scalars)` on each block of the views `index` (V,) of `size`.

    Inputs are made contiguous here. Those of `tensors` that `kernel` writes must be contiguous already.
    """
    program_count = len(index) * count_blocks(size)
    if program_count:
        pointers = [tensor.contiguous() for tensor in (index, *tensors)]
        with torch.cuda.device_of(index):
            kernel[(program_count,)](*pointers, *size, **scalars, num_warps=WARP_COUNT)


@triton.jit
def locate_block(height: tl.tensor, width: tl.tensor) -> tuple[tl.tensor, ...]:
    """This program's view, and for each lane its pixel offset, whether it is in the image, and its centre x and y."""
    column_count = tl.cdiv(width, BLOCK_SIDE)
    block_count = column_count * tl.cdiv(height, BLOCK_SIDE)
    view = (tl.program_id(0) // block_count).to(tl.int64)
    block = tl.program_id(0) % block_count
    lane = tl.arange(0, BLOCK_SIDE * BLOCK_SIDE)
    column = block % column_count * BLOCK_SIDE + lane % BLOCK_SIDE
    row = block // column_count * BLOCK_SIDE + lane // BLOCK_SIDE
    return view, row * width + column, (column < width) & (row < height), column + 0.5, row + 0.5


@triton.jit
def has_active_lane(mask: tl.tensor) -> tl.tensor:
    return tl.max(mask.to(tl.int32), 0) > 0


@triton.jit
def store_channel(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Store `values` in 0..1, scaled to 0..255 if `pointers` are to uint8."""
    if pointers.dtype.element_ty == tl.uint8:
        values = values * 255 + 0.5
    tl.store(pointers, values, mask)


@triton.jit
def apply_row(row: tl.tensor, x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """The product of (x, y, 1) and the matrix row at the pointer `row`."""
    return tl.load(row) * x + tl.load(row + 1) * y + tl.load(row + 2)


@triton.jit
def store_row_gradient(row: tl.tensor, gradient: tl.tensor, x: tl.tensor, y: tl.tensor) -> None:
    """Store at `row` this block's sum of the gradient to a matrix row, from the `gradient` to `apply_row`'s result."""
    tl.store(row, tl.sum(gradient * x, 0))
    tl.store(row + 1, tl.sum(gradient * y, 0))
    tl.store(row + 2, tl.sum(gradient, 0))
