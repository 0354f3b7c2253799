"""What is left of a picture's labelled objects once something new is drawn over them."""

import torch
from torch import Tensor

from mvdet.geometry.boxes import box_of_mask, box_size, intersection

LEAST_SHOWN = 0.25
LEAST_SIDE = 16


def is_difficult(boxes: Tensor, shown: Tensor) -> Tensor:
    """(...) which objects are nearly hidden or tiny, from the boxes (..., 4) and the shares (...) of what shows."""
    return (shown < LEAST_SHOWN) | (box_size(boxes).amax(-1) < LEAST_SIDE)


def box_masks(boxes: Tensor, size: tuple[int, int]) -> Tensor:
    """(N, H, W) the pixels that boxes (N, 4) touch."""
    y, x = (torch.arange(length, device=boxes.device) for length in size)
    left, top, right, bottom = boxes[..., None, None].unbind(1)
    return ((x + 1 > left) & (x < right)) & ((y[:, None] + 1 > top) & (y[:, None] < bottom))


def hide(boxes: Tensor, masks: Tensor, cover: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The boxes (N, 4) and masks (N, H, W) outside `cover` (H, W), and the share (N,) of each mask that is left."""
    left = masks & ~cover
    shown = left.flatten(1).count_nonzero(1) / masks.flatten(1).count_nonzero(1).clamp(min=1)
    return intersection(boxes, box_of_mask(left)).where(shown[:, None] < 1, boxes), left, shown
