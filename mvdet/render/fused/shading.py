"""The colour of 16 points on the mesh. Mirrors `mvdet.render.shading`."""

from typing import NamedTuple

import numpy as np

from mvdet.render.constants import GLASS_GLOSS, HIGHLIGHT, MIRROR_GRAZING, MIRROR_HEAD_ON, SKY
from mvdet.render.fused.lanes import (
    Triple,
    Vector,
    absolute,
    bitmask,
    float_bits,
    floor,
    gather,
    gather_alike,
    inlined,
    maximum,
    minimum,
    spread,
    sqrt,
    to_int,
    where,
)
from mvdet.render.fused.maths import (
    add_scaled,
    apply,
    arctan2,
    clamp,
    cross,
    dot,
    multiply,
    row,
    scale,
    subtract,
    texel_at,
    to_linear,
    unit,
)
from mvdet.render.fused.records import Light, Tables, View


class Surface(NamedTuple):
    xyz: Triple
    depth: Vector
    normal: Triple
    """in the camera's frame"""
    eye: Triple
    """towards the camera, in its frame"""
    albedo: Triple
    opacity: Vector
    gloss: Vector


@inlined
def _blend(a: Triple, b: Triple, c: Triple, weights: Triple) -> Triple:
    return add_scaled(add_scaled(scale(a, weights[0]), b, weights[1]), c, weights[2])


@inlined
def _neighbours(position: Vector, length: Vector) -> Triple:
    """The two texels around a position that repeats over 0..1, and the second one's weight."""
    at = clamp(position - floor(position), 0.0, 1.0) * length - 0.5
    low = floor(at)
    first, second = to_int(low), to_int(low) + 1
    return where(first < 0, length - 1, first), where(second < length, second, 0), at - low


@inlined
def _bilinear(start: Vector, width: Vector, height: Vector, u: Vector, v: Vector) -> tuple:
    """Four pairs of a texel's row in its table, and its weight."""
    left, right, across = _neighbours(u, width)
    top, bottom, down = _neighbours(v, height)
    top, bottom, last = top * width + start, bottom * width + start, across * down
    first = 1.0 - across - down + last
    return (top + left, first), (top + right, across - last), (bottom + left, down - last), (bottom + right, last)


@inlined
def _look_up(picture: np.ndarray, u: Vector, v: Vector) -> Triple:
    srgb = spread(0.0), spread(0.0), spread(0.0)
    for rows, weight in _bilinear(spread(0), spread(picture.shape[1]), spread(picture.shape[0]), u, v):
        srgb = add_scaled(srgb, gather(picture, rows, 4)[:3], weight)
    return to_linear(srgb)


@inlined
def _texture(tables: Tables, level: Vector, u: Vector, v: Vector) -> tuple[Triple, Vector]:
    start, width, height, _ = gather_alike(tables.levels, level, 4)
    colour, opacity = (spread(0.0), spread(0.0), spread(0.0)), spread(0.0)
    for rows, weight in _bilinear(start, width, height, u, v):
        texel, alpha = texel_at(tables.texels, rows)
        colour, opacity = add_scaled(colour, texel, weight), opacity + alpha * weight
    return colour, opacity


@inlined
def _pattern(picture: np.ndarray, xyz: Triple, normal: Triple) -> Triple:
    x, y, z = absolute(normal[0]), absolute(normal[1]), absolute(normal[2])
    across = where((x >= y) & (x >= z), xyz[2], xyz[0])
    up = where((y > x) & (y >= z), xyz[2], xyz[1])
    return _look_up(picture, 0.5 + across * 0.5, 0.5 - up * 0.5)


