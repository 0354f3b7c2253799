"""The arguments of `render`, validated and broadcast: what every rasterizer and shader starts from."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, normalize, pad

from mvdet.errors import MvdetError
from mvdet.render.bank import MeshBank
from mvdet.render.constants import OPAQUE
from mvdet.render.lighting import Lights, Paint
from mvdet.utils.device import copy_to_device

NEAR_PLANE_FRACTION = 1e-3
"""The default near plane, as a fraction of the mesh's diagonal, so that units do not matter."""
MAX_ENVIRONMENT_SIZE = (64, 128)
"""Curved surfaces minify what they reflect, so a finer map would only alias."""


@dataclass(frozen=True)
class RasterizationInputs:
    """B views of K instances each, with the materials that tell transparent faces from opaque ones."""

    mesh_indices: Tensor
    """(B, K) int64; 0 in an empty slot"""
    face_spans: Tensor
    """(B, K, 2) int64: the first row of the bank's faces, and the face count, which is 0 in an empty slot"""
    rotation: Tensor
    """(B, K, 3, 3), which may also stretch"""
    projection: Tensor
    """(B, K, 3, 4) from object coordinates to clip coordinates (x z, y z, z), x and y in pixels"""
    camera: Tensor
    """(B, 3, 3)"""
    near: Tensor
    """(B, K) the depth of the near plane"""
    materials: Tensor
    """(B, K, M, 8) linear RGBA, gloss, pattern strength and padding"""
    textures: Tensor
    """(B, K, M, 4) rows of `MeshBank.textures`"""
    sample_offsets: Tensor
    """(S, 2) the positions of a pixel's samples, in 0..1"""
    size: tuple[int, int]
    """height and width"""
    layer_count: int
    """2 if any face may be transparent, else 1"""

    def __getitem__(self, views: slice) -> "RasterizationInputs":
        shared = ("sample_offsets", "size", "layer_count")
        return replace(self, **{name: values[views] for name, values in vars(self).items() if name not in shared})


@dataclass(frozen=True)
class ShadingInputs:
    """The light on B views, in the camera's frame. Images are sRGB, padded to 4 channels."""

    lights: Tensor
    """(B, L, 6) unit direction and colour"""
    ambient: Tensor
    """(B, 3)"""
    axes: Tensor
    """(B, 3, 3) the environment's right, up and forward, as rows"""
    environment: Tensor
    """(B, h, w, 4); empty without one"""
    pattern: Tensor
    """(B, h, w, 4); empty without one"""

    def __getitem__(self, views: slice) -> "ShadingInputs":
        return ShadingInputs(**{name: values[views] for name, values in vars(self).items()})


def build_rasterization_inputs(
    bank: MeshBank,
    index: Tensor,
    rotation: Tensor,
    translation: Tensor,
    camera: Tensor,
    size: tuple[int, int],
    paint: Paint | None,
    samples: int,
    near: float | None,
) -> RasterizationInputs:
    """From the `render` arguments of the same names."""
    like = bank.vertices
    shape = tuple(index.shape)
    view_count = shape[0]
    instance_shape = (view_count, shape[1] if index.ndim == 2 else 1)
    index = copy_to_device(index, bank.device).long()
    mesh_indices = index
    face_spans = bank.spans[index]
    if index.ndim == 2:
        mesh_indices = index.clamp(min=0)
        face_spans = face_spans * (index >= 0)[..., None]
    rotation = _broadcast("rotations", rotation, (*shape, 3, 3), like).reshape(*instance_shape, 3, 3)
    translation = _broadcast("translations", translation, (*shape, 3), like).reshape(*instance_shape, 3, 1)
    camera = _broadcast("cameras", camera, (view_count, 3, 3), like)
    materials = _build_material_table(paint or Paint.of(bank, mesh_indices), (*shape, bank.max_materials), like)
    if paint is None:
        has_transparency = bank.has_transparent_material
    else:  # Reading the opacities back from a GPU would synchronise.
        has_transparency = not paint.colours.is_cpu or bool((paint.colours[..., 3] < OPAQUE).any())
    mesh_indices = mesh_indices.reshape(instance_shape)
    if near is None:
        near_planes = NEAR_PLANE_FRACTION * bank.diagonals[mesh_indices]
    else:
        near_planes = like.new_full(instance_shape, near)
    return RasterizationInputs(
        mesh_indices=mesh_indices,
        face_spans=face_spans.reshape(*instance_shape, 2),
        rotation=rotation,
        # Not a matrix product, which TF32 or autocast would round to whole pixels.
        projection=(camera[:, None, :, :, None] * torch.cat([rotation, translation], -1)[:, :, None]).sum(3),
        camera=camera,
        near=near_planes,
        materials=materials.reshape(*instance_shape, *materials.shape[-2:]),
        textures=bank.textures[mesh_indices],
        sample_offsets=_build_sample_offsets(samples, like),
        size=(int(size[0]), int(size[1])),
        layer_count=2 if has_transparency or bank.has_transparent_texel else 1,
    )


