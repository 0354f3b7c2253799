"""One labelled picture, whatever made it."""

from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from mvdet.geometry.viewpoint import mirror_view


@dataclass(frozen=True)
class Shot:
    """A picture with N objects of the classes in training. Whatever else it shows is background."""

    picture: Tensor
    """(3, H, W) uint8"""
    boxes: Tensor
    """(N, 4) left, top, right, bottom"""
    labels: Tensor
    """(N,) from 0"""
    views: Tensor
    """(N, 3) NaN where an angle is unknown"""
    ignored: Tensor
    """(N,) objects that are neither examples nor background: difficult ones, crowds, a virtual view's bystanders"""
    slots: Tensor
    """(H, W) int16: the object that each pixel shows, or -1. One without an outline fills its box."""

    def to(self, device: torch.device) -> "Shot":
        return Shot(**{name: values.to(device) for name, values in vars(self).items()})

    def mirrored(self) -> "Shot":
        boxes = self.boxes[:, [2, 1, 0, 3]]
        boxes[:, ::2] = self.picture.shape[2] - boxes[:, ::2]
        picture, slots = self.picture.flip(-1), self.slots.flip(-1)
        return replace(self, picture=picture, boxes=boxes, views=mirror_view(self.views), slots=slots)


class Shots(Protocol):
    """A list will do. The same index always gives the same shot."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Shot: ...
