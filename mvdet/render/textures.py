"""Textures as mipmaps in one flat table."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, avg_pool2d, pad
from torch.nn.utils.rnn import pad_sequence

from mvdet.errors import MvdetError
from mvdet.io.mesh_record import Mesh
from mvdet.render.srgb import to_linear, to_srgb


def quantise(values: Tensor) -> Tensor:
    """Values in 0..1 as bytes; bytes as they are."""
    return (values.detach().clamp(0, 1) * 255).round().byte() if values.is_floating_point() else values


def as_floats(values: Tensor, like: Tensor) -> Tensor:
    """Bytes as values in 0..1; floats as they are."""
    return values.to(like) if values.is_floating_point() else values.to(like) / 255


def pack_textures(meshes: Sequence[Mesh], like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A `MeshBank`'s `textures`, `levels` and `exact_texels`. A texture that materials share is stored once."""
    given = {id(m.texture): m.texture for mesh in meshes for m in mesh.materials if m.texture is not None}
    exact = any(texture.is_floating_point() for texture in given.values())
    pictures = [like.new_ones(4, 1, 1) if exact else quantise(like.new_ones(4, 1, 1))]
    rows = {id(None): (0, 0, 0, 0)}
    for key, texture in given.items():
        chain = _mipmaps(texture.to(like.device), like)
        holes = as_floats(chain[0][3].min(), like) < 1
        rows[key] = (len(pictures), len(pictures) + len(chain) - 1, int(holes), 0)
        pictures += [as_floats(picture, like) if exact else quantise(picture) for picture in chain]
    textures = [torch.tensor([rows[id(material.texture)] for material in mesh.materials]) for mesh in meshes]
    height, width = torch.tensor([picture.shape[1:] for picture in pictures]).T
    if (width * height).sum() >= 2**31:
        raise MvdetError("The meshes have over 2 billion texels in all: use fewer meshes or smaller textures.")
    levels = pad(torch.stack([(width * height).cumsum(0) - width * height, width, height], 1), (0, 1))
    return (
        pad_sequence(textures, batch_first=True).to(like.device, torch.int32),
        levels.to(like.device, torch.int32),
        torch.cat([torch.stack(picture.unbind(), -1).view(-1, 4) for picture in pictures]),
    )


def _linear(srgb: Tensor, like: Tensor) -> Tensor:
    """Bytes are looked up, which is several times faster than the curve."""
    if srgb.dtype != torch.uint8:
        return to_linear(as_floats(srgb, like))
    return to_linear(as_floats(torch.arange(256), like)).index_select(0, srgb.flatten().int()).view(srgb.shape)


def _mipmaps(texture: Tensor, like: Tensor) -> list[Tensor]:
    """Pictures (4, h, w) of sRGB and opacity, each averaged in linear light to half the last, down to one texel."""
    if texture.ndim != 3 or len(texture) not in (3, 4) or not texture.numel():
        raise MvdetError(f"Cannot use a texture of shape {tuple(texture.shape)}: it must be (3 or 4, height, width).")
    chain = [pad(texture, (0, 0, 0, 0, 0, 4 - len(texture)), value=1 if texture.is_floating_point() else 255)]
    linear = torch.cat([_linear(texture[:3], like), as_floats(chain[0][3:], like)])
    while max(size := linear.shape[1:]) > 1:
        odd = size[0] % 2 or size[1] % 2
        linear = adaptive_avg_pool2d(linear, ((size[0] + 1) // 2, (size[1] + 1) // 2)) if odd else avg_pool2d(linear, 2)
        chain.append(torch.cat([to_srgb(linear[:3]), linear[3:]]))
    return chain
