"""Seeded random draws. They are made on the CPU, so that a seed means the same scenes on every device."""

import math

import numpy as np
import torch
from torch import Tensor


class Draws:
    """A stream of random tensors. Different keys give independent streams."""

    def __init__(self, *key: int) -> None:
        state = np.random.SeedSequence([part % 2**64 for part in key]).generate_state(1)
        self.generator = torch.Generator().manual_seed(int(state[0]))

    def uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return low + (high - low) * torch.rand(shape, generator=self.generator)

    def log_uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return self.uniform(math.log(low), math.log(high), *shape).exp()

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator)

    def chance(self, probability: float, *shape: int) -> Tensor:
        return self.uniform(0, 1, *shape) < probability

    def integers(self, count: int, *shape: int) -> Tensor:
        return torch.randint(count, shape, generator=self.generator)
