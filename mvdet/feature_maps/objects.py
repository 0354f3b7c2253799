"""What every trained model is, and what it finds."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from mvdet.errors import MvdetError
from mvdet.geometry.lens import Lens


@dataclass(frozen=True)
class Objects:
    """N objects in one picture. What a method cannot estimate is None, or NaN."""

    labels: Tensor
    """(N,)"""
    scores: Tensor
    """(N,) in 0..1"""
    boxes: Tensor
    """(N, 4) left, top, right, bottom"""
    views: Tensor | None = None
    """(N, 3)"""
    rotation: Tensor | None = None
    """(N, 3, 3)"""
    translation: Tensor | None = None
    """(N, 3) in the meshes' units"""
    corners: Tensor | None = None
    """(N, 8, 2) of the 3D box, in pixels"""
    agreement: Tensor | None = None
    """(N,) in 0..1: how well the shape, in its pose, accounts for the box and the votes"""

    def __getitem__(self, index: Tensor) -> "Objects":
        return Objects(**{name: values[index] for name, values in vars(self).items() if values is not None})


class Detector(nn.Module):
    """Pictures are (3, H, W) in 0..1, cameras (3, 3), and `distortion` is OpenCV's coefficients."""

    method: ClassVar[str]
    classes: tuple[str, ...]
    search: Any
    """A frozen dataclass with a `threshold`: how a photo is searched, which `mvdet detect` can override."""

    @property
    def device(self) -> torch.device:
        return next(chain(self.buffers(), self.parameters())).device

    @property
    def focal(self) -> float:
        """Of the camera that is assumed where none is known, in lengths of the picture's longer side."""
        return getattr(self.search, "focal", 1.4)

    def forward(self, image: Tensor, camera: Tensor, distortion: Tensor | None = None) -> Objects:
        """Every object found, best first, whatever its score."""
        raise NotImplementedError

    def batch(self, images: Sequence[Tensor], lenses: Sequence[Lens]) -> list[Objects]:
        """`forward` for each of several pictures, of any sizes."""
        return [self(image, lens.camera, lens.distortion) for image, lens in zip(images, lenses, strict=True)]

    def explain(
        self, image: Tensor, camera: Tensor, boxes: Tensor, labels: Tensor, distortion: Tensor | None = None
    ) -> Objects:
        """The view of each object that is known to be of class `labels` (N,) and to fill `boxes` (N, 4)."""
        raise MvdetError(f"a {self.method} model gives no viewpoint for a box: leave out given_boxes")

    def describe(self) -> dict[str, Any]:
        """The plain values from which, with the `state_dict`, it is built again."""
        raise NotImplementedError
