"""Upright RootSIFT for batches of images, with the descriptors of kornia's `SIFTFeatureScaleSpace`."""

import math

import torch
from kornia.color import rgb_to_grayscale
from torch import Tensor
from torch.nn.functional import normalize

from mvdet.errors import MvdetError
from mvdet.features.base import Extractor, Features
from mvdet.features.batching import get_batch_size
from mvdet.features.keypoints import Keypoints, pad_keypoints, select_strongest
from mvdet.features.scale_space import MAX_SIGMA, MIN_OCTAVE_SIZE, Extrema, ScaleSpace, find_extrema

PATCH_WIDTH_IN_SIGMAS = 12.0
SPATIAL_BIN_COUNT = 4
ORIENTATION_BIN_COUNT = 8
SUPPORT_RADIUS_IN_BINS = (SPATIAL_BIN_COUNT + 1) / 2
SUPPORT_RADIUS_IN_SIGMAS = SUPPORT_RADIUS_IN_BINS * PATCH_WIDTH_IN_SIGMAS / SPATIAL_BIN_COUNT
GRID_SIZE = 41
"""The gradient samples along each side of a descriptor's support."""
PATCH_SIZE = math.ceil(2 * SUPPORT_RADIUS_IN_SIGMAS * MAX_SIGMA * (1 - 1 / GRID_SIZE)) + 4
"""The samples that cover the largest grid, with its neighbours for interpolation and central differences."""
MAX_BIN_VALUE = 0.2
BYTES_PER_PIXEL = 400
BYTES_PER_KEYPOINT = 200_000
CPU_BATCH_KEYPOINT_COUNT = 32


class Sift(Extractor, name="sift"):
    """Difference-of-Gaussian blobs with 128-d descriptors, strongest first. A feature's scale is its patch's width.

    `threshold` is the least difference of Gaussians, for grey levels of 0..1.
    """

    dimensions = ORIENTATION_BIN_COUNT * SPATIAL_BIN_COUNT**2

    def __init__(self, threshold: float = 0.004, max_features: int = 1000) -> None:
        super().__init__()
        if not (threshold > 0 and max_features > 0):
            raise MvdetError(f"SIFT got threshold={threshold} and max_features={max_features}; give values above 0.")
        self.threshold = threshold
        self.max_features = max_features

    @torch.no_grad()
    def forward(self, images: Tensor, mask: Tensor | None = None) -> Features:
        """Features of `images` (B, 3, H, W), padded to the longest list; with a `mask` (B, H, W), only those on it."""
        height, width = images.shape[2:]
        chunks = []
        if 2 * min(height, width) >= MIN_OCTAVE_SIZE:
            step = get_batch_size(images.device, BYTES_PER_PIXEL * height * width)
            for start in range(0, len(images), step):
                chunk_mask = None if mask is None else mask[start : start + step].bool()
                keypoints = self._extract_keypoints(images[start : start + step], chunk_mask)
                chunks.append(keypoints._replace(image_indices=keypoints.image_indices + start))
        return pad_keypoints(chunks, images, self.dimensions)

    def extract_on(self, images: Tensor, mask: Tensor) -> Features:
        return self(images, mask)

    def _extract_keypoints(self, images: Tensor, mask: Tensor | None) -> Keypoints:
        space = ScaleSpace.from_images(rgb_to_grayscale(images.float())[:, 0])
        extrema = find_extrema(space, self.threshold, mask)
        indices, ranks = select_strongest(extrema.image_indices, extrema.strengths, self.max_features)
        extrema = extrema.select(indices)
        sample_spacings = (extrema.octaves - 1.0).exp2()
        return Keypoints(
            image_indices=extrema.image_indices,
            ranks=ranks,
            positions=extrema.centres * sample_spacings[:, None] + 0.5,
            scales=PATCH_WIDTH_IN_SIGMAS * extrema.sigmas * sample_spacings,
            descriptors=compute_descriptors(space, extrema),
        )


