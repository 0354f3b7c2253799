"""Square crops round boxes, for a closer look."""

import torch
from torch import Tensor
from torchvision.ops import roi_align

from mvdet.geometry.boxes import box_centre, box_size
from mvdet.render.layout import BORDER_GREY

CLOSE_MARGIN = 1.2
"""A box that is known needs less room round it than a candidate."""


def windows_round(boxes: Tensor, margin: float) -> Tensor:
    """Squares (..., 4) on the centres of boxes (..., 4), `margin` times their longer side."""
    half = box_size(boxes).amax(-1, keepdim=True).clamp(min=4) * margin / 2
    return torch.cat([box_centre(boxes) - half, box_centre(boxes) + half], -1)


def close_windows(boxes: Tensor, side: int) -> tuple[Tensor, Tensor]:
    """Windows (N, 4) round known boxes (N, 4), and where the boxes lie in crops of them `side` pixels wide."""
    windows = windows_round(boxes, CLOSE_MARGIN)
    return windows, (boxes - windows[:, :2].repeat(1, 2)) / (box_size(windows) / side).repeat(1, 2)


def crop(image: Tensor, windows: Tensor, side: int) -> Tensor:
    """Windows (N, 4) of a picture (3, H, W) as (N, 3, side, side), grey where they pass its edge."""
    return roi_align(image[None] - BORDER_GREY, [windows], side, aligned=True) + BORDER_GREY
