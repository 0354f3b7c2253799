"""Plane-to-plane maps, and their six parameters in eq. 1 of the Potemkin paper."""

import torch
from torch import Tensor
from torch.nn.functional import pad

ANGLE = 1
"""Where θ stands in (log s, θ, log Ka, Kb, v1, v2). All six are 0 for the identity."""


def matrix(*entries: Tensor) -> Tensor:
    """Square matrices (..., n, n) from their n² entries (...), row by row."""
    return torch.stack(torch.broadcast_tensors(*entries), -1).unflatten(-1, (round(len(entries) ** 0.5), -1))


def affine(linear: Tensor, offset: Tensor) -> Tensor:
    """The homographies (..., 3, 3) of x → linear (..., 2, 2) @ x + offset (..., 2)."""
    corner = pad(offset, (0, 1), value=1)[..., None]
    return pad(linear, (0, 1, 0, 1)) + pad(corner, (2, 0))


def translation(offset: Tensor) -> Tensor:
    """The homographies (..., 3, 3) that move points by `offset` (..., 2)."""
    return affine(torch.eye(2, dtype=offset.dtype, device=offset.device), offset)


def turning(angle: Tensor) -> Tensor:
    """2D rotations (..., 2, 2) by radians (...), from +x towards +y."""
    return matrix(angle.cos(), -angle.sin(), angle.sin(), angle.cos())


def nearest_turn(linear: Tensor) -> Tensor:
    """The 2D rotations (..., 2, 2) nearest to linear maps (..., 2, 2)."""
    return turning(torch.atan2(linear[..., 1, 0] - linear[..., 0, 1], linear[..., 0, 0] + linear[..., 1, 1]))


def invert(matrices: Tensor) -> Tensor:
    """The inverses of matrices (..., n, n), without the check that would wait for a GPU."""
    return torch.linalg.inv_ex(matrices).inverse


def map_points(homographies: Tensor, points: Tensor) -> Tensor:
    """Points (..., N, 2) under homographies (..., 3, 3). Those past the horizon land far away."""
    x, y, w = (homographies @ pad(points, (0, 1), value=1).mT).unbind(-2)
    w = w.clamp(min=1e-4)
    return torch.stack([x / w, y / w], -1)


def compose(parameters: Tensor) -> Tensor:
    """Eq. 1 with t = 0: parameters (..., 6) to homographies (..., 3, 3) that keep the origin."""
    log_s, angle, log_a, b, v1, v2 = parameters.unbind(-1)
    scale, a, cos, sin = log_s.exp(), log_a.exp(), angle.cos(), angle.sin()
    xx, xy = scale * (a * cos + b * sin), scale * (b * cos - a * sin)
    yx, yy = scale * sin / a, scale * cos / a
    zero = torch.zeros_like(xx)
    return matrix(xx, xy, zero, yx, yy, zero, v1 * xx + v2 * yx, v1 * xy + v2 * yy, zero + 1)


def decompose(homographies: Tensor) -> Tensor:
    """The inverse of `compose`. A map that mirrors or flattens the plane has no parameters, and gives NaN or inf."""
    xx, xy, _, yx, yy, _, wx, wy, _ = (homographies / homographies[..., 2:, 2:]).flatten(-2).unbind(-1)
    area, row = xx * yy - xy * yx, torch.hypot(yx, yy)
    log_s = area.log() / 2
    b = (xx * yx + xy * yy) / (row * log_s.exp())
    v1, v2 = (wx * yy - wy * yx) / area, (wy * xx - wx * xy) / area
    return torch.stack([log_s, torch.atan2(yx, yy), log_s - row.log(), b, v1, v2], -1)


def parameter_gap(first: Tensor, second: Tensor) -> Tensor:
    """`first - second` for parameters (..., 6), with θ taken the short way round."""
    gap = first - second
    wrapped = (gap + torch.pi) % (2 * torch.pi) - torch.pi
    return torch.where(torch.arange(6, device=gap.device) == ANGLE, wrapped, gap)


def mean_and_deviation(parameters: Tensor) -> tuple[Tensor, Tensor]:
    """Of samples (..., S, 6): each (..., 6), with θ averaged on the circle."""
    circular = torch.atan2(parameters.sin().sum(-2), parameters.cos().sum(-2))
    mean = torch.where(torch.arange(6, device=parameters.device) == ANGLE, circular, parameters.mean(-2))
    return mean, parameter_gap(parameters, mean[..., None, :]).square().mean(-2).sqrt()


def fit_homography(sources: Tensor, targets: Tensor, stiffness: float = 1e-6) -> Tensor:
    """The origin-keeping homographies (..., 3, 3) that take points (..., N, 2) to others, by linear regression.

    `stiffness` holds the two perspective terms near 0.
    """
    zero = torch.zeros_like(sources)
    across = torch.cat([sources, zero, -sources * targets[..., :1]], -1)
    down = torch.cat([zero, sources, -sources * targets[..., 1:]], -1)
    design, wanted = torch.cat([across, down], -2), targets.mT.flatten(-2)[..., None]
    ridge = pad(sources.new_full((2,), stiffness), (4, 0), value=1e-9).diag() * sources.shape[-2]
    rows = torch.linalg.solve_ex(design.mT @ design + ridge, design.mT @ wanted).result.unflatten(-2, (3, 2))[..., 0]
    return torch.cat([rows, pad(torch.ones_like(rows[..., :1, :1]), (0, 0, 2, 0))], -1)
