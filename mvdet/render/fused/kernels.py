"""The compiled entry points. Each does one band of rows of one view, and releases the GIL."""

import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from mvdet.render.constants import FACE_BITS, TINY
from mvdet.render.fused.lanes import (
    OPTIONS,
    TILE,
    Triple,
    Vector,
    bitmask,
    fill,
    gather,
    inlined,
    load,
    maximum,
    minimum,
    spread,
    store,
    store_tile,
    where,
)
from mvdet.render.fused.maths import add_scaled, choose, scale, to_srgb
from mvdet.render.fused.records import Canvas, Light, Picture, Tables, View, Window
from mvdet.render.fused.shading import shade, surface_at
from mvdet.render.fused.visibility import draw_instance, get_instance, remove_occluded_glass, tile_pixels
from mvdet.utils.jit import compile_cached

_HERE = Path(__file__).parent
_SOURCES = [*sorted(_HERE.glob("*.py")), _HERE.parent / "constants.py", _HERE.parent / "srgb.py"]
_VERSION = zlib.crc32(b"".join(path.read_bytes() for path in _SOURCES))


def kernel(function: Callable) -> Callable:
    """Compile on first use, and cache."""
    # numba's cache watches only this file, but goes by name: renamed, a kernel follows all the code that it inlines.
    function.__qualname__ += f"_{_VERSION:x}"
    return compile_cached(function, nogil=True, **OPTIONS)


@kernel
def draw_band(tables: Tables, view: View, canvas: Canvas, window: Window, silhouettes: np.ndarray) -> None:
    """Fill the canvas with the nearest faces of all instances, and `silhouettes` (K, H, W) with their masks."""
    fill(canvas.layer_counts, 0)
    for slot in range(len(view.spans)):
        draw_instance(tables, get_instance(view, slot), canvas, window, silhouettes[slot])
    remove_occluded_glass(canvas, window, len(view.offsets))


