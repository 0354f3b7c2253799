"""The GPU rasterizer: the launch of the Triton kernels."""

import torch
import triton

from mvdet.render.bank import MeshBank
from mvdet.render.inputs import RasterizationInputs
from mvdet.render.rasterization.triton_kernels import (
    MAX_PIECE_COUNT,
    PIECE_AREA,
    rasterize_large_triangles,
    rasterize_small_triangles,
)
from mvdet.render.rasterization.z_buffer import ZBuffer, allocate_z_buffer

TRIANGLE_BLOCK_SIZE = 32
PIXEL_BLOCK_SIZE = 64
MAX_SMALL_AREA = 48
"""The pixels in the bounding box of a triangle that one lane rasterizes."""
MAX_QUEUE_LENGTH = 1 << 23
"""A triangle that finds the queue full stays with its lane."""
SMALL_PROGRAM_COUNT = 1 << 17
LARGE_PROGRAM_COUNT = 1 << 13


@torch.no_grad()
def rasterize_with_triton(bank: MeshBank, inputs: RasterizationInputs, with_silhouettes: bool) -> ZBuffer:
    """As `rasterize_with_tensors`, for float32, with no synchronisation."""
    z_buffer = allocate_z_buffer(inputs, with_silhouettes)
    view_count, slot_count = inputs.mesh_indices.shape
    instance_count = view_count * slot_count
    if not instance_count * bank.max_face_count:
        return z_buffer
    height, width = inputs.size
    max_piece_count = min(triton.cdiv(height * width, PIECE_AREA.value), MAX_PIECE_COUNT.value)
    queue_capacity = min(instance_count * bank.max_face_count * max_piece_count, MAX_QUEUE_LENGTH)
    queue = z_buffer.keys.new_empty(queue_capacity)
    arguments = {
        "vertices": bank.vertices.detach().contiguous(),
        "faces": bank.faces,
        "levels": bank.levels,
        "texels": bank.texels,
        "face_spans": inputs.face_spans.contiguous(),
        "projections": inputs.projection.detach().contiguous(),
        "near_planes": inputs.near.contiguous(),
        "materials": inputs.materials.detach().contiguous(),
        "textures": inputs.textures.contiguous(),
        "sample_offsets": inputs.sample_offsets,
        "keys": z_buffer.keys,
        "silhouettes": z_buffer.silhouettes.view(torch.uint8) if with_silhouettes else bank.texels,
        "queue": queue,
        "queue_length": queue.new_zeros(1),
        "queue_capacity": queue_capacity,
        "view_count": view_count,
        "slot_count": slot_count,
        "material_count": bank.max_materials,
        "sample_count": len(inputs.sample_offsets),
        "height": height,
        "width": width,
        "HAS_TRANSPARENT_TEXEL": bank.has_transparent_texel,
        "WITH_SILHOUETTES": with_silhouettes,
        "num_warps": 1,
    }
    block_count = triton.cdiv(bank.max_face_count, TRIANGLE_BLOCK_SIZE)
    programs_per_instance = min(block_count, triton.cdiv(SMALL_PROGRAM_COUNT, max(instance_count, 4)))
    with torch.cuda.device(bank.device if bank.device.type == "cuda" else -1):
        rasterize_small_triangles[instance_count, programs_per_instance](
            **arguments, BLOCK_SIZE=TRIANGLE_BLOCK_SIZE, MAX_AREA=MAX_SMALL_AREA
        )
        rasterize_large_triangles[(min(LARGE_PROGRAM_COUNT, queue_capacity),)](**arguments, BLOCK_SIZE=PIXEL_BLOCK_SIZE)
    return z_buffer
