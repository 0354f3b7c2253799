"""Smoothing thin-plate splines in the plane."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad


def _basis(points: Tensor, knots: Tensor) -> Tensor:
    """(..., P, N + 3): the radial term r² log r of each knot, then x, y and 1."""
    x, y = (points[..., :, None, axis] - knots[..., None, :, axis] for axis in (0, 1))
    squared = x * x + y * y
    return torch.cat([0.5 * squared * (squared + 1e-12).log(), pad(points, (0, 1), value=1)], -1)


@dataclass(frozen=True)
class ThinPlate:
    knots: Tensor
    """(..., N, 2)"""
    coefficients: Tensor
    """(..., N + 3, 2) of the displacement"""

    @classmethod
    def fit(cls, sources: Tensor, targets: Tensor, stiffness: float, weights: Tensor | None = None) -> "ThinPlate":
        """The spline that takes points (..., N, 2) to `targets`: exactly at a `stiffness` of 0, affine at a large one.

        A point of small weight (..., N) is all but ignored.
        """
        weights = torch.ones_like(sources[..., 0]) if weights is None else weights
        top = _basis(sources, sources)
        system = torch.cat([top, pad(top[..., -3:].mT, (0, 3))], -2)
        # The tiny ridge on the affine part keeps points that lie on one line solvable.
        system = system + pad(stiffness / weights.clamp(min=1e-4), (0, 3), value=-1e-6).diag_embed()
        moves = pad(targets - sources, (0, 0, 0, 3))
        # One at a time on a CPU: after `torch.set_num_threads`, MKL's batched LU fails on matrices this large.
        flat = (x.reshape(-1, *x.shape[-2:]) for x in (system, moves))
        groups = zip(*(x.split(1 if x.is_cpu else len(x)) for x in flat), strict=True)
        return cls(sources, torch.cat([torch.linalg.solve_ex(*group).result for group in groups]).reshape(moves.shape))

    def __call__(self, points: Tensor) -> Tensor:
        """Where points (..., P, 2) go."""
        return points + _basis(points, self.knots) @ self.coefficients

    def bending(self) -> Tensor:
        """The bending energy (...); 0 for an affine map."""
        radial = self.coefficients[..., :-3, :]
        return (radial * (_basis(self.knots, self.knots)[..., :-3] @ radial)).sum((-2, -1))
