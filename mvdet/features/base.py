"""The extractor interface, and the registry that saved models find extractors in."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, ClassVar

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Features:
    """Local features of a batch of pictures, padded to one length N."""

    positions: Tensor
    """(B, N, 2) pixels"""
    scales: Tensor
    """(B, N) the width, in pixels, of the patch that each feature stands for"""
    descriptors: Tensor
    """(B, N, D)"""
    valid: Tensor
    """(B, N) False on padding"""
    grid: tuple[int, int] | None = None
    """Rows and columns, where the features lie on a regular grid in reading order."""

    @classmethod
    def from_map(cls, descriptors: Tensor, size: tuple[int, int]) -> "Features":
        """Dense features from a map (B, D, rows, columns) that covers pictures of `size` (H, W)."""
        batch, _, rows, columns = descriptors.shape
        cell = size[1] / columns, size[0] / rows
        positions = cell_centres(rows, columns, descriptors.device)
        positions = torch.stack([positions[:, 0] * cell[0], positions[:, 1] * cell[1]], -1).expand(batch, -1, -1)
        scales = torch.full_like(positions[..., 0], sum(cell) / 2)
        return cls(positions, scales, descriptors.flatten(2).mT, scales > 0, (rows, columns))


def cell_centres(rows: int, columns: int, device: torch.device) -> Tensor:
    """(rows * columns, 2) x and y of a grid's cells in reading order, in units of one cell."""
    y, x = torch.meshgrid(torch.arange(rows, device=device), torch.arange(columns, device=device), indexing="ij")
    return torch.stack([x, y], -1).flatten(0, 1) + 0.5


class Extractor(nn.Module):
    """Pictures (B, 3, H, W) in 0..1 to `Features`.

    A subclass registers itself with `class Mine(Extractor, name="mine")`. Its constructor takes plain JSON values,
    and a saved model keeps those beside its `state_dict`.
    """

    registry: ClassVar[dict[str, type["Extractor"]]] = {}
    name: ClassVar[str]
    options: Mapping[str, Any] = MappingProxyType({})
    """The arguments that `build_extractor` gave its constructor."""
    dimensions: int
    """D, the length of a descriptor."""
    stride: int | None = None
    """The grid's spacing in pixels, for a dense extractor."""

    def __init_subclass__(cls, name: str) -> None:
        super().__init_subclass__()
        cls.name = name
        Extractor.registry[name] = cls

    def fetch_weights(self) -> None:
        """Load pretrained weights, if there are any. Training calls this; a saved model brings its own."""

    def forward(self, images: Tensor) -> Features:
        raise NotImplementedError

    def local(self, images: Tensor) -> Features:
        """Features that tell one object's patches and poses apart, where the usual ones are too general for that."""
        return self(images)

    def extract_on(self, images: Tensor, mask: Tensor) -> Features:
        """At least the features that lie on `mask` (B, H, W). Override it where skipping the others saves time."""
        return self(images)