def build_shading_inputs(lights: Lights, pattern: Tensor | None, view_count: int, like: Tensor) -> ShadingInputs:
    """For `view_count` views, in the dtype and on the device of `like`. `pattern` is `Paint.pattern`."""
    directions = normalize(_broadcast("light directions", lights.directions, (view_count, -1, 3), like), dim=-1)
    colours = _broadcast("light colours", lights.colours, tuple(directions.shape), like)
    environment = lights.environment
    if environment is not None:
        size = min(environment.shape[-2], MAX_ENVIRONMENT_SIZE[0]), min(environment.shape[-1], MAX_ENVIRONMENT_SIZE[1])
        environment = environment if size == environment.shape[-2:] else adaptive_avg_pool2d(environment, size)
    return ShadingInputs(
        lights=torch.cat([directions, colours], -1),
        ambient=_broadcast("ambient light", lights.ambient, (view_count, 3), like),
        axes=_build_environment_axes(lights.up, view_count, like),
        environment=_pack_texels("an environment", environment, view_count, like),
        pattern=_pack_texels("a pattern", pattern, view_count, like),
    )


def _broadcast(name: str, value: Tensor, shape: tuple[int, ...], like: Tensor) -> Tensor:
    """`value` expanded to `shape`, where -1 is any length, in the dtype and on the device of `like`."""
    value = copy_to_device(value, like.device).to(like.dtype)
    try:
        return value.expand(shape)
    except RuntimeError:
        expected = ", ".join("any" if length < 0 else str(length) for length in shape)
        raise MvdetError(f"Cannot render with {name} of shape {tuple(value.shape)}: it must be ({expected}).") from None


def _build_sample_offsets(samples: int, like: Tensor) -> Tensor:
    """A rotated grid (samples², 2). No two points share a row or a column, so thin axis-aligned lines are sampled."""
    count = samples**2
    cells = [(index, index % samples * samples + samples - 1 - index // samples) for index in range(count)]
    offsets = [((x + 0.5) / count, (y + 0.5) / count) for x, y in cells]
    return copy_to_device(torch.tensor(offsets, dtype=like.dtype, device="cpu"), like.device)


def _build_material_table(paint: Paint, shape: tuple[int, ...], like: Tensor) -> Tensor:
    """(*shape, 8), as `RasterizationInputs.materials`."""
    colours = _broadcast("paint colours", paint.colours, (*shape, 4), like)
    gloss = _broadcast("gloss", paint.gloss, shape, like).clamp(0, 1)
    if paint.pattern is not None and paint.pattern_strength is not None:
        strength = _broadcast("a pattern strength", paint.pattern_strength, shape, like)
    else:
        strength = torch.full_like(gloss, paint.pattern is not None)
    return pad(torch.cat([colours, gloss[..., None], strength[..., None]], -1), (0, 2))


def _build_environment_axes(up: Tensor | None, view_count: int, like: Tensor) -> Tensor:
    x, y, z = torch.eye(3, dtype=like.dtype, device=like.device)
    if up is None:
        return torch.stack([x, -y, z]).expand(view_count, 3, 3)
    up = normalize(_broadcast("an up direction", up, (view_count, 3), like), dim=-1)
    # The cross product vanishes when the camera looks straight up or down.
    right = normalize(torch.where(up[:, 2:].abs() > 1 - 1e-6, x, torch.linalg.cross(z[None], up)), dim=-1)
    return torch.stack([right, up, torch.linalg.cross(up, right)], 1)


def _pack_texels(name: str, images: Tensor | None, view_count: int, like: Tensor) -> Tensor:
    if images is None:
        return like.new_zeros(view_count, 0, 0, 4)
    red, green, blue = _broadcast(name, images, (view_count, 3, -1, -1), like).unbind(1)
    return torch.stack([red, green, blue, blue], -1)
