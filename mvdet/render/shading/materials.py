"""The material at each sample: base colour, vertex colours, mipmapped texture and pattern. Pointwise."""

from typing import NamedTuple

import torch
from torch import Tensor

from mvdet.render.shading.surface import Intersection, Triangle, interpolate_vertex_table
from mvdet.render.shading.tables import ShaderTables
from mvdet.render.shading.vectors import Vector, gather_rows, interpolate, subtract
from mvdet.render.srgb import to_linear

MAX_MIPMAP_DEPTH = 32


class MaterialSample(NamedTuple):
    albedo: Vector
    """linear RGB"""
    opacity: Tensor
    gloss: Tensor


def sample_material(
    tables: ShaderTables, triangle: Triangle, intersection: Intersection, object_normal: Vector
) -> MaterialSample:
    """At `intersection`. `object_normal` selects the axis along which the pattern is projected."""
    columns = gather_rows(tables.materials.view(-1, 8), triangle.material, 0, 6)
    colour = columns[:4]
    if tables.levels is not None:
        texel = _sample_texture(tables, tables.levels.view(-1, 4), triangle, intersection)
        colour = [a * b for a, b in zip(colour, texel, strict=True)]
    tint = interpolate_vertex_table(triangle, intersection.weights, tables.tints.view(-1, 4), 0, 3)
    albedo = [a * b for a, b in zip(colour[:3], tint, strict=True)]
    if tables.pattern.numel():
        x, y, z = interpolate(triangle.corners, intersection.weights)
        along_x, along_y, along_z = (value.detach().abs() for value in object_normal)
        u = z.where((along_x >= along_y) & (along_x >= along_z), x)
        v = z.where((along_y > along_x) & (along_y >= along_z), y)
        pattern = sample_view_images(tables.pattern, triangle.view, 0.5 + u / 2, 0.5 - v / 2)
        albedo = [a + (b - a) * columns[5] for a, b in zip(albedo, pattern, strict=True)]
    return MaterialSample(albedo=albedo, opacity=colour[3], gloss=columns[4])


def sample_view_images(images: Tensor, view: Tensor, u: Tensor, v: Tensor) -> Vector:
    """Linear RGB at (`u`, `v`) in each `view`'s sRGB image. `images` is (B, h, w, 4), and repeats over 0..1."""
    _, height, width, _ = images.shape
    rows, weights = _compute_bilinear_taps(view * (height * width), width, height, u, v)
    texels = [gather_rows(images.view(-1, 4), row, 0, 3) for row in rows]
    return [to_linear(value) for value in interpolate(texels, weights)]


def _sample_texture(tables: ShaderTables, levels: Tensor, triangle: Triangle, intersection: Intersection) -> Vector:
    """Linear RGBA from the mipmap level whose texels are nearest in size to a pixel."""
    finest, coarsest = gather_rows(tables.textures.view(-1, 4), triangle.material, 0, 2)
    uvs = [gather_rows(tables.vertices.view(-1, 8), row, 6, 8) for row in triangle.vertex_rows]
    first = subtract(uvs[1], uvs[0])
    second = subtract(uvs[2], uvs[0])
    full_width, full_height = gather_rows(levels, finest, 1, 3)
    face_texel_count = (first[0] * second[1] - first[1] * second[0]) * full_width * full_height
    texels_per_pixel = (face_texel_count * intersection.depth.square() / intersection.determinant).detach().abs()
    depth = (texels_per_pixel.where(texels_per_pixel > 1, 1).log2() / 2 + 0.5).clamp(max=MAX_MIPMAP_DEPTH)
    start, width, height = gather_rows(levels, (finest + depth.int()).minimum(coarsest), 0, 3)
    u, v = interpolate(uvs, intersection.weights)
    rows, weights = _compute_bilinear_taps(start, width, height, u, v)
    if tables.texels.is_floating_point():
        texels = [gather_rows(tables.texels.view(-1, 4), row) for row in rows]
        return interpolate([[*map(to_linear, texel[:3]), texel[3]] for texel in texels], weights)
    byte_to_linear = to_linear(torch.linspace(0, 1, 256, dtype=u.dtype, device=u.device))
    packed_texels = [tables.texels[row] for row in rows]
    texels = [
        [*(byte_to_linear[packed >> shift & 255] for shift in (0, 8, 16)), (packed >> 24 & 255).to(u.dtype) / 255]
        for packed in packed_texels
    ]
    return interpolate(texels, weights)


def _compute_bilinear_taps(
    start: Tensor, width: Tensor | int, height: Tensor | int, u: Tensor, v: Tensor
) -> tuple[Vector, Vector]:
    """The rows of the four texels around (`u`, `v`), in an image stored from row `start` on; and their weights."""
    columns, column_weights = _compute_linear_taps(u, width)
    lines, line_weights = _compute_linear_taps(v, height)
    line_starts = [start + line * width for line in lines]
    rows = [line_start + column for line_start in line_starts for column in columns]
    return rows, [a * b for a in line_weights for b in column_weights]


def _compute_linear_taps(coordinate: Tensor, length: Tensor | int) -> tuple[Vector, Vector]:
    fraction = coordinate - coordinate.detach().floor()
    position = fraction.where(fraction >= 0, 0) * length - 0.5  # A NaN would index out of bounds.
    low = position.detach().floor()
    first = low.int()
    second = first + 1
    weight = position - low
    return [first.where(first >= 0, length - 1), second.where(second < length, 0)], [1 - weight, weight]
