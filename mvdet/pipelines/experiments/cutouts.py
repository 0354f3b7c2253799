"""Objects cut out of their photos, at the one scale at which section 6.4 recognises them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad

from mvdet.geometry.boxes import box_of_mask, box_size


@dataclass(frozen=True)
class Cutout:
    layer: Tensor
    """(4, h, w) colour multiplied by alpha, and alpha, within the object's box"""
    source: int
    """The number of the real photo that it is, or was made from."""
    turn: float = 0
    """Degrees from that photo's view."""

    @classmethod
    def of(cls, colour: Tensor, alpha: Tensor, side: float, source: int, turn: float = 0) -> "Cutout":
        """From `colour` (3, H, W) on black and `alpha` (1, H, W), scaled so that its box has an area of side²."""
        box = box_of_mask(alpha[0] > 0.5)
        left, top, right, bottom = box.int().tolist()
        size = (box_size(box) * side / box_size(box).prod().sqrt()).round().clamp(1, 2 * side).int().tolist()
        layer = torch.cat([colour, alpha])[None, :, top:bottom, left:right]
        return cls(interpolate(layer, size[::-1], mode="bilinear", antialias=True)[0], source, turn)

    @property
    def aspect(self) -> float:
        return self.layer.shape[2] / self.layer.shape[1]


def paste(cutouts: Sequence[Cutout], backgrounds: Tensor) -> Tensor:
    """Each cutout in the middle of its background (N, 3, S, S)."""
    layers = []
    for cutout in cutouts:
        rows, columns = (backgrounds.shape[-1] - length for length in cutout.layer.shape[1:])
        layers.append(pad(cutout.layer, (columns // 2, (columns + 1) // 2, rows // 2, (rows + 1) // 2)))
    colour, alpha = torch.stack(layers).split(3, 1)
    return colour + (1 - alpha) * backgrounds
