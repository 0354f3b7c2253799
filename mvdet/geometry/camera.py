"""Pinhole cameras in OpenCV's axes. Pixel (0, 0) is the picture's corner, so pixel centres lie at halves."""

import torch
from torch import Tensor


def intrinsics(focal: Tensor, centre: Tensor) -> Tensor:
    """Camera matrices (..., 3, 3) from focal lengths (...) and principal points (..., 2), in pixels."""
    focal, x, y = torch.broadcast_tensors(focal, *centre.unbind(-1))
    zero, one = torch.zeros_like(focal), torch.ones_like(focal)
    return torch.stack([focal, zero, x, zero, focal, y, zero, zero, one], -1).unflatten(-1, (3, 3))


def transform(points: Tensor, rotation: Tensor, translation: Tensor) -> Tensor:
    """Object points (..., N, 3) in the camera's frame, given rotations (..., 3, 3) and translations (..., 3)."""
    return points @ rotation.mT + translation[..., None, :]


def project(points: Tensor, camera: Tensor) -> Tensor:
    """Pixels (..., N, 2) of camera-frame points (..., N, 3). Points behind the camera land far outside."""
    plane = points[..., :2] / points[..., 2:].clamp(min=1e-6)
    return plane @ camera[..., :2, :2].mT + camera[..., None, :2, 2]


def unproject(pixels: Tensor, camera: Tensor) -> Tensor:
    """The points (..., N, 3) at depth 1 that pixels (..., N, 2) see."""
    y = (pixels[..., 1] - camera[..., 1, 2, None]) / camera[..., 1, 1, None]
    x = (pixels[..., 0] - camera[..., 0, 2, None] - y * camera[..., 0, 1, None]) / camera[..., 0, 0, None]
    return torch.stack([x, y, torch.ones_like(x)], -1)


def box_corners(size: Tensor) -> Tensor:
    """Corners (..., 8, 3) of centred boxes (..., 3). Bits 2, 1, 0 of a corner's index say +X, +Y, +Z."""
    bits = torch.arange(8, device=size.device)[:, None] >> torch.arange(2, -1, -1, device=size.device) & 1
    return (bits - 0.5).to(size.dtype) * size[..., None, :]
