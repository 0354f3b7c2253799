"""Bilinear sampling of one image plane, as in `grid_sample`. Texel centres are at integer coordinates."""

import triton
import triton.language as tl


@triton.jit
def overlaps_plane(x: tl.tensor, y: tl.tensor, height: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Whether any tap of the point (x, y) is in the plane. False for NaN."""
    return (x > -1) & (x < width) & (y > -1) & (y < height)


@triton.jit
def clamp_coordinate(coordinate: tl.tensor, length: tl.tensor) -> tuple[tl.tensor, ...]:
    """Border padding: `coordinate` clamped to 0..length - 1, and the derivative of that."""
    last = length - 1.0
    derivative = ((coordinate > 0) & (coordinate < last)).to(tl.float32)
    return tl.minimum(tl.maximum(coordinate, 0.0), last), derivative


@triton.jit
def locate_taps(x: tl.tensor, y: tl.tensor, height: tl.tensor, width: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """The `taps` of the points (x, y), with zero padding. Lanes outside `mask` access no memory, and sample 0."""
    mask = mask & overlaps_plane(x, y, height, width)
    x = tl.where(mask, x, 0.0)
    y = tl.where(mask, y, 0.0)
    left = tl.floor(x).to(tl.int32)
    top = tl.floor(y).to(tl.int32)
    offset = top * width + left
    has_top = mask & (top >= 0)
    has_bottom = mask & (top + 1 < height)
    return offset, offset + width, x - left, y - top, left >= 0, left + 1 < width, has_top, has_bottom


@triton.jit
def sample_with_derivatives(plane: tl.tensor, taps: tl.tuple) -> tuple[tl.tensor, ...]:
    """The values at `taps` of the plane at the pointer `plane`, and their derivatives by x and by y."""
    top_offset, bottom_offset, x_weight, y_weight, has_left, has_right, has_top, has_bottom = taps
    top_left = tl.load(plane + top_offset, has_top & has_left, 0.0)
    top_slope = tl.load(plane + top_offset + 1, has_top & has_right, 0.0) - top_left
    bottom_left = tl.load(plane + bottom_offset, has_bottom & has_left, 0.0)
    bottom_slope = tl.load(plane + bottom_offset + 1, has_bottom & has_right, 0.0) - bottom_left
    top = top_left + top_slope * x_weight
    y_derivative = bottom_left + bottom_slope * x_weight - top
    return top + y_derivative * y_weight, top_slope + (bottom_slope - top_slope) * y_weight, y_derivative


@triton.jit
def sample_plane(plane: tl.tensor, taps: tl.tuple) -> tl.tensor:
    return sample_with_derivatives(plane, taps)[0]


@triton.jit
def accumulate_gradient(plane: tl.tensor, taps: tl.tuple, gradient: tl.tensor) -> None:
    """Add to `plane` the gradient of `sample_plane`. Lanes with a zero `gradient` issue no atomic operation."""
    top_offset, bottom_offset, x_weight, y_weight, has_left, has_right, has_top, has_bottom = taps
    has_top = has_top & (gradient != 0)
    has_bottom = has_bottom & (gradient != 0)
    top = gradient * (1 - y_weight)
    bottom = gradient * y_weight
    tl.atomic_add(plane + top_offset, top * (1 - x_weight), has_top & has_left, sem="relaxed")
    tl.atomic_add(plane + top_offset + 1, top * x_weight, has_top & has_right, sem="relaxed")
    tl.atomic_add(plane + bottom_offset, bottom * (1 - x_weight), has_bottom & has_left, sem="relaxed")
    tl.atomic_add(plane + bottom_offset + 1, bottom * x_weight, has_bottom & has_right, sem="relaxed")
