"""The transform between two outlines of one part, by shape context and regression (section 3.2.1)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mvdet.geometry.homography import affine, decompose, fit_homography, invert, nearest_turn
from mvdet.geometry.outlines import moments, outline_points, pixel_grid, sample
from mvdet.geometry.shape_context import context_costs, match_outlines, shape_contexts

POINTS = 32
_SIDE, _SPAN = 24, 3.0
"""Whitened masks are this many pixels wide, and reach this many deviations from the centroid."""


@dataclass(frozen=True)
class Shapes:
    """B outlines, whitened, so that a thin stick is matched as evenly as a square is."""

    points: Tensor
    """(B, POINTS, 2) about the centroid, in deviations"""
    roots: Tensor
    """(B, 2, 2) from deviations back to the masks' units"""

    @classmethod
    def of(cls, masks: Tensor, halves: Tensor) -> "Shapes":
        """Of soft masks (B, H, W), whose half width and half height (B, 2) are in the units wanted."""
        centres, covariances = moments(masks)
        roots = torch.linalg.cholesky_ex(covariances).L
        grid = _SPAN * pixel_grid(_SIDE, _SIDE, masks) @ roots.mT[:, None] + centres[:, None, None]
        whitened = sample(masks[:, None], grid, "zeros")[:, 0]
        return cls(_SPAN * outline_points(whitened, POINTS), halves[..., None] * roots)

    def __getitem__(self, index: Tensor) -> "Shapes":
        return Shapes(self.points[index], self.roots[index])


def observe_transforms(first: Shapes, second: Shapes, start: Tensor) -> Tensor:
    """The parameters (B, 6) of the maps from one outline to the other that lie nearest the linear maps `start`.

    None mirrors its outline: a part that turns to show its back is matched as if that were its front.
    """
    turn = nearest_turn(invert(second.roots) @ start @ first.roots)
    moved = first.points @ turn.mT
    costs = context_costs(shape_contexts(moved), shape_contexts(second.points))
    matches, sureness = match_outlines(moved, second.points, costs, reach=1.0)
    fitted = fit_homography(first.points, torch.lerp(moved, matches, sureness[..., None]), stiffness=20.0)
    # Soft matches shrink an outline, and whitened shapes are of one size.
    zero, area = torch.zeros_like(turn[:, 0]), torch.linalg.det(fitted[:, :2, :2])[:, None, None]
    fitted = fitted.where(area > 0.1, affine(turn, zero))
    roots = second.roots / area.where(area > 0.1, 1).sqrt()
    return decompose(affine(roots, zero) @ fitted @ affine(invert(first.roots), zero))
