"""Which opaque face, and which face of glass, is nearest at each sample. Mirrors `rasterize_with_tensors`."""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from mvdet.render.constants import EDGE_SLACK, FRONT_BIAS, INVISIBLE, OPAQUE
from mvdet.render.fused.lanes import (
    TILE,
    WIDTH,
    Triple,
    Vector,
    absolute,
    bitmask,
    floor,
    gather,
    inlined,
    lane_numbers,
    load,
    maximum,
    minimum,
    spread,
    store,
    store_tile,
    to_int,
    where,
)
from mvdet.render.fused.maths import add_scaled, apply, clamp, cross, dot, scale, texel_at
from mvdet.render.fused.records import Canvas, Tables, View, Window

# Rows of `Canvas.setup`. A plane takes three, (a, b, c) of a x + b y + c, with x and y counted from the face's box.
EDGES, NEARNESS, NEAREST, LEFT, TOP, COLUMNS, ROWS, OPACITY, HOLES = 0, 9, 12, 13, 14, 15, 16, 17, 18
NARROW = 3
"""Up to this many tiles across, testing them all is quicker than working out which ones a face touches."""


@inlined
def tile_pixels() -> tuple[Vector, Vector]:
    """Each lane's column and row in its tile."""
    return (lane_numbers() & 3) * 1.0, (lane_numbers() >> 2) * 1.0


@inlined
def _project(view: View, point: Triple) -> Triple:
    x, y, z = apply(view.projection, point)
    return x + view.projection[0, 3], y + view.projection[1, 3], z + view.projection[2, 3]


@inlined
def get_instance(view: View, slot: int) -> View:
    return View(
        spans=view.spans[slot],
        bounds=view.bounds[slot],
        textures=view.textures[slot],
        rotation=view.rotation[slot],
        normal_rotation=view.normal_rotation[slot],
        projection=view.projection[slot],
        rays=view.rays[slot],
        near=view.near[slot],
        materials=view.materials[slot],
        id_offset=view.id_offset[slot],
        offsets=view.offsets,
    )


@inlined
def _compute_tile_bounds(view: View, window: Window) -> tuple[int, int, int, int]:
    """The left, top, right and bottom of the `window`'s tiles that the instance's bounding box may cover."""
    x0, y0, x1, y1 = np.inf, np.inf, -np.inf, -np.inf
    for corner in range(8):
        point = view.bounds[corner & 1, 0], view.bounds[corner >> 1 & 1, 1], view.bounds[corner >> 2, 2]
        x, y, z = _project(view, point)
        if not (z > view.near and np.isfinite(x + y + z)):
            return 0, 0, window.columns, window.rows
        x0, y0, x1, y1 = min(x0, x / z), min(y0, y / z), max(x1, x / z), max(y1, y / z)
    return (
        int(min(max((x0 - 1) / TILE, 0), window.columns)),
        int(min(max((y0 - 1) / TILE - window.top, 0), window.rows)),
        int(min(max((x1 + 1) / TILE + 1, 0), window.columns)),
        int(min(max((y1 + 1) / TILE + 1 - window.top, 0), window.rows)),
    )


@inlined
def _clear_tiles(view: View, canvas: Canvas, window: Window, bounds: tuple[int, int, int, int]) -> None:
    """Clear the layers that the instance needs within `bounds`, unless an earlier instance has."""
    layer_count = 1
    for material in range(len(view.materials)):
        if view.materials[material, 3] < OPAQUE or view.textures[material, 2]:
            layer_count = 2
    samples = len(view.offsets)
    for row in range(bounds[1], bounds[3]):
        for tile in range(row * window.columns + bounds[0], row * window.columns + bounds[2]):
            canvas.coverage[tile] = 0
            for layer in range(canvas.layer_counts[tile], layer_count):
                start = layer * window.glass + tile * samples
                for at in range(start, start + samples):
                    store(canvas.nearness, at, 0.0)
                    store(canvas.faces, at, -1)
            canvas.layer_counts[tile] = max(canvas.layer_counts[tile], layer_count)


@inlined
def _tile_range(a: Vector, b: Vector, c: Vector, clipped: Vector, margin: float, first: int, count: int) -> Triple:
    """The first tile and the number of tiles with samples between three coordinates, and whether there are any."""
    start, end = first * TILE * 1.0, (first + count) * TILE - 1.0
    low = where(clipped, start, maximum(floor(minimum(minimum(a, b), c) + (1 - margin - 0.5)), start))
    high = where(clipped, end, minimum(floor(maximum(maximum(a, b), c) + (margin - 0.5)), end))
    tile = floor(low * (1 / TILE))
    return tile, floor(high * (1 / TILE)) - tile + 1.0, low <= high


