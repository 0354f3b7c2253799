"""The RBF support vector machine that drops background features before matching (section 3.4)."""

import torch
from torch import Tensor, nn


class PreFilter(nn.Module):
    """Without support vectors it passes everything."""

    vectors: Tensor
    coefficients: Tensor
    gamma: Tensor
    cut: Tensor

    def __init__(self, vectors: Tensor, coefficients: Tensor, gamma: Tensor, cut: Tensor) -> None:
        super().__init__()
        for name, values in (("vectors", vectors), ("coefficients", coefficients), ("gamma", gamma), ("cut", cut)):
            self.register_buffer(name, values)

    @classmethod
    def passing_all(cls, like: Tensor) -> "PreFilter":
        """For descriptors like (N, D)."""
        return cls(like[:0].clone(), like.new_zeros(0), like.new_ones(()), like.new_zeros(()))

    @classmethod
    def fit(cls, objects: Tensor, background: Tensor, discard: float, penalty: float = 1.0) -> "PreFilter":
        """Separate descriptors (N, D) of objects from shuffled ones of the background.

        Real objects look less like renders than renders do, so the cut is not at the margin's middle: it is where
        the share `discard` of held-out background is dropped.
        """
        background, held_out = background.tensor_split([len(background) * 3 // 4])
        samples = torch.cat([objects, background])
        signs = torch.cat([torch.ones_like(objects[:, 0]), -torch.ones_like(background[:, 0])])
        gamma = 1 / samples.var(0).sum().clamp(min=1e-9)
        alphas = _solve_dual(_kernel(samples, samples, gamma) * signs * signs[:, None], penalty)
        support = alphas > 0
        machine = cls(samples[support], (alphas * signs)[support], gamma, samples.new_zeros(()))
        machine.cut = machine.decision(held_out).quantile(discard)
        return machine

    def decision(self, descriptors: Tensor) -> Tensor:
        """(..., N) for descriptors (..., N, D): positive on the objects' side."""
        return _kernel(descriptors, self.vectors, self.gamma) @ self.coefficients

    def forward(self, descriptors: Tensor) -> Tensor:
        """(..., N) which descriptors are worth matching."""
        return self.decision(descriptors) >= self.cut


def _kernel(first: Tensor, second: Tensor, gamma: Tensor) -> Tensor:
    """The added constant stands for the bias, which leaves the dual with box constraints alone."""
    return (-gamma * torch.cdist(first, second).square()).exp() + 1


def _solve_dual(gram: Tensor, penalty: float, iterations: int = 600) -> Tensor:
    """Minimise ½ αᵀ·gram·α − Σα over 0 ≤ α ≤ penalty, by accelerated projected gradient."""
    step = 1 / gram.abs().sum(1)
    alphas = ahead = torch.zeros_like(step)
    for iteration in range(iterations):
        previous, alphas = alphas, (ahead - step * (gram @ ahead - 1)).clamp(0, penalty)
        ahead = alphas + iteration / (iteration + 3) * (alphas - previous)
    return alphas