def compute_descriptors(space: ScaleSpace, extrema: Extrema) -> Tensor:
    """The RootSIFT descriptors (K, 128) of `extrema`, ordered by orientation, row and column."""
    device = space.values.device
    grid = (2 * torch.arange(GRID_SIZE, device=device) + 1) / GRID_SIZE - 1
    positions = SUPPORT_RADIUS_IN_BINS * grid
    bin_centres = torch.arange(SPATIAL_BIN_COUNT, device=device)[:, None] - (SPATIAL_BIN_COUNT - 1) / 2
    window = torch.exp(-(positions / (SPATIAL_BIN_COUNT / 2)).square() / 2)
    pooling = window * (1 - (positions - bin_centres).abs()).clamp(min=0)

    descriptors = space.values.new_empty(len(extrema.sigmas), Sift.dimensions)
    step = get_batch_size(device, BYTES_PER_KEYPOINT, CPU_BATCH_KEYPOINT_COUNT)
    for start in range(0, len(descriptors), step):
        votes = _compute_orientation_votes(*_sample_gradients(space, extrema.select(slice(start, start + step)), grid))
        descriptors[start : start + step] = (pooling @ (votes @ pooling.T)).flatten(1)
    return normalize(normalize(descriptors).clamp(max=MAX_BIN_VALUE), p=1).sqrt()


def _sample_gradients(space: ScaleSpace, extrema: Extrema, grid: Tensor) -> tuple[Tensor, Tensor]:
    """Bilinear samples (K, S, S) of the x and y central differences, at `grid` (S,) support radii from `extrema`."""
    octave_offsets, level_strides, heights, widths = space.layout[:, extrema.octaves]
    image_offsets = octave_offsets + extrema.levels * level_strides + extrema.image_indices * heights * widths
    max_indices = torch.stack([widths, heights], 1)[..., None] - 1
    positions = extrema.centres[..., None] + SUPPORT_RADIUS_IN_SIGMAS * extrema.sigmas[:, None, None] * grid
    positions = positions.clamp(min=0).minimum(max_indices)
    # An upright grid is separable, so each output is a product of the patch with two small matrices.
    patch_indices = positions[..., :1].long() - 1 + torch.arange(PATCH_SIZE, device=grid.device)
    columns, rows = patch_indices.clamp(min=0).minimum(max_indices).unbind(1)
    indices = (image_offsets[:, None] + rows * widths[:, None])[..., None] + columns[:, None]
    patches = space.values.index_select(0, indices.flatten()).view_as(indices)
    weights = (positions[..., None] - patch_indices[:, :, None, 1:-1]).abs_().neg_().add_(1).clamp_(min=0)
    column_weights, row_weights = weights.unbind(1)
    differences_x = patches[:, 1:-1, 2:] - patches[:, 1:-1, :-2]
    differences_y = patches[:, 2:, 1:-1] - patches[:, :-2, 1:-1]
    return row_weights @ differences_x @ column_weights.mT, row_weights @ differences_y @ column_weights.mT


def _compute_orientation_votes(gradient_x: Tensor, gradient_y: Tensor) -> Tensor:
    """(K, 8, S, S) the magnitude of each gradient (K, S, S), divided linearly between two orientation bins."""
    magnitudes = torch.hypot(gradient_x, gradient_y)[:, None]
    positions = torch.atan2(gradient_y, gradient_x).mul_(ORIENTATION_BIN_COUNT / math.tau)[:, None]
    lower_bins = positions.floor()
    upper_votes = positions.sub_(lower_bins).mul_(magnitudes)
    # The bin count is a power of 2, so the bit mask is a faster modulo.
    indices = lower_bins.long().bitwise_and_(ORIENTATION_BIN_COUNT - 1)
    votes = magnitudes.new_zeros(len(magnitudes), ORIENTATION_BIN_COUNT, *magnitudes.shape[2:])
    votes.scatter_(1, indices, magnitudes.sub_(upper_votes))
    return votes.scatter_(1, indices.add_(1).bitwise_and_(ORIENTATION_BIN_COUNT - 1), upper_votes)
