"""Histograms of oriented gradients, for cells of 8 pixels."""

import math

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

CELL = 8
ORIENTATIONS = 18
"""Round the whole circle, with centres at 10°, 30° and so on."""
_STEPS = 511
"""Two bytes differ by one of this many amounts."""
_FLAT = _STEPS**2 // 2
"""The row of the votes that stands for no gradient."""
_BAND_PIXELS = 1 << 17
"""A CPU finds this many gradients at a time, which its cache holds."""


def gradient_votes() -> Tensor:
    """(511², 18) how each gradient of a picture of bytes votes: with its length, linearly, for two orientations."""
    steps = torch.arange(_STEPS) - float(_STEPS // 2)
    down, across = torch.cartesian_prod(steps, steps).T[..., None]
    angle = torch.atan2(down, across) * (ORIENTATIONS / math.tau) - 0.5
    lower, length = angle.floor(), torch.hypot(down, across)
    upper_vote = length * (angle - lower)
    orientations = torch.cat([lower, lower + 1], 1).long() % ORIENTATIONS
    votes = torch.zeros(_STEPS**2, ORIENTATIONS)
    return votes.scatter_(1, orientations, torch.cat([length - upper_vote, upper_vote], 1))


def cell_histograms(pictures: Tensor, votes: Tensor, mask: Tensor | None = None) -> Tensor:
    """(B, 18, h, w) for pictures (B, 3, 8h, 8w) in 0..255, which are rounded, and the table of `gradient_votes`.

    Each pixel's strongest channel votes, linearly, for four cells. Pixels outside the bool `mask` (B, 8h, 8w) do not.
    """
    if pictures.is_floating_point():
        pictures = pictures.nan_to_num().round_().clamp_(0, 255).byte()
    count, _, height, width = pictures.shape
    padded = pad(pictures.contiguous(), (1, 1, 1, 1), mode="replicate")
    gradients = pictures.new_full((count, height + CELL, width + CELL), _FLAT, dtype=torch.int32)
    inner = gradients[:, CELL // 2 : -CELL // 2, CELL // 2 : -CELL // 2]
    step = max(1, _BAND_PIXELS // width) if pictures.is_cpu else height
    for top in range(0, height, step):
        inner[:, top : top + step] = _strongest_gradients(padded[:, :, top : top + step + 2].float())
    if mask is not None:
        inner.masked_fill_(~mask, _FLAT)
    rows = _pool(votes, gradients).view(count * (height + CELL), width // CELL * ORIENTATIONS)
    cells = _pool(rows, torch.arange(len(rows), device=rows.device).view(count, height + CELL))
    return cells.view(count, height // CELL, width // CELL, ORIENTATIONS).permute(0, 3, 1, 2)


def _pool(table: Tensor, rows: Tensor) -> Tensor:
    """(... × n, D) sums of the rows (..., 8 (n + 1)) of a table (N, D), each under a tent that is two cells wide."""
    tent = 1 - torch.linspace(0.5 / CELL - 1, 1 - 0.5 / CELL, 2 * CELL, dtype=table.dtype, device=table.device).abs()
    bags = rows.unfold(-1, 2 * CELL, CELL).flatten(0, -2)
    return embedding_bag(bags, table, mode="sum", per_sample_weights=tent.expand_as(bags).contiguous())


def _strongest_gradients(padded: Tensor) -> Tensor:
    """Of pictures (B, 3, H + 2, W + 2), the row of the votes (B, H, W) for each pixel's longest gradient."""
    across, down = padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2], padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]
    energies = (across * across).addcmul_(down, down).unbind(1)
    best, second, third = across.add_(down, alpha=_STEPS).unbind(1)
    # On a CPU, blending by 0 or 1 is several times faster than `where` or `max`.
    longest = energies[0].maximum(energies[1])
    best.lerp_(second, energies[1].gt_(energies[0])).lerp_(third, energies[2].gt_(longest))
    return best.add_(_FLAT)
