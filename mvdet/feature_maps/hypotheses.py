"""What voting hands to the pose fit, whichever way the votes were cast."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from mvdet.features.base import Features


@dataclass(frozen=True)
class Hypotheses:
    """H possible objects, each with M matches between pixels and points of its class's normalised shape."""

    photos: Tensor
    """(H,) the picture that each is in"""
    labels: Tensor
    """(H,)"""
    scores: Tensor
    """(H,) in 0..1; 0 on padding"""
    likeness: Tensor
    """(H,) in 0..1: how much it looks like the class's typical object, apart from the votes"""
    views: Tensor
    """(H, 3)"""
    boxes: Tensor
    """(H, 4) left, top, right, bottom; unused where votes carry no position"""
    pixels: Tensor
    """(H, M, 2)"""
    points: Tensor
    """(H, M, 3)"""
    weights: Tensor
    """(H, M); 0 on padding"""
    tolerances: Tensor
    """(H, M) how many pixels a right match may be off"""

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Tensor | slice) -> "Hypotheses":
        return Hypotheses(**{name: values[index] for name, values in vars(self).items()})

    @staticmethod
    def join(batches: Sequence["Hypotheses"]) -> "Hypotheses":
        return Hypotheses(**{name: torch.cat([vars(batch)[name] for batch in batches]) for name in vars(batches[0])})

    def placed(self, photos: Tensor, scale: Tensor, origin: Tensor) -> "Hypotheses":
        """In the `photos` (B,) that their B pictures were cut from; `scale` and `origin` are each (B, 2)."""
        scale, origin = scale[self.photos], origin[self.photos]
        return replace(
            self,
            photos=photos[self.photos],
            boxes=self.boxes * scale.repeat(1, 2) + origin.repeat(1, 2),
            pixels=self.pixels * scale[:, None] + origin[:, None],
            tolerances=self.tolerances * scale.mean(1, keepdim=True),
        )


@dataclass(frozen=True)
class Mirrored:
    """The same B pictures flipped left to right: a second opinion on the view of a symmetric object."""

    features: Features
    boxes: Tensor
    """(B, 4)"""
    symmetric: Tensor
    """(B,)"""


class Voter(nn.Module):
    """Turns the features of B pictures into hypotheses."""

    positional: ClassVar[bool]
    """Whether votes carry a box. If not, boxes and scores come from the pose fit."""

    def describe(self) -> dict[str, Any]:
        """Its kind, and the plain values that it is built from."""
        raise NotImplementedError

    def forward(self, features: Features, count: int) -> Hypotheses:
        """The `count` strongest of each picture, picture by picture."""
        raise NotImplementedError

    def explain(
        self, features: Features, boxes: Tensor, labels: Tensor, mirrored: Mirrored | None = None
    ) -> Hypotheses:
        """Equally many for each picture, of the object known to be of class `labels` (B,) in `boxes` (B, 4)."""
        raise NotImplementedError
