"""Images at many scales, cut into cells and packed on one canvas each, so that one convolution searches them all."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad

from mvdet.utils.device import copy_to_device

Size = tuple[int, int]
"""Rows and columns."""


@dataclass(frozen=True)
class Pyramid:
    """The pyramids of B images. Each level is padded to its largest size in the batch, so all share one layout.

    A cell index is an index into a flattened canvas.
    """

    cells: Tensor
    """(B, C, H, W), zero between the levels"""
    levels: Tensor
    """(B, H, W) the level of each cell, or -1"""
    origins: Tensor
    """(L, 2) x and y of each level's first cell"""
    steps: Tensor
    """(B, L, 2) the width and height of each level's cells, in pixels of the image"""
    limits: Tensor
    """(B, 4) each image's width and height, twice"""

    @classmethod
    def from_images(
        cls,
        images: Sequence[Tensor],
        scales: Sequence[Sequence[float]],
        cell_size: int,
        gap: Size,
        compute_cells: Callable[[Tensor, Tensor | None], Tensor],
    ) -> Self:
        """Build the pyramids of a batch. Only the resizing is repeated for each distinct image size.

        Args:
            images: (3, H, W) of any sizes, either all uint8 or all floating-point in 0..1.
            scales: The descending scales of each image.
            cell_size: In pixels.
            gap: The empty cells around each level.
            compute_cells: See `WindowDetector.cells`.
        """
        device = images[0].device
        level_sizes = [compute_level_sizes(*pair, cell_size) for pair in zip(images, scales, strict=True)]
        padded_sizes = compute_padded_sizes(level_sizes)
        corners, canvas_size = _pack(padded_sizes, gap)
        size_table = torch.tensor([[*sizes, *[(0, 0)] * (len(corners) - len(sizes))] for sizes in level_sizes])
        size_table = copy_to_device(size_table, device)

        levels = torch.full((len(images), *canvas_size), -1, device=device)
        cells = None
        for level, (resized, is_padded) in enumerate(_resize_levels(images, level_sizes, cell_size)):
            top, left = corners[level]
            rows, columns = padded_sizes[level]
            region = (..., slice(top, top + rows), slice(left, left + columns))
            pixel_mask = _make_masks(cell_size * size_table[:, level], *resized.shape[2:]) if is_padded else None
            level_cells = compute_cells(resized, pixel_mask)
            if cells is None:
                cells = level_cells.new_zeros(*level_cells.shape[:2], *canvas_size)
            if pixel_mask is None:
                cells[region] = level_cells
                levels[region] = level
            else:
                cell_mask = pixel_mask[:, ::cell_size, ::cell_size]
                cells[region] = level_cells * cell_mask[:, None]
                levels[region].masked_fill_(cell_mask, level)
        assert cells is not None

        extents = copy_to_device(torch.tensor([image.shape[:0:-1] for image in images], dtype=torch.float32), device)
        return cls(
            cells=cells,
            levels=levels,
            origins=copy_to_device(torch.tensor(corners).flip(1), device),
            steps=extents[:, None] / size_table.flip(2).clamp(min=1),
            limits=extents.repeat(1, 2),
        )

    @property
    def inside(self) -> Tensor:
        """(B, H, W) which cells belong to a level"""
        return self.levels >= 0

    def compute_boxes(self, cell_indices: Tensor, shapes: Tensor) -> Tensor:
        """The boxes (B, K, N, 4) around `cell_indices` (B or 1, K or 1, N), clipped to the images.

        `shapes` (K, 2) are their widths and heights in cells.
        """
        image_indices = torch.arange(len(self.levels), device=cell_indices.device)[:, None, None]
        levels = self.levels.flatten(1)[image_indices, cell_indices]
        width = self.levels.shape[2]
        centres = torch.stack([cell_indices % width, cell_indices // width], -1) - self.origins[levels] + 0.5
        steps = self.steps[image_indices, levels]
        corners = [(centres + sign * shapes[:, None] / 2) * steps for sign in (-1, 1)]
        return torch.cat(corners, -1).clamp(min=0).minimum(self.limits[:, None, None])


def compute_level_sizes(image: Tensor, scales: Sequence[float], cell_size: int) -> tuple[Size, ...]:
    """The size in cells of `image` (3, H, W) at each of `scales`."""
    height, width = image.shape[1:]
    return tuple((max(1, round(height * s / cell_size)), max(1, round(width * s / cell_size))) for s in scales)


def compute_padded_sizes(level_sizes: Sequence[Sequence[Size]]) -> list[Size]:
    """The size of each level that holds it for every image of `level_sizes`."""
    levels = zip_longest(*level_sizes, fillvalue=(0, 0))
    return [(max(rows for rows, _ in sizes), max(columns for _, columns in sizes)) for sizes in levels]


def cut_windows(features: Tensor, image_indices: Tensor, cell_indices: Tensor, reach: Size) -> Tensor:
    """The windows (N, D, h, w) of `features` (B, D, H, W) that extend `reach` cells each way from their centres.

    `image_indices` and `cell_indices` are (N,).
    """
    rows = cell_indices // features.shape[3] - reach[0]
    columns = cell_indices % features.shape[3] - reach[1]
    windows = features.unfold(2, 2 * reach[0] + 1, 1).unfold(3, 2 * reach[1] + 1, 1)
    return windows.movedim(1, 3)[image_indices, rows, columns]


def _make_masks(sizes: Tensor, height: int, width: int) -> Tensor:
    """(B, height, width) True in the top left `sizes` (B, 2) rows and columns."""
    rows = torch.arange(height, device=sizes.device) < sizes[:, :1]
    columns = torch.arange(width, device=sizes.device) < sizes[:, 1:]
    return rows[:, :, None] & columns[:, None]


def _resize_levels(
    images: Sequence[Tensor], level_sizes: Sequence[tuple[Size, ...]], cell_size: int
) -> Iterator[tuple[Tensor, bool]]:
    """Yield each level's images (B, 3, h, w) in 0..255, and whether any is padded, which replicates its border."""
    groups = defaultdict[tuple[torch.Size, tuple[Size, ...]], list[int]](list)
    for index, (image, sizes) in enumerate(zip(images, level_sizes, strict=True)):
        groups[image.shape, sizes].append(index)
    resizers = [
        _resize_stack(torch.stack([images[index] for index in indices]), sizes, cell_size)
        for (_, sizes), indices in groups.items()
    ]
    if len(groups) == 1:
        yield from ((resized, False) for resized in resizers[0])
        return
    grouped_indices = torch.tensor([index for indices in groups.values() for index in indices])
    order = copy_to_device(grouped_indices.argsort(), images[0].device)
    for (rows, columns), stacks in zip(compute_padded_sizes(level_sizes), zip_longest(*resizers), strict=True):
        height = rows * cell_size
        width = columns * cell_size
        example = next(stack for stack in stacks if stack is not None)
        padded = [
            example.new_zeros(len(indices), 3, height, width)
            if stack is None
            else pad(stack, (0, width - stack.shape[3], 0, height - stack.shape[2]), mode="replicate")
            for stack, indices in zip(stacks, groups.values(), strict=True)
        ]
        yield torch.cat(padded)[order], True


def _resize_stack(images: Tensor, sizes: Sequence[Size], cell_size: int) -> Iterator[Tensor]:
    """Yield `images` (B, 3, H, W), in 0..255, at each of the descending `sizes` in cells."""
    if images.is_floating_point():
        images = (images * 255).round_().clamp_(0, 255).byte()
    # Only the CPU resizes uint8, and there it is several times faster.
    source = images.contiguous(memory_format=torch.channels_last) if images.is_cpu else images.float()
    for rows, columns in sizes:
        resized = interpolate(source, (rows * cell_size, columns * cell_size), mode="bilinear", antialias=True)
        yield resized
        if 2 * rows * cell_size <= source.shape[2]:
            source = resized


def _pack(sizes: Sequence[Size], gap: Size) -> tuple[list[Size], Size]:
    """The top left corners of levels of falling sizes, each on the first shelf with room, and the canvas's size."""

    def shelve(width: int) -> tuple[list[Size], Size]:
        ends: dict[int, int] = {}
        corners, bottom = [], gap[0]
        for rows, columns in sizes:
            top = next((top for top, end in ends.items() if end + columns + gap[1] <= width), bottom)
            left = ends.get(top, gap[1])
            corners.append((top, left))
            ends[top], bottom = left + columns + gap[1], max(bottom, top + rows + gap[0])
        return corners, (bottom, max(ends.values()))

    widths = [gap[1] + sum(columns + gap[1] for _, columns in sizes[:count]) for count in (1, 2, 3, 4)]
    return min(map(shelve, widths), key=lambda packing: packing[1][0] * packing[1][1])
