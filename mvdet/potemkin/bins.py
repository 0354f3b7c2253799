"""View bins. Roll is no part of a bin: photos are turned upright first."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from mvdet.geometry.viewpoint import angle_gap, mirror_view, rotation_angle, view_to_rotation
from mvdet.potemkin.settings import MAX_BINS


def upright_rotation(views: Tensor) -> Tensor:
    """The rotations (..., 3, 3) of views (..., 3) without their roll. The first two rows are the paper's P."""
    return view_to_rotation(pad(views[..., :2], (0, 1)))


def projections(views: Tensor) -> Tensor:
    """The projection matrices (..., 2, 3) of views (..., 3)."""
    return upright_rotation(views)[..., :2, :]


def turn_between(first: Tensor, second: Tensor) -> Tensor:
    """Degrees (...) between views (..., 3)."""
    return rotation_angle(upright_rotation(first), upright_rotation(second))


def nearest_bin(views: Tensor, bins: Tensor) -> tuple[Tensor, Tensor]:
    """The turn (...) from views (..., 3) to the nearest of the bins (K, 3), and its index (...)."""
    turn, index = turn_between(views[..., None, :], bins).min(-1)
    return turn, index


def mirror_bins(bins: Tensor) -> Tensor:
    """The index (K,) of each bin's mirror image; -1 where that is no bin."""
    turn, index = nearest_bin(mirror_view(bins), bins)
    return index.where(turn < 5, -1)


def merge_views(views: Tensor, radius: float) -> Tensor:
    """Bins (K, 3) such that each of the views (E, 3) lies within `radius` degrees of one, by elevation and azimuth.

    The commonest views become bins first, and the radius grows until there are few enough.
    """
    upright = pad(torch.stack([views[:, 0] % 360, views[:, 1]], 1), (0, 1))
    distinct, counts = upright.unique(dim=0, return_counts=True)
    left = distinct[counts.argsort(descending=True, stable=True)]
    bins: list[Tensor] = []
    while len(left):
        if len(bins) == MAX_BINS:
            return merge_views(views, 1.2 * radius)
        bins.append(left[0])
        left = left[turn_between(left, left[0]) > radius]
    return torch.stack(sorted(bins, key=lambda view: (float(view[1]), float(view[0]))))


def bridge_gaps(bins: Tensor, max_turn: float) -> Tensor:
    """The bins (K, 3), followed by new ones between neighbours that are too far apart to turn into each other."""
    turns = turn_between(bins[:, None], bins)
    detours = torch.maximum(turns[:, None], turns[None]).amin(-1)
    gaps = ((turns > max_turn) & (turns <= 135.5) & (detours > turns - 1)).triu()
    for first, second in gaps.nonzero().tolist():
        count = int((turns[first, second] / max_turn).ceil())
        for step in range(1, count):
            view = bins[first] + angle_gap(bins[second], bins[first]) * step / count
            if len(bins) < MAX_BINS and nearest_bin(view, bins)[0] > max_turn / 4:
                bins = torch.cat([bins, torch.cat([view[:1] % 360, view[1:]])[None]])
    return bins


def interpolation_weights(views: Tensor, bins: Tensor, known: Tensor, rows: Tensor) -> Tensor:
    """Weights (V, K) that carry values from bins (K, 3) to views (V, 3): smooth in the view, and exact at a bin.

    View v draws on the bins that row `rows[v]` of `known` (K, K) marks. The method is kriging, with a term that is
    linear in the rotation, as a rigid motion is.
    """

    def kernel(first: Tensor) -> Tensor:
        likeness = upright_rotation(first).flatten(1) @ upright_rotation(bins).flatten(1).T
        return 3 + likeness + 0.2 * (4 * (likeness - 3)).exp()

    identity = torch.eye(len(bins), dtype=bins.dtype, device=bins.device)
    inverses = torch.linalg.inv_ex(torch.where(known[:, :, None] & known[:, None], kernel(bins), identity)).inverse
    weights = (inverses[rows] @ (kernel(views) * known[rows])[..., None])[..., 0]
    return weights / weights.sum(-1, keepdim=True)
