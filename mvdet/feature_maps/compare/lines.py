"""Short lines across a rendering's edges, and how well the photo matches at each shift along them."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, grid_sample, max_pool2d, pad

from mvdet.render.rendering import Rendering

LINES = 160
CELL = 4
"""Each square of this many pixels gives one line at most."""
HALF = 3
"""Pixels of a rendering that are compared on either side of an edge."""
COLOUR_BINS = 12
NOISE = 0.02
"""Differences of colour below this are no evidence."""


@dataclass(frozen=True)
class Lines:
    """K lines in each of N crops."""

    points: Tensor
    """(N, K, 3) on the shape"""
    across: Tensor
    """(N, K, 2) unit vectors"""
    weights: Tensor
    """(N, K) in 0..1"""
    matches: Tensor
    """(N, K, 2 reach + 1) about 1 where the photo shows that edge, and 0 where it shows nothing like it"""

    @property
    def shifts(self) -> Tensor:
        """(2 reach + 1,) in pixels"""
        return torch.arange(self.matches.shape[-1], device=self.matches.device) - self.matches.shape[-1] // 2

    def match_at(self, offsets: Tensor) -> Tensor:
        """(N,) the mean match, with the edges this far (N, K) along their lines."""
        matches = (self.matches * (1 - (self.shifts - offsets[..., None]).abs()).clamp(min=0)).sum(-1)
        return (matches * self.weights).sum(1) / self.weights.sum(1).clamp(min=1)


def find_lines(shot: Rendering, photo: Tensor, seen: Tensor, reach: int) -> Lines:
    """For renderings in plain light, crops (N, 3, S, S), and where (N, 1, S, S) votes saw the objects in them."""
    inside, shown = shot.mask[:, None].float(), 0.1 + 0.9 * seen
    lit = _relit(shot, photo, inside * shot.alpha * shown)
    looks = torch.cat([shot.alpha, 2 * lit * inside, shot.normals / 4], 1)
    dx, dy = _slopes(looks)
    # Only the outline's own slope counts at the outline, where the others fall to the nothing outside.
    core = -max_pool2d(-inside, 3, 1, 1)
    gate = torch.cat([inside, core.expand(-1, 6, -1, -1)], 1)
    dx, dy = dx * gate, dy * gate
    xx, yy, xy = ((first * second).sum(1, keepdim=True) for first, second in ((dx, dx), (dy, dy), (dx, dy)))
    moments, strength = _smooth(torch.cat([xx - yy, 2 * xy], 1)), (xx + yy).sqrt()
    best, where = max_pool2d(strength, CELL, return_indices=True)
    best, chosen = best.flatten(1).topk(LINES)
    where = where.flatten(1).gather(1, chosen)

    def at(maps: Tensor) -> Tensor:
        return maps.flatten(2).take_along_dim(where[:, None], 2).mT

    angle = torch.atan2(at(moments)[..., 1], at(moments)[..., 0]) / 2
    across, side = torch.stack([angle.cos(), angle.sin()], -1), photo.shape[-1]
    pixels = torch.stack([where % side, where // side], -1) + 0.5
    drawn = _along(torch.cat([shot.alpha, strength, lit], 1), pixels, across, HALF)
    maps = torch.cat([_own_colour(photo, inside, shown), photo, *_slopes(photo)], 1)
    met = _along(maps, pixels, across, reach + HALF)
    # The outline parts the object's colours from others; any edge is an edge; and shading and markings look alike.
    matches = (
        _step_match(drawn[:, :, 0], met[:, :, 0])
        + 0.7 * _step_match(_peaked(drawn[:, :, 1]), _edges(met[:, :, 4:], across))
        + 0.6 * _shading_match(drawn[:, :, 2:], met[:, :, 1:4], drawn[:, :, 0] ** 4)
    )
    weights = best / (best + 0.05) * (0.3 + 1.4 * at(seen)[..., 0]).clamp(max=1)
    return Lines(at(shot.xyz), across, weights, matches)


def _relit(shot: Rendering, photo: Tensor, weights: Tensor) -> Tensor:
    """The rendering (N, 3, S, S) in the light and the colours that explain the photo best."""
    basis = torch.cat([shot.colour, shot.colour.mean(1, keepdim=True) * shot.normals], 1).flatten(2)
    weights, photo = weights.flatten(2), photo.flatten(2)
    weights = weights / weights.sum(2, keepdim=True).clamp(min=1)
    basis, mean = basis - (basis * weights).sum(2, keepdim=True), (photo * weights).sum(2, keepdim=True)
    # While the two are out of line, markings explain little. The prior keeps them as the mesh has them.
    prior = 0.002 * torch.eye(6, device=photo.device)
    gains = torch.linalg.solve_ex(basis * weights @ basis.mT + prior, basis * weights @ photo.mT + 0.7 * prior[:, :3])
    return (gains.result.mT @ basis + mean).view_as(shot.colour)


def _own_colour(photo: Tensor, inside: Tensor, shown: Tensor) -> Tensor:
    """(N, 1, S, S) the chance that each pixel's colour is the object's, from those inside and outside the outline."""
    red, green, blue = photo.unbind(1)
    total = red + green + blue
    axes = (total / 3).sqrt(), 0.5 + 1.3 * (red - green) / (total + 0.2), 0.5 + 0.8 * (total - 3 * blue) / (total + 0.2)
    first, second, third = ((axis * COLOUR_BINS).long().clamp(0, COLOUR_BINS - 1) for axis in axes)
    bins = ((first * COLOUR_BINS + second) * COLOUR_BINS + third).flatten(1)[:, None].expand(-1, 2, -1)
    near = _smooth(_smooth(inside))
    sides = torch.cat([near**3 * shown, (1 - near) ** 3], 1).flatten(2)
    counts = sides.new_zeros(len(photo), 2, COLOUR_BINS**3).scatter_add_(2, bins, sides)
    shares = (counts / counts.sum(2, keepdim=True).clamp(min=1) + 2e-4).gather(2, bins)
    return (shares[:, 0] / shares.sum(1)).view_as(inside)


def _edges(slopes: Tensor, across: Tensor) -> Tensor:
    """(N, K, L) in 0..1: edges that cross the lines squarely, from the slopes in x and then y (N, K, 6, L)."""
    crossing = (slopes[:, :, :3] * across[..., :1, None] + slopes[:, :, 3:] * across[..., 1:, None]).square().sum(2)
    total = slopes.square().sum(2)
    return (2 * crossing - total).clamp(min=0) / (total + total.mean(-1, keepdim=True) + NOISE**2)


def _peaked(strength: Tensor) -> Tensor:
    return strength / (strength.amax(-1, keepdim=True) + 0.02)


def _step_match(drawn: Tensor, seen: Tensor) -> Tensor:
    """How much of the variation in `drawn` (N, K, W) is found at each shift along `seen` (N, K, L)."""
    drawn = drawn - drawn.mean(-1, keepdim=True)
    return _slide(drawn, seen) / (drawn.square().sum(-1, keepdim=True) + 0.2)


def _shading_match(drawn: Tensor, seen: Tensor, weights: Tensor) -> Tensor:
    """The correlation of colours (N, K, 3, W) with (N, K, 3, L) at each shift, over the object's own pixels."""
    weights = (weights / weights.sum(-1, keepdim=True).clamp(min=1))[:, :, None]
    drawn = drawn - (drawn * weights).sum(-1, keepdim=True)
    spread = (_slide(weights, seen.square()) - _slide(weights, seen).square()).sum(2).clamp(min=0)
    own = (drawn.square() * weights).sum((2, 3))[..., None]
    return _slide(drawn * weights, seen).sum(2) / ((own + NOISE**2) * (spread + NOISE**2)).sqrt()


