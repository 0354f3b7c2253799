"""Render a batch of views of posed meshes."""

from collections.abc import Callable, Collection

import torch
from torch import Tensor

from mvdet.errors import MvdetError
from mvdet.render.bank import MeshBank
from mvdet.render.constants import MAX_INSTANCE_COUNT
from mvdet.render.fused.launch import rasterize_with_numba, render_fused
from mvdet.render.inputs import RasterizationInputs, build_rasterization_inputs, build_shading_inputs
from mvdet.render.lighting import Lights, Paint
from mvdet.render.rasterization.pytorch3d_rasterizer import rasterize_with_pytorch3d
from mvdet.render.rasterization.tensor_rasterizer import rasterize_with_tensors
from mvdet.render.rasterization.z_buffer import ZBuffer
from mvdet.render.rendering import Rendering
from mvdet.render.shading.shader import shade_z_buffer
from mvdet.render.shading.tables import build_shader_tables
from mvdet.utils.device import copy_to_device, get_total_memory, supports_triton

OPTIONAL_MAPS = ("depth", "xyz", "normals", "parts")
INSTANCE_MAPS = ("instances", "silhouettes")
MAX_SAMPLES = 8
MAX_IMAGE_SIZE = 16384
CPU_CHUNK_SAMPLE_COUNT = 1 << 24
GPU_BYTES_PER_SAMPLE = 512
"""Views are rendered in chunks of bounded memory. On a GPU, a sample gets this much of the total."""

type Rasterizer = Callable[[MeshBank, RasterizationInputs, bool], ZBuffer]


def render(
    bank: MeshBank,
    index: Tensor,
    rotation: Tensor,
    translation: Tensor,
    camera: Tensor,
    size: tuple[int, int],
    lights: Lights | None = None,
    paint: Paint | None = None,
    samples: int = 2,
    *,
    near: float | None = None,
    skip: Collection[str] = (),
    backend: str = "auto",
    attributes: Tensor | None = None,
) -> Rendering:
    """Render B views, on the bank's device and in its dtype. Poses and cameras broadcast over views and instances.

    Args:
        bank: The meshes.
        index: (B,) the mesh of each view; or (B, K) for K instances that share a z-buffer, with -1 in an empty slot.
        rotation: (*index.shape, 3, 3) from the mesh's frame to the camera's. It may also stretch.
        translation: (*index.shape, 3) in the mesh's units.
        camera: (B, 3, 3) intrinsic matrices.
        size: The height and width, in pixels.
        lights: Each view's lights; None is `Lights.studio`.
        paint: Each instance's materials; None is the mesh's own.
        samples: Samples along each axis of a pixel.
        near: The depth of the near plane; None is a thousandth of each mesh's diagonal.
        skip: Maps to return without pixels, which saves time and memory.
        backend: "auto", "tensor" (neither numba nor Triton rasterizes) or "pytorch3d" (its rasterizer).
        attributes: (V, C) values to interpolate, for the vertices of the bank's meshes in their order.
    """
    _validate_arguments(bank, index, size, samples, near, skip, attributes)
    rasterize = _select_rasterizer(backend, bank)
    inputs = build_rasterization_inputs(bank, index, rotation, translation, camera, size, paint, samples, near)
    lights = lights or Lights.studio(1, bank.device)
    shading = build_shading_inputs(lights, paint.pattern if paint else None, len(index), bank.vertices)
    available_maps = OPTIONAL_MAPS + INSTANCE_MAPS * (index.ndim == 2)
    map_names = [name for name in available_maps if name not in skip]
    if attributes is not None:
        attributes = copy_to_device(attributes, bank.device).to(bank.vertices.dtype)
        map_names.append("attributes")

    leaves = [bank.vertices, bank.tints, bank.exact_texels, inputs.projection, inputs.materials]
    needs_gradients = torch.is_grad_enabled() and any(x.requires_grad for x in (*leaves, *vars(shading).values()))
    is_fusible = bank.vertices.dtype == torch.float32 and attributes is None and not needs_gradients
    if rasterize is rasterize_with_numba and is_fusible:
        return _assemble_rendering([render_fused(bank, inputs, shading, map_names)], available_maps, index)

    shaded_maps = tuple(name for name in map_names if name != "silhouettes")
    chunk_size = _compute_chunk_size(inputs, bank.device)
    chunks = []
    for start in range(0, max(len(index), 1), chunk_size):
        views = slice(start, start + chunk_size)
        chunk_inputs, chunk_shading = (inputs, shading) if len(index) <= chunk_size else (inputs[views], shading[views])
        z_buffer = rasterize(bank, chunk_inputs, "silhouettes" in map_names)
        tables = build_shader_tables(bank, chunk_inputs, chunk_shading, attributes)
        maps = shade_z_buffer(tables, z_buffer.keys, shaded_maps)
        chunks.append(maps | {"silhouettes": z_buffer.silhouettes} if "silhouettes" in map_names else maps)
    return _assemble_rendering(chunks, available_maps, index)


