"""The box frame: an object's upright box spans -1..1 both ways, whatever its size, shape and roll."""

import torch
from torch import Tensor

from mvdet.geometry.homography import affine, map_points, turning
from mvdet.geometry.matrices import compute_inverse_transpose
from mvdet.geometry.outlines import pixel_grid, sample

REACH = 1.25
"""A crop spans this much of the box frame, so that there is a margin round the object."""
CROP = 128
"""A crop's side, in pixels."""


def frame_of(centre: Tensor, half: Tensor, roll: Tensor) -> Tensor:
    """The maps (..., 3, 3) from the box frame to boxes of this centre and half size (..., 2), and roll in degrees."""
    return affine(turning(-roll.deg2rad()) * half[..., None, :], centre)


def invert_homographies(homographies: Tensor) -> Tensor:
    """The inverses of `homographies` (..., 3, 3), by the adjugate. On CUDA, a batched LU may synchronise in MAGMA."""
    return compute_inverse_transpose(homographies)[0].mT


def mask_frames(masks: Tensor, roll: Tensor) -> Tensor:
    """The maps (B, 3, 3) from the box frame to the pixels of masks (B, H, W) with this roll (B,)."""
    height, width = masks.shape[-2:]
    # A row's two ends are all that its box depends on.
    rows = masks.to(torch.uint8)
    x = torch.cat([rows.argmax(-1) + 0.5, width - 0.5 - rows.flip(-1).argmax(-1)], 1).to(roll.dtype)
    y = (torch.arange(height, dtype=roll.dtype, device=roll.device) + 0.5).repeat(2).expand_as(x)
    filled, rotation = masks.any(-1).repeat(1, 2)[..., None], turning(-roll.deg2rad())
    upright = torch.stack([x, y], -1) @ rotation
    low, high = upright.where(filled, 1e9).amin(1) - 0.5, upright.where(filled, -1e9).amax(1) + 0.5
    return frame_of((rotation @ (low + high)[..., None])[..., 0] / 2, (high - low) / 2, roll)


def half_sizes(frames: Tensor) -> Tensor:
    """Half the width and height (..., 2) of the frames' (..., 3, 3) boxes."""
    return frames[..., :2, :2].norm(dim=-2)


def crop_points(side: int, like: Tensor) -> Tensor:
    """A crop's pixel centres (side², 2), in the box frame."""
    return REACH * pixel_grid(side, side, like).flatten(0, 1)


def pixel_points(height: int, width: int, like: Tensor) -> Tensor:
    """A picture's pixel centres (height × width, 2), in pixels."""
    x, y = (torch.arange(length, dtype=like.dtype, device=like.device) + 0.5 for length in (width, height))
    return torch.stack(torch.meshgrid(x, y, indexing="xy"), -1).flatten(0, 1)


def sample_pixels(images: Tensor, points: Tensor, padding: str = "border", mode: str = "bilinear") -> Tensor:
    """Images (B, C, H, W) at points (B, ..., 2) that are given in pixels: (B, C, ...)."""
    x, y = points.unbind(-1)
    return sample(images, torch.stack([x * (2 / images.shape[-1]), y * (2 / images.shape[-2])], -1) - 1, padding, mode)


def crop(images: Tensor, frames: Tensor, padding: str = "border", side: int = CROP) -> Tensor:
    """The crops (B, C, side, side) of images (B, C, H, W) in their frames (B, 3, 3)."""
    return sample_pixels(images, map_points(frames, crop_points(side, frames)), padding).unflatten(-1, (side, side))


def crop_labels(labels: Tensor, frames: Tensor) -> Tensor:
    """The crops (B, CROP, CROP) of label pictures (B, H, W), as int8; -1 stands for no part in both."""
    points = map_points(frames, crop_points(CROP, frames))
    values = sample_pixels(labels[:, None].to(frames.dtype) + 1, points, "zeros", "nearest")
    return (values[:, 0] - 1).unflatten(-1, (CROP, CROP)).to(torch.int8)
