"""The photos that are searched together."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mvdet.feature_maps.zoom import crop
from mvdet.geometry.lens import Lens


@dataclass(frozen=True)
class Album:
    """P photos, of any sizes."""

    images: Sequence[Tensor]
    """each (3, H, W)"""
    lenses: Lens
    """P of them"""
    frames: Tensor
    """(P, 4) each photo's box"""

    @classmethod
    def of(cls, images: Sequence[Tensor], lenses: Sequence[Lens]) -> "Album":
        frames = images[0].new_tensor([(0, 0, image.shape[2], image.shape[1]) for image in images])
        return cls(images, Lens.stack(lenses), frames)

    def __len__(self) -> int:
        return len(self.images)

    def shares(self, photos: Tensor) -> Sequence[Tensor]:
        """For each photo, the places in `photos` (N,) that name it."""
        return photos.argsort(stable=True).split(photos.bincount(minlength=len(self)).tolist())

    def crop(self, photos: Tensor, windows: Tensor, side: int) -> Tensor:
        """Windows (N, 4) of `photos` (N,) as (N, 3, side, side)."""
        crops = torch.empty(len(photos), 3, side, side, dtype=windows.dtype, device=windows.device)
        for image, own in zip(self.images, self.shares(photos), strict=True):
            if len(own):
                crops[own] = crop(image, windows[own], side)
        return crops
