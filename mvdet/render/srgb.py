"""The sRGB transfer curve. Light adds up in linear values; pictures are stored in sRGB."""

import torch
from torch import Tensor

LINEAR_KNEE, SRGB_KNEE = 0.0031308, 0.04045


def to_linear(srgb: Tensor) -> Tensor:
    """Linear light from sRGB values in 0..1."""
    return torch.where(srgb <= SRGB_KNEE, srgb / 12.92, _power((srgb.clamp(min=SRGB_KNEE) + 0.055) / 1.055, 2.4))


def to_srgb(linear: Tensor) -> Tensor:
    """sRGB values from linear light in 0..1."""
    return torch.where(
        linear <= LINEAR_KNEE, linear * 12.92, 1.055 * _power(linear.clamp(min=LINEAR_KNEE), 1 / 2.4) - 0.055
    )


def _power(base: Tensor, exponent: float) -> Tensor:
    """For a positive `base`, this takes a fraction of the instructions of `pow`."""
    return (base.log() * exponent).exp()
