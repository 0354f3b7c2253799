"""Two Triton kernels that keep `atomic_max` of each sample's key. The arithmetic is that of `rasterize_with_tensors`.

The first gives each triangle one lane, and queues those with a large bounding box. The second gives each queued piece
a whole warp. The queue's length stays on the device.
"""

import triton
import triton.language as tl

from mvdet.render import constants

PIECE_AREA = tl.constexpr(1024)
MAX_PIECE_COUNT = tl.constexpr(128)
"""A large triangle is split into pieces of `PIECE_AREA` pixels, or into this many, so that no warp runs for long."""
EDGE_SLACK = tl.constexpr(constants.EDGE_SLACK)
FRONT_BIAS = tl.constexpr(constants.FRONT_BIAS)
OPAQUE = tl.constexpr(constants.OPAQUE)
INVISIBLE = tl.constexpr(constants.INVISIBLE)
FACE_BITS = tl.constexpr(constants.FACE_BITS)
FACE_MASK = tl.constexpr(constants.FACE_MASK)
ID_MASK = tl.constexpr(constants.ID_MASK)
MAX_FLOAT = tl.constexpr(3e38)
SIZE_PARAMETERS = ["queue_capacity", "view_count", "slot_count", "material_count", "sample_count", "height", "width"]


@triton.jit
def _apply_row(row: tl.tensor, x: tl.tensor, y: tl.tensor, z: tl.tensor) -> tl.tensor:
    return tl.load(row) * x + tl.load(row + 1) * y + tl.load(row + 2) * z + tl.load(row + 3)


@triton.jit
def _project_vertex(vertex: tl.tensor, projection: tl.tensor) -> tl.tuple:
    x = tl.load(vertex)
    y = tl.load(vertex + 1)
    z = tl.load(vertex + 2)
    return _apply_row(projection, x, y, z), _apply_row(projection + 4, x, y, z), _apply_row(projection + 8, x, y, z)


@triton.jit
def _compute_pixel_range(
    a: tl.tensor, b: tl.tensor, c: tl.tensor, is_clipped: tl.tensor, margin: tl.tensor, length: tl.tensor
) -> tl.tuple:
    """The first pixel and the number of pixels that have a sample between three coordinates."""
    end = length.to(tl.float32)
    first = tl.maximum(tl.floor(tl.minimum(tl.minimum(a, b), c) + margin), 0.0)
    last = tl.minimum(tl.floor(tl.maximum(tl.maximum(a, b), c) - margin), end - 1.0)
    first = tl.where(is_clipped, 0.0, first)
    last = tl.where(is_clipped, end - 1.0, last)
    return first, tl.where(first <= last, last - first + 1.0, 0.0)