@inlined
def _store_plane(setup: np.ndarray, at: int, plane: Triple, slack: float) -> None:
    store(setup, at, plane[0])
    store(setup, at + 1, plane[1])
    store(setup, at + 2, plane[2] + (absolute(plane[0]) + absolute(plane[1])) * slack)


@inlined
def _set_up(tables: Tables, view: View, setup: np.ndarray, window: Window, first: int, end: int) -> int:
    """Describe the 16 faces from `first` on. Returns a bit for each that may cover a sample."""
    numbers = lane_numbers() + first
    i, j, k, material = gather(tables.faces, minimum(numbers, end - 1), 4)
    a = _project(view, gather(tables.vertices, i * 2, 4)[:3])
    b = _project(view, gather(tables.vertices, j * 2, 4)[:3])
    c = _project(view, gather(tables.vertices, k * 2, 4)[:3])
    closest, farthest = minimum(minimum(a[2], b[2]), c[2]), maximum(maximum(a[2], b[2]), c[2])
    clipped, margin = closest < view.near, 0.5 - view.offsets[0, 0] + EDGE_SLACK
    p, q, r = scale(a, 1.0 / a[2]), scale(b, 1.0 / b[2]), scale(c, 1.0 / c[2])
    left, columns, wide = _tile_range(p[0], q[0], r[0], clipped, margin, 0, window.columns)
    top, rows, tall = _tile_range(p[1], q[1], r[1], clipped, margin, window.top, window.rows)
    live = wide & tall & (numbers < end) & (farthest > view.near)
    if not bitmask(live):
        return 0

    # Homogeneous edges need no clipping. Counted from the face's own box, they are exact enough in float32.
    origin = left * -TILE, top * -TILE, spread(0.0)
    a, b, c = add_scaled(a, origin, a[2]), add_scaled(b, origin, b[2]), add_scaled(c, origin, c[2])
    volume = dot(a, cross(b, c))
    inverse = 1.0 / volume
    u, v, w = scale(cross(b, c), inverse), scale(cross(c, a), inverse), scale(cross(a, b), inverse)
    # u + v + w is 1 / z too, but this form keeps its precision on slivers.
    x, y, z = add_scaled(add_scaled(scale(u, farthest - a[2]), v, farthest - b[2]), w, farthest - c[2])
    bias = where(volume < 0.0, FRONT_BIAS, 1.0)
    _store_plane(setup, EDGES, u, EDGE_SLACK)
    _store_plane(setup, EDGES + 3, v, EDGE_SLACK)
    _store_plane(setup, EDGES + 6, w, EDGE_SLACK)
    _store_plane(setup, NEARNESS, scale((x, y, z + 1.0), bias / farthest), 0.0)
    opacity = gather(view.materials, material * 2, 4)[3]
    store(setup, NEAREST, where(clipped, np.inf, bias / closest))
    store(setup, LEFT, left)
    store(setup, TOP, top - window.top)
    store(setup, COLUMNS, columns)
    store(setup, ROWS, rows)
    store(setup, OPACITY, opacity)
    store(setup, HOLES, gather(view.textures, material, 4)[2])
    return int(bitmask(live & (absolute(inverse) < np.inf) & (absolute(volume) < np.inf) & (opacity >= INVISIBLE)))


@inlined
def _plane(setup: np.ndarray, at: int, lane: int) -> Triple:
    return setup[at, lane], setup[at + 1, lane], setup[at + 2, lane]


@inlined
def _value(plane: Triple, x: Vector, y: Vector) -> Vector:
    return x * plane[0] + (y * plane[1] + plane[2])


@inlined
def _narrow(edge: Triple, y: int, start: int, stop: int) -> tuple[int, int]:
    """Shrink a range of tiles, in the row of tiles at height `y`, to those that reach the inner side of an edge."""
    best = edge[1] * y + max(edge[1] * TILE, 0.0) + edge[2]
    crossing = min(float(stop), max(-1.0, -best / (edge[0] * TILE)))
    if edge[0] > 0:
        return max(start, int(crossing)), stop
    if edge[0] < 0:
        return start, min(stop, int(crossing + 1))
    return start, stop if best >= 0 else 0


@inlined
def _keep_nearer(canvas: Canvas, at: int, inside: Vector, nearness: Vector, face: int) -> None:
    before = load(canvas.nearness, at)
    wins = inside & (nearness > before)
    store(canvas.nearness, at, where(wins, nearness, before))
    store(canvas.faces, at, where(wins, face, load(canvas.faces, at)))


