"""Cell histograms, normalised for contrast over blocks of 2 × 2 cells."""

import torch
from torch import Tensor
from torch.nn.functional import pad

CLIP = 0.2
NOISE = 16.0
"""A block whose histograms are about this long is flat, and is not stretched to full contrast."""


def block_descriptors(cells: Tensor, inside: Tensor) -> Tensor:
    """Dalal and Triggs' (B, 36, H, W): for the block that starts at each cell, 4 × 9 unsigned orientations, L2-Hys.

    `cells` are (B, 18, H, W), and the result is zero where they are not `inside` (B, H, W) the image.
    """
    unsigned = _unsigned(cells)
    blocks = torch.cat(_corners(pad(unsigned, (0, 1, 0, 1))), 1)
    blocks.mul_(_block_gains(unsigned)[..., 1:, 1:]).clamp_(max=CLIP)
    return blocks.mul_((blocks.square().sum(1, keepdim=True) + 1e-4).rsqrt() * inside[:, None])


def compact_descriptors(cells: Tensor, inside: Tensor) -> Tensor:
    """Felzenszwalb et al.'s (B, 32, H, W): sums over a cell's four blocks, and over its orientations.

    They are 18 signed and 9 unsigned orientations, 4 energies, and a constant that tells the picture from beyond it.
    """
    unsigned = _unsigned(cells)
    histograms = torch.cat([cells, unsigned], 1)
    descriptors = cells.new_zeros(len(cells), 32, *cells.shape[2:])
    for block, gain in enumerate(_corners(_block_gains(unsigned))):
        clipped = (histograms * gain).clamp_(max=CLIP)
        descriptors[:, :27].add_(clipped, alpha=0.5)
        descriptors[:, 27 + block] = clipped[:, :18].sum(1) / 18**0.5
    descriptors[:, 31] = inside
    return descriptors


def _unsigned(cells: Tensor) -> Tensor:
    return cells[:, :9] + cells[:, 9:]


def _block_gains(unsigned: Tensor) -> Tensor:
    """(B, 1, H + 1, W + 1) what brings each block to unit length, from the one that ends at the first cell on."""
    first, *others = _corners(pad(unsigned.square().sum(1, keepdim=True), (1, 1, 1, 1)))
    return (sum(others, first) + NOISE**2).rsqrt()


def _corners(values: Tensor) -> list[Tensor]:
    """The four corners (..., H - 1, W - 1) of every block, column by column."""
    return [values[..., :-1, :-1], values[..., 1:, :-1], values[..., :-1, 1:], values[..., 1:, 1:]]


DESCRIPTORS = {"blocks": (block_descriptors, 36), "compact": (compact_descriptors, 32)}
"""Each function, and its number of channels."""
