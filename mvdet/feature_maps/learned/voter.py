"""Gather patches' votes into objects: those whose boxes agree belong together."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d, normalize, pad

from mvdet.feature_maps.hypotheses import Hypotheses, Mirrored, Voter
from mvdet.feature_maps.learned.network import VoteNetwork, Votes
from mvdet.feature_maps.learned.templates import ViewTemplates, object_cells
from mvdet.feature_maps.learned.view_bins import BINS, decode_views, mirror_bins
from mvdet.features.base import Features
from mvdet.geometry.boxes import box_size, contains, overlap
from mvdet.precision import fast_autocast

SEEDS = 64
MATCHES = 96
TEMPLATE_SAY = 3.0
"""Logits for each standard deviation by which a direction's template matches better than the others."""


@dataclass(frozen=True)
class Ballot:
    """Votes, with their boxes (B, N, 4) in pixels."""

    features: Features
    grid: Tensor
    """(B, rows, columns, D) the standardised descriptors"""
    votes: Votes
    boxes: Tensor

    def belief(self, labels: Tensor) -> Tensor:
        """(B, K, N) each patch's probability of being of class `labels` (B, K)."""
        return self.votes.classes.exp().mT.take_along_dim(labels[..., None], 1)

    def agreement(self, boxes: Tensor) -> Tensor:
        """(B, K, N) in 0..1: how far each patch votes for `boxes` (B, K, 4)."""
        return ((overlap(boxes[:, :, None], self.boxes[:, None]) - 0.35) / 0.3).clamp(0, 1)

    def inside(self, boxes: Tensor) -> Tensor:
        """(B, K, N)"""
        return contains(boxes, self.features.positions[:, None])

    def members_of(self, boxes: Tensor, labels: Tensor) -> Tensor:
        """(B, K, N) for objects that are known to be there, so that even doubting patches in their boxes have a say."""
        return (self.belief(labels) + 1e-3) * (self.agreement(boxes) + 0.05) * (self.inside(boxes) + 1e-4)

    def consensus(self, members: Tensor) -> Tensor:
        """The boxes (B, K, 4) that `members` (B, K, N) vote for. A side is set by the patches that know it best."""
        precision = self.votes.reach_error**-2
        return members @ (precision * self.boxes) / (members @ precision).clamp(min=1e-12)


@dataclass(frozen=True)
class Appraisal:
    """What the members and the templates together make of K objects in each picture."""

    directions: Tensor
    """(B, K, 36, 19) logits over azimuth and elevation"""
    roll: Tensor
    """(B, K, 36) logits"""
    likeness: Tensor
    """(B, K)"""


