"""The best placing of a k-fan's parts round every cell."""

import torch
from torch import Tensor
from torch.nn.functional import pad

IMPOSSIBLE = -1e4
"""The score of a part that does not fit on the map."""
REFINED = 256
"""At how many of a bin's best places a 2-fan tries every place of its second reference part."""


def distance_transform(scores: Tensor, variances: Tensor, play: int) -> Tensor:
    """The most (..., H, W) of scores[p + d] − Σ d² / 2 variances, over moves d of up to `play` cells along each axis.

    `variances` (..., 2) are along y and x. The transform is separable, and each step moves whole maps.
    """
    for axis, dim in enumerate((-2, -1)):
        best, length, stiffness = scores.clone(), scores.shape[dim], 0.5 / variances[..., axis, None, None]
        for move in range(1, min(play, length - 1) + 1):
            moved = scores - stiffness * move**2
            for to, start in ((0, move), (move, 0)):
                best.narrow(dim, to, length - move).clamp_(min=moved.narrow(dim, start, length - move))
        scores = best
    return scores


def moves(play: int, device: torch.device) -> Tensor:
    """(M, 2) every move along y and x, row by row."""
    steps = torch.arange(-play, play + 1, device=device)
    return torch.cartesian_prod(steps, steps)


def best_placing(
    scores: Tensor, anchors: Tensor, variances: Tensor, leans: Tensor, k: int, play: int, reach: tuple[int, int]
) -> Tensor:
    """The log-likelihood ratio (B, K, H, W) of the best placing, for parts that score (B, K, P, H, W) at each cell.

    Part 0 lies at its anchor (K, P, 2) from the window's centre, at most `reach` away. The others are Gaussian about
    theirs, with `variances` (K, P, 2). With k = 2, a move of part 1 shifts the later parts' means by `leans` times it.
    """
    (count, bins, parts, height, width), device = scores.shape, scores.device
    spread = distance_transform(scores[:, :, k:], variances[:, k:], play)
    border = [extent + play for extent in reach]
    maps = pad(torch.cat([scores[:, :, :k], spread], 2), (border[1], border[1], border[0], border[0]), value=IMPOSSIBLE)
    rows, columns = anchors[..., 0] + border[0], anchors[..., 1] + border[1]
    each_bin, each_part = torch.arange(bins, device=device)[:, None], torch.arange(parts, device=device)
    totals = maps.unfold(3, height, 1).unfold(4, width, 1)[:, each_bin, each_part, rows, columns].sum(2)
    if k == 2:
        places = totals.flatten(2).topk(min(REFINED, height * width)).indices
        tried, stride = moves(play, device), maps.shape[-1]
        shifts = (leans[:, :, None] * tried).round().long().clamp(-play, play)
        offsets = (rows[..., None] + shifts[..., 0]) * stride + columns[..., None] + shifts[..., 1]
        index = (places // width * stride + places % width)[:, :, None, :, None] + offsets[:, :, None]
        found = maps.flatten(3).gather(3, index.flatten(3)).view_as(index).sum(2)
        costs = (tried.square() / (2 * variances[:, 1, None])).sum(-1)
        totals = (
            totals.flatten(2).scatter(2, places, (found - costs[:, None]).amax(-1)).view(count, bins, height, width)
        )
    return totals - (2 * torch.pi * variances[:, 1:]).log().sum((1, 2))[:, None, None] / 2
