"""Augmentation of standardised descriptors, so that the vote network relies on no single direction of their space."""

from typing import NamedTuple

import torch
from torch import Tensor

from mvdet.detectors.dense.harvest import LEVELS
from mvdet.feature_maps.learned.settings import LearnedSettings
from mvdet.render.draws import Draws

BLEND_COLUMN_OFFSET = 5


class FeatureAugmentation(NamedTuple):
    """The random parameters for B scenes with D channels."""

    blend: Tensor
    """(B, 1, 1, 1) the weight of the previous scene's descriptors"""
    gain: Tensor
    """(B, 1, 1, D) channel dropout, normalisation and dequantisation"""
    shift: Tensor
    """(B, 1, 1, D) in standard deviations"""


def sample_feature_augmentation(
    scene_count: int, channel_count: int, settings: LearnedSettings, draws: Draws
) -> FeatureAugmentation:
    """Sample the parameters on the CPU, so that they are the same on every device."""
    shape = (scene_count, 1, 1, channel_count)
    blend = draws.uniform(0, settings.blend, scene_count, 1, 1, 1)
    is_kept = ~draws.chance(settings.dropout, *shape)
    gain = is_kept * (1 + blend**2).rsqrt() / (LEVELS * (1 - settings.dropout))
    return FeatureAugmentation(blend=blend, gain=gain, shift=settings.noise * draws.normal(*shape))


def augment_features(descriptors: Tensor, blend: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    """Apply a `FeatureAugmentation` to standardised `descriptors` (B, rows, columns, D) that are scaled by `LEVELS`."""
    # The flip and the offset keep the previous scene's objects from coinciding with this scene's.
    previous = descriptors.roll((1, BLEND_COLUMN_OFFSET), (0, 2)).flip(1)
    return torch.addcmul(shift, descriptors.float().addcmul(previous.float(), blend), gain)
