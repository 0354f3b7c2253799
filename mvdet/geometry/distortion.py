"""OpenCV's lens model, with coefficients (k1, k2, p1, p2[, k3[, k4, k5, k6]])."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from mvdet.errors import MvdetError
from mvdet.geometry.camera import project, unproject


def distort(pixels: Tensor, camera: Tensor, coefficients: Tensor) -> Tensor:
    """Where a lens (..., 4, 5 or 8) shows the pixels (..., N, 2) of the pinhole cameras (..., 3, 3)."""
    ideal = unproject(pixels, camera)[..., :2]
    radial, tangential = _lens_terms(ideal, all_eight(coefficients))
    return project(pad(ideal * radial + tangential, (0, 1), value=1), camera)


def undistort(pixels: Tensor, camera: Tensor, coefficients: Tensor, iterations: int = 30) -> Tensor:
    """The inverse of `distort`, by fixed-point iteration."""
    terms = all_eight(coefficients)
    ideal = seen = unproject(pixels, camera)[..., :2]
    for _ in range(iterations):
        radial, tangential = _lens_terms(ideal, terms)
        # Far outside the picture the polynomial folds over and has no inverse; such a point stays where it is.
        ideal = torch.where(radial > 0.1, (seen - tangential) / radial.clamp(min=0.1), ideal)
    return project(pad(ideal, (0, 1), value=1), camera)


def all_eight(coefficients: Tensor) -> Tensor:
    """(..., 8)"""
    count = coefficients.shape[-1]
    if count not in (4, 5, 8):
        raise MvdetError(f"The lens has {count} distortion coefficients; give 4, 5 or 8, in OpenCV's order.")
    return pad(coefficients, (0, 8 - count))


def _lens_terms(ideal: Tensor, terms: Tensor) -> tuple[Tensor, Tensor]:
    """The radial factor (..., N, 1) and the tangential shift (..., N, 2) of points (..., N, 2) at depth 1."""
    k1, k2, p1, p2, k3, k4, k5, k6 = terms[..., None, None, :].unbind(-1)
    r2 = ideal.square().sum(-1, keepdim=True)
    radial = (1 + r2 * (k1 + r2 * (k2 + r2 * k3))) / (1 + r2 * (k4 + r2 * (k5 + r2 * k6)))
    tilt = torch.cat([p2, p1], -1)
    return radial, 2 * ideal * (ideal * tilt).sum(-1, keepdim=True) + r2 * tilt
