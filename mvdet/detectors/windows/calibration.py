"""Platt's scaling: each bin's response becomes the log odds that the window holds an object."""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from mvdet.detectors.windows.optimise import minimise

OBJECTS_PER_PHOTO = 1.0
"""How common a class is taken to be. Training sets say nothing of that."""
TIE = 4.0
"""How firmly a bin keeps to its class's curve, so that one with few objects is not calibrated by chance."""


def calibrate(responses: Tensor, bins: Tensor, hits: Tensor, pictures: int, count: int) -> Tensor:
    """Slopes and offsets (count, 2) for one class's bins.

    The responses (N,) of `bins` (N,) are to objects where `hits` (N,), else the false alarms of `pictures` photos.
    """
    objects, alarms = hits.sum().clamp(min=1), (~hits).sum()
    middle, spread = responses.mean(), responses.std(correction=0).clamp(min=1e-3)
    weights = torch.where(hits, 1, objects / (OBJECTS_PER_PHOTO * max(pictures, 1)))
    # Platt's soft targets keep the slope finite where the two do not overlap.
    targets = torch.where(hits, (objects + 1) / (objects + 2), 1 / (alarms + 2))
    values = (responses - middle) / spread

    def curves(point: Tensor) -> Tensor:
        summed = point[0] + point[1:]
        return torch.stack([softplus(summed[:, 0]), summed[:, 1]], 1)

    def loss(point: Tensor) -> Tensor:
        slopes, offsets = curves(point)[bins].T
        logits = slopes * values + offsets
        return weights @ (softplus(logits) - targets * logits) + TIE / 2 * point[1:].square().sum()

    slopes, offsets = curves(minimise(loss, responses.new_zeros(1 + count, 2), 100)).T
    return torch.stack([slopes / spread, offsets - slopes * middle / spread], 1)
