"""An object's outline, from the patches that vote for it."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mvdet.feature_maps.learned.voter import LearnedVoter
from mvdet.feature_maps.zoom import CLOSE_MARGIN, close_windows, crop, windows_round
from mvdet.features.base import Extractor

EDGE = 0.6
"""The outline runs where the votes fall to this share of the strongest."""


def vote_maps(
    extractor: Extractor, voter: LearnedVoter, image: Tensor, boxes: Tensor, labels: Tensor, side: int
) -> Tensor:
    """(N, rows, columns) how far each patch of a crop round each of `boxes` (N, 4) votes for that class and box."""
    windows, local = close_windows(boxes, side)
    ballot = voter.cast(extractor(crop(image, windows, side)))
    return (ballot.belief(labels[:, None]) * ballot.agreement(local[:, None])).view(ballot.grid.shape[:3])


@dataclass(frozen=True)
class VotedOutline:
    """A `LazyMask`, made from one of `vote_maps`."""

    votes: Tensor
    box: Tensor
    """(4,) in the pixels of the mask"""
    size: tuple[int, int]
    """The mask's height and width."""

    def __call__(self) -> NDArray[np.bool_]:
        mask, window = np.zeros(self.size, np.bool_), windows_round(self.box, CLOSE_MARGIN)
        left, top, right, bottom = self.box.round().clamp(min=0).int().tolist()
        inside = mask[top:bottom, left:right]
        rows = _tents(top, len(inside), window[1], window[3], len(self.votes))
        columns = _tents(left, inside.shape[1], window[0], window[2], self.votes.shape[1])
        inside[:] = (rows @ self.votes @ columns.T > EDGE * self.votes.max()).numpy()
        return mask


def _tents(first: int, pixels: int, start: Tensor, end: Tensor, patches: int) -> Tensor:
    """(pixels, patches) weights that interpolate patches, which span `start` to `end`, at a run of pixels."""
    places = (first + torch.arange(pixels) + 0.5 - start) * patches / (end - start) - 0.5
    return (1 - (places[:, None] - torch.arange(patches)).abs()).clamp(min=0)
