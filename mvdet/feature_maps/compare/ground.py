"""Parts in one photo mostly stand on one surface, so those in plain sight say which way is up for the hidden ones.

A ground is that direction in the camera's frame, or zeros where it is unknown.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize

AGREED = 12.0
"""Degrees within which two parts stand alike."""
TILT = 22.0
"""Degrees at which a rough pose is half believed to stand on the ground."""


def common_ground(rotation: Tensor, centres: Tensor, matched: Tensor, photos: Tensor) -> Tensor:
    """(N, 3) for each of N posed parts: the up that half of its photo's `matched` ones share, and at least two."""
    if len(centres) == 0:
        return centres
    up, witnesses = rotation[..., 1], (photos[:, None] == photos) & matched
    alike = witnesses & matched[:, None] & (up @ up.T > math.cos(math.radians(AGREED)))
    # Two candidates in one place are one witness.
    seconded = (alike & (torch.cdist(centres, centres) > 1)).any(1)
    backing = alike.sum(1) * (seconded & (2 * alike.sum(1) >= witnesses.sum(1)))
    most, best = (backing * witnesses).max(1)
    return normalize(alike.to(up) @ up, dim=-1)[best] * (most > 0)[:, None]


def leaning(rotation: Tensor, ground: Tensor) -> Tensor:
    """(...) in 0..1: how far poses (..., 3, 3) are from standing on their ground (..., 3); 0 where it is unknown."""
    gap = ground.square().sum(-1) - (rotation[..., 1] * ground).sum(-1)
    return 1 - 0.5 ** (gap.clamp(min=0) / (1 - math.cos(math.radians(TILT))))
