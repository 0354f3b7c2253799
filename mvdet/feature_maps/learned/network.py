"""The network that gives each patch its vote."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, gelu

from mvdet.feature_maps.learned.view_bins import BINS, log_histograms


@dataclass(frozen=True)
class Votes:
    """What each of N patches in B pictures says of the object that it lies on."""

    classes: Tensor
    """(B, N, C + 1) log-probabilities; the last is the background's"""
    reach: Tensor
    """(B, N, 4) patches from its centre to the box's left, top, right and bottom"""
    reach_error: Tensor
    """(B, N, 4) the expected error of that"""
    quality: Tensor
    """(B, N) the logit of its box's expected overlap with the true one"""
    points: Tensor
    """(B, N, 3) where on the normalised shape it lies"""
    point_error: Tensor
    """(B, N)"""
    views: Tensor
    """(B, N, sum(BINS)) log-histograms"""


class Block(nn.Module):
    """A residual 3×3 convolution on (B, rows, columns, width)."""

    def __init__(self, width: int, dilation: int) -> None:
        super().__init__()
        self.dilation = dilation
        self.norm = nn.LayerNorm(width)
        # The kernel is kept as a matrix, which is what Muon optimises.
        self.gather = nn.Linear(9 * width, width)
        self.mix = nn.Linear(width, width)
        nn.init.zeros_(self.mix.weight)

    def forward(self, grid: Tensor) -> Tensor:
        kernel = self.gather.weight.unflatten(1, (3, 3, -1)).permute(0, 3, 1, 2)
        around = conv2d(self.norm(grid).permute(0, 3, 1, 2), kernel, self.gather.bias, 1, self.dilation, self.dilation)
        return grid + self.mix(gelu(around.permute(0, 2, 3, 1)))


class VoteNetwork(nn.Module):
    def __init__(self, dimensions: int, classes: int, width: int, dilations: list[int]) -> None:
        super().__init__()
        self.embed = nn.Linear(dimensions, width)
        self.blocks = nn.Sequential(*(Block(width, dilation) for dilation in dilations))
        self.norm = nn.LayerNorm(width)
        self.outputs = (classes + 1, 4, 4, 1, 3, 1, sum(BINS))
        self.head = nn.Linear(width, sum(self.outputs))
        nn.init.zeros_(self.head.weight)

    def forward(self, grid: Tensor) -> Votes:
        """From standardised descriptors (B, rows, columns, D)."""
        hidden = self.norm(self.blocks(self.embed(grid))).flatten(1, 2)
        with torch.autocast(grid.device.type, enabled=False):
            outputs = self.head(hidden.to(self.head.weight.dtype))
        classes, reach, reach_error, quality, points, point_error, views = outputs.split(self.outputs, -1)
        return Votes(
            classes.log_softmax(-1),
            # Linear near the edge, where a patch can lie just outside the box, and exponential far from it.
            2 * (reach + 1).clamp(-2, 5).sinh(),
            0.05 + reach_error.clamp(max=5).exp(),
            quality[..., 0],
            points / 2,
            0.005 + 0.2 * point_error[..., 0].clamp(max=3).exp(),
            log_histograms(views),
        )
