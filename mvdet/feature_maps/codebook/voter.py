"""The codebook, and matching and voting with it (sections 3.5 and 4)."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, one_hot, pad

from mvdet.feature_maps.codebook.grid import PoseGrid
from mvdet.feature_maps.codebook.settings import CodebookSettings
from mvdet.feature_maps.codebook.svm import PreFilter
from mvdet.feature_maps.hypotheses import Hypotheses, Mirrored, Voter
from mvdet.features.base import Features
from mvdet.geometry.boxes import box_of_points, contains
from mvdet.geometry.viewpoint import angle_gap

MATCHES = 256
FEATURES_PER_WORD = 4
EXPLANATIONS = 6
"""Votes cannot tell symmetric views apart, so the pose fit chooses among this many."""
VISIBLE_WITHIN = 21.0
"""A word's points count as visible from views within this many degrees of where they were seen."""


@dataclass(frozen=True)
class Codebook:
    """W words, and the E training features that they stand for."""

    words: Tensor
    """(W, D) class by class, the background's last"""
    word_labels: Tensor
    """(W,) the background's label is the number of classes"""
    entry_words: Tensor
    """(E,)"""
    entry_cells: Tensor
    """(E,) in the pose grid"""
    entry_weights: Tensor
    """(E,)"""
    entry_points: Tensor
    """(E, 3)"""


class CodebookVoter(Voter):
    positional = False
    views: Tensor
    word_poses: Tensor

    def __init__(self, codebook: Codebook, prefilter: PreFilter, settings: CodebookSettings) -> None:
        super().__init__()
        self.prefilter, self.settings, self.grid = prefilter, settings, PoseGrid.of(settings)
        self.classes = int(codebook.word_labels.max())
        self.tables = nn.Module()
        for name, values in vars(codebook).items():
            self.tables.register_buffer(name, values)
        poses = codebook.words.new_zeros(len(codebook.words), len(self.grid))
        poses.index_put_((codebook.entry_words, codebook.entry_cells), codebook.entry_weights, accumulate=True)
        self.register_buffer("word_poses", normalize(poses, p=1, dim=1), persistent=False)
        self.register_buffer(
            "views", pad(self.grid.poses.view(-1, 3)[:, :2], (0, 1)).to(poses.device), persistent=False
        )

    @property
    def codebook(self) -> Codebook:
        return Codebook(**dict(self.tables.named_buffers()))

    def describe(self) -> dict[str, Any]:
        return {"codebook": asdict(self.settings)}

    def match(self, descriptors: Tensor, usable: Tensor) -> Tensor:
        """Equation 1: (B, N, W) the probability that each feature is each word; 0 beyond its nearest few."""
        book, descriptors = self.codebook, normalize(descriptors, dim=-1)
        distances = torch.cdist(descriptors, book.words)
        by_class = distances.new_full((*usable.shape, self.classes + 1), torch.inf)
        by_class.scatter_reduce_(2, book.word_labels.expand_as(distances), distances, "amin")
        rivals, rival_labels = by_class.topk(2, largest=False)
        near, words = distances.topk(min(self.settings.neighbours, len(book.words)), largest=False)
        labels = book.word_labels[words]
        other = torch.where(labels == rival_labels[..., :1], rivals[..., 1:], rivals[..., :1])
        # The ratio test also rules out the negative values that equation 1 gives when another class is nearer.
        passed = (near < min(self.settings.ratio, 1) * other) & (labels < self.classes)
        passed &= (usable & self.prefilter(descriptors))[..., None]
        return torch.zeros_like(distances).scatter_(2, words, (1 - (1 - other / near.clamp(min=1e-9)).exp()) * passed)

    def vote(self, matches: Tensor) -> Tensor:
        """Equation 2, summed over the features: (B, classes, cells)."""
        of_class = self.codebook.word_labels == torch.arange(self.classes, device=matches.device)[:, None]
        return (matches.sum(1)[:, None] * of_class) @ self.word_poses

    def forward(self, features: Features, count: int) -> Hypotheses:
        matches = self.match(features.descriptors, features.valid)
        return self._strongest(features, matches, self.vote(matches), count)

    def explain(
        self, features: Features, boxes: Tensor, labels: Tensor, mirrored: Mirrored | None = None
    ) -> Hypotheses:
        matches = self.match(features.descriptors, features.valid & contains(boxes, features.positions))
        votes = self.vote(matches) * one_hot(labels, self.classes)[..., None]
        found = self._strongest(features, matches, votes, EXPLANATIONS)
        return replace(found, labels=labels.repeat_interleave(EXPLANATIONS))

    def _strongest(self, features: Features, matches: Tensor, votes: Tensor, count: int) -> Hypotheses:
        maxima = self.grid.maxima(votes.flatten(0, 1)).view_as(votes).flatten(1)
        strength, best = pad(maxima, (0, count)).topk(count)
        best = best.clamp(max=maxima.shape[1] - 1)
        return self._hypotheses(features, matches, best // len(self.grid), best % len(self.grid), strength)

    def _hypotheses(
        self, features: Features, matches: Tensor, labels: Tensor, cells: Tensor, strength: Tensor
    ) -> Hypotheses:
        """Pair the features that matched each word with the word's points that are visible from cells (B, K)."""
        book = self.codebook
        probability, feature = pad(matches, (0, 0, 0, FEATURES_PER_WORD)).topk(FEATURES_PER_WORD, dim=1)
        gap = angle_gap(self.views[:, None], self.views).abs().amax(-1)[cells][..., book.entry_cells]
        visible = (gap < VISIBLE_WITHIN) & (book.word_labels[book.entry_words] == labels[..., None])
        # Among a word's points, those seen from nearest the voted view come first.
        preference = visible * (1 - gap / (4 * VISIBLE_WITHIN)) * (strength[..., None] > 0)
        pairs = (preference[:, :, None] * probability[:, None, :, book.entry_words]).flatten(2)
        weights, pair = pad(pairs, (0, MATCHES)).topk(MATCHES)
        rank, entry = pair // len(book.entry_words) % FEATURES_PER_WORD, pair % len(book.entry_words)
        picture = torch.arange(len(pair), device=pair.device)[:, None, None]
        chosen = feature[picture, rank, book.entry_words[entry]]
        pixels = pad(features.positions, (0, 0, 0, FEATURES_PER_WORD))[picture, chosen]
        widths = pad(features.scales, (0, FEATURES_PER_WORD))[picture, chosen]
        boxes = box_of_points(pixels.where(weights[..., None] > 0, pixels[..., :1, :]))
        columns = (
            picture[..., 0].expand_as(labels),
            labels,
            strength / (strength + 1),
            torch.ones_like(strength),
            self.views[cells],
            boxes,
            pixels,
            book.entry_points[entry],
            weights,
            widths * self.settings.tolerance,
        )
        return Hypotheses(*(column.flatten(0, 1) for column in columns))
