"""A linear support vector machine with the squared hinge loss."""

import torch
from torch import Tensor

from mvdet.detectors.windows.optimise import minimise

STEPS = 60


def fit_svms(samples: Tensor, hits: Tensor, costs: Tensor) -> tuple[Tensor, Tensor]:
    """Weights (M, D) and biases (M,) that part samples (N, D) where `hits` (N,) from the others.

    Machine m minimises ½‖w‖² + Σ costs[m] · hinge², for costs (M, N). They share each pass over the samples.
    """
    signs, mean = 2 * hits.to(samples.dtype) - 1, samples.mean(0)
    centred = samples - mean  # which conditions the problem far better

    def loss(point: Tensor) -> Tensor:
        margins = signs * (point[:, :-1] @ centred.T + point[:, -1:])
        return point[:, :-1].square().sum() / 2 + (costs * (1 - margins).clamp(min=0).square()).sum()

    point = minimise(loss, torch.zeros(len(costs), samples.shape[1] + 1, device=samples.device), STEPS)
    return point[:, :-1], point[:, -1] - point[:, :-1] @ mean
