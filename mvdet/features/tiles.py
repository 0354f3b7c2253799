"""Dense features of large pictures, tile by tile: attention over a whole one costs the square of its area."""

from collections.abc import Iterable
from math import ceil

from torch import Tensor

from mvdet.features.base import Extractor, Features


def tiling(sides: Iterable[float], tile: int, stride: int | None) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The nearest size that falls into equal tiles of whole patches, and their number along each side."""
    counts = [(side, ceil(side / tile) if stride else 1) for side in sides]
    size = (max(round(side / count / (stride or 1)), 1) * (stride or 1) * count for side, count in counts)
    return tuple(size), tuple(count for _, count in counts)


def extract_tiled(extractor: Extractor, images: Tensor, tiles: tuple[int, ...]) -> Features:
    """The features of pictures (B, 3, H, W) whose size and `tiles` come from `tiling`."""
    down, across = tiles
    if down * across == 1:
        return extractor(images)
    pieces = images.unflatten(3, (across, -1)).unflatten(2, (down, -1)).permute(0, 2, 4, 1, 3, 5).flatten(0, 2)
    features = extractor(pieces)
    grid = features.descriptors.unflatten(1, features.grid).unflatten(0, (len(images), down, across))
    whole = grid.transpose(2, 3).flatten(3, 4).flatten(1, 2)
    return Features.from_map(whole.permute(0, 3, 1, 2), (images.shape[2], images.shape[3]))
