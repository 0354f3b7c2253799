"""Gradients from the motion of edges, added as terms that are zero in the forward pass.

Which face a sample sees is a step function, so autograd alone misses silhouettes. Where two neighbouring samples see
different faces, moving the edge between them by d pixels trades d of one's colour for the other's. The idea is that
of Pidhorskyi et al., "Rasterized Edge Gradients" (2024).
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from mvdet.render.rasterization.z_buffer import decode_primitive_ids
from mvdet.render.shading.masking import build_sample_grid, evaluate_masked
from mvdet.render.shading.surface import Triangle, compute_edge_functions, intersect_triangle, load_triangle
from mvdet.render.shading.tables import ShaderTables
from mvdet.render.shading.vectors import Vector, dot

IMAGE_DIMS = (-1, -2)
"""The tensor dimensions of x and of y."""
MIN_CONTRAST = 1e-3


class _ZeroWithGradient(torch.autograd.Function):
    """`values - values.detach()`, in a form that lets the compiler drop `values` from the forward pass."""

    @staticmethod
    def forward(values: Tensor) -> Tensor:
        return torch.zeros_like(values)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def _find_edges(keys: Tensor) -> Vector:
    """For x and for y, whether each of the `keys` (layers, B, S, H, W) has another face than the next pixel's."""
    ids = decode_primitive_ids(keys)
    height, width = keys.shape[-2:]
    has_right = torch.arange(width, device=keys.device) < width - 1
    has_below = torch.arange(height, device=keys.device)[:, None] < height - 1
    return [(ids != ids.roll(-1, -1)) & has_right, (ids != ids.roll(-1, -2)) & has_below]


def count_adjacent_edges(keys: Tensor) -> Vector:
    """For x and for y, on how many of each sample's two sides (B, S, H, W) any layer of `keys` has an edge."""
    flags = [edge.any(0).int() for edge in _find_edges(keys)]
    return [flag + flag.roll(1, dim) for flag, dim in zip(flags, IMAGE_DIMS, strict=True)]


def attach_surface_motion(tables: ShaderTables, triangle: Triangle, position: Vector, edge_counts: Vector) -> Vector:
    """The same pixel `position` (x, y), whose gradient follows the surface on each side that has an edge.

    The step across an edge already includes the smooth change of colour there, which autograd would count again.
    """
    weights = intersect_triangle(triangle, compute_edge_functions(triangle, position[0], position[1])).weights
    return [
        position[axis]
        + _ZeroWithGradient.apply(_project_point(tables, triangle, weights, axis) * edge_counts[axis] / 2)
        for axis in range(2)
    ]


def add_edge_terms(tables: ShaderTables, colour: Vector, keys: Tensor) -> Vector:
    """The same `colour`, with the gradients of its edges.

    Args:
        tables: What was rendered.
        colour: Premultiplied RGBA of each sample (B, S, H, W).
        keys: (layers, B, S, H, W) of the z-buffer.
    """
    edges = _find_edges(keys)
    grid = build_sample_grid(keys, list(tables.sample_offsets.T[..., None, None]))
    values = [channel.detach() for channel in colour]
    ranges = [value.amax(1, keepdim=True) - value.amin(1, keepdim=True) for value in values]
    contrast = ranges[0] + ranges[1] + ranges[2] + ranges[3] + MIN_CONTRAST
    for axis, dim in enumerate(IMAGE_DIMS):
        # An edge belongs to the nearest of the faces that end there.
        key = keys.where(edges[axis], 0).amax(0)
        next_key = keys.roll(-1, dim).where(edges[axis], 0).amax(0)
        owner_key = key.maximum(next_key)
        (shift,) = evaluate_masked(partial(_locate_edge, tables, axis), owner_key > 0, *grid, owner_key, next_key > key)
        # The change belongs to the pixel that the edge crosses, whose samples disagree; if neither's do, to both.
        fraction = contrast / (contrast + contrast.roll(-1, dim))
        terms = [(value - value.roll(-1, dim)) * shift for value in values]
        colour = [
            channel + _ZeroWithGradient.apply(term * fraction + (term * (1 - fraction)).roll(1, dim))
            for channel, term in zip(colour, terms, strict=True)
        ]
    return colour


def _locate_edge(
    tables: ShaderTables, axis: int, view: Tensor, x: Tensor, y: Tensor, key: Tensor, is_next_owner: Tensor
) -> Vector:
    """The pixel coordinate along `axis` at which the face of `key` ends, between (`x`, `y`) and the next pixel."""
    triangle = load_triangle(tables, view, key)
    here = compute_edge_functions(triangle, x, y)
    there = compute_edge_functions(triangle, x + 1 - axis, y + axis)
    inner = [b.where(is_next_owner, a).detach() for a, b in zip(here, there, strict=True)]
    outer = [a.where(is_next_owner, b).detach() for a, b in zip(here, there, strict=True)]
    orientation = inner[0] + inner[1] + inner[2]
    crossing = torch.ones_like(orientation)
    for a, b in zip(inner, outer, strict=True):
        crossing = crossing.minimum((a / (a - b).where(a != b, -1)).where(b * orientation < 0, 1))
    crossing = crossing.clamp(min=0)
    weights = intersect_triangle(triangle, [a + (b - a) * crossing for a, b in zip(inner, outer, strict=True)]).weights
    return [_project_point(tables, triangle, weights, axis)]


def _project_point(tables: ShaderTables, triangle: Triangle, weights: Vector, axis: int) -> Tensor:
    """The pixel coordinate along `axis` of the surface point that has the fixed barycentric coordinates `weights`."""
    weights = [weight.detach() for weight in weights]
    depth = dot([corner[2] for corner in triangle.clip_corners], weights)
    near = tables.near_and_handedness[:, 0][triangle.instance]
    return dot([corner[axis] for corner in triangle.clip_corners], weights) / depth.where(depth > near, near)