class LearnedVoter(Voter):
    positional = True
    mean: Tensor
    deviation: Tensor

    def __init__(self, dimensions: int, classes: int, width: int, dilations: list[int]) -> None:
        super().__init__()
        self.network = VoteNetwork(dimensions, classes, width, dilations)
        self.templates = ViewTemplates(dimensions, classes)
        self.register_buffer("mean", torch.zeros(dimensions))
        self.register_buffer("deviation", torch.ones(dimensions))

    def describe(self) -> dict[str, Any]:
        dilations = [block.dilation for block in self.network.blocks]
        return {"learned": {"width": self.network.embed.out_features, "dilations": dilations}}

    def standardise(self, descriptors: Tensor) -> Tensor:
        return (descriptors - self.mean) / self.deviation

    def cast(self, features: Features) -> Ballot:
        if features.grid is None:
            raise ValueError("the learned voter needs features on a grid")
        grid = self.standardise(features.descriptors).unflatten(1, features.grid)
        with fast_autocast(grid.device):
            votes = self.network(grid)
        reach = votes.reach * features.scales[..., None]
        boxes = torch.cat([features.positions - reach[..., :2], features.positions + reach[..., 2:]], -1)
        return Ballot(features, grid, votes, boxes)

    def forward(self, features: Features, count: int) -> Hypotheses:
        ballot = self.cast(features)
        belief, labels = ballot.votes.classes[..., :-1].exp().max(-1)
        strength = belief * ballot.votes.quality.sigmoid()
        peaks = max_pool2d(strength.unflatten(1, features.grid)[:, None], 3, 1, 1).flatten(1) == strength
        seeds = (strength * (peaks + 0.01)).topk(min(SEEDS, strength.shape[1])).indices
        boxes, labels = ballot.boxes.take_along_dim(seeds[..., None], 1), labels.gather(1, seeds)
        belief = ballot.belief(labels)
        for _ in range(2):
            members = belief * ballot.agreement(boxes)
            boxes = ballot.consensus(members)
        scores = _scores(ballot, boxes, belief, members)
        rivals = (overlap(boxes[:, :, None], boxes[:, None]) > 0.6) & (labels[:, :, None] == labels[:, None])
        rank = scores.argsort(dim=1, descending=True, stable=True).argsort(1)
        scores = scores * ~(rivals & (rank[:, None] < rank[:, :, None])).any(-1)
        scores, best = scores.topk(min(count, scores.shape[1]))
        scores, best = pad(scores, (0, count - scores.shape[1])), pad(best, (0, count - best.shape[1]))
        boxes, members = (values.take_along_dim(best[..., None], 1) for values in (boxes, members))
        labels = labels.gather(1, best)
        return _hypotheses(ballot, labels, scores, boxes, members, self._appraise(ballot, labels, boxes, members))

    def explain(
        self, features: Features, boxes: Tensor, labels: Tensor, mirrored: Mirrored | None = None
    ) -> Hypotheses:
        ballot, boxes, labels = self.cast(features), boxes[:, None], labels[:, None]
        members = ballot.members_of(boxes, labels)
        appraisal = self._appraise(ballot, labels, boxes, members)
        if mirrored is not None:
            other, its_boxes = self.cast(mirrored.features), mirrored.boxes[:, None]
            second = self._appraise(other, labels, its_boxes, other.members_of(its_boxes, labels))
            share = mirrored.symmetric[:, None, None] / 2
            directions = appraisal.directions.lerp(mirror_bins(second.directions, -2), share[..., None])
            appraisal = Appraisal(
                directions, appraisal.roll.lerp(mirror_bins(second.roll, -1), share), appraisal.likeness
            )
        scores = _scores(ballot, boxes, ballot.belief(labels), members)
        return _hypotheses(ballot, labels, scores, boxes, members, appraisal)

    def _appraise(self, ballot: Ballot, labels: Tensor, boxes: Tensor, members: Tensor) -> Appraisal:
        say = normalize(members * ballot.votes.point_error[:, None] ** -2, p=1, dim=-1)
        azimuth, elevation, roll = (say @ ballot.votes.views).split(BINS, -1)
        match = self.templates(object_cells(ballot.grid, boxes / ballot.features.scales[:, :1, None]), labels)
        likeness = self.templates.likeness(members @ ballot.grid.flatten(1, 2), match, labels)
        match = match / match.std((-2, -1), keepdim=True).clamp(min=1e-6)
        return Appraisal(azimuth[..., None] + elevation[..., None, :] + TEMPLATE_SAY * match, roll, likeness)


def _scores(ballot: Ballot, boxes: Tensor, belief: Tensor, members: Tensor) -> Tensor:
    """(B, K) high where the members are sure of class and box, and few patches in the box vote for another box."""
    support = members.sum(-1)
    certainty = (members * belief * ballot.votes.quality.sigmoid()[:, None]).sum(-1) / (support + 0.5)
    unanimity = support / (torch.maximum(belief * ballot.inside(boxes), members).sum(-1) + 1e-6)
    return certainty * unanimity.sqrt()


def _hypotheses(
    ballot: Ballot, labels: Tensor, scores: Tensor, boxes: Tensor, members: Tensor, appraisal: Appraisal
) -> Hypotheses:
    votes = ballot.votes
    weights, patches = members.topk(min(MATCHES, members.shape[-1]))
    weights, patches = (pad(values, (0, MATCHES - values.shape[-1])) for values in (weights, patches))
    picture = torch.arange(len(patches), device=patches.device)[:, None, None]
    # A normalised shape's diagonal is 2, and about as long as its box's.
    unit = box_size(boxes).norm(dim=-1, keepdim=True) / 2
    columns = (
        picture[..., 0].expand_as(labels),
        labels,
        scores,
        appraisal.likeness,
        decode_views(appraisal.directions, appraisal.roll),
        boxes,
        ballot.features.positions[picture, patches],
        votes.points[picture, patches],
        weights,
        (3 * votes.point_error[picture, patches] * unit).clamp(min=1),
    )
    return Hypotheses(*(column.flatten(0, 1) for column in columns))
