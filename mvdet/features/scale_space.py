"""SIFT's detector (Lowe, 2004): extrema of the difference of Gaussians (DoG) in a batch of images.

The conventions are those of kornia's `SIFTFeatureScaleSpace(descriptor_backend="pyramid")`, which loops over images.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import NamedTuple, Self

import torch
from kornia.filters import filter2d_separable, get_gaussian_kernel1d
from torch import Tensor
from torch.nn.functional import interpolate, pad

from mvdet.features.keypoints import compute_peak_offsets
from mvdet.utils.device import copy_to_device

BASE_SIGMA = 1.6
INPUT_SIGMA = 1.0
"""The blur that the input is assumed to have after 2x upsampling."""
INTERVAL_COUNT = 3
"""The levels of an octave that are searched. They are numbered from 1."""
LEVEL_COUNT = INTERVAL_COUNT + 3
MAX_SIGMA = BASE_SIGMA * 2 ** ((INTERVAL_COUNT + 0.5) / INTERVAL_COUNT)
"""Of an extremum, in samples of its octave."""
KERNEL_SIZE_IN_SIGMAS = 8
MIN_SHIFTED_SUM_PIXEL_COUNT = 128 * 128
MIN_OCTAVE_SIZE = 12
BORDER = 5
"""Extrema lie at least this many samples inside an octave."""
REFINEMENT_STEP_COUNT = 5
CANDIDATE_THRESHOLD_FRACTION = 0.25
"""A sample is refined only if its absolute DoG exceeds this fraction of the threshold."""


@dataclass(frozen=True)
class ScaleSpace:
    """The Gaussian pyramids of B images, in one buffer so that a single gather reads from all octaves."""

    values: Tensor
    """The concatenation of the flattened `octaves`."""
    octaves: list[Tensor]
    """(LEVEL_COUNT, B, h, w) views of `values`. The first has twice the images' resolution."""
    layout: Tensor
    """(4, O) the offset in `values`, level stride, height and width of each octave"""

    @classmethod
    def from_images(cls, images: Tensor) -> Self:
        """Build the pyramids of greyscale `images` (B, H, W), with H and W of at least `MIN_OCTAVE_SIZE` / 2."""
        batch_size, height, width = images.shape
        octave_count = (2 * min(height, width) // MIN_OCTAVE_SIZE).bit_length()
        sizes = [(2 * height >> octave, 2 * width >> octave) for octave in range(octave_count)]
        strides = [batch_size * rows * columns for rows, columns in sizes]
        offsets = [0, *accumulate(LEVEL_COUNT * stride for stride in strides)]
        values = images.new_empty(offsets.pop())
        chunks = values.tensor_split(offsets[1:])
        octaves = [chunk.view(LEVEL_COUNT, batch_size, *size) for chunk, size in zip(chunks, sizes, strict=True)]

        upsampled = interpolate(images[:, None], (2 * height - 1, 2 * width - 1), mode="bilinear", align_corners=True)
        base = _blur_images(pad(upsampled, (0, 1, 0, 1), mode="replicate")[:, 0], INPUT_SIGMA, BASE_SIGMA)
        sigmas = [BASE_SIGMA * 2 ** (level / INTERVAL_COUNT) for level in range(LEVEL_COUNT)]
        for octave in octaves:
            octave[0] = base[:, : octave.shape[2], : octave.shape[3]]
            for level in range(1, LEVEL_COUNT):
                octave[level] = _blur_images(octave[level - 1], sigmas[level - 1], sigmas[level])
            base = octave[INTERVAL_COUNT, :, ::2, ::2]
        layout = torch.tensor([offsets, strides, *zip(*sizes, strict=True)])
        return cls(values=values, octaves=octaves, layout=copy_to_device(layout, images.device))


class Extrema(NamedTuple):
    """The K extrema of a batch, in one list."""

    image_indices: Tensor
    """(K,)"""
    octaves: Tensor
    """(K,)"""
    levels: Tensor
    """(K,) the nearest level of the octave"""
    centres: Tensor
    """(K, 2) x and y in samples of the octave, which lie at integers"""
    sigmas: Tensor
    """(K,) in samples of the octave"""
    strengths: Tensor
    """(K,) the absolute DoG"""

    def select(self, indices: Tensor | slice) -> "Extrema":
        return Extrema(*(values[indices] for values in self))


def find_extrema(space: ScaleSpace, threshold: float, mask: Tensor | None = None) -> Extrema:
    """The distinct, refined extrema whose absolute DoG exceeds `threshold`.

    With a bool `mask` (B, H, W), only those whose adjacent samples lie entirely on it.
    """
    octaves, image_indices, coordinates = _find_candidates(space, CANDIDATE_THRESHOLD_FRACTION * threshold)
    octave_offsets, level_strides, heights, widths = space.layout[:, octaves]
    image_offsets = octave_offsets + image_indices * heights * widths
    strides = torch.stack([level_strides, widths, torch.ones_like(widths)])
    lower = torch.full_like(coordinates, BORDER)
    lower[0] = 1
    upper = torch.stack([torch.full_like(widths, INTERVAL_COUNT), heights - BORDER - 1, widths - BORDER - 1])
    steps = torch.arange(-1, 3, device=widths.device)[:, None]
    neighbour_offsets = (steps * level_strides)[:, None, None] + (steps[:3] * widths)[:, None] + steps[:3]

    def gather_dog(sample_indices: Tensor) -> Tensor:
        indices = sample_indices + neighbour_offsets
        return space.values.index_select(0, indices.flatten()).view_as(indices).diff(dim=0)

    start = coordinates
    for step in range(REFINEMENT_STEP_COUNT):
        sample_indices = image_offsets + (coordinates * strides).sum(0)
        cubes = gather_dog(sample_indices)
        if step == 0:
            is_valid = (cubes == cubes[1, 1, 1]).flatten(0, 2).sum(0) == 1
        offsets = compute_peak_offsets(cubes)
        moved = coordinates + offsets.round()
        is_valid &= ((moved >= lower) & (moved <= upper)).all(0)  # False for the NaN of a singular fit.
        coordinates = moved.where(is_valid, coordinates).long()

    gradients = torch.stack([line[2] - line[0] for line in (cubes[:, 1, 1], cubes[1, :, 1], cubes[1, 1])]) / 2
    contrasts = cubes[1, 1, 1] + (gradients * offsets).sum(0) / 2
    is_valid &= (offsets.abs() < 0.5).all(0) & (contrasts.abs() > threshold)
    refined = coordinates + offsets.where(is_valid, 0)
    if mask is not None:
        positions = torch.stack([start[1:].to(refined.dtype), refined[1:]])
        is_valid &= _is_on_mask(mask, image_indices, positions, heights, widths).all(0)

    # Several candidates can converge to one sample.
    keys, order = sample_indices.where(is_valid, -1).sort()
    keep_indices = order[keys != pad(keys, (1, 0), value=-1)[:-1]]
    extrema = Extrema(
        image_indices=image_indices,
        octaves=octaves,
        levels=coordinates[0],
        centres=refined[1:].flip(0).T,
        sigmas=BASE_SIGMA * (refined[0] / INTERVAL_COUNT).exp2(),
        strengths=contrasts.abs(),
    )
    return extrema.select(keep_indices)


@cache
def _get_gaussian_kernel(size: int, sigma: float, device: torch.device) -> Tensor:
    return copy_to_device(get_gaussian_kernel1d(size, sigma, dtype=torch.float64).float(), device)


def _blur_images(images: Tensor, source_sigma: float, target_sigma: float) -> Tensor:
    """Raise the blur of `images` (B, H, W) from `source_sigma` to `target_sigma`, in pixels."""
    sigma = math.sqrt(target_sigma**2 - source_sigma**2)
    max_size = 2 * min(images.shape[1:]) - 1  # The limit of reflection padding.
    kernel = _get_gaussian_kernel(min(int(KERNEL_SIZE_IN_SIGMAS * sigma + 1) | 1, max_size), sigma, images.device)
    if images.is_cpu and images.shape[1:].numel() >= MIN_SHIFTED_SUM_PIXEL_COUNT:
        return _filter_by_shifted_sums(images, kernel[0].tolist())
    # With the images as channels the convolution is depthwise, which CUDA computes in float32 rather than TF32.
    return filter2d_separable(images[None], kernel, kernel)[0]


def _filter_by_shifted_sums(images: Tensor, weights: list[float]) -> Tensor:
    """Filter `images` (B, H, W) with `weights` along both axes. On a CPU it takes half of a convolution's time."""
    source = pad(images, (len(weights) // 2,) * 4, mode="reflect")
    for dim in (2, 1):
        first, *others = source.unfold(dim, len(weights), 1).unbind(-1)
        source = first * weights[0]
        for shifted, weight in zip(others, weights[1:], strict=True):
            source.add_(shifted, alpha=weight)
    return source


def _reduce_neighbourhoods(values: Tensor, reduce: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """The reduction (L - 2, B, H - 2, W - 2) of each 3 × 3 × 3 neighbourhood of `values` (L, B, H, W)."""
    for dim in (0, 2, 3):
        first, second, third = (values.narrow(dim, start, values.shape[dim] - 2) for start in range(3))
        values = reduce(reduce(first, second), third)
    return values


def _find_candidates(space: ScaleSpace, threshold: float) -> tuple[Tensor, Tensor, Tensor]:
    """The octaves (K,), image indices (K,) and levels, rows and columns (3, K) of the non-strict DoG extrema."""
    candidates = []
    for index, octave in enumerate(space.octaves):
        dog = octave[..., BORDER - 1 : 1 - BORDER, BORDER - 1 : 1 - BORDER].diff(dim=0)
        centres = dog[1:-1, :, 1:-1, 1:-1]
        is_maximum = centres >= _reduce_neighbourhoods(dog, torch.maximum)
        is_minimum = centres <= _reduce_neighbourhoods(dog, torch.minimum)
        is_candidate = (is_maximum | is_minimum) & (centres.abs() > threshold)
        candidates.append(pad(is_candidate.nonzero(), (0, 1), value=index))
    levels, image_indices, rows, columns, octaves = torch.cat(candidates).T
    return octaves, image_indices, torch.stack([levels + 1, rows + BORDER, columns + BORDER])


def _is_on_mask(mask: Tensor, image_indices: Tensor, positions: Tensor, heights: Tensor, widths: Tensor) -> Tensor:
    """(..., K) whether `mask` (B, H, W) covers all pixels of the samples adjacent to `positions`.

    `positions` (..., 2, K) are y and x in octaves of `heights` and `widths` (K,), in the images `image_indices` (K,).
    """
    integral = pad((~mask).int(), (1, 0, 1, 0)).cumsum_(2).cumsum_(1)
    bounds = []
    for values, sample_counts, size in zip(positions.unbind(-2), (heights, widths), mask.shape[1:], strict=True):
        bounds.append(values.floor().long() * size // sample_counts)
        bounds.append(((values.ceil().long() + 1) * size + sample_counts - 1) // sample_counts)
    top, bottom, left, right = bounds
    main_diagonal = integral[image_indices, top, left] + integral[image_indices, bottom, right]
    return main_diagonal == integral[image_indices, top, right] + integral[image_indices, bottom, left]
