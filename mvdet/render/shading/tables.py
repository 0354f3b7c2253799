"""The shader's inputs as lookup tables. Those whose length depends on the meshes are flat: see `compile_on_cuda`."""

from typing import NamedTuple

import torch
from torch import Tensor

from mvdet.geometry.matrices import compute_inverse_transpose
from mvdet.render.bank import MeshBank
from mvdet.render.inputs import RasterizationInputs, ShadingInputs


class ShaderTables(NamedTuple):
    """B views of K instances each, which are numbered view by view."""

    vertices: Tensor
    tints: Tensor
    faces: Tensor
    parts: Tensor
    levels: Tensor | None
    """These are the bank's, flattened. None if no mesh has a texture."""
    texels: Tensor
    """(T,) int32 with four bytes each, or (4 T,) floats"""
    attributes: Tensor | None
    """(V C,)"""
    attribute_count: int
    materials: Tensor
    """(B K M 8,)"""
    textures: Tensor
    """(B K M 4,)"""
    first_rows: Tensor
    """(B K, 2) int32: the instance's first face and first material"""
    projection: Tensor
    """(B K, 12)"""
    normal_rotation: Tensor
    """(B K, 9)"""
    near_and_handedness: Tensor
    """(B K, 2) the near plane, and the sign of the projection's determinant"""
    slot_count: int
    inverse_camera: Tensor
    """(B, 9)"""
    lights: Tensor
    """(B, 6 L)"""
    ambient: Tensor
    """(B, 3)"""
    axes: Tensor
    """(B, 9)"""
    environment: Tensor
    pattern: Tensor
    """Both (B, h, w, 4)"""
    sample_offsets: Tensor
    """(S, 2)"""


def build_shader_tables(
    bank: MeshBank, inputs: RasterizationInputs, shading: ShadingInputs, attributes: Tensor | None
) -> ShaderTables:
    """`attributes` (V, C) has a row for each of the bank's vertices."""
    normal_rotation, rotation_determinant = compute_inverse_transpose(inputs.rotation)
    camera_inverse_transpose, camera_determinant = compute_inverse_transpose(inputs.camera)
    handedness = (rotation_determinant.detach() * camera_determinant.detach()[:, None]).sign()
    first_faces = inputs.face_spans[..., 0].flatten()
    first_materials = torch.arange(len(first_faces), device=bank.device) * bank.max_materials
    texels = bank.exact_texels
    return ShaderTables(
        vertices=bank.vertices.flatten(),
        tints=bank.tints.flatten(),
        faces=bank.faces.flatten(),
        parts=bank.parts.view(-1),
        levels=bank.levels.flatten() if len(bank.levels) > 1 else None,
        texels=(texels if texels.is_floating_point() else texels.view(torch.int32)).flatten(),
        attributes=None if attributes is None else attributes.flatten(),
        attribute_count=0 if attributes is None else attributes.shape[1],
        materials=inputs.materials.flatten(),
        textures=inputs.textures.flatten(),
        first_rows=torch.stack([first_faces, first_materials], 1).int(),
        projection=inputs.projection.reshape(-1, 12),
        normal_rotation=normal_rotation.reshape(-1, 9),
        near_and_handedness=torch.stack([inputs.near, handedness], -1).view(-1, 2),
        slot_count=inputs.mesh_indices.shape[1],
        inverse_camera=camera_inverse_transpose.mT.reshape(-1, 9),
        lights=shading.lights.flatten(1),
        ambient=shading.ambient.contiguous(),
        axes=shading.axes.flatten(1).contiguous(),
        environment=shading.environment,
        pattern=shading.pattern,
        sample_offsets=inputs.sample_offsets,
    )
