"""What SIFT and SURF share: sub-pixel refinement, selection and padding of the keypoints of a batch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mvdet.features.base import Features


class Keypoints(NamedTuple):
    """The K described keypoints of several images, in one list."""

    image_indices: Tensor
    """(K,)"""
    ranks: Tensor
    """(K,) from 0 for the strongest keypoint of each image"""
    positions: Tensor
    """(K, 2) pixels"""
    scales: Tensor
    """(K,) pixels"""
    descriptors: Tensor
    """(K, D)"""


def compute_peak_offsets(cubes: Tensor) -> Tensor:
    """The offsets (3, K) from the centres of neighbourhoods `cubes` (3, 3, 3, K) to their quadratic fits' extrema."""
    lines = torch.stack([cubes[:, 1, 1], cubes[1, :, 1], cubes[1, 1]], 1)
    planes = torch.stack([cubes[1], cubes[:, 1], cubes[:, :, 1]], 2)
    # Normalised, so that the determinant of a weak extremum does not underflow.
    lines = lines / cubes[1, 1, 1]
    planes = planes / cubes[1, 1, 1]
    gradient = (lines[2] - lines[0]) / 2
    a, b, c = lines[0] + lines[2] - 2
    bc, ac, ab = (planes[2, 2] - planes[2, 0] - planes[0, 2] + planes[0, 0]) / 4
    # The rows of the Hessian's adjugate.
    first = torch.stack([b * c - bc * bc, ac * bc - ab * c, ab * bc - ac * b])
    second = torch.stack([first[1], a * c - ac * ac, ab * ac - a * bc])
    third = torch.stack([first[2], second[2], a * b - ab * ab])
    determinant = a * first[0] + ab * first[1] + ac * first[2]
    return (first * gradient[0] + second * gradient[1] + third * gradient[2]) / -determinant


def select_strongest(image_indices: Tensor, strengths: Tensor, max_count: int) -> tuple[Tensor, Tensor]:
    """The indices of the `max_count` strongest keypoints of each image, and their ranks within it.

    Args:
        image_indices: (K,) int64.
        strengths: (K,) positive float32.
        max_count: The limit for each image.
    """
    # Positive floats sort as their bits do, so one sort orders by image and then by descending strength.
    order = ((image_indices << 32) - strengths.view(torch.int32)).argsort(stable=True)
    sorted_images = image_indices[order]
    ranks = torch.arange(len(order), device=order.device) - torch.searchsorted(sorted_images, sorted_images)
    keep_indices = (ranks < max_count).nonzero()[:, 0]
    return order[keep_indices], ranks[keep_indices]


def pad_keypoints(chunks: Sequence[Keypoints], images: Tensor, dimensions: int) -> Features:
    """The keypoints in `chunks` as features of `images` (B, 3, H, W), with descriptors of `dimensions` values."""
    length = max((int(chunk.ranks.max()) + 1 for chunk in chunks if len(chunk.ranks)), default=0)
    positions = images.new_zeros(len(images), length, 2)
    scales = images.new_zeros(len(images), length)
    descriptors = images.new_zeros(len(images), length, dimensions)
    for chunk in chunks:
        indices = (chunk.image_indices, chunk.ranks)
        positions[indices] = chunk.positions.to(images.dtype)
        scales[indices] = chunk.scales.to(images.dtype)
        descriptors[indices] = chunk.descriptors.to(images.dtype)
    return Features(positions=positions, scales=scales, descriptors=descriptors, valid=scales > 0)