def _assemble_rendering(chunks: list[dict[str, Tensor]], available_maps: tuple[str, ...], index: Tensor) -> Rendering:
    """Concatenate the `chunks` of views, and give each of `available_maps` that they lack a tensor without pixels."""
    maps = chunks[0] if len(chunks) == 1 else {name: torch.cat([chunk[name] for chunk in chunks]) for name in chunks[0]}
    channel_shapes = {"xyz": (3,), "normals": (3,), "silhouettes": index.shape[1:]}
    dtypes = {"parts": torch.int64, "instances": torch.int16, "silhouettes": torch.bool}
    for name in set(available_maps) - set(maps):
        maps[name] = maps["colour"].new_empty(len(index), *channel_shapes.get(name, ()), 0, 0, dtype=dtypes.get(name))
    return Rendering(**maps)


def _compute_chunk_size(inputs: RasterizationInputs, device: torch.device) -> int:
    """The most views to render at once. Chunks are about equal, so that they share one compilation."""
    budget = get_total_memory(device) // GPU_BYTES_PER_SAMPLE if device.type == "cuda" else CPU_CHUNK_SAMPLE_COUNT
    max_size = max(budget // (inputs.size[0] * inputs.size[1] * len(inputs.sample_offsets) * inputs.layer_count), 1)
    view_count = max(len(inputs.camera), 1)
    chunk_count = -(-view_count // max_size)
    return -(-view_count // chunk_count)


def _select_rasterizer(backend: str, bank: MeshBank) -> Rasterizer:
    if backend == "pytorch3d":
        return rasterize_with_pytorch3d
    if backend == "tensor":
        return rasterize_with_tensors
    if backend != "auto":
        raise MvdetError(f"There is no renderer '{backend}': choose from auto, tensor, pytorch3d.")
    if bank.vertices.dtype == torch.float32 and supports_triton(bank.device):
        from mvdet.render.rasterization.triton_rasterizer import rasterize_with_triton

        return rasterize_with_triton
    return rasterize_with_numba if bank.device.type == "cpu" else rasterize_with_tensors


def _validate_arguments(
    bank: MeshBank,
    index: Tensor,
    size: tuple[int, int],
    samples: int,
    near: float | None,
    skip: Collection[str],
    attributes: Tensor | None,
) -> None:
    if index.ndim not in (1, 2) or index.is_floating_point():
        raise MvdetError(f"index must be integers of shape (B,) or (B, K), got {index.dtype} {tuple(index.shape)}.")
    if index.ndim == 2 and not 1 <= index.shape[1] <= MAX_INSTANCE_COUNT:
        raise MvdetError(f"index must have 1 to {MAX_INSTANCE_COUNT} instances in a view, got {index.shape[1]}.")
    # Reading an index back from a GPU would synchronise. There, torch's own bounds check applies.
    if index.is_cpu and ((index < 1 - index.ndim) | (index >= len(bank))).any():
        raise MvdetError(f"index must be from 0 to {len(bank) - 1}, or -1 in an empty slot of shape (B, K).")
    if len(size) != 2 or not all(1 <= length <= MAX_IMAGE_SIZE for length in size):
        raise MvdetError(f"Cannot render at size {tuple(size)}: give a height and a width from 1 to {MAX_IMAGE_SIZE}.")
    if samples not in range(1, MAX_SAMPLES + 1):
        raise MvdetError(f"Cannot render with samples={samples}: give a whole number from 1 to {MAX_SAMPLES}.")
    if near is not None and not near > 0:
        raise MvdetError(f"Cannot render with near={near}: give a positive distance.")
    if not set(skip) <= {*OPTIONAL_MAPS, *INSTANCE_MAPS}:
        raise MvdetError(f"Cannot skip {skip!r}: give a list drawn from {', '.join(OPTIONAL_MAPS + INSTANCE_MAPS)}.")
    vertex_count = len(bank.vertices)
    if attributes is not None and (attributes.ndim != 2 or len(attributes) != vertex_count or not attributes.numel()):
        raise MvdetError(f"attributes must have shape ({vertex_count}, C), got {tuple(attributes.shape)}.")
