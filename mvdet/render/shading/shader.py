"""From a z-buffer to images, in differentiable tensor code that CUDA compiles."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from mvdet.render.shading.edge_gradients import add_edge_terms, attach_surface_motion, count_adjacent_edges
from mvdet.render.shading.maps import compute_surface_maps
from mvdet.render.shading.masking import build_sample_grid, count_samples, evaluate_masked
from mvdet.render.shading.materials import sample_material
from mvdet.render.shading.radiance import compute_radiance
from mvdet.render.shading.surface import compute_edge_functions, compute_orientation, intersect_triangle, load_triangle
from mvdet.render.shading.tables import ShaderTables
from mvdet.render.shading.vectors import Vector, add_scaled
from mvdet.render.srgb import to_srgb
from mvdet.utils.compilation import compile_on_cuda


def shade_z_buffer(tables: ShaderTables, keys: Tensor, map_names: tuple[str, ...]) -> dict[str, Tensor]:
    """`colour`, `alpha`, `mask` and the fields `map_names` of `Rendering`, from the z-buffer `keys` of `tables`.

    The stages are compiled apart. Resolving reads neighbouring pixels, and in one graph with it the gradient of
    shading could not be a single kernel.
    """
    outputs = _resolve_pixels(tables, keys, _shade_layers(tables, keys))
    return outputs | compute_surface_maps(tables, keys, map_names) if map_names else outputs


@compile_on_cuda(count_samples)
def _shade_layers(tables: ShaderTables, keys: Tensor) -> Vector:
    """Premultiplied linear RGBA, each (layers, B, S, H, W)."""
    keys = _remove_occluded_glass(keys)
    grid = build_sample_grid(keys, list(tables.sample_offsets.T[..., None, None]))
    edge_counts = count_adjacent_edges(keys) if _has_edge_gradients(tables) else []
    return evaluate_masked(partial(_shade_samples, tables), keys > 0, *grid, keys, _is_glass(keys), *edge_counts)


def _shade_samples(
    tables: ShaderTables, view: Tensor, x: Tensor, y: Tensor, key: Tensor, is_glass: Tensor, *edge_counts: Tensor
) -> Vector:
    triangle = load_triangle(tables, view, key)
    if edge_counts:
        x, y = attach_surface_motion(tables, triangle, [x, y], edge_counts)
    intersection = intersect_triangle(triangle, compute_edge_functions(triangle, x, y))
    orientation = compute_orientation(tables, triangle, intersection, x, y)
    material = sample_material(tables, triangle, intersection, orientation.object_normal)
    return compute_radiance(tables, view, orientation, material, is_glass)


@compile_on_cuda(count_samples)
def _resolve_pixels(tables: ShaderTables, keys: Tensor, layers: Vector) -> dict[str, Tensor]:
    """Blend the transparent layer over the opaque one, and average each pixel's samples."""
    samples: Vector = [channel[0] for channel in layers]
    if len(keys) > 1:
        samples = add_scaled([channel[1] for channel in layers], samples, 1 - layers[3][1])
    if _has_edge_gradients(tables):
        samples = add_edge_terms(tables, samples, _remove_occluded_glass(keys))
    pixels = [channel.mean(1, keepdim=True) for channel in samples]
    alpha = pixels[3]
    if _has_edge_gradients(tables):
        # A silhouette that grows brings its own colour, so the empty pixels beside it must hold that colour.
        pixels = [channel.where(alpha > 0, avg_pool2d(channel.detach(), 3, stride=1, padding=1)) for channel in pixels]
    coverage = pixels[3].where(pixels[3] > 0, 1)
    colour = torch.cat([to_srgb(channel / coverage) for channel in pixels[:3]], 1)
    return {"colour": colour, "alpha": alpha, "mask": (keys > 0).any(0).any(1)}


def _has_edge_gradients(tables: ShaderTables) -> bool:
    return torch.is_grad_enabled() and (tables.projection.requires_grad or tables.vertices.requires_grad)


def _is_glass(keys: Tensor) -> Tensor:
    return torch.arange(len(keys), device=keys.device).view(-1, 1, 1, 1, 1) > 0


def _remove_occluded_glass(keys: Tensor) -> Tensor:
    return keys.where(~_is_glass(keys) | (keys >> 32 > keys[0] >> 32), 0) if len(keys) > 1 else keys
