"""Labels in the form that torchvision's detectors and transforms take."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torchvision import tv_tensors

from mvdet.geometry.boxes import box_area
from mvdet.io.records import class_key
from mvdet.io.writers.base import Sample

Target = dict[str, Any]


def make_target(boxes: Tensor, labels: Tensor, masks: Tensor, views: Tensor, difficult: Tensor) -> Target:
    """Of N objects: corners (N, 4), classes (N,) from 1, masks (N, H, W), viewpoints (N, 3) and flags (N,)."""
    return {
        "boxes": tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=tuple(masks.shape[1:])),
        "labels": labels,
        "masks": tv_tensors.Mask(masks.byte()),
        "views": views,
        "area": box_area(boxes),
        "iscrowd": difficult.long(),
    }


def sample_target(sample: Sample, labels: Mapping[str, int]) -> Target:
    """`labels` numbers the classes by their `class_key`. Objects of other classes are left out."""
    kept = {k: a for k, a in enumerate(sample.annotations, 1) if class_key(a.category) in labels}
    boxes = torch.tensor([a.bbox for a in kept.values()], dtype=torch.float32).view(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    angles = [math.nan if x is None else x for a in kept.values() for x in (a.azimuth, a.elevation, a.roll)]
    return make_target(
        boxes,
        torch.tensor([labels[class_key(a.category)] for a in kept.values()], dtype=torch.long),
        sample.objects == torch.tensor(list(kept), dtype=torch.int16).view(-1, 1, 1),
        torch.tensor(angles, dtype=torch.float32).view(-1, 3),
        torch.tensor([a.difficult or a.crowd for a in kept.values()]),
    )


def collate(pairs: Sequence[tuple[Tensor, Target]]) -> tuple[list[Tensor], list[Target]]:
    """A `DataLoader`'s `collate_fn`: pictures and targets as two lists."""
    return [picture for picture, _ in pairs], [target for _, target in pairs]
