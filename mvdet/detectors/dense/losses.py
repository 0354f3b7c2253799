"""How far votes are from their targets."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from mvdet.detectors.dense.targets import Targets
from mvdet.feature_maps.learned.network import Votes
from mvdet.feature_maps.learned.view_bins import encode_views
from mvdet.geometry.boxes import overlap


def vote_losses(votes: Votes, targets: Targets) -> dict[str, Tensor]:
    """Named scalars, weighted so that their sum is the loss. What a label leaves unknown costs nothing."""
    on_object = votes.classes.gather(-1, targets.label[..., None])[..., 0]
    class_loss = -(targets.weight * on_object + (1 - targets.presence) * targets.counted * votes.classes[..., -1])
    weight = targets.weight / targets.weight.sum().clamp(min=1)
    box_overlap = overlap(_as_box(votes.reach), _as_box(targets.reach))
    extent = (targets.reach[..., :2] + targets.reach[..., 2:]).clamp(min=1).repeat(1, 1, 2)
    reach_miss = (votes.reach - targets.reach).abs()
    placed = targets.points[..., 0].isfinite()
    point_miss = (votes.points - targets.points.nan_to_num()).abs().mean(-1) * placed
    point_spread = _laplace(point_miss, votes.point_error) * placed
    per_patch = {
        "box": 2 * (1 - box_overlap) + 2 * (reach_miss / extent).mean(-1),
        "quality": binary_cross_entropy_with_logits(votes.quality, box_overlap.detach(), reduction="none"),
        "point": 10 * point_miss,
        "spread": 0.2 * (_laplace(reach_miss, votes.reach_error).mean(-1) + point_spread),
        "view": -0.5 * (encode_views(targets.views).nan_to_num() * votes.views).sum(-1),
    }
    return {"class": 4 * class_loss.mean()} | {name: (loss * weight).sum() for name, loss in per_patch.items()}


def _as_box(reach: Tensor) -> Tensor:
    return torch.cat([-reach[..., :2], reach[..., 2:]], -1)


def _laplace(miss: Tensor, expected: Tensor) -> Tensor:
    """Teaches `expected` the size of the miss, without letting it excuse the miss."""
    return miss.detach() / expected + expected.log()
