"""PyTorch3D's meshes, cameras and rasteriser, to and from plain tensors in OpenCV's conventions.

This file imports nothing else of the package and runs on Python 3.9, where PyTorch3D has ready-made builds.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from pytorch3d.renderer import PerspectiveCameras, TexturesUV, TexturesVertex, rasterize_meshes
from pytorch3d.structures import Meshes
from torch import Tensor


def to_meshes(
    vertices: Sequence[Tensor],
    faces: Sequence[Tensor],
    colours: Sequence[Tensor] | None = None,
    uv: Sequence[Tensor] | None = None,
    textures: Sequence[Tensor] | None = None,
) -> Meshes:
    """A batch from each mesh's vertices (V, 3) and faces (F, 3).

    Its look is either `textures` (3, H, W), as bytes or in 0..1, with `uv` (V, 2); or vertex `colours` (V, 3).
    """
    look = None if colours is None else TexturesVertex(list(colours))
    if uv is not None and textures is not None:
        maps = [(one if one.is_floating_point() else one / 255)[:3].permute(1, 2, 0) for one in textures]
        look = TexturesUV(maps, list(faces), [_flip_v(one) for one in uv], align_corners=False)
    return Meshes(list(vertices), list(faces), look)


def _flip_v(uv: Tensor) -> Tensor:
    """In PyTorch3D, v runs upwards."""
    return torch.stack([uv[:, 0], 1 - uv[:, 1]], 1)


def from_meshes(meshes: Meshes) -> list[dict[str, Tensor]]:
    """Each mesh's `vertices` and `faces`, with its `colours`, or its `uv` and `texture` (3, H, W), if it has any."""
    results = [{"vertices": v, "faces": f} for v, f in zip(meshes.verts_list(), meshes.faces_list())]  # noqa: B905
    textures = meshes.textures
    for number, result in enumerate(results):
        if isinstance(textures, TexturesVertex):
            result["colours"] = textures.verts_features_list()[number]
        elif isinstance(textures, TexturesUV):
            # There, corners index positions and uv apart.
            corners = result["faces"].flatten()
            uv = textures.verts_uvs_list()[number][textures.faces_uvs_list()[number].flatten()]
            result["vertices"] = result["vertices"][corners]
            result["faces"] = torch.arange(len(corners), device=corners.device).view(-1, 3)
            result["uv"] = _flip_v(uv)
            result["texture"] = textures.maps_list()[number].permute(2, 0, 1)
    return results


def _to_ndc(size: tuple[int, int], like: Tensor) -> Tensor:
    """The matrix from pixels to PyTorch3D's screen, where x runs left, y runs up and the short side spans -1..1."""
    height, width = size
    short = min(size)
    return like.new_tensor([[-2 / short, 0, width / short], [0, -2 / short, height / short], [0, 0, 1]])


def to_cameras(rotation: Tensor, translation: Tensor, camera: Tensor, size: tuple[int, int]) -> PerspectiveCameras:
    """Cameras from poses (B, 3, 3) and (B, 3), and matrices (B, 3, 3) without skew, for (height, width) pictures."""
    flip, ndc = rotation.new_tensor([-1, -1, 1]), _to_ndc(size, camera) @ camera
    return PerspectiveCameras(
        focal_length=-ndc.diagonal(dim1=1, dim2=2)[:, :2],
        principal_point=ndc[:, :2, 2],
        R=rotation.transpose(1, 2) * flip,
        T=translation * flip,
        image_size=[size] * len(camera),
        device=camera.device,
    )


def from_cameras(cameras: PerspectiveCameras, size: tuple[int, int]) -> tuple[Tensor, Tensor, Tensor]:
    """The inverse of `to_cameras`, for any perspective camera: rotations, translations and camera matrices."""
    projection = cameras.get_projection_transform().compose(cameras.get_ndc_camera_transform())
    ndc = projection.get_matrix().transpose(1, 2)[:, [0, 1, 3], :3]
    flip = ndc.new_tensor([-1, -1, 1])
    return (cameras.R * flip).transpose(1, 2), cameras.T * flip, _to_ndc(size, ndc).inverse() @ ndc * flip


def rasterise(corners: Tensor, size: tuple[int, int], near: float, layers: int) -> tuple[Tensor, Tensor, Tensor]:
    """The nearest faces at each pixel's centre, of triangles (F, 3, 3) given as (x z, y z, z) with x, y in pixels.

    Returns their numbers (H, W, layers), -1 for none; their corners' weights (H, W, layers, 3); and their depths.
    """
    points = corners.reshape(-1, 3).float()
    points = points @ _to_ndc(size, points).T
    # PyTorch3D's tolerances are absolute, so depth is counted in near planes.
    screen = torch.cat([points[:, :2] / points[:, 2:], points[:, 2:] / near], 1)
    meshes = to_meshes([screen], [torch.arange(len(points), device=points.device).view(-1, 3)])
    faces, depth, weights, _ = rasterize_meshes(
        meshes, size, faces_per_pixel=layers, perspective_correct=True, z_clip_value=1, max_faces_per_bin=len(corners)
    )
    return faces[0], weights[0], depth[0] * near
