"""The discrete camera poses of training (section 3.3, table 1), and the small variations of each (3.4)."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import max_pool3d, pad

from mvdet.feature_maps.codebook.settings import CodebookSettings


@dataclass(frozen=True)
class PoseGrid:
    poses: Tensor
    """(azimuths, elevations, distances, 3), each a triple of those"""
    variations: Tensor
    """(27, 3) offsets to a pose"""

    @classmethod
    def of(cls, settings: CodebookSettings) -> "PoseGrid":
        axes = [
            torch.arange(0, 360, settings.azimuth_step),
            *map(torch.tensor, (settings.elevations, settings.distances)),
        ]
        axes = [axis.float() for axis in axes]
        ranges = torch.tensor([360, *(float(axis.max() - axis.min()) for axis in axes[1:])])
        steps = torch.cartesian_prod(*[torch.tensor([-1.0, 0.0, 1.0])] * 3)
        return cls(torch.stack(torch.meshgrid(*axes, indexing="ij"), -1), steps * ranges * settings.variation)

    def __len__(self) -> int:
        return self.poses.shape[:3].numel()

    def maxima(self, votes: Tensor) -> Tensor:
        """Votes (N, cells), zeroed where a neighbouring cell has more. Azimuth wraps round."""
        space = votes.unflatten(1, self.poses.shape[:3])[:, None]
        around = max_pool3d(pad(space, (0, 0, 0, 0, 2, 2), mode="circular"), (5, 3, 3), 1, (0, 1, 1))
        return votes * (space == around).flatten(1)
