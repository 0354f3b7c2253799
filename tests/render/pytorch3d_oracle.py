"""Checks of the adapter against PyTorch3D itself. `test_pytorch3d.py` runs them in a Python that has it.

python -m tests.render.pytorch3d_oracle FUNCTION FILE    # FILE holds the arguments, and then the result
"""

import sys

import torch
from pytorch3d.renderer import FoVPerspectiveCameras, MeshRasterizer, RasterizationSettings

from mvdet.render import pytorch3d_adapter as adapter


def draw(vertices, faces, rotation, translation, camera, size):
    """PyTorch3D's own depth map and projected vertices, and the cameras converted back."""
    cameras = adapter.to_cameras(rotation, translation, camera, size)
    meshes = adapter.to_meshes([vertices], [faces]).extend(len(camera))
    depth = MeshRasterizer(cameras, RasterizationSettings(size))(meshes).zbuf[..., 0]
    return depth, cameras.transform_points_screen(meshes.verts_padded())[..., :2], adapter.from_cameras(cameras, size)


def field_of_view(degrees, size):
    return adapter.from_cameras(FoVPerspectiveCameras(fov=degrees), size)


def round_trips(vertices, faces, colours, uv, texture, rotation, translation, camera, size):
    """A coloured and a textured mesh converted there and back, and the texels that PyTorch3D sees on the second."""
    coloured = adapter.to_meshes([vertices], [faces], [colours])
    textured = adapter.to_meshes([vertices], [faces], uv=[uv], textures=[texture])
    rasteriser = MeshRasterizer(adapter.to_cameras(rotation, translation, camera, size), RasterizationSettings(size))
    texels = textured.sample_textures(rasteriser(textured))[..., 0, :]
    return *adapter.from_meshes(coloured), *adapter.from_meshes(textured), texels


if __name__ == "__main__":
    name, path = sys.argv[1:]
    torch.save((globals().get(name) or getattr(adapter, name))(*torch.load(path, weights_only=True)), path)