@kernel
def copy_canvas(canvas: Canvas, window: Window, ids: np.ndarray, inverse_depth: np.ndarray) -> None:
    """Write the canvas into a view's primitive `ids` and `inverse_depth`, both (layers, samples, H, W)."""
    _, samples, height, width = ids.shape
    across, down = tile_pixels()
    for tile in range(window.rows * window.columns):
        x = tile % window.columns * TILE
        y = (window.top + tile // window.columns) * TILE
        is_inside = (across + x < width) & (down + y < height)
        for layer in range(min(canvas.layer_counts[tile], len(ids))):
            for sample in range(samples):
                row = layer * window.glass + tile * samples + sample
                start = ((layer * samples + sample) * height + y) * width + x
                store_tile(ids, start, width, load(canvas.faces, row), is_inside)
                store_tile(inverse_depth, start, width, load(canvas.nearness, row), is_inside)


@inlined
def _nearest_face(canvas: Canvas, window: Window, at: int, samples: int, layer_count: int) -> Vector:
    """The face of each pixel's nearest sample, or -1."""
    face, nearest = spread(-1), spread(0.0)
    for layer in range(layer_count):
        for here in range(at + layer * window.glass, at + layer * window.glass + samples):
            nearness = load(canvas.nearness, here)
            face, nearest = where(nearness > nearest, load(canvas.faces, here), face), maximum(nearness, nearest)
    return face


@inlined
def _next_face(view: View, canvas: Canvas, at: int) -> Triple:
    """In each pixel, one of the faces that are left, and the centroid of its samples."""
    face = load(canvas.faces, at)
    for sample in range(1, len(view.offsets)):
        face = maximum(face, load(canvas.faces, at + sample))
    count, x, y = spread(0.0), spread(0.0), spread(0.0)
    for sample in range(len(view.offsets)):
        same = where(load(canvas.faces, at + sample) == face, 1.0, 0.0)
        count, x, y = count + same, x + same * view.offsets[sample, 0], y + same * view.offsets[sample, 1]
    return face, x / count, y / count


@inlined
def _store_triple(array: np.ndarray, start: int, values: Triple, flags: Vector) -> None:
    for channel in range(3):
        store_tile(array, start + channel * array.shape[1] * array.shape[2], array.shape[2], values[channel], flags)


@inlined
def _shade_tile(
    tables: Tables, view: View, light: Light, canvas: Canvas, window: Window, tile: int, out: Picture
) -> None:
    """Shade each face once in each pixel that it touches, and weigh it by its samples."""
    samples, (height, width) = len(view.offsets), out.mask.shape
    at = tile * samples
    front = _nearest_face(canvas, window, at, samples, canvas.layer_counts[tile])
    if not bitmask(front >= 0):
        return
    left, top = tile % window.columns * TILE, (window.top + tile // window.columns) * TILE
    across, down = tile_pixels()
    zero = spread(0.0)
    colour, alpha, xyz, normal, depth = (zero, zero, zero), zero, (zero, zero, zero), (zero, zero, zero), zero

    # From here on, the opaque layer's nearness holds each sample's share of the pixel that glass has not taken.
    for sample in range(samples):
        store(canvas.nearness, at + sample, 1 / samples)
    glass = canvas.layer_counts[tile] > 1
    front_row = spread(0)
    while True:
        layer = at + window.glass if glass else at
        face, x, y = _next_face(view, canvas, layer)
        if not bitmask(face >= 0):
            if not glass:
                break
            glass = False
            continue
        slot = 0
        if len(view.spans) > 1:
            # The lanes share an instance's matrices, so those of other instances wait for a later iteration.
            store(canvas.scratch, 0, face)
            slot = canvas.scratch[0, trailing_zeros(bitmask(face >= 0))] >> FACE_BITS
            face = where(face >> FACE_BITS == slot, face, -1)
        instance = get_instance(view, slot)
        face_row = maximum(face - instance.id_offset, instance.spans[0])
        surface = surface_at(tables, instance, light, face_row, across + left + x, down + top + y)
        radiance, opacity = shade(light, surface, glass)
        weight = zero
        for sample in range(samples):
            faces, share = load(canvas.faces, layer + sample), load(canvas.nearness, at + sample)
            same = (faces == face) & (face >= 0)
            weight += where(same, share, 0.0)
            store(canvas.nearness, at + sample, where(same, share - share * opacity, share))
            store(canvas.faces, layer + sample, where(same, -1, faces))
        colour, alpha = add_scaled(colour, radiance, weight), alpha + where(face >= 0, opacity * weight, 0.0)
        shown = face == front
        xyz, normal = choose(shown, surface.xyz, xyz), choose(shown, surface.normal, normal)
        depth = where(shown, surface.depth, depth)
        front_row = where(shown, face_row, front_row)

    start, hit = top * width + left, (front >= 0) & (across + left < width) & (down + top < height)
    red, green, blue = scale(colour, 1.0 / maximum(alpha, TINY))
    _store_triple(out.colour, start, (to_srgb(red), to_srgb(green), to_srgb(blue)), hit)
    store_tile(out.alpha, start, width, minimum(alpha, 1.0), hit)
    store_tile(out.mask, start, width, hit, hit)
    if out.depth.size:
        store_tile(out.depth, start, width, depth, hit)
    if out.xyz.size:
        _store_triple(out.xyz, start, xyz, hit)
    if out.normals.size:
        _store_triple(out.normals, start, normal, hit)
    if out.parts.size:
        store_tile(out.parts, start, width, gather(tables.parts, front_row, 1)[0], hit)
    if out.instances.size:
        store_tile(out.instances, start, width, front >> FACE_BITS, hit)


@inlined
def _clear(out: Picture, start: int, stop: int) -> None:
    for y in range(start, stop):
        for channel in range(3):
            fill(out.colour[channel, y], 0)
            if out.xyz.size:
                fill(out.xyz[channel, y], 0)
            if out.normals.size:
                fill(out.normals[channel, y], 0)
        fill(out.alpha[0, y], 0)
        fill(out.mask[y], 0)
        if out.depth.size:
            fill(out.depth[y], 0)
        if out.parts.size:
            fill(out.parts[y], -1)
        if out.instances.size:
            fill(out.instances[y], -1)


@kernel
def shade_band(tables: Tables, view: View, light: Light, canvas: Canvas, window: Window, out: Picture) -> None:
    """Turn the canvas into the image's rows within `window`."""
    for row in range(window.rows):
        # Rows that were just cleared are in the cache when they are shaded.
        y = (window.top + row) * TILE
        _clear(out, y, min(y + TILE, len(out.mask)))
        for tile in range(row * window.columns, (row + 1) * window.columns):
            if canvas.layer_counts[tile]:
                _shade_tile(tables, view, light, canvas, window, tile, out)
