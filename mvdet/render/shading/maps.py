"""The maps of each pixel's nearest surface: depth, object coordinates, normals, labels and attributes."""

from functools import partial

import torch
from torch import Tensor

from mvdet.render.constants import FACE_BITS
from mvdet.render.rasterization.z_buffer import decode_primitive_ids
from mvdet.render.shading.masking import build_sample_grid, count_samples, evaluate_masked
from mvdet.render.shading.surface import (
    compute_edge_functions,
    compute_orientation,
    interpolate_vertex_table,
    intersect_triangle,
    load_triangle,
)
from mvdet.render.shading.tables import ShaderTables
from mvdet.render.shading.vectors import Vector, interpolate
from mvdet.utils.compilation import compile_on_cuda


@compile_on_cuda(count_samples)
def compute_surface_maps(tables: ShaderTables, keys: Tensor, map_names: tuple[str, ...]) -> dict[str, Tensor]:
    """The fields `map_names` of `Rendering`, at the centroid of the samples that see each pixel's nearest face.

    `keys` (layers, B, S, H, W) is the z-buffer of `tables`.
    """
    nearest_key = keys.amax(0).amax(1, keepdim=True)
    mask = nearest_key > 0
    is_nearest = (decode_primitive_ids(keys) == decode_primitive_ids(nearest_key)).any(0)
    count = is_nearest.sum(1, keepdim=True)
    offsets = [(is_nearest * offset[:, None, None]).sum(1, keepdim=True) / count for offset in tables.sample_offsets.T]
    grid = build_sample_grid(keys, offsets)
    channels = evaluate_masked(partial(_sample_channels, tables, map_names), mask, *grid, nearest_key)
    channel_counts = {"xyz": 3, "normals": 3, "attributes": tables.attribute_count}
    maps = {}
    for name in map_names:
        if name in channel_counts:
            maps[name] = torch.cat(list(channels[: channel_counts[name]]), 1)
        else:
            maps[name] = (channels[0] if name == "depth" else channels[0].where(mask, -1))[:, 0]
        channels = channels[channel_counts.get(name, 1) :]
    return maps


def _sample_channels(
    tables: ShaderTables, map_names: tuple[str, ...], view: Tensor, x: Tensor, y: Tensor, key: Tensor
) -> Vector:
    """The channels of each of `map_names`, one after another."""
    triangle = load_triangle(tables, view, key)
    intersection = intersect_triangle(triangle, compute_edge_functions(triangle, x, y))
    channels: list[Tensor] = []
    for name in map_names:
        if name == "depth":
            channels.append(intersection.depth)
        elif name == "xyz":
            channels += interpolate(triangle.corners, intersection.weights)
        elif name == "normals":
            channels += compute_orientation(tables, triangle, intersection, x, y).normal
        elif name == "parts":
            channels.append(tables.parts[triangle.face].long())
        elif name == "instances":
            channels.append((decode_primitive_ids(key) >> FACE_BITS).short())
        elif tables.attributes is not None:
            table = tables.attributes.view(-1, tables.attribute_count)
            channels += interpolate_vertex_table(triangle, intersection.weights, table, 0, tables.attribute_count)
    return channels
