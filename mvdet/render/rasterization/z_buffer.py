"""The z-buffer that every rasterizer writes and the shader reads.

A key holds the float32 bits of 1 / z above the complement of a primitive id. Positive floats sort as their bits do, so
the largest key is the nearest face, and of two faces at one depth the first. An empty sample has the key 0.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from mvdet.render.constants import ID_MASK
from mvdet.render.inputs import RasterizationInputs


class ZBuffer(NamedTuple):
    keys: Tensor
    """(layers, B, S, H, W) int64: each sample's nearest opaque face, then its nearest transparent one"""
    silhouettes: Tensor
    """(B, K, H, W) bool: the pixels that each instance covers, occluded or not. Without pixels if not requested."""


def allocate_z_buffer(inputs: RasterizationInputs, with_silhouettes: bool) -> ZBuffer:
    """An empty z-buffer on the device of `inputs`."""
    view_count, instance_count = inputs.mesh_indices.shape
    keys = inputs.mesh_indices.new_zeros(inputs.layer_count, view_count, len(inputs.sample_offsets), *inputs.size)
    silhouette_size = inputs.size if with_silhouettes else (0, 0)
    silhouettes = keys.new_zeros(view_count, instance_count, *silhouette_size, dtype=torch.bool)
    return ZBuffer(keys=keys, silhouettes=silhouettes)


def encode_keys(inverse_depth: Tensor, primitive_ids: Tensor) -> Tensor:
    """The keys (...) of `primitive_ids` (...) at `inverse_depth` (...), which is positive."""
    return inverse_depth.float().view(torch.int32).long() << 32 | ID_MASK - primitive_ids


def decode_primitive_ids(keys: Tensor) -> Tensor:
    """The int32 primitive ids (...) of `keys` (...). An empty sample has `ID_MASK`, which no face has."""
    return ID_MASK - (keys & ID_MASK).int()