def _slide(kernels: Tensor, values: Tensor) -> Tensor:
    """Each kernel (..., W) times its values (..., L) at every shift: (..., L - W + 1)."""
    return (values.unfold(-1, kernels.shape[-1], 1) * kernels[..., None, :]).sum(-1)


def _along(maps: Tensor, pixels: Tensor, across: Tensor, reach: int) -> Tensor:
    """Maps (N, C, S, S) sampled along lines: (N, K, C, 2 reach + 1)."""
    steps = torch.arange(-reach, reach + 1, device=maps.device)[:, None]
    grid = (pixels[:, :, None] + steps * across[:, :, None]) * (2 / maps.shape[-1]) - 1
    return grid_sample(maps, grid, padding_mode="border", align_corners=False).transpose(1, 2)


def _slopes(maps: Tensor) -> tuple[Tensor, Tensor]:
    maps = pad(maps, (1, 1, 1, 1), mode="replicate")
    dx, dy = maps[..., 2:] - maps[..., :-2], maps[..., 2:, :] - maps[..., :-2, :]
    return (
        (dx[..., 2:, :] + dx[..., :-2, :]).add_(dx[..., 1:-1, :], alpha=2) / 8,
        (dy[..., 2:] + dy[..., :-2]).add_(dy[..., 1:-1], alpha=2) / 8,
    )


def _smooth(maps: Tensor) -> Tensor:
    return avg_pool2d(maps, 3, 1, 1)
