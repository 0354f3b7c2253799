"""A camera together with its lens distortion."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mvdet.geometry.camera import project
from mvdet.geometry.distortion import all_eight, distort, undistort


@dataclass(frozen=True)
class Lens:
    """One, or a batch that broadcasts with the points' leading dimensions."""

    camera: Tensor
    """(..., 3, 3)"""
    distortion: Tensor | None = None
    """(..., 4, 5 or 8) OpenCV's coefficients"""

    @classmethod
    def stack(cls, lenses: Sequence["Lens"]) -> "Lens":
        cameras = torch.stack([lens.camera for lens in lenses])
        if all(lens.distortion is None for lens in lenses):
            return cls(cameras)
        rows = [cameras.new_zeros(8) if lens.distortion is None else all_eight(lens.distortion) for lens in lenses]
        return cls(cameras, torch.stack(rows))

    def __getitem__(self, index: Tensor | slice) -> "Lens":
        return Lens(self.camera[index], None if self.distortion is None else self.distortion[index])

    def project(self, points: Tensor) -> Tensor:
        """Where the photo shows camera-frame points (..., N, 3): pixels (..., N, 2)."""
        pixels = project(points, self.camera)
        return pixels if self.distortion is None else distort(pixels, self.camera, self.distortion)

    def straighten(self, pixels: Tensor) -> Tensor:
        """Where the pinhole camera would show the photo's pixels (..., N, 2)."""
        return pixels if self.distortion is None else undistort(pixels, self.camera, self.distortion)