@inlined
def _texel_opacity(tables: Tables, view: View, face: int, weights: Triple) -> Vector:
    """The opacity of the nearest texel of the finest level."""
    i, j, k = tables.faces[face, 0], tables.faces[face, 1], tables.faces[face, 2]
    level, vertices = view.textures[tables.faces[face, 3], 0], tables.vertices
    weights = scale(weights, 1.0 / (weights[0] + weights[1] + weights[2]))
    u = dot(weights, (vertices[i, 6], vertices[j, 6], vertices[k, 6]))
    v = dot(weights, (vertices[i, 7], vertices[j, 7], vertices[k, 7]))
    width, height = tables.levels[level, 1], tables.levels[level, 2]
    x = to_int(clamp((u - floor(u)) * width, 0.0, width - 1.0))
    y = to_int(clamp((v - floor(v)) * height, 0.0, height - 1.0))
    return texel_at(tables.texels, y * width + x + tables.levels[level, 0])[1]


@inlined
def _draw_face(tables: Tables, view: View, canvas: Canvas, window: Window, face: int, lane: int) -> None:
    setup, samples = canvas.setup, len(view.offsets)
    u, v, w = _plane(setup, EDGES, lane), _plane(setup, EDGES + 3, lane), _plane(setup, EDGES + 6, lane)
    plane, nearest, limit = _plane(setup, NEARNESS, lane), setup[NEAREST, lane], 1 / view.near
    opacity, holes, columns = setup[OPACITY, lane], setup[HOLES, lane] > 0, int(setup[COLUMNS, lane])
    layer = 0 if holes or opacity >= OPAQUE else window.glass
    corner = int(setup[TOP, lane]) * window.columns + int(setup[LEFT, lane])
    across, down = tile_pixels()
    primitive_id = face + view.id_offset
    for row in range(int(setup[ROWS, lane])):
        start, stop = 0, columns
        if columns > NARROW:
            for edge in (u, v, w):
                start, stop = _narrow(edge, row * TILE, start, stop)
        # One loop over tiles and samples: short nested loops would cost more in mispredicted branches.
        at = layer + (corner + row * window.columns) * samples
        left, top, sample = across + start * TILE, down + row * TILE, 0
        tile = corner + row * window.columns + start
        for here in range(at + start * samples, at + stop * samples):
            x, y = left + view.offsets[sample, 0], top + view.offsets[sample, 1]
            weights = _value(u, x, y), _value(v, x, y), _value(w, x, y)
            nearness = minimum(_value(plane, x, y), nearest)
            inside = (minimum(minimum(weights[0], weights[1]), weights[2]) >= 0.0) & (nearness <= limit)
            if holes:
                alpha = _texel_opacity(tables, view, face, weights) * opacity
                inside = inside & (alpha >= INVISIBLE)
                _keep_nearer(canvas, here + window.glass, inside & (alpha < OPAQUE), nearness, primitive_id)
                _keep_nearer(canvas, here, inside & (alpha >= OPAQUE), nearness, primitive_id)
            else:
                _keep_nearer(canvas, here, inside, nearness, primitive_id)
            canvas.coverage[tile] |= bitmask(inside)
            sample += 1
            if sample == samples:
                left, sample = left + TILE, 0
                tile += 1


@inlined
def _store_silhouette(canvas: Canvas, window: Window, bounds: tuple[int, int, int, int], mask: np.ndarray) -> None:
    height, width = mask.shape
    across, down = tile_pixels()
    for row in range(bounds[1], bounds[3]):
        for column in range(bounds[0], bounds[2]):
            bits = canvas.coverage[row * window.columns + column]
            if bits:
                x = column * TILE
                y = (window.top + row) * TILE
                is_covered = (
                    ((spread(np.int32(bits)) >> lane_numbers() & 1) > 0) & (across + x < width) & (down + y < height)
                )
                store_tile(mask, y * width + x, width, is_covered, is_covered)


@inlined
def draw_instance(tables: Tables, view: View, canvas: Canvas, window: Window, silhouette: np.ndarray) -> None:
    """Draw one instance into both layers of the canvas, and into its `silhouette` (H, W) if that has pixels."""
    bounds = _compute_tile_bounds(view, window)
    if view.spans[1] == 0 or bounds[0] >= bounds[2] or bounds[1] >= bounds[3]:
        return
    _clear_tiles(view, canvas, window, bounds)
    end = view.spans[0] + view.spans[1]
    for first in range(view.spans[0], end, WIDTH):
        live = _set_up(tables, view, canvas.setup, window, first, end)
        while live:
            lane = trailing_zeros(live)
            live &= live - 1
            _draw_face(tables, view, canvas, window, first + lane, lane)
    if silhouette.size:
        _store_silhouette(canvas, window, bounds, silhouette)


@inlined
def remove_occluded_glass(canvas: Canvas, window: Window, samples: int) -> None:
    for tile in range(window.rows * window.columns):
        if canvas.layer_counts[tile] > 1:
            for at in range(tile * samples, (tile + 1) * samples):
                is_visible = load(canvas.nearness, window.glass + at) > load(canvas.nearness, at)
                store(canvas.faces, window.glass + at, where(is_visible, load(canvas.faces, window.glass + at), -1))
