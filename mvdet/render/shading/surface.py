"""The geometry at the points where rays meet faces. Every function is pointwise and differentiable."""

from typing import NamedTuple

import torch
from torch import Tensor

from mvdet.render.constants import FACE_BITS, FACE_MASK
from mvdet.render.rasterization.z_buffer import decode_primitive_ids
from mvdet.render.shading.tables import ShaderTables
from mvdet.render.shading.vectors import (
    Vector,
    add_scaled,
    cross,
    dot,
    gather_rows,
    interpolate,
    multiply_matrix,
    normalize,
    scale,
    subtract,
)

MIN_SQUARED_VERTEX_NORMAL = 1e-6
"""A shorter interpolated normal means flat shading."""


class Triangle(NamedTuple):
    """The face that each sample sees."""

    is_present: Tensor
    view: Tensor
    instance: Tensor
    face: Tensor
    """a row of the bank's faces"""
    material: Tensor
    """a row of `ShaderTables.materials`"""
    vertex_rows: Vector
    corners: list[Vector]
    """in object coordinates"""
    clip_corners: list[Vector]
    """(x z, y z, z), x and y in pixels"""


class Intersection(NamedTuple):
    weights: Vector
    """barycentric coordinates"""
    determinant: Tensor
    """twice the face's signed area in pixels, times a depth squared. It has no gradient."""
    depth: Tensor


class Orientation(NamedTuple):
    object_normal: Vector
    """in object coordinates, of any length"""
    normal: Vector
    """in the camera's frame, facing the camera"""
    eye: Vector
    """towards the camera, in its frame"""


def load_triangle(tables: ShaderTables, view: Tensor, key: Tensor) -> Triangle:
    """The face of each z-buffer `key` of `view`. An empty sample gets the bank's first face."""
    is_present = key > 0
    primitive_id = decode_primitive_ids(key).where(is_present, 0)
    # With one slot, the instance keeps the small shape of `view`: its gradient is then a reduction, not a scatter.
    instance = view if tables.slot_count == 1 else view * tables.slot_count + (primitive_id >> FACE_BITS)
    first_face, first_material = gather_rows(tables.first_rows, instance)
    face = (first_face + (primitive_id & FACE_MASK)).where(is_present, 0)
    columns = gather_rows(tables.faces.view(-1, 4), face)
    corners = [gather_rows(tables.vertices.view(-1, 8), row, 0, 3) for row in columns[:3]]
    matrix = _gather_matrix(tables.projection, instance, key.shape)
    return Triangle(
        is_present=is_present,
        view=view,
        instance=instance,
        face=face,
        material=first_material + columns[3],
        vertex_rows=columns[:3],
        corners=corners,
        clip_corners=[[dot(matrix[i : i + 3], corner) + matrix[i + 3] for i in (0, 4, 8)] for corner in corners],
    )


def interpolate_vertex_table(triangle: Triangle, weights: Vector, table: Tensor, start: int, stop: int) -> Vector:
    """The columns `start` to `stop` of the per-vertex `table` (V, C), at the barycentric coordinates `weights`."""
    return interpolate([gather_rows(table, row, start, stop) for row in triangle.vertex_rows], weights)


def compute_edge_functions(triangle: Triangle, x: Tensor, y: Tensor) -> Vector:
    """The barycentric coordinates at the pixel position (`x`, `y`), times a factor that makes them linear in it."""
    x_offsets = [corner[0] - x * corner[2] for corner in triangle.clip_corners]
    y_offsets = [corner[1] - y * corner[2] for corner in triangle.clip_corners]
    return cross(x_offsets, y_offsets)


def intersect_triangle(triangle: Triangle, edge_functions: Vector) -> Intersection:
    """The point that `edge_functions` describe, clamped into the face."""
    determinant = edge_functions[0] + edge_functions[1] + edge_functions[2]
    determinant = determinant.where(triangle.is_present & (determinant != 0), 1)
    v = (edge_functions[1] / determinant).clamp(0, 1)
    w = (edge_functions[2] / determinant).clamp(min=0).minimum(1 - v)
    weights = [1 - v - w, v, w]
    depth = dot([corner[2] for corner in triangle.clip_corners], weights)
    return Intersection(weights=weights, determinant=determinant.detach(), depth=depth)


def compute_orientation(
    tables: ShaderTables, triangle: Triangle, intersection: Intersection, x: Tensor, y: Tensor
) -> Orientation:
    """At the `intersection` of the ray through the pixel position (`x`, `y`)."""
    first, second, third = triangle.corners
    handedness = tables.near_and_handedness[:, 1][triangle.instance]
    is_front = intersection.determinant * handedness < 0
    flat = normalize([n.where(is_front, -n) for n in cross(subtract(second, first), subtract(third, first))])
    smooth = interpolate_vertex_table(triangle, intersection.weights, tables.vertices.view(-1, 8), 3, 6)
    is_aligned = dot(smooth, flat) >= 0
    is_smooth = dot(smooth, smooth) >= MIN_SQUARED_VERTEX_NORMAL
    object_normal = [a.where(is_aligned, -a).where(is_smooth, b) for a, b in zip(smooth, flat, strict=True)]

    ray = multiply_matrix(gather_rows(tables.inverse_camera, triangle.view), [x, y, torch.ones_like(x)])
    eye = scale(ray, -dot(ray, ray).rsqrt())
    normal_rotation = _gather_matrix(tables.normal_rotation, triangle.instance, triangle.face.shape)
    normal = normalize(multiply_matrix(normal_rotation, object_normal))
    # An interpolated normal can point away from the camera near a silhouette.
    normal = normalize(add_scaled(normal, eye, (-dot(normal, eye)).clamp(min=0)))
    return Orientation(object_normal=object_normal, normal=normal, eye=eye)


def _gather_matrix(table: Tensor, instance: Tensor, shape: torch.Size) -> Vector:
    """Each sample's row of `table`. Expanded to their `shape` at once, an entry takes one reduction in the gradient."""
    if instance.shape == shape:
        return gather_rows(table, instance)
    return [entry.expand(shape) for entry in table[instance].unbind(-1)]
