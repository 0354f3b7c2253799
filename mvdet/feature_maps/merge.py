"""One detection for each object."""

import torch
from torch import Tensor
from torchvision.ops import batched_nms

from mvdet.geometry.boxes import overlap, share_inside
from mvdet.geometry.viewpoint import rotation_angle


def kinds(photos: Tensor, labels: Tensor) -> Tensor:
    """(H,) a small number for each pair of a photo and a class."""
    return (photos << 32 | labels).unique(return_inverse=True)[1]


def places(scores: Tensor, groups: Tensor) -> Tensor:
    """(H,) each score's place in its group, from 0 for the best."""
    order = scores.argsort(descending=True, stable=True).argsort()
    return ((groups[:, None] == groups) & (order < order[:, None])).sum(1)


def suppress(boxes: Tensor, scores: Tensor, groups: Tensor, limit: float) -> Tensor:
    """The indices, best first, that non-maximum suppression keeps within each group. Zero scores are dropped."""
    kept = batched_nms(boxes, scores, groups, limit)
    return kept[scores[kept] > 0]


def discount_parts(boxes: Tensor, scores: Tensor, labels: Tensor, photos: Tensor | None = None) -> Tensor:
    """Scores (H,), lowered for boxes that lie within a better one of their class, or repeat another class's."""
    if len(boxes) == 0:
        return scores
    same = labels[:, None] == labels
    nested = ((share_inside(boxes[:, None], boxes) - 0.6) / 0.4).clamp(min=0)
    repeated = ((overlap(boxes[:, None], boxes) - 0.5) / 0.3).clamp(0, 1)
    rivals = (scores > scores[:, None]) & (True if photos is None else photos[:, None] == photos)
    doubt = (torch.where(same, nested, repeated) * rivals).amax(1)
    return scores * (1 - 0.6 * doubt)


def merge_parts(boxes: Tensor, scores: Tensor, groups: Tensor, rotations: Tensor) -> tuple[Tensor, Tensor]:
    """Section 5: fits to parts of one object differ a little in place and scale, and become one extended box.

    Returns the indices kept, best first, and their boxes.
    """
    kept = suppress(boxes, scores, groups, 0.3)
    if len(kept) == 0:
        return kept, boxes[kept]
    alike = (groups[kept, None] == groups) & (rotation_angle(rotations[kept, None], rotations) < 30)
    parts = (alike & (overlap(boxes[kept, None], boxes) > 0.6) & (scores > 0.8 * scores[kept, None]))[..., None]
    members = boxes.where(parts, boxes[kept, None])
    return kept, torch.cat([members[..., :2].amin(1), members[..., 2:].amax(1)], -1)
