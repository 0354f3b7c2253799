"""Optimisers whose steps make no host sync, so that a CUDA graph can capture them."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from mvdet.precision import fast_dtype

NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_STEP_COUNT = 5
MIN_NORM = 1e-7
ADAMW_UPDATE_RMS = 0.2


def orthogonalise_matrices(matrices: Tensor) -> Tensor:
    """Move the singular values of `matrices` (K, rows, columns) close to 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise_matrices(matrices.mT).mT
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    matrices = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=MIN_NORM)
    for _ in range(NEWTON_SCHULZ_STEP_COUNT):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=linear)
    return matrices


class Muon(Optimizer):
    """`torch.optim.Muon(adjust_lr_fn="match_rms_adamw")`, batched over the matrices of equal shape.

    It orthogonalises in `fast_dtype`. torch always uses bfloat16, which is 25 times slower on a CPU that emulates it.
    A group's `lr` may be a scalar tensor on the parameters' device.
    """

    def __init__(self, matrices: Iterable[Tensor], lr: float, weight_decay: float, momentum: float = 0.95) -> None:
        matrices_by_shape = defaultdict(list)
        for matrix in matrices:
            matrices_by_shape[matrix.shape].append(matrix)
        groups = [{"params": group} for group in matrices_by_shape.values()]
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        loss = closure() if closure else None
        for group in self.param_groups:
            self._update_group(group)
        return loss

    @torch.no_grad()
    def _update_group(self, group: dict[str, Any]) -> None:
        matrices = group["params"]
        gradients = torch.stack([matrix.grad for matrix in matrices])
        state = self.state[matrices[0]]  # Holds the stacked momentum of the whole group.
        if not state:
            state["momentum_buffer"] = torch.zeros_like(gradients)
        momentum_buffer = state["momentum_buffer"].lerp_(gradients, 1 - group["momentum"])
        directions = gradients.lerp_(momentum_buffer, group["momentum"]).to(fast_dtype(gradients.device))
        step_size = group["lr"] * (ADAMW_UPDATE_RMS * math.sqrt(max(matrices[0].shape)))
        updates = orthogonalise_matrices(directions).to(gradients.dtype) * step_size
        decay = 1 - group["lr"] * group["weight_decay"]
        for matrix, update in zip(matrices, updates, strict=True):
            matrix.mul_(decay).sub_(update)


class CombinedOptimizer(Optimizer):
    """Several optimisers as one, so that Lightning's clipping, accumulation and loss scaling apply."""

    def __init__(self, *members: Optimizer) -> None:
        self.members = members
        super().__init__([group for member in members for group in member.param_groups], {})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        loss = closure() if closure else None
        for member in self.members:
            member.step()
        return loss

    def state_dict(self) -> dict[str, Any]:
        return {"members": [member.state_dict() for member in self.members]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for member, state in zip(self.members, state_dict["members"], strict=True):
            member.load_state_dict(state)
        self.param_groups = [group for member in self.members for group in member.param_groups]
