"""Axis-aligned 2D boxes as (left, top, right, bottom), broadcast over any leading dimensions."""

import torch
from torch import Tensor


def box_size(boxes: Tensor) -> Tensor:
    """Width and height (..., 2); zero for an inverted box."""
    return (boxes[..., 2:] - boxes[..., :2]).clamp(min=0)


def box_centre(boxes: Tensor) -> Tensor:
    return (boxes[..., 2:] + boxes[..., :2]) / 2


def box_area(boxes: Tensor) -> Tensor:
    width, height = box_size(boxes).unbind(-1)
    return width * height  # The gradient of `prod` makes a host sync.


def intersection(first: Tensor, second: Tensor) -> Tensor:
    """The box (..., 4) that both cover; inverted where there is none."""
    low, high = torch.maximum(first[..., :2], second[..., :2]), torch.minimum(first[..., 2:], second[..., 2:])
    return torch.cat([low, high], -1)


def overlap(first: Tensor, second: Tensor) -> Tensor:
    """Intersection over union (...)."""
    shared = box_area(intersection(first, second))
    return shared / (box_area(first) + box_area(second) - shared).clamp(min=1e-9)


def share_inside(inner: Tensor, outer: Tensor) -> Tensor:
    """The share (...) of the first box's area that lies in the second."""
    return box_area(intersection(inner, outer)) / box_area(inner).clamp(min=1e-9)


def box_of_points(points: Tensor) -> Tensor:
    """The box (..., 4) round points (..., N, 2)."""
    rows = points.mT.contiguous()  # a reduction along rows is several times faster
    return torch.cat([rows.amin(-1), rows.amax(-1)], -1)


def box_of_mask(masks: Tensor) -> Tensor:
    """The box (..., 4) round masks (..., H, W); all zero for an empty one."""
    values = masks.byte() if torch.compiler.is_compiling() else masks.view(torch.uint8)  # Inductor cannot view a bool.
    lines = [values.amax(dim) for dim in (-2, -1)]
    low = [line.argmax(-1) for line in lines]
    high = [line.shape[-1] - line.flip(-1).argmax(-1) for line in lines]
    return torch.stack(low + high, -1).float() * lines[0].amax(-1, keepdim=True)


def contains(boxes: Tensor, points: Tensor) -> Tensor:
    """(..., N) which points (..., N, 2) lie in boxes (..., 4)."""
    return ((points >= boxes[..., None, :2]) & (points <= boxes[..., None, 2:])).all(-1)
