"""Closed forms for batches of 3×3 matrices."""

import torch
from torch import Tensor


def compute_inverse_transpose(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """The inverse transposes (..., 3, 3) and the determinants (...) of `matrices` (..., 3, 3).

    `torch.linalg.inv` synchronises a GPU, and wakes OpenMP's threads, which then spin on the CPU kernel's cores.
    """
    cofactors = torch.linalg.cross(matrices.roll(-1, -2), matrices.roll(1, -2))
    determinants = (cofactors[..., 0, :] * matrices[..., 0, :]).sum(-1)
    return cofactors / determinants[..., None, None], determinants
