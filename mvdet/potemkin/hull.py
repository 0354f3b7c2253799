"""A coarse solid carved from the bins' outlines, from which parts and facets are found without labels."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from mvdet.geometry.boxes import box_centre, box_of_points, box_size
from mvdet.geometry.outlines import sample
from mvdet.potemkin.frames import REACH, crop_points

_VOXELS = 48
_DEPTHS = 64


@dataclass(frozen=True)
class Hull:
    density: Tensor
    """(D, D, D) in 0..1, indexed by z, y, x"""
    low: Tensor
    """(3,) the volume's lowest corner"""
    high: Tensor
    """(3,)"""

    @classmethod
    def carve(cls, projections: Tensor, boxes: Tensor, masks: Tensor) -> "Hull":
        """From projections (K, 2, 3), boxes (K, 4) as centre and half size, and soft masks (K, G, G) in them."""
        hull = cls(masks, -1.5 * masks.new_ones(3), 1.5 * masks.new_ones(3))
        for _ in range(2):  # the first pass finds where to spend the voxels
            points = hull.voxels()
            inside = (points @ projections.mT - boxes[:, None, :2]) / (REACH * boxes[:, None, 2:])
            votes = sample(masks[:, None], inside, "zeros")[:, 0]
            # The strictest third of the views decides, so that one poor outline or viewpoint carves nothing away.
            density = votes.topk(max(1, len(masks) // 3), 0, largest=False).values.mean(0)
            carved = cls((density / density.max().clamp(min=1e-6)).view(_VOXELS, _VOXELS, _VOXELS), hull.low, hull.high)
            solid, margin = points[density >= 0.3 * density.max()], 2 * (hull.high - hull.low) / _VOXELS
            hull = cls(masks, solid.amin(0) - margin, solid.amax(0) + margin)
        return carved

    def voxels(self) -> Tensor:
        """The voxels' centres (D³, 3)."""
        steps = (torch.arange(_VOXELS, dtype=self.low.dtype, device=self.low.device) + 0.5) / _VOXELS
        return torch.lerp(self.low, self.high, torch.cartesian_prod(steps, steps, steps).flip(-1))

    def boxes(self, projections: Tensor) -> Tensor:
        """The centre and half size (K, 4) of the solid's box under each projection (K, 2, 3)."""
        corners = box_of_points(self.voxels()[self.density.flatten() > 0.5] @ projections.mT)
        return torch.cat([box_centre(corners), box_size(corners).clamp(min=0.02) / 2], -1)

    def surface(self, rotation: Tensor, box: Tensor, side: int) -> tuple[Tensor, Tensor]:
        """The point (side², 3) that each pixel of one bin's crop sees, and the most density (side²,) on its ray."""
        depths = self.voxels()[self.density.flatten() > 0.2] @ rotation[2]
        steps = torch.lerp(depths.min(), depths.max(), torch.linspace(0, 1, _DEPTHS).to(box))
        rays = ((box[:2] + box[2:] * crop_points(side, box)) @ rotation[:2])[:, None] + steps[:, None] * rotation[2]
        grid = 2 * (rays - self.low) / (self.high - self.low) - 1
        density = grid_sample(self.density[None, None], grid[None, None], align_corners=False)[0, 0, 0]
        peak = density.amax(-1, keepdim=True)
        first = (density >= (0.95 * peak).clamp(max=0.6)).byte().argmax(-1)
        return rays[torch.arange(len(rays), device=rays.device), first], peak[:, 0]
