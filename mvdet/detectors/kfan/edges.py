"""Oriented edges: which of four directions have an edge in or next to each cell of 4 pixels."""

import math

import torch
from kornia.color import rgb_to_grayscale
from torch import Tensor
from torch.nn.functional import max_pool2d, pad

CELL = 4
LABELS = 16
"""One for each set of directions."""
FAINTEST = 11.0
"""The least slope of an edge, in grey levels a pixel."""


def edge_labels(pictures: Tensor, mask: Tensor | None = None) -> Tensor:
    """Labels (B, 1, h, w) in 0..15 for pictures (B, 3, 4h, 4w) in 0..255: Canny's ridges, dilated.

    Pixels outside the bool `mask` (B, 4h, 4w) have no edge.
    """
    grey = pad(rgb_to_grayscale(pictures.float()), (3, 3, 3, 3), mode="replicate")
    for _ in range(2):
        grey = (grey[..., 1:] + grey[..., :-1]) / 2
        grey = (grey[..., 1:, :] + grey[..., :-1, :]) / 2
    across, down = (_near(grey, 0, 1) - _near(grey, 0, -1)) / 2, (_near(grey, 1, 0) - _near(grey, -1, 0)) / 2
    energy = across.square() + down.square()
    across, down, own = _near(across, 0, 0), _near(down, 0, 0), _near(energy, 0, 0)
    level, upright = (
        down.abs() < math.tan(math.pi / 8) * across.abs(),
        across.abs() < math.tan(math.pi / 8) * down.abs(),
    )
    slanted, falling = ~(level | upright), across * down > 0
    directions = {(0, 1): level, (1, 1): slanted & falling, (1, 0): upright, (1, -1): slanted & ~falling}
    strong = own > FAINTEST**2
    if mask is not None:
        strong &= mask[:, None]
    ridges = [
        facing & strong & (own >= _near(energy, y, x)) & (own > _near(energy, -y, -x))
        for (y, x), facing in directions.items()
    ]
    found = max_pool2d(torch.cat(ridges, 1).float().contiguous(memory_format=torch.channels_last), CELL + 2, CELL, 1)
    return (found * 2 ** torch.arange(4, device=found.device)[:, None, None]).sum(1, keepdim=True).byte()


def one_hot_labels(labels: Tensor) -> Tensor:
    """(B, 16, H, W) for labels (B, 1, H, W)."""
    return (labels == torch.arange(LABELS, device=labels.device)[:, None, None]).float()


def _near(values: Tensor, y: int, x: int) -> Tensor:
    """Each inner pixel's neighbour (..., H - 2, W - 2)."""
    return values[..., 1 + y : values.shape[-2] - 1 + y, 1 + x : values.shape[-1] - 1 + x]
