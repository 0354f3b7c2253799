"""Matching outlines by shape context, after Belongie, Malik and Puzicha."""

import math

import torch
from torch import Tensor

RINGS, SECTORS = 5, 12
INNER, OUTER = 0.125, 2.0
"""The rings' span, in mean distances between the points."""


def shape_contexts(points: Tensor) -> Tensor:
    """For each of the points (..., N, 2), the log-polar histogram (..., N, 60) of the others. Each sums to 1."""
    x, y = (axis[..., None, :] - axis[..., :, None] for axis in points.detach().unbind(-1))
    distance = (x * x + y * y).sqrt()
    relative = distance / distance.mean((-2, -1), keepdim=True).clamp(min=1e-9)
    ring = ((relative / INNER).log() * ((RINGS - 1) / math.log(OUTER / INNER))).ceil().clamp(0, RINGS - 1)
    # Level and upright edges are common, so they lie in the middle of a sector and not between two.
    sector = (torch.atan2(y, x) * (SECTORS / math.tau)).round() % SECTORS
    counts = points.new_zeros(*points.shape[:-1], RINGS * SECTORS)
    counts.scatter_add_(-1, (ring * SECTORS + sector).long(), (distance > 0).to(points.dtype))
    return counts / counts.sum(-1, keepdim=True).clamp(min=1)


def context_costs(first: Tensor, second: Tensor) -> Tensor:
    """Squared Hellinger distances (..., N, M), in 0..1, between histograms (..., N, 60) and (..., M, 60)."""
    return 1 - first.sqrt() @ second.sqrt().mT


def assign(costs: Tensor, softness: float, skip: float = 1.0, rounds: int = 10) -> Tensor:
    """A soft one-to-one assignment (..., N, M) by Sinkhorn's method. A point may stay unmatched at the cost `skip`."""
    plan = ((skip - costs) / softness).clamp(-30, 60).exp()
    columns = torch.ones_like(plan[..., :1, :])
    for _ in range(rounds):
        rows = 1 / (plan @ columns.mT + 1)
        columns = 1 / (rows.mT @ plan + 1)
    return rows * plan * columns


def match_outlines(first: Tensor, second: Tensor, costs: Tensor, reach: float) -> tuple[Tensor, Tensor]:
    """Where each of the points `first` (..., N, 2) lies on the outline `second` (..., M, 2), and how surely (..., N).

    `costs` (..., N, M) come from `context_costs`. Being `reach` apart costs as much as unlike contexts do.
    """
    plan = assign(costs + 0.3 * (torch.cdist(first, second) / reach).square(), softness=0.025, skip=0.5)
    weights = plan.sum(-1)
    return plan @ second / weights[..., None].clamp(min=1e-20), weights