@inlined
def surface_at(tables: Tables, view: View, light: Light, face: Vector, x: Vector, y: Vector) -> Surface:
    """Where the rays through the pixel positions (x, y) meet their faces."""
    i, j, k, material = gather_alike(tables.faces, face, 4)
    a, b, c = (
        gather_alike(tables.vertices, i, 8),
        gather_alike(tables.vertices, j, 8),
        gather_alike(tables.vertices, k, 8),
    )
    ray = apply(view.rays, (x, y, spread(1.0)))
    first, second, offset = subtract(b[:3], a[:3]), subtract(c[:3], a[:3]), subtract(a[:3], row(view.rays, 3))
    flat, moment = cross(first, second), cross(offset, ray)
    inverse = 1.0 / dot(flat, ray)
    v = clamp(dot(second, moment) * inverse, 0.0, 1.0)
    w = clamp(0.0 - dot(first, moment) * inverse, 0.0, 1.0 - v)
    weights = 1.0 - v - w, v, w
    xyz = _blend(a[:3], b[:3], c[:3], weights)
    depth = dot(row(view.projection, 2), xyz) + view.projection[2, 3]

    facing, smooth = scale(flat, where(inverse > 0.0, -1.0, 1.0)), _blend(a[3:6], b[3:6], c[3:6], weights)
    smooth = scale(smooth, where(dot(smooth, facing) < 0.0, -1.0, 1.0))
    normal = add_scaled(smooth, facing, where(dot(smooth, smooth) < 1e-6, 1.0 / sqrt(dot(flat, flat)), 0.0))
    eye, turned = scale(unit(apply(view.rotation, ray)), spread(-1.0)), unit(apply(view.normal_rotation, normal))
    turned = unit(add_scaled(turned, eye, maximum(0.0 - dot(turned, eye), 0.0)))

    paint = gather_alike(view.materials, material, 8)
    tint = _blend(
        gather_alike(tables.tints, i, 4)[:3],
        gather_alike(tables.tints, j, 4)[:3],
        gather_alike(tables.tints, k, 4)[:3],
        weights,
    )
    albedo, opacity = multiply(paint[:3], tint), paint[3]
    finest, coarsest, _, _ = gather_alike(view.textures, material, 4)
    if bitmask(finest > 0):
        _, width, height, _ = gather_alike(tables.levels, finest, 4)
        uv_area = (b[6] - a[6]) * (c[7] - a[7]) - (b[7] - a[7]) * (c[6] - a[6])
        rays = view.rays
        pixel = dot(row(rays, 0), cross(row(rays, 1), row(rays, 2)))
        texels_per_pixel = absolute(uv_area * width * height * depth * depth * inverse * pixel)
        # The float's exponent is its log2, rounded down.
        level = clamp(finest + ((float_bits(texels_per_pixel) >> 23) - 126 >> 1), finest, coarsest)
        uv = dot((a[6], b[6], c[6]), weights), dot((a[7], b[7], c[7]), weights)
        texel, alpha = _texture(tables, level, uv[0], uv[1])
        albedo, opacity = multiply(albedo, texel), opacity * alpha
    if light.pattern.size and bitmask(paint[5] != 0.0):
        albedo = add_scaled(albedo, subtract(_pattern(light.pattern, xyz, normal), albedo), paint[5])
    return Surface(xyz, depth, turned, eye, albedo, opacity, paint[4])


@inlined
def _ambient(light: Light, direction: Triple) -> Triple:
    return scale((light.ambient[0], light.ambient[1], light.ambient[2]), 1.0 + dot(row(light.axes, 1), direction) * SKY)


@inlined
def _reflection(light: Light, direction: Triple) -> Triple:
    if not light.environment.size:
        return _ambient(light, direction)
    right, up, forward = apply(light.axes, direction)
    pole = 0.5 / light.environment.shape[0]
    latitude = clamp(arctan2(sqrt(right * right + forward * forward), up) * (1 / np.pi), pole, 1 - pole)
    return _look_up(light.environment, 0.5 + arctan2(right, forward) * (0.5 / np.pi), latitude)


@inlined
def _add_shine(light: Light, surface: Surface, gloss: Vector, matt: Triple) -> tuple[Triple, Vector]:
    """The colour with its highlights and its reflection, and the share that is mirrored."""
    normal, eye = surface.normal, surface.eye
    roughness = (1.0 - gloss * 0.8) * (1.0 - gloss * 0.8)
    width, facing, shine = roughness * roughness, dot(normal, eye), (spread(0.0), spread(0.0), spread(0.0))
    for lamp in range(len(light.lights)):
        direction, colour = _lamp(light, lamp)
        lit = maximum(dot(direction, normal), 0.0)
        halfway = minimum((lit + facing) * (lit + facing) / maximum(2.0 + dot(direction, eye) * 2.0, 1e-6), 1.0)
        lobe = 1.0 + halfway * (width - 1.0)
        shine = add_scaled(shine, colour, lit / (lobe * lobe))
    grazing = (1.0 - facing) * (1.0 - facing)
    mirror = gloss * gloss * (MIRROR_HEAD_ON + grazing * grazing * MIRROR_GRAZING)
    total = add_scaled(scale(matt, 1.0 - mirror), shine, gloss * width * HIGHLIGHT)
    return add_scaled(total, _reflection(light, subtract(scale(normal, facing * 2.0), eye)), mirror), mirror


@inlined
def _lamp(light: Light, lamp: int) -> tuple[Triple, Triple]:
    """Its direction and its colour."""
    return row(light.lights, lamp), (light.lights[lamp, 3], light.lights[lamp, 4], light.lights[lamp, 5])


@inlined
def shade(light: Light, surface: Surface, glass: bool) -> tuple[Triple, Vector]:
    """Premultiplied linear colour and alpha."""
    gloss, diffuse = maximum(surface.gloss, GLASS_GLOSS if glass else 0.0), _ambient(light, surface.normal)
    for lamp in range(len(light.lights)):
        direction, colour = _lamp(light, lamp)
        diffuse = add_scaled(diffuse, colour, maximum(dot(direction, surface.normal), 0.0))
    opacity = surface.opacity if glass else spread(1.0)
    total, mirror = scale(multiply(surface.albedo, diffuse), opacity), spread(0.0)
    if bitmask(gloss > 0.0):
        total, mirror = _add_shine(light, surface, gloss, total)
    red, green, blue = clamp(total[0], 0.0, 1.0), clamp(total[1], 0.0, 1.0), clamp(total[2], 0.0, 1.0)
    return (red, green, blue), maximum(maximum(red, green), maximum(blue, opacity + (1.0 - opacity) * mirror))
