"""Choosing a primitive for each part, and its transforms (eq. 2 and 4 to 9)."""

import torch
from torch import Tensor

from mvdet.geometry.homography import parameter_gap

OBSERVATION_NOISE = 0.3
"""σ_R of eq. 5."""
MIN_DEVIATION = 0.05
"""Added to a primitive's own deviation: real parts are not boxes, though some parameters of a box never vary."""


def posterior(prior: Tensor, observed: Tensor, weights: Tensor, prior_count: float) -> Tensor:
    """Eq. 2, and eq. 6 for one observation: transforms (..., 6) given observed ones (..., S, 6) of weights (..., S)."""
    pull = (weights[..., None] * parameter_gap(observed, prior[..., None, :])).sum(-2)
    return prior + pull / (prior_count + weights.sum(-1, keepdim=True)).clamp(min=1e-9)


def log_probabilities(observed: Tensor, mean: Tensor, deviation: Tensor, prior_count: float) -> tuple[Tensor, Tensor]:
    """log Pr(R | T) of eq. 5 and log Pr(T | U) of eq. 4, each (...), at eq. 6's T. The arguments are (..., 6)."""
    transform = posterior(mean, observed[..., None, :], torch.ones_like(observed[..., :1]), prior_count)
    spread = deviation + MIN_DEVIATION
    likelihood = -0.5 * (parameter_gap(observed, transform) / OBSERVATION_NOISE).square().sum(-1)
    return likelihood, -(0.5 * (parameter_gap(transform, mean) / spread).square() + spread.log()).sum(-1)


def select_basis(likelihoods: Tensor, size: int) -> list[int]:
    """Eq. 8: up to `size` primitives, chosen greedily by the log likelihoods (parts, primitives) of any classes' parts.

    It stops early once no primitive explains any part better.
    """
    best = torch.full_like(likelihoods[:, :1], -torch.inf)
    basis: list[int] = []
    for _ in range(size):
        totals = likelihoods.maximum(best).sum(0)
        if basis and totals.max() <= best.sum() + 1e-4:
            break
        basis.append(int(totals.argmax()))
        best = best.maximum(likelihoods[:, basis[-1], None])
    return basis


def overlap_score(predicted: Tensor, real: Tensor, part_count: int) -> Tensor:
    """Eq. 9: the mean intersection over union of the parts in label pictures (V, H, W), where -1 is no part.

    A part that neither picture of a pair shows does not count.
    """
    numbers = torch.arange(part_count, device=real.device)[:, None, None, None]
    first, second = predicted == numbers, real == numbers
    union = (first | second).sum((-2, -1))
    return ((first & second).sum((-2, -1)) / union.clamp(min=1)).sum() / (union > 0).sum().clamp(min=1)
