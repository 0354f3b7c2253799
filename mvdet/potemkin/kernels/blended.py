"""The blended warp: each pixel samples the flow, and then its source image. Box coordinates are in the box frame."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mvdet.potemkin.frames import CROP, REACH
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
    clamp_coordinate,
    locate_taps,
    sample_plane,
    sample_with_derivatives,
)

_CROP = tl.constexpr(CROP)
_REACH = tl.constexpr(REACH)
_SIZE_PARAMETERS = ["height", "width", "source_height", "source_width", "flow_side"]


@torch.library.custom_op("mvdet::warp_blended", mutates_args=())
def warp_blended(
    index: Tensor,
    labels: Tensor,
    images: Tensor,
    flow: Tensor,
    alpha_fields: Tensor,
    maps: Tensor,
    size: Sequence[int],
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    """The colour, alpha and labels of `BlendedModel.paint`.

    Args:
        index: (V,) int64, the object of each view, in 0..B - 1. It is not checked.
        labels: (B, 1, CROP, CROP) part labels.
        images: (B, 4, h, w) colours and masks. The masks get no gradient.
        flow: (V, 2, F, F) offsets from target to source box coordinates.
        alpha_fields: (V, 1, CROP, CROP) alpha before its clamp to 0..1, or (V, 0, CROP, CROP) to use the masks.
        maps: (V, 2, 2, 3) affine maps from output pixels to box coordinates, and from those to source pixels.
        size, dtype: The (height, width) of the outputs, and the type of their colour and alpha: float32 or uint8.
    """
    outputs = allocate_outputs(index, size, dtype)
    tensors = labels, images, flow, alpha_fields, maps, *outputs
    launch_kernel(forward_kernel, index, size, *tensors, **_get_scalars(images, flow, alpha_fields))
    return outputs


def _get_scalars(images: Tensor, flow: Tensor, alpha_fields: Tensor) -> dict[str, int]:
    return {
        "source_height": images.shape[2],
        "source_width": images.shape[3],
        "flow_side": flow.shape[3],
        "HAS_ALPHA_FIELDS": alpha_fields.shape[1] > 0,
    }


@warp_blended.register_fake
def _infer_outputs(index: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    return allocate_outputs(index, *arguments[-2:])


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:-2])


@torch.autograd.function.once_differentiable
def _compute_gradients(ctx: Any, colour_gradient: Tensor, alpha_gradient: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    index, _labels, images, flow, alpha_fields, maps = ctx.saved_tensors
    size = colour_gradient.shape[2:]
    needs_image_gradient = ctx.needs_input_grad[2]
    image_gradient = images.new_zeros(images.shape if needs_image_gradient else 1)
    flow_gradient = flow.new_zeros(flow.shape)
    field_gradient = alpha_fields.new_zeros(alpha_fields.shape)
    block_gradients = maps.new_zeros(len(index), count_blocks(size), 2, 2, 3)
    launch_kernel(
        backward_kernel,
        index,
        size,
        *(images, flow, alpha_fields, maps),
        *(colour_gradient, alpha_gradient, image_gradient, flow_gradient, field_gradient, block_gradients),
        **_get_scalars(images, flow, alpha_fields),
        NEEDS_IMAGE_GRADIENT=needs_image_gradient,
    )
    gradients = image_gradient if needs_image_gradient else None, flow_gradient, field_gradient, block_gradients.sum(1)
    return None, None, *gradients, None, None


warp_blended.register_autograd(_compute_gradients, setup_context=_save_inputs)


@triton.jit
def _map_to_crop(box_coordinate: tl.tensor, side: tl.tensor) -> tuple[tl.tensor, ...]:
    """The texel coordinate, with border padding, in a crop of `side` texels, and its derivative by `box_coordinate`."""
    scale = side / (2 * _REACH)
    coordinate, derivative = clamp_coordinate((box_coordinate + _REACH) * scale - 0.5, side)
    return coordinate, derivative * scale


@triton.jit
def _locate_crop_taps(box_x: tl.tensor, box_y: tl.tensor, side: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """The taps of (box_x, box_y) in a crop of `side` texels, and the derivatives of their x and y."""
    x, x_derivative = _map_to_crop(box_x, side)
    y, y_derivative = _map_to_crop(box_y, side)
    return locate_taps(x, y, side, side, mask), x_derivative, y_derivative


@triton.jit
def _map_to_source(
    row: tl.tensor, box_x: tl.tensor, box_y: tl.tensor, length: tl.tensor, HAS_BORDER_PADDING: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """One texel coordinate in the source image under the matrix row `row`, and the derivative of its padding."""
    coordinate = apply_row(row, box_x, box_y) - 0.5
    derivative = tl.zeros_like(coordinate) + 1
    if HAS_BORDER_PADDING:
        coordinate, derivative = clamp_coordinate(coordinate, length)
    return coordinate, derivative


@triton.jit
def _clamp_to_crop(box_coordinate: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(box_coordinate, -_REACH), _REACH)


@triton.jit(do_not_specialize=_SIZE_PARAMETERS)
def forward_kernel(
    index: tl.tensor,
    labels: tl.tensor,
    images: tl.tensor,
    flow: tl.tensor,
    alpha_fields: tl.tensor,
    maps: tl.tensor,
    colour_output: tl.tensor,
    alpha_output: tl.tensor,
    label_output: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    source_height: tl.tensor,
    source_width: tl.tensor,
    flow_side: tl.tensor,
    HAS_ALPHA_FIELDS: tl.constexpr,
) -> None:
    view, pixel, in_image, x, y = locate_block(height, width)
    source = tl.load(index + view)
    area = height * width
    source_area = source_height * source_width
    flow_area = flow_side * flow_side
    matrices = maps + view * 12
    target_x = apply_row(matrices, x, y)
    target_y = apply_row(matrices + 3, x, y)
    is_active = in_image
    if HAS_ALPHA_FIELDS:
        field_taps = _locate_crop_taps(target_x, target_y, _CROP, in_image)[0]
        alpha = tl.minimum(tl.maximum(sample_plane(alpha_fields + view * _CROP * _CROP, field_taps), 0.0), 1.0)
        is_active = alpha > 0
    flow_taps = _locate_crop_taps(target_x, target_y, flow_side, is_active)[0]
    source_x = _clamp_to_crop(target_x + sample_plane(flow + view * 2 * flow_area, flow_taps))
    source_y = _clamp_to_crop(target_y + sample_plane(flow + (view * 2 + 1) * flow_area, flow_taps))
    u = _map_to_source(matrices + 6, source_x, source_y, source_width, HAS_ALPHA_FIELDS)[0]
    v = _map_to_source(matrices + 9, source_x, source_y, source_height, HAS_ALPHA_FIELDS)[0]
    taps = locate_taps(u, v, source_height, source_width, is_active)
    if not HAS_ALPHA_FIELDS:
        alpha = sample_plane(images + (source * 4 + 3) * source_area, taps)
    for channel in tl.static_range(3):
        value = sample_plane(images + (source * 4 + channel) * source_area, taps)
        store_channel(colour_output + (view * 3 + channel) * area + pixel, value * alpha, in_image)
    store_channel(alpha_output + view * area + pixel, alpha, in_image)
    label_column = (_map_to_crop(source_x, _CROP)[0] + 0.5).to(tl.int32)
    label_row = (_map_to_crop(source_y, _CROP)[0] + 0.5).to(tl.int32)
    label = tl.load(labels + (source * _CROP + label_row) * _CROP + label_column, alpha >= 0.5, -1.0)
    tl.store(label_output + view * area + pixel, label.to(tl.int32), in_image)


@triton.jit(do_not_specialize=_SIZE_PARAMETERS)
def backward_kernel(
    index: tl.tensor,
    images: tl.tensor,
    flow: tl.tensor,
    alpha_fields: tl.tensor,
    maps: tl.tensor,
    colour_gradient: tl.tensor,
    coverage_gradient: tl.tensor,
    image_gradient: tl.tensor,
    flow_gradient: tl.tensor,
    field_gradient: tl.tensor,
    block_gradients: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    source_height: tl.tensor,
    source_width: tl.tensor,
    flow_side: tl.tensor,
    HAS_ALPHA_FIELDS: tl.constexpr,
    NEEDS_IMAGE_GRADIENT: tl.constexpr,
) -> None:
    """Accumulate the gradients to the sampled planes, and store each block's gradient to `maps`."""
    view, pixel, in_image, x, y = locate_block(height, width)
    source = tl.load(index + view)
    area = height * width
    source_area = source_height * source_width
    flow_area = flow_side * flow_side
    matrices = maps + view * 12
    target_x = apply_row(matrices, x, y)
    target_y = apply_row(matrices + 3, x, y)
    is_active = in_image
    if HAS_ALPHA_FIELDS:
        field_start = view * _CROP * _CROP
        field_taps, field_x_scale, field_y_scale = _locate_crop_taps(target_x, target_y, _CROP, in_image)
        field, field_dx, field_dy = sample_with_derivatives(alpha_fields + field_start, field_taps)
        is_active = field > 0
    if has_active_lane(is_active):
        flow_start = view * 2 * flow_area
        flow_taps, flow_x_scale, flow_y_scale = _locate_crop_taps(target_x, target_y, flow_side, is_active)
        flow_x, flow_x_dx, flow_x_dy = sample_with_derivatives(flow + flow_start, flow_taps)
        flow_y, flow_y_dx, flow_y_dy = sample_with_derivatives(flow + flow_start + flow_area, flow_taps)
        source_x = _clamp_to_crop(target_x + flow_x)
        source_y = _clamp_to_crop(target_y + flow_y)
        u, u_scale = _map_to_source(matrices + 6, source_x, source_y, source_width, HAS_ALPHA_FIELDS)
        v, v_scale = _map_to_source(matrices + 9, source_x, source_y, source_height, HAS_ALPHA_FIELDS)
        taps = locate_taps(u, v, source_height, source_width, is_active)
        if HAS_ALPHA_FIELDS:
            alpha = tl.minimum(tl.maximum(field, 0.0), 1.0)
        else:
            alpha, alpha_du, alpha_dv = sample_with_derivatives(images + (source * 4 + 3) * source_area, taps)

        alpha_gradient = tl.load(coverage_gradient + view * area + pixel, is_active, 0.0)
        u_gradient = tl.zeros_like(x)
        v_gradient = tl.zeros_like(x)
        for channel in tl.static_range(3):
            plane_start = (source * 4 + channel) * source_area
            value, value_du, value_dv = sample_with_derivatives(images + plane_start, taps)
            output_gradient = tl.load(colour_gradient + (view * 3 + channel) * area + pixel, is_active, 0.0)
            alpha_gradient += output_gradient * value
            value_gradient = output_gradient * alpha
            u_gradient += value_gradient * value_du
            v_gradient += value_gradient * value_dv
            if NEEDS_IMAGE_GRADIENT:
                accumulate_gradient(image_gradient + plane_start, taps, value_gradient)
        if not HAS_ALPHA_FIELDS:
            u_gradient += alpha_gradient * alpha_du
            v_gradient += alpha_gradient * alpha_dv
        u_gradient *= u_scale
        v_gradient *= v_scale

        source_x_gradient = u_gradient * tl.load(matrices + 6) + v_gradient * tl.load(matrices + 9)
        source_y_gradient = u_gradient * tl.load(matrices + 7) + v_gradient * tl.load(matrices + 10)
        source_x_gradient = tl.where(tl.abs(source_x) < _REACH, source_x_gradient, 0.0)
        source_y_gradient = tl.where(tl.abs(source_y) < _REACH, source_y_gradient, 0.0)
        accumulate_gradient(flow_gradient + flow_start, flow_taps, source_x_gradient)
        accumulate_gradient(flow_gradient + flow_start + flow_area, flow_taps, source_y_gradient)
        x_gradient = source_x_gradient + flow_x_scale * (source_x_gradient * flow_x_dx + source_y_gradient * flow_y_dx)
        y_gradient = source_y_gradient + flow_y_scale * (source_x_gradient * flow_x_dy + source_y_gradient * flow_y_dy)
        if HAS_ALPHA_FIELDS:
            alpha_gradient = tl.where(field < 1, alpha_gradient, 0.0)
            accumulate_gradient(field_gradient + field_start, field_taps, alpha_gradient)
            x_gradient += alpha_gradient * field_dx * field_x_scale
            y_gradient += alpha_gradient * field_dy * field_y_scale

        matrix_gradients = block_gradients + tl.program_id(0).to(tl.int64) * 12
        store_row_gradient(matrix_gradients, x_gradient, x, y)
        store_row_gradient(matrix_gradients + 3, y_gradient, x, y)
        store_row_gradient(matrix_gradients + 6, u_gradient, source_x, source_y)
        store_row_gradient(matrix_gradients + 9, v_gradient, source_x, source_y)
