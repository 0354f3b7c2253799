"""Viewpoints as histograms over azimuth, elevation and roll, so that a vote can be torn between front and back."""

import torch
from torch import Tensor

from mvdet.geometry.viewpoint import angle_gap

STEP = 10.0
FIRST = (0.0, -90.0, -180.0)
BINS = (36, 19, 36)
SPREAD = 7.0
"""Degrees over which a true angle is shared among its neighbouring bins."""


def bin_centres(axis: int, device: torch.device) -> Tensor:
    return FIRST[axis] + STEP * torch.arange(BINS[axis], device=device)


def encode_views(views: Tensor) -> Tensor:
    """Viewpoints (..., 3) as three histograms side by side (..., sum(BINS))."""
    gaps = (angle_gap(views[..., axis, None], bin_centres(axis, views.device)) for axis in range(3))
    return torch.cat([(-((gap / SPREAD).square().clamp(max=60)) / 2).softmax(-1) for gap in gaps], -1)


def log_histograms(logits: Tensor) -> Tensor:
    return torch.cat([part.log_softmax(-1) for part in logits.split(BINS, -1)], -1)


def mirror_bins(values: Tensor, dim: int) -> Tensor:
    """Azimuth or roll bins as they are in the mirrored picture."""
    return values.flip(dim).roll(1, dim)


def decode_views(directions: Tensor, roll: Tensor) -> Tensor:
    """The heaviest mode's mean (..., 3), from logits over azimuth × elevation (..., 36, 19) and roll (..., 36)."""
    kernels = [_kernel(axis, roll.device) for axis in range(3)]
    joint, roll = directions.flatten(-2).softmax(-1).view_as(directions), roll.softmax(-1)
    peak = (kernels[0] @ joint @ kernels[1]).flatten(-2).argmax(-1)
    peaks = peak // BINS[1], peak % BINS[1], (roll @ kernels[2]).argmax(-1)
    near = [kernel[index] > 0 for kernel, index in zip(kernels, peaks, strict=True)]
    joint = joint * near[0][..., None] * near[1][..., None, :]
    angles = []
    for axis, mass in enumerate((joint.sum(-1), joint.sum(-2), roll * near[2])):
        centres = bin_centres(axis, mass.device)
        centre = centres[peaks[axis]]
        angles.append(centre + (mass * angle_gap(centres, centre[..., None])).sum(-1) / mass.sum(-1).clamp(min=1e-12))
    return torch.stack([angles[0] % 360, angles[1], angle_gap(angles[2], torch.zeros_like(angles[2]))], -1)


def _kernel(axis: int, device: torch.device) -> Tensor:
    """How much each bin counts towards a mode at each other bin."""
    centres = bin_centres(axis, device)
    return (1 - angle_gap(centres, centres[:, None]).abs() / (3 * STEP)).clamp(min=0)
