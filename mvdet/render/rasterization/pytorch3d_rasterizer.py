"""Rasterization by PyTorch3D."""

import torch
from torch.nn.functional import pad

from mvdet.errors import MvdetError
from mvdet.render.bank import MeshBank
from mvdet.render.constants import FACE_BITS, INVISIBLE, OPAQUE
from mvdet.render.inputs import RasterizationInputs
from mvdet.render.rasterization.tensor_rasterizer import compute_opacity
from mvdet.render.rasterization.z_buffer import ZBuffer, allocate_z_buffer, encode_keys

FACES_PER_PIXEL = 8
"""How many faces deep to search for an opaque one, behind transparent ones."""


@torch.no_grad()
def rasterize_with_pytorch3d(bank: MeshBank, inputs: RasterizationInputs, with_silhouettes: bool) -> ZBuffer:
    """As `rasterize_with_tensors`, with one PyTorch3D call for each instance and sample offset."""
    try:
        from mvdet.render.pytorch3d_adapter import rasterise
    except ImportError as error:
        raise MvdetError(
            f"renderer=pytorch3d cannot load PyTorch3D ({error}): install it with `pip install --no-build-isolation "
            "git+https://github.com/facebookresearch/pytorch3d.git`, or leave the option out."
        ) from error

    z_buffer = allocate_z_buffer(inputs, with_silhouettes)
    faces_per_pixel = FACES_PER_PIXEL if inputs.layer_count > 1 else 1
    for instance, (first_face, face_count) in enumerate(inputs.face_spans.flatten(0, 1).tolist()):
        if not face_count:
            continue
        view, slot = divmod(instance, inputs.mesh_indices.shape[1])
        xyz = bank.vertices[bank.faces[first_face : first_face + face_count, :3], :3]
        corners = pad(xyz, (0, 1), value=1) @ inputs.projection[view, slot].T
        for sample, shift in enumerate(pad(0.5 - inputs.sample_offsets, (0, 1))):
            shifted = corners + shift * corners[..., 2:]
            ranks, weights, depth = rasterise(shifted, inputs.size, float(inputs.near[view, slot]), faces_per_pixel)
            faces = ranks.clamp(min=0) + first_face
            opacity = compute_opacity(bank, inputs, faces.new_full((1,), instance), faces, weights)
            is_covered = (ranks >= 0) & (opacity >= INVISIBLE)
            keys = encode_keys(1 / depth, slot << FACE_BITS | ranks).where(is_covered, 0)
            for layer, layer_keys in enumerate(z_buffer.keys[:, view, sample]):
                layer_keys.clamp_(min=keys.where((opacity < OPAQUE) == layer, 0).amax(-1))
            if with_silhouettes:
                z_buffer.silhouettes[view, slot] |= is_covered.any(-1)
    return z_buffer
