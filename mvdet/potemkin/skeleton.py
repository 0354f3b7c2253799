"""The parts' places and extents in 3D (eq. 3 and section 4.3), and where each bin's box lies."""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize

from mvdet.geometry.homography import invert, matrix
from mvdet.potemkin.frames import crop_points

CENTROID_PRIOR = 0.03
"""The deviation expected of a centroid, in half box sides. It stands in for the covariance that one photo lacks."""
SHAPE_NOISE = 0.1
"""How far a part's log width or log length in a photo strays from its box's."""
PRIMITIVE_NOISE = 0.3
"""How far the log sides of a part's box stray from its primitive's. Its tilt strays 0.4 times as many radians."""


def centroid_statistics(centroids: Tensor, weights: Tensor, bins: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The mean (K, N, 2) and precision (K, N, 2, 2), in each of `count` bins, of centroids (E, N, 2) in bins (E,).

    `weights` (E, N) is the visible share of each part, so that a hidden one says little and a missing one nothing.
    """
    members = (bins == torch.arange(count, device=bins.device)[:, None])[..., None] * weights
    mass = members.sum(1)[..., None]
    mean = torch.einsum("ken,end->knd", members, centroids) / mass.clamp(min=1e-9)
    gaps = centroids - mean[bins]
    prior = CENTROID_PRIOR**2 * torch.eye(2, dtype=gaps.dtype, device=gaps.device)
    covariance = (torch.einsum("ken,enc,end->kncd", members, gaps, gaps) + prior) / (mass[..., None] + 1)
    return mean, invert(covariance) * mass.clamp(max=1)[..., None]


def solve_skeleton(projections: Tensor, means: Tensor, precisions: Tensor) -> Tensor:
    """Eq. 3: points (N, 3) from projections (K, 2, 3), mean centroids (K, N, 2) and their precisions (K, N, 2, 2).

    A part that only one bin shows is put at the origin's depth.
    """
    weighted = projections.mT[:, None] @ precisions
    normal = (weighted @ projections[:, None]).sum(0)
    ridge = 1e-4 * normal.diagonal(dim1=-2, dim2=-1).mean(-1, keepdim=True).expand(-1, 3) + 1e-9
    return torch.linalg.solve_ex(normal + ridge.diag_embed(), (weighted @ means[..., None]).sum(0)).result[..., 0]


def fit_extents(projections: Tensor, covariances: Tensor, weights: Tensor, primitives: Tensor) -> tuple[Tensor, Tensor]:
    """Each of M primitives, resized and tilted to project to each of N parts' covariances (K, N, 2, 2).

    `primitives` (M, 3, 3) and the result (N, M, 3, 3) are boxes' half axes, as columns; `weights` (K, N) says how well
    each part is seen. Also returns each fit's log probability (N, M).
    """
    identity = torch.eye(2, dtype=covariances.dtype, device=covariances.device)
    whiten = (invert(torch.linalg.cholesky(covariances + 1e-5 * identity)) @ projections[:, None])[:, :, None]
    shares = weights / weights.sum(0).clamp(min=1e-9)
    sizes = ((whiten @ primitives).square().sum((-2, -1)) / 6).log() / -2
    start = (shares[..., None] * sizes).sum(0)[..., None]
    unknowns = covariances.new_zeros(*start.shape[:2], 6, requires_grad=True)
    optimiser = torch.optim.Adam([unknowns])
    for step in range(120):
        optimiser.param_groups[0]["lr"] = 0.05 * (1 - step / 120)
        growth, (x, y, z) = unknowns[..., :3], 0.4 * unknowns[..., 3:].movedim(-1, 0)
        tilt = torch.linalg.matrix_exp(matrix(0 * x, -z, y, z, 0 * x, -x, -y, x, 0 * x))
        boxes = tilt @ primitives * (start + growth).exp()[..., None, :]
        axes = whiten @ boxes
        xx, xy, _, yy = (axes @ axes.mT / 3).flatten(-2).unbind(-1)
        # Near a fit, this is the sum of the squared log ratios of the two ellipses' axes.
        misfit = ((xx + yy) * (1 + 1 / (xx * yy - xy * xy).clamp(min=1e-9)) - 2).log() / 2 - math.log(2) / 2
        changes = (growth - growth.mean(-1, keepdim=True)).square().sum(-1) + unknowns[..., 3:].square().sum(-1)
        costs = ((weights[..., None] * misfit).sum(0) / SHAPE_NOISE**2 + changes / PRIMITIVE_NOISE**2) / 2
        optimiser.zero_grad()
        costs.sum().backward()
        optimiser.step()
    return boxes.detach(), -costs.detach()


def register_boxes(
    projections: Tensor, masks: Tensor, halves: Tensor, centroids: tuple[Tensor, Tensor] | None = None
) -> Tensor:
    """The centre and half size (K, 4) of each bin's box, in the one 3D frame, whose largest half size is 1.

    Photos are taken at any distance, so each box's scale and place are fitted such that one convex body explains all
    the masks (K, G, G). `halves` (K, 2) gives the boxes' shapes. Parts' centroids (K, N, 2) in the box frame, with
    weights (K, N), must then meet in 3D too.
    """
    shapes = normalize(halves, dim=-1)
    angles = torch.arange(16, dtype=halves.dtype, device=halves.device) * torch.pi / 8
    directions = torch.stack([angles.cos(), angles.sin()])
    reaches = crop_points(masks.shape[-1], halves) * shapes[:, None] @ directions
    supports = reaches.where((masks >= masks.amax((1, 2), keepdim=True) / 2).flatten(1)[..., None], -1).amax(1)
    corners = torch.cartesian_prod(*[torch.linspace(-1, 1, 4, dtype=halves.dtype, device=halves.device)] * 3)
    corners = 0.6 * normalize(corners, p=4, dim=1)
    stretch, moves, scales, centres = unknowns = [
        halves.new_zeros(shape, requires_grad=True) for shape in (3, corners.shape, (len(masks), 1), (len(masks), 2))
    ]
    optimiser = torch.optim.Adam(unknowns, 0.03)
    for step in range(200):
        optimiser.param_groups[0]["lr"] = 0.03 * (1 - step / 200)
        scale = (scales - scales.mean()).exp()
        body = ((corners + moves) * stretch.exp()) @ projections.mT - centres[:, None]
        loss = ((body @ directions).amax(1) / scale - supports).square().mean()
        loss = loss + 0.003 * (moves.square().mean() + centres.square().mean()) + 1e-5 * stretch.square().sum()
        if centroids is not None:
            points, weights = centroids[0] * (shapes * scale)[:, None] + centres[:, None], centroids[1]
            precisions = weights[..., None].expand(-1, -1, 2).diag_embed()
            gaps = solve_skeleton(projections, points, precisions) @ projections.mT - points
            loss = loss + (gaps.square().sum(-1) * weights).mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    sizes = shapes * (scales - scales.mean()).exp()
    return (torch.cat([centres, sizes], 1) / sizes.max()).detach()
