"""Upright, extended SURF (Bay, Tuytelaars and Van Gool, 2006). SURF is patented in some countries."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from mvdet.errors import MvdetError
from mvdet.features.base import Extractor, Features
from mvdet.features.batching import get_batch_size
from mvdet.features.hessian import MAX_OCTAVES, Blobs, find_blobs, integral_image
from mvdet.features.keypoints import Keypoints, pad_keypoints, select_strongest

BYTES_PER_PIXEL = 128
BYTES_PER_KEYPOINT = 32_000
CPU_BATCH_PIXEL_COUNT = 1 << 19
CPU_BATCH_KEYPOINT_COUNT = 512


class Surf(Extractor, name="surf"):
    """Fast-Hessian blobs with 128-d descriptors, strongest first. A feature's scale is its box filter's width.

    `threshold` is the least determinant of the Hessian, for grey levels of 0..1 and filters divided by their area.
    """

    dimensions = 128

    def __init__(self, threshold: float = 2e-5, octaves: int = 4, max_features: int = 2000) -> None:
        super().__init__()
        if not (threshold > 0 and 1 <= octaves <= MAX_OCTAVES and max_features > 0):
            raise MvdetError(
                f"SURF got threshold={threshold}, octaves={octaves} and max_features={max_features}; "
                f"give 1 to {MAX_OCTAVES} octaves, and the other two above 0."
            )
        self.threshold, self.octaves, self.max_features = threshold, octaves, max_features

    @torch.no_grad()
    def forward(self, images: Tensor, mask: Tensor | None = None) -> Features:
        """Features of pictures (B, 3, H, W), padded to the longest list; with a mask (B, H, W), only those on it."""
        batch, _, height, width = images.shape
        pixel_count = max(height * width, 1)
        step = get_batch_size(images.device, BYTES_PER_PIXEL * pixel_count, CPU_BATCH_PIXEL_COUNT // pixel_count)
        chunks = []
        for start in range(0, batch, step):
            integral = integral_image(images[start : start + step])
            chunk_mask = None if mask is None else mask[start : start + step].bool()
            blobs = find_blobs(integral, self.octaves, self.threshold, chunk_mask)
            indices, ranks = select_strongest(blobs.picture, blobs.strength, self.max_features)
            blobs = blobs.take(indices)
            keypoints = Keypoints(
                image_indices=blobs.picture + start,
                ranks=ranks,
                positions=blobs.position,
                scales=blobs.size,
                descriptors=describe(integral, blobs),
            )
            chunks.append(keypoints)
        return pad_keypoints(chunks, images, self.dimensions)

    def extract_on(self, images: Tensor, mask: Tensor) -> Features:
        return self(images, mask)


def describe(integral: Tensor, blobs: Blobs) -> Tensor:
    """Unit descriptors (K, 128): for 4 × 4 regions, sums of dx, |dx|, dy and |dy|, each split by the other's sign."""
    sample = torch.arange(20, device=integral.device)
    regions = sample // 5 == sample[:4, None]
    pooling = regions * torch.exp(-((sample - 9.5) / 3.3).square() / 2)
    step = get_batch_size(integral.device, BYTES_PER_KEYPOINT, CPU_BATCH_KEYPOINT_COUNT)
    descriptors = pooling.new_empty(len(blobs.size), 128)

    def pool(values: Tensor) -> Tensor:
        return pooling @ (pooling @ values.flatten(1)).view(4, 20, -1)

    for start in range(0, len(descriptors), step):
        dx, dy = _wavelets(integral, blobs.take(slice(start, start + step)))
        sums = []
        for values, side in (dx, dy.sign()), (dy, dx.sign()):
            for term in values, values.abs():
                total, difference = pool(term), pool(term * side)
                sums += [total - difference, total + difference]
        descriptors[start : start + step] = torch.stack(sums, 2).flatten(0, 2).T
    return normalize(descriptors, dim=-1)


def _wavelets(integral: Tensor, blobs: Blobs) -> tuple[Tensor, Tensor]:
    """Haar responses dx and dy (20, 20, K) around each blob, 0 outside the picture.

    A wavelet is two samples wide, so neighbours share corners: all 800 come from the means of 21 × 21 cells.
    """
    _, height, width = integral.shape
    lines = torch.arange(-10.5, 11, device=integral.device)[:, None] * (blobs.size * (1.2 / 9))
    x = (lines + blobs.position[:, 0]).round_().clamp_(0, width - 1)
    y = (lines + blobs.position[:, 1]).round_().clamp_(0, height - 1)
    row_starts = (blobs.picture.int() * height + y.int()) * width
    corners = integral.view(-1).index_select(0, (row_starts[:, None] + x.int()).view(-1)).view(22, 22, -1)
    widths, heights = x.diff(dim=0), y.diff(dim=0)
    means = corners.diff(dim=0).diff(dim=1).float().div_(widths.clamp(min=1) * heights.clamp(min=1)[:, None])
    inside = (widths[1:] * widths[:-1]).sign_() * (heights[1:] * heights[:-1]).sign_()[:, None]
    falling = (means[1:, 1:] - means[:-1, :-1]).mul_(inside)
    rising = (means[:-1, 1:] - means[1:, :-1]).mul_(inside)
    return falling + rising, falling.sub_(rising)
