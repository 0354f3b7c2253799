"""The reference rasterizer, in tensor ops that run on any device and in any dtype.

Every pixel of a face's bounding box is tested against the face, and `scatter_reduce` keeps the nearest.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from mvdet.render.bank import MeshBank
from mvdet.render.constants import EDGE_SLACK, FACE_BITS, FRONT_BIAS, INVISIBLE, OPAQUE
from mvdet.render.inputs import RasterizationInputs
from mvdet.render.rasterization.z_buffer import ZBuffer, allocate_z_buffer, encode_keys

MAX_CHUNK_FACE_COUNT = 1 << 20
MAX_CHUNK_SAMPLE_COUNT = 1 << 23


@dataclass(frozen=True)
class _Triangles:
    """N faces in image space."""

    origin: Tensor
    """(N, 2) the first pixel of the bounding box"""
    size: Tensor
    """(N, 2) its width and height, 0 for a culled face"""
    planes: Tensor
    """(N, 4, 3) a x + b y + c, from `origin`: the three barycentric coordinates over z, and 1 / z"""
    max_inverse_depth: Tensor
    """(N,)"""


@torch.no_grad()
def rasterize_with_tensors(bank: MeshBank, inputs: RasterizationInputs, with_silhouettes: bool) -> ZBuffer:
    """Rasterize in chunks of bounded memory. Their number is read from the device."""
    z_buffer = allocate_z_buffer(inputs, with_silhouettes)
    _, view_count, sample_count, height, width = z_buffer.keys.shape
    slot_count = inputs.mesh_indices.shape[1]
    sample_starts = torch.arange(sample_count, device=bank.device) * (height * width)
    first_faces, face_counts = inputs.face_spans.flatten(0, 1).T
    for instances, face_ranks in _enumerate_ranges(face_counts, MAX_CHUNK_FACE_COUNT):
        faces = first_faces[instances] + face_ranks
        primitive_ids = instances % slot_count << FACE_BITS | face_ranks
        near = inputs.near.flatten()[instances]
        triangles = _set_up_triangles(bank, inputs, instances, faces, near)
        for owner, cell in _enumerate_ranges(triangles.size.prod(1), max(MAX_CHUNK_SAMPLE_COUNT // sample_count, 1)):
            instance = instances[owner, None]
            box_width = triangles.size[owner, 0]
            pixel = torch.stack([cell % box_width, cell // box_width], 1)
            x, y = (pixel[:, None] + inputs.sample_offsets)[..., None].unbind(-2)
            a, b, c = triangles.planes[owner, None].unbind(-1)
            values = a * x + (b * y + c)
            weights = values[..., :3]
            inverse_depth = values[..., 3].minimum(triangles.max_inverse_depth[owner, None])
            opacity = compute_opacity(bank, inputs, instance, faces[owner, None], weights)
            is_covered = (weights.amin(-1) >= 0) & (inverse_depth > 0) & (inverse_depth * near[owner, None] <= 1)
            is_covered &= opacity >= INVISIBLE
            x, y = (pixel + triangles.origin[owner])[..., None].unbind(1)
            image = (opacity < OPAQUE) * view_count + instance // slot_count
            position = (image * sample_count * height + y) * width + x + sample_starts
            keys = encode_keys(inverse_depth, primitive_ids[owner, None]).where(is_covered, 0)
            z_buffer.keys.view(-1).scatter_reduce_(0, position.flatten(), keys.flatten(), "amax")
            if with_silhouettes:
                position = ((instance * height + y) * width + x).flatten()
                silhouettes = z_buffer.silhouettes.view(torch.uint8).view(-1)
                silhouettes.scatter_reduce_(0, position, is_covered.any(1).byte(), "amax")
    return z_buffer


def compute_opacity(
    bank: MeshBank, inputs: RasterizationInputs, instance: Tensor, face: Tensor, weights: Tensor
) -> Tensor:
    """The opacity (...) of a material, times that of the nearest texel.

    Args:
        bank, inputs: What is being rasterized.
        instance: (...) indices into the B K instances.
        face: (...) rows of the bank's faces.
        weights: (..., 3) barycentric coordinates, at any scale.
    """
    rows = bank.faces[face]
    opacity = inputs.materials.flatten(0, 1)[instance, rows[..., 3], 3]
    if not bank.has_transparent_texel:
        return opacity
    level = bank.levels[inputs.textures.flatten(0, 1)[instance, rows[..., 3], 0]].long()
    uv = (weights[..., None] * bank.vertices[rows[..., :3], 6:]).sum(-2) / weights.sum(-1, keepdim=True)
    x, y = (uv.nan_to_num(0, 0, 0) % 1 * level[..., 1:3]).long().minimum(level[..., 1:3] - 1).unbind(-1)
    return opacity * bank.texels[level[..., 0] + y * level[..., 1] + x, 3] / 255


def _enumerate_ranges(counts: Tensor, chunk_size: int) -> Iterator[tuple[Tensor, Tensor]]:
    """All pairs (i, j) with j < counts[i], at most `chunk_size` at a time."""
    ends = counts.cumsum(0)
    total = int(counts.sum())
    for start in range(0, total, chunk_size):
        positions = torch.arange(start, min(start + chunk_size, total), device=counts.device)
        owner = torch.searchsorted(ends, positions, right=True)
        yield owner, positions - (ends - counts)[owner]


def _set_up_triangles(
    bank: MeshBank, inputs: RasterizationInputs, instances: Tensor, faces: Tensor, near: Tensor
) -> _Triangles:
    projection = inputs.projection.flatten(0, 1)[instances, None]
    corners = (projection[..., :3] * bank.vertices[bank.faces[faces, :3], None, :3]).sum(-1) + projection[..., 3]
    low, high = _compute_pixel_bounds(corners, near[:, None, None], inputs)
    z = corners[..., 2:]

    # Homogeneous edge functions need no clipping. Relative to the bounding box, they are exact enough in float32.
    corners = torch.cat([corners[..., :2] - low[:, None] * z, z], -1)
    edges = torch.linalg.cross(corners.roll(-1, 1), corners.roll(1, 1))
    volume = (edges[:, 0] * corners[:, 0]).sum(-1, keepdim=True)
    edges = edges / volume[..., None]
    max_depth = z.amax(1)
    # The edge functions sum to 1 / z too, but this form keeps its precision on slivers.
    inverse_depth = (edges * (max_depth[:, None] - z)).sum(1)
    inverse_depth[:, 2] += 1
    edges[..., 2] += edges[..., :2].abs().sum(-1) * EDGE_SLACK
    bias = torch.ones_like(volume).masked_fill(volume < 0, FRONT_BIAS)
    planes = torch.cat([edges, (inverse_depth * bias / max_depth)[:, None]], 1)
    return _Triangles(
        origin=low.long(),
        size=(high - low + 1).clamp(min=0).where(planes.isfinite().all((1, 2))[:, None], 0).long(),
        planes=planes,
        max_inverse_depth=(bias / z.amin(1).clamp(min=0))[:, 0],
    )


def _compute_pixel_bounds(corners: Tensor, near: Tensor, inputs: RasterizationInputs) -> tuple[Tensor, Tensor]:
    """The first and last pixel (N, 2) with a sample in the bounding box of each face, clipped at the near plane."""
    next_corners = corners.roll(1, 1)
    distance = corners[..., 2:] - near
    next_distance = next_corners[..., 2:] - near
    crossings = torch.lerp(corners, next_corners, distance / (distance - next_distance))[..., :2] / near
    points = torch.cat([corners[..., :2] / corners[..., 2:], crossings], 1)
    is_used = torch.cat([distance >= 0, (distance < 0) != (next_distance < 0)], 1)
    margin = inputs.sample_offsets[0, 0] - EDGE_SLACK
    low = (points.where(is_used, torch.inf).amin(1) + margin).floor()
    high = (points.where(is_used, -torch.inf).amax(1) - margin).floor()
    height, width = inputs.size
    return low.clamp(min=0), torch.stack([high[:, 0].clamp(max=width - 1), high[:, 1].clamp(max=height - 1)], 1)
