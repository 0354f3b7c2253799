"""The layered warp. A block skips the layers that do not reach it."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mvdet.potemkin.frames import invert_homographies
from mvdet.potemkin.kernels.blocks import (
    allocate_outputs,
    apply_row,
    count_blocks,
    has_active_lane,
    launch_kernel,
    locate_block,
    store_channel,
    store_row_gradient,
)
from mvdet.potemkin.kernels.sampling import (
    accumulate_gradient,
    locate_taps,
    overlaps_plane,
    sample_plane,
    sample_with_derivatives,
)
from mvdet.potemkin.layers import MAX_OPACITY, Layers
from mvdet.utils.device import copy_to_device

_MAX_OPACITY = tl.constexpr(MAX_OPACITY)
_SIZE_PARAMETERS = ["height", "width", "part_count"]


def warp_layers(
    layers: Layers, index: Tensor, maps: Tensor, depths: Tensor, size: tuple[int, int], dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """The colour, alpha and labels of `paint_layers`, with its arguments. `dtype` is float32 or uint8."""
    texels = torch.cat([tile.flatten() for tile in layers.tiles])
    starts = [0, *accumulate(tile.numel() for tile in layers.tiles[:-1])]
    tile_table = torch.tensor([(start, *tile.shape[2:]) for start, tile in zip(starts, layers.tiles, strict=True)])
    # The kernels do not check bounds, but this lookup does.
    index = torch.arange(len(layers.origins), device=maps.device)[index]
    order = depths.argsort(stable=True)
    tile_table = copy_to_device(tile_table, maps.device)
    return _warp(index, order, tile_table, texels, invert_homographies(maps), size, dtype)


@torch.library.custom_op("mvdet::warp_layers", mutates_args=())
def _warp(
    index: Tensor,
    order: Tensor,
    tile_table: Tensor,
    texels: Tensor,
    inverse_maps: Tensor,
    size: Sequence[int],
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    """Launch `forward_kernel`.

    Args:
        index: (V,) the object of each view.
        order: (V, N) the parts of each view, the nearest first.
        tile_table: (N, 3) the offset in `texels`, the height and the width of each part's tiles.
        texels: The flattened (B, 4, h, w) tiles of all parts.
        inverse_maps: (V, N, 3, 3) homographies from output pixels to tile pixels.
        size, dtype: The (height, width) of the outputs, and the type of their colour and alpha.
    """
    outputs = allocate_outputs(index, size, dtype)
    tensors = order, tile_table, texels, inverse_maps, *outputs
    launch_kernel(forward_kernel, index, size, *tensors, part_count=len(tile_table))
    return outputs


@_warp.register_fake
def _infer_outputs(index: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    return allocate_outputs(index, *arguments[-2:])


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:-2])


@torch.autograd.function.once_differentiable
def _compute_gradients(ctx: Any, colour_gradient: Tensor, alpha_gradient: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    index, order, tile_table, texels, inverse_maps = ctx.saved_tensors
    size = colour_gradient.shape[2:]
    needs_texel_gradient = ctx.needs_input_grad[3]
    texel_gradient = texels.new_zeros(len(texels) if needs_texel_gradient else 1)
    block_gradients = texels.new_zeros(len(index), count_blocks(size), len(tile_table), 3, 3)
    launch_kernel(
        backward_kernel,
        index,
        size,
        *(order, tile_table, texels, inverse_maps),
        *(colour_gradient, alpha_gradient, texel_gradient, block_gradients),
        part_count=len(tile_table),
        NEEDS_TEXEL_GRADIENT=needs_texel_gradient,
    )
    return None, None, None, texel_gradient if needs_texel_gradient else None, block_gradients.sum(1), None, None


_warp.register_autograd(_compute_gradients, setup_context=_save_inputs)


@triton.jit
def _locate_tile(tile_table: tl.tensor, part: tl.tensor, source: tl.tensor) -> tuple[tl.tensor, ...]:
    """The offset in `texels`, the height and the width of the tile of `part` of the object `source`."""
    height = tl.load(tile_table + part * 3 + 1)
    width = tl.load(tile_table + part * 3 + 2)
    return tl.load(tile_table + part * 3) + source * 4 * height * width, height.to(tl.int32), width.to(tl.int32)


@triton.jit
def _project_pixels(
    matrix: tl.tensor, x: tl.tensor, y: tl.tensor, tile_height: tl.tensor, tile_width: tl.tensor, mask: tl.tensor
) -> tuple[tl.tensor, ...]:
    """The texel coordinates u and v of (x, y) under `matrix`, 1 / w, and whether it is in the tile. Else all are 0."""
    w = apply_row(matrix + 6, x, y)
    inverse_w = 1 / tl.where(w > 0, w, 1.0)
    u = apply_row(matrix, x, y) * inverse_w - 0.5
    v = apply_row(matrix + 3, x, y) * inverse_w - 0.5
    mask = mask & (w > 0) & overlaps_plane(u, v, tile_height, tile_width)
    return tl.where(mask, u, 0.0), tl.where(mask, v, 0.0), tl.where(mask, inverse_w, 0.0), mask


@triton.jit(do_not_specialize=_SIZE_PARAMETERS)
def forward_kernel(
    index: tl.tensor,
    order: tl.tensor,
    tile_table: tl.tensor,
    texels: tl.tensor,
    inverse_maps: tl.tensor,
    colour_output: tl.tensor,
    alpha_output: tl.tensor,
    label_output: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    part_count: tl.tensor,
) -> None:
    """Composite the layers from front to back."""
    view, pixel, in_image, x, y = locate_block(height, width)
    source = tl.load(index + view)
    red = tl.zeros_like(x)
    green = tl.zeros_like(x)
    blue = tl.zeros_like(x)
    coverage = tl.zeros_like(x)
    transmittance = tl.zeros_like(x) + 1
    label = tl.zeros_like(pixel) - 1
    for rank in range(part_count):
        part = tl.load(order + view * part_count + rank).to(tl.int32)
        start, tile_height, tile_width = _locate_tile(tile_table, part, source)
        matrix = inverse_maps + (view * part_count + part) * 9
        u, v, _inverse_w, in_tile = _project_pixels(matrix, x, y, tile_height, tile_width, in_image)
        if has_active_lane(in_tile):
            taps = locate_taps(u, v, tile_height, tile_width, in_tile)
            tile_area = tile_height * tile_width
            alpha = sample_plane(texels + start + 3 * tile_area, taps)
            weight = transmittance * alpha
            red += weight * sample_plane(texels + start, taps)
            green += weight * sample_plane(texels + start + tile_area, taps)
            blue += weight * sample_plane(texels + start + 2 * tile_area, taps)
            coverage += weight
            label = tl.where((transmittance > 0.5) & (transmittance - weight <= 0.5), part, label)
            transmittance *= 1 - alpha * _MAX_OPACITY
    area = height * width
    store_channel(colour_output + view * 3 * area + pixel, red, in_image)
    store_channel(colour_output + (view * 3 + 1) * area + pixel, green, in_image)
    store_channel(colour_output + (view * 3 + 2) * area + pixel, blue, in_image)
    store_channel(alpha_output + view * area + pixel, coverage, in_image)
    tl.store(label_output + view * area + pixel, label, in_image)


@triton.jit(do_not_specialize=_SIZE_PARAMETERS)
def backward_kernel(
    index: tl.tensor,
    order: tl.tensor,
    tile_table: tl.tensor,
    texels: tl.tensor,
    inverse_maps: tl.tensor,
    colour_gradient: tl.tensor,
    coverage_gradient: tl.tensor,
    texel_gradient: tl.tensor,
    block_gradients: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    part_count: tl.tensor,
    NEEDS_TEXEL_GRADIENT: tl.constexpr,
) -> None:
    """Accumulate `texel_gradient`, and store each block's gradient to `inverse_maps` in `block_gradients`.

    The first loop sums the log transmittance of all layers, as a product would underflow. The second runs from back
    to front over the ranks that reach the block, and removes one layer at a time from that sum.
    """
    view, pixel, in_image, x, y = locate_block(height, width)
    source = tl.load(index + view)
    area = height * width
    log_transmittance = tl.zeros_like(x)
    first_rank = part_count
    end_rank = part_count * 0
    for rank in range(part_count):
        part = tl.load(order + view * part_count + rank).to(tl.int32)
        start, tile_height, tile_width = _locate_tile(tile_table, part, source)
        matrix = inverse_maps + (view * part_count + part) * 9
        u, v, inverse_w, in_tile = _project_pixels(matrix, x, y, tile_height, tile_width, in_image)
        if has_active_lane(in_tile):
            taps = locate_taps(u, v, tile_height, tile_width, in_tile)
            alpha = sample_plane(texels + start + 3 * tile_height * tile_width, taps)
            log_transmittance += tl.log(1 - alpha * _MAX_OPACITY)
            first_rank = tl.minimum(first_rank, rank)
            end_rank = tl.maximum(end_rank, rank + 1)

    # The inner product of the output gradient and the composite of the layers behind the current one.
    background_product = tl.zeros_like(x)
    for step in range(end_rank - first_rank):
        part = tl.load(order + view * part_count + end_rank - 1 - step).to(tl.int32)
        start, tile_height, tile_width = _locate_tile(tile_table, part, source)
        matrix = inverse_maps + (view * part_count + part) * 9
        u, v, inverse_w, in_tile = _project_pixels(matrix, x, y, tile_height, tile_width, in_image)
        if has_active_lane(in_tile):
            taps = locate_taps(u, v, tile_height, tile_width, in_tile)
            tile_area = tile_height * tile_width
            alpha, alpha_du, alpha_dv = sample_with_derivatives(texels + start + 3 * tile_area, taps)
            log_transmittance -= tl.log(1 - alpha * _MAX_OPACITY)
            transmittance = tl.exp(log_transmittance)
            layer_product = tl.load(coverage_gradient + view * area + pixel, in_tile, 0.0)
            u_gradient = tl.zeros_like(x)
            v_gradient = tl.zeros_like(x)
            for channel in tl.static_range(3):
                plane_start = start + channel * tile_area
                value, value_du, value_dv = sample_with_derivatives(texels + plane_start, taps)
                output_gradient = tl.load(colour_gradient + (view * 3 + channel) * area + pixel, in_tile, 0.0)
                layer_product += output_gradient * value
                value_gradient = output_gradient * transmittance * alpha
                u_gradient += value_gradient * value_du
                v_gradient += value_gradient * value_dv
                if NEEDS_TEXEL_GRADIENT:
                    accumulate_gradient(texel_gradient + plane_start, taps, value_gradient)
            alpha_gradient = transmittance * (layer_product - background_product * _MAX_OPACITY)
            background_product = alpha * layer_product + (1 - alpha * _MAX_OPACITY) * background_product
            if NEEDS_TEXEL_GRADIENT:
                accumulate_gradient(texel_gradient + start + 3 * tile_area, taps, alpha_gradient)

            # From here, the gradients are to the homogeneous coordinates.
            u_gradient = (u_gradient + alpha_gradient * alpha_du) * inverse_w
            v_gradient = (v_gradient + alpha_gradient * alpha_dv) * inverse_w
            matrix_gradient = block_gradients + (tl.program_id(0).to(tl.int64) * part_count + part) * 9
            store_row_gradient(matrix_gradient, u_gradient, x, y)
            store_row_gradient(matrix_gradient + 3, v_gradient, x, y)
            store_row_gradient(matrix_gradient + 6, -(u_gradient * (u + 0.5) + v_gradient * (v + 0.5)), x, y)