@triton.jit
def _cross(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@triton.jit
def _scale_edge(edge: tl.tuple, factor: tl.tensor) -> tl.tuple:
    x = edge[0] * factor
    y = edge[1] * factor
    return x, y, edge[2] * factor + (tl.abs(x) + tl.abs(y)) * EDGE_SLACK


@triton.jit
def _set_up_triangle(
    vertices: tl.tensor,
    face: tl.tensor,
    projection: tl.tensor,
    near: tl.tensor,
    margin: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
) -> tl.tuple:
    """The bounding box (left, top, width, area), the three edge functions, the plane of 1 / z, and its maximum."""
    a = _project_vertex(vertices + tl.load(face).to(tl.int64) * 8, projection)
    b = _project_vertex(vertices + tl.load(face + 1).to(tl.int64) * 8, projection)
    c = _project_vertex(vertices + tl.load(face + 2).to(tl.int64) * 8, projection)
    min_depth = tl.minimum(tl.minimum(a[2], b[2]), c[2])
    max_depth = tl.maximum(tl.maximum(a[2], b[2]), c[2])
    is_clipped = min_depth < near
    left, box_width = _compute_pixel_range(a[0] / a[2], b[0] / b[2], c[0] / c[2], is_clipped, margin, width)
    top, box_height = _compute_pixel_range(a[1] / a[2], b[1] / b[2], c[1] / c[2], is_clipped, margin, height)

    p = a[0] - left * a[2], a[1] - top * a[2], a[2]
    q = b[0] - left * b[2], b[1] - top * b[2], b[2]
    r = c[0] - left * c[2], c[1] - top * c[2], c[2]
    u = _cross(q, r)
    v = _cross(r, p)
    w = _cross(p, q)
    volume = u[0] * p[0] + u[1] * p[1] + u[2] * p[2]
    inverse = 1.0 / volume
    bias = tl.where(volume < 0.0, FRONT_BIAS, 1.0).to(tl.float32)
    u_weight = (max_depth - a[2]) * inverse
    v_weight = (max_depth - b[2]) * inverse
    w_weight = (max_depth - c[2]) * inverse
    depth_scale = bias / max_depth
    depth_plane = (
        (u[0] * u_weight + v[0] * v_weight + w[0] * w_weight) * depth_scale,
        (u[1] * u_weight + v[1] * v_weight + w[1] * w_weight) * depth_scale,
        (u[2] * u_weight + v[2] * v_weight + w[2] * w_weight + 1.0) * depth_scale,
    )
    is_drawn = (max_depth >= near) & (tl.abs(volume) < MAX_FLOAT) & (tl.abs(inverse) < MAX_FLOAT)
    area = tl.where(is_drawn, box_width.to(tl.int32) * box_height.to(tl.int32), 0)
    box = left.to(tl.int32), top.to(tl.int32), box_width.to(tl.int32), area
    max_inverse_depth = tl.where(is_clipped, MAX_FLOAT, bias / min_depth).to(tl.float32)
    edges = _scale_edge(u, inverse), _scale_edge(v, inverse), _scale_edge(w, inverse)
    return box, edges, depth_plane, max_inverse_depth


@triton.jit
def _evaluate_plane(plane: tl.tuple, x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return plane[0] * x + (plane[1] * y + plane[2])


@triton.jit
def _compute_texel_index(coordinate: tl.tensor, length: tl.tensor) -> tl.tensor:
    position = (coordinate - tl.floor(coordinate)) * length
    return tl.maximum(tl.minimum(position.to(tl.int32), length - 1), 0)


@triton.jit
def _load_texel_opacity(
    vertices: tl.tensor, face: tl.tensor, level: tl.tensor, texels: tl.tensor, weights: tl.tuple, is_active: tl.tensor
) -> tl.tensor:
    """The opacity of the nearest texel of the mipmap `level`, or 1 where not `is_active`."""
    a = vertices + tl.load(face).to(tl.int64) * 8 + 6
    b = vertices + tl.load(face + 1).to(tl.int64) * 8 + 6
    c = vertices + tl.load(face + 2).to(tl.int64) * 8 + 6
    total = weights[0] + weights[1] + weights[2]
    u = (weights[0] * tl.load(a) + weights[1] * tl.load(b) + weights[2] * tl.load(c)) / total
    v = (weights[0] * tl.load(a + 1) + weights[1] * tl.load(b + 1) + weights[2] * tl.load(c + 1)) / total
    level_width = tl.load(level + 1)
    row = _compute_texel_index(v, tl.load(level + 2))
    texel = tl.load(level) + row * level_width + _compute_texel_index(u, level_width)
    alpha = tl.load(texels + texel.to(tl.int64) * 4 + 3, is_active, 255)
    return tl.where(alpha == 255, 1.0, alpha.to(tl.float32) / 255.0)


@triton.jit
def _rasterize_pixels(
    tables: tl.tuple,
    outputs: tl.tuple,
    sizes: tl.tuple,
    instance: tl.tensor,
    face: tl.tensor,
    face_rank: tl.tensor,
    triangle: tl.tuple,
    x: tl.tensor,
    y: tl.tensor,
    is_active: tl.tensor,
    HAS_TRANSPARENT_TEXEL: tl.constexpr,
    WITH_SILHOUETTES: tl.constexpr,
) -> None:
    """Test every sample of the pixels (`x`, `y`), which are relative to the triangle's bounding box."""
    vertices, levels, texels, near_planes, materials, textures, sample_offsets = tables
    keys, silhouettes = outputs
    view_count, slot_count, material_count, sample_count, height, width = sizes
    box, edges, depth_plane, max_inverse_depth = triangle
    material = instance.to(tl.int64) * material_count + tl.load(face + 3)
    material_opacity = tl.broadcast_to(tl.load(materials + material * 8 + 3), x.shape)
    near = tl.load(near_planes + instance)
    pixel_count = height.to(tl.int64) * width
    pixel = (box[1] + y) * width + box[0] + x
    id_complement = (((instance % slot_count << FACE_BITS) | face_rank) ^ ID_MASK).to(tl.int64)
    is_any_covered = x < 0
    for sample in range(sample_count):
        sample_x = x + tl.load(sample_offsets + 2 * sample)
        sample_y = y + tl.load(sample_offsets + 2 * sample + 1)
        u = _evaluate_plane(edges[0], sample_x, sample_y)
        v = _evaluate_plane(edges[1], sample_x, sample_y)
        w = _evaluate_plane(edges[2], sample_x, sample_y)
        inverse_depth = tl.minimum(_evaluate_plane(depth_plane, sample_x, sample_y), max_inverse_depth)
        is_covered = is_active & (u >= 0.0) & (v >= 0.0) & (w >= 0.0)
        is_covered = is_covered & (inverse_depth > 0.0) & (inverse_depth * near <= 1.0)
        opacity = material_opacity
        if HAS_TRANSPARENT_TEXEL:
            is_textured = tl.where(is_covered, tl.load(textures + material * 4 + 2), 0) != 0
            if tl.max(is_textured.to(tl.int32)) > 0:
                level = levels + tl.load(textures + material * 4) * 4
                opacity *= _load_texel_opacity(vertices, face, level, texels, (u, v, w), is_textured)
        is_covered = is_covered & (opacity >= INVISIBLE)
        image = tl.where(opacity < OPAQUE, view_count, 0) + instance // slot_count
        key = (inverse_depth.to(tl.int32, bitcast=True).to(tl.int64) << 32) | id_complement
        tl.atomic_max(keys + (image * sample_count + sample) * pixel_count + pixel, key, is_covered, sem="relaxed")
        is_any_covered = is_any_covered | is_covered
    if WITH_SILHOUETTES:
        tl.store(silhouettes + instance * pixel_count + pixel, 1, is_any_covered)


@triton.jit
def _count_pieces(area: tl.tensor) -> tl.tensor:
    return tl.minimum((area + PIECE_AREA - 1) // PIECE_AREA, MAX_PIECE_COUNT)


@triton.jit(do_not_specialize=SIZE_PARAMETERS)
def rasterize_small_triangles(
    vertices: tl.tensor,
    faces: tl.tensor,
    levels: tl.tensor,
    texels: tl.tensor,
    face_spans: tl.tensor,
    projections: tl.tensor,
    near_planes: tl.tensor,
    materials: tl.tensor,
    textures: tl.tensor,
    sample_offsets: tl.tensor,
    keys: tl.tensor,
    silhouettes: tl.tensor,
    queue: tl.tensor,
    queue_length: tl.tensor,
    queue_capacity: tl.tensor,
    view_count: tl.tensor,
    slot_count: tl.tensor,
    material_count: tl.tensor,
    sample_count: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    HAS_TRANSPARENT_TEXEL: tl.constexpr,
    WITH_SILHOUETTES: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    MAX_AREA: tl.constexpr,
) -> None:
    """One lane to a triangle. A queue entry is an instance (32 bits), a piece (9) and a face (23), or -1."""
    tables = vertices, levels, texels, near_planes, materials, textures, sample_offsets
    sizes = view_count, slot_count, material_count, sample_count, height, width
    instance = tl.program_id(0)
    first_face = tl.load(face_spans + 2 * instance)
    face_count = tl.load(face_spans + 2 * instance + 1).to(tl.int32)
    near = tl.load(near_planes + instance)
    margin = tl.load(sample_offsets) - EDGE_SLACK
    for start in range(tl.program_id(1) * BLOCK_SIZE, face_count, tl.num_programs(1) * BLOCK_SIZE):
        face_rank = start + tl.arange(0, BLOCK_SIZE)
        face = faces + (first_face + tl.minimum(face_rank, face_count - 1)) * 4
        triangle = _set_up_triangle(vertices, face, projections + 12 * instance, near, margin, height, width)
        area = tl.where(face_rank < face_count, triangle[0][3], 0)
        piece_count = tl.where(area > MAX_AREA, _count_pieces(area), 0)
        total_piece_count = tl.sum(piece_count)
        if total_piece_count > 0:
            queue_start = tl.atomic_add(queue_length, total_piece_count.to(tl.int64), sem="relaxed")
            position = queue_start + tl.cumsum(piece_count, 0) - piece_count
            is_queued = (piece_count > 0) & (position + piece_count <= queue_capacity)
            for piece in range(tl.max(piece_count)):
                entry = tl.where(is_queued, (instance.to(tl.int64) << 32) | (piece * (FACE_MASK + 1)) | face_rank, -1)
                tl.store(queue + position + piece, entry, (piece < piece_count) & (position + piece < queue_capacity))
            area = tl.where(is_queued, 0, area)
        x = tl.zeros_like(area)
        y = tl.zeros_like(area)
        for cell in range(tl.max(area)):
            _rasterize_pixels(
                tables,
                (keys, silhouettes),
                sizes,
                instance,
                face,
                face_rank,
                triangle,
                x,
                y,
                cell < area,
                HAS_TRANSPARENT_TEXEL,
                WITH_SILHOUETTES,
            )
            is_row_end = x + 1 == triangle[0][2]
            x = tl.where(is_row_end, 0, x + 1)
            y += is_row_end.to(tl.int32)


@triton.jit(do_not_specialize=SIZE_PARAMETERS)
def rasterize_large_triangles(
    vertices: tl.tensor,
    faces: tl.tensor,
    levels: tl.tensor,
    texels: tl.tensor,
    face_spans: tl.tensor,
    projections: tl.tensor,
    near_planes: tl.tensor,
    materials: tl.tensor,
    textures: tl.tensor,
    sample_offsets: tl.tensor,
    keys: tl.tensor,
    silhouettes: tl.tensor,
    queue: tl.tensor,
    queue_length: tl.tensor,
    queue_capacity: tl.tensor,
    view_count: tl.tensor,
    slot_count: tl.tensor,
    material_count: tl.tensor,
    sample_count: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    HAS_TRANSPARENT_TEXEL: tl.constexpr,
    WITH_SILHOUETTES: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """One warp to a queue entry, and one lane to a pixel. A triangle's pieces take its blocks of pixels in turn."""
    tables = vertices, levels, texels, near_planes, materials, textures, sample_offsets
    sizes = view_count, slot_count, material_count, sample_count, height, width
    margin = tl.load(sample_offsets) - EDGE_SLACK
    entry_count = tl.minimum(tl.load(queue_length), queue_capacity).to(tl.int32)
    for position in range(tl.program_id(0), entry_count, tl.num_programs(0)):
        entry = tl.load(queue + position)
        if entry >= 0:
            instance = (entry >> 32).to(tl.int32)
            piece = entry.to(tl.int32) >> FACE_BITS
            face_rank = entry.to(tl.int32) & FACE_MASK
            face = faces + (tl.load(face_spans + 2 * instance) + face_rank) * 4
            near = tl.load(near_planes + instance)
            triangle = _set_up_triangle(vertices, face, projections + 12 * instance, near, margin, height, width)
            box_width = triangle[0][2]
            area = triangle[0][3]
            for start in range(piece * BLOCK_SIZE, area, tl.maximum(_count_pieces(area), 1) * BLOCK_SIZE):
                cell = start + tl.arange(0, BLOCK_SIZE)
                _rasterize_pixels(
                    tables,
                    (keys, silhouettes),
                    sizes,
                    instance,
                    face,
                    face_rank,
                    triangle,
                    cell % box_width,
                    cell // box_width,
                    cell < area,
                    HAS_TRANSPARENT_TEXEL,
                    WITH_SILHOUETTES,
                )
