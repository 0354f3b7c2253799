"""What the pose solvers take and give: 2D-3D matches, and a pose with the matches that agree with it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mvdet.geometry.camera import project, transform

MIN_INLIERS = 4
"""Nearly any three matches fit some pose exactly, so it takes a fourth to confirm one."""


@dataclass(frozen=True)
class Matches:
    """B pose problems, each padded to N matches between a point on the object and a pixel."""

    points: Tensor
    """(B, N, 3) in the object's frame"""
    pixels: Tensor
    """(B, N, 2)"""
    weights: Tensor
    """(B, N) how much a match counts, and how often it is sampled; 0 on padding"""
    tolerance: Tensor
    """(B, N) the inlier radius in pixels"""

    def __getitem__(self, problems: slice | Tensor) -> "Matches":
        return Matches(self.points[problems], self.pixels[problems], self.weights[problems], self.tolerance[problems])

    def cleaned(self) -> "Matches":
        """The same problems with harmless values in the padding. A match that is not finite becomes padding."""
        total = self.points.sum(-1) + self.pixels.sum(-1) + self.weights + self.tolerance
        real = (self.weights > 0) & (self.tolerance > 0) & total.isfinite()
        return Matches(
            self.points.where(real[..., None], 0),
            self.pixels.where(real[..., None], 0),
            self.weights.where(real, 0),
            self.tolerance.where(real, 1),
        )


@dataclass(frozen=True)
class PoseFit:
    """A pose for each of B problems. Where none is confirmed, the pose is finite and there are no inliers."""

    rotation: Tensor
    """(B, 3, 3) object to camera"""
    translation: Tensor
    """(B, 3)"""
    inliers: Tensor
    """(B, N) bool"""
    support: Tensor
    """(B,) the inliers' summed weight"""

    def __getitem__(self, problems: slice | Tensor) -> "PoseFit":
        return PoseFit(*(values[problems] for values in vars(self).values()))

    @staticmethod
    def join(fits: Sequence["PoseFit"]) -> "PoseFit":
        return PoseFit(*(torch.cat([vars(fit)[name] for fit in fits]) for name in vars(fits[0])))


def check_pose(matches: Matches, camera: Tensor, rotation: Tensor, translation: Tensor) -> PoseFit:
    """Find the matches that poses (B, 3, 3), (B, 3) put in front of cameras (B, 3, 3) and within tolerance."""
    seen = transform(matches.points, rotation, translation)
    error = torch.linalg.vector_norm(project(seen, camera) - matches.pixels, dim=-1)
    inliers = (error < matches.tolerance) & (seen[..., 2] > 0) & (matches.weights > 0)
    inliers = inliers & (inliers.sum(-1, keepdim=True) >= MIN_INLIERS)
    return PoseFit(rotation, translation, inliers, matches.weights.where(inliers, 0).sum(-1))
