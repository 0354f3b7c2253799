"""Labelled pictures of one size, on the device."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mvdet.detectors.data.shots import Shot
from mvdet.geometry.viewpoint import pose_to_view
from mvdet.render.scenes import Scenes

LEAST_VISIBLE = 0.25


@dataclass(frozen=True)
class Batch:
    """B pictures of S slots each."""

    images: Tensor
    """(B, 3, H, W) in 0..1"""
    slots: Tensor
    """(B, H, W) the slot that each pixel shows, or -1"""
    labels: Tensor
    """(B, S) the class, or -1 where a slot shows no object of one"""
    boxes: Tensor
    """(B, S, 4) left, top, right and bottom of what can be seen"""
    views: Tensor
    """(B, S, 3) NaN where an angle is unknown"""
    ignored: Tensor
    """(B, S) objects that are neither examples nor background"""
    scenes: Scenes | None = None
    """The geometry, where the pictures were rendered."""

    @classmethod
    def of(cls, scenes: Scenes) -> "Batch":
        layout = scenes.layout
        labels, views = layout.labels.where(scenes.labelled, -1), pose_to_view(layout.rotation, layout.translation)
        return cls(
            images=scenes.images,
            slots=scenes.slots.long(),
            labels=labels,
            boxes=scenes.boxes,
            views=views,
            ignored=scenes.visible < LEAST_VISIBLE,
            scenes=scenes,
        )

    def to(self, device: torch.device) -> "Batch":
        return replace(self, **{name: value.to(device) for name, value in vars(self).items() if name != "scenes"})

    def shot(self, row: int) -> Shot:
        present = self.labels[row] >= 0
        numbers = torch.cat([(present.cumsum(0) - 1).where(present, -1), self.slots.new_tensor([-1])])
        objects = (values[row, present] for values in (self.boxes, self.labels, self.views, self.ignored))
        boxes, labels, views, ignored = objects
        picture = (self.images[row] * 255).round().byte()
        return Shot(picture, boxes, labels, views, ignored, numbers[self.slots[row]].short())
