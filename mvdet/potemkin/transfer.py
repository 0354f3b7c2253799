"""Self-supervised part labels: bend the best exemplar onto an outline (sections 5 and 6.4), then follow the colours."""

import torch
from torch import Tensor
from torch.nn.functional import interpolate, one_hot, pad

from mvdet.geometry.outlines import blur, outline_points, pixel_grid, sample
from mvdet.geometry.shape_context import context_costs, match_outlines, shape_contexts
from mvdet.geometry.thin_plate import ThinPlate
from mvdet.potemkin.filling import fill_smoothly

POINTS = 240
ROUNDS = ((0.4, 1.0), (0.2, 0.2), (0.1, 0.05), (0.06, 0.05))
"""Each round's reach of a match and stiffness of the spline."""


def transfer_parts(picture: Tensor, mask: Tensor, exemplars: Tensor, points: Tensor, part_count: int) -> Tensor:
    """The probabilities (N, G, G) of N parts in a crop: a picture (3, G, G) with a soft mask (G, G).

    `exemplars` (E, G, G) are label crops from about the same view, and `points` (E, POINTS, 2) their outlines.
    """
    spline, errors = _bend(outline_points(mask[None], POINTS).expand_as(points), points)
    side, coarse = len(mask), 32
    grid = pixel_grid(coarse, coarse, mask).flatten(0, 1).expand(len(points), -1, -1)
    moves = interpolate((spline(grid) - grid).mT.unflatten(-1, (coarse, coarse)), side, mode="bilinear")
    places = pixel_grid(side, side, mask) + moves.permute(0, 2, 3, 1)
    regions = one_hot(exemplars.long() + 1, part_count + 1)[..., 1:].permute(0, 3, 1, 2).to(mask.dtype)
    bent = sample(regions, places, "zeros")
    misses = (bent.sum(1) - mask).abs().sum((1, 2)) / mask.sum() + errors
    # The best exemplar counts most, and others as far as they fit nearly as well.
    votes = torch.einsum("e,enyx->nyx", (-misses / (0.6 * misses.min() + 1e-4)).softmax(0), bent)
    return _follow_colours(picture, mask, votes)


def _bend(own: Tensor, others: Tensor) -> tuple[ThinPlate, Tensor]:
    """The splines from an outline (E, P, 2) to others (E, P, 2), and how poorly each fits (E,)."""
    moved, contexts = own, shape_contexts(others)
    for reach, stiffness in ROUNDS:
        costs = context_costs(shape_contexts(moved), contexts)
        matches, weights = match_outlines(moved, others, costs, reach)
        spline = ThinPlate.fit(
            own, torch.lerp(moved, matches, weights[..., None].clamp(max=0.1) * 10), stiffness, weights
        )
        moved = spline(own)
    return spline, costs.amin(-1).mean(-1) + 0.02 * spline.bending()


def _follow_colours(picture: Tensor, mask: Tensor, votes: Tensor) -> Tensor:
    """An outline says little about borders inside it, so these move to where the colour changes."""
    prior = fill_smoothly((votes / votes.sum(0).clamp(min=1e-6))[None], (votes.sum(0) > 0.3)[None])[0]
    prior = 0.7 * blur(prior, 0.6) + 0.3 * blur(prior, 3.0)
    shares, levels = prior, 16
    cells = (picture.clamp(0, 1).sqrt() * (levels - 0.001)).long()
    colours = ((cells[0] * levels + cells[1]) * levels + cells[2]).flatten()
    ties = [
        (-(picture - _shifted(picture, s)).square().sum(0) / 0.001).clamp(min=-30).exp() * _shifted(mask, s)
        for s in _STEPS
    ]
    for _ in range(3):
        counts = prior.new_zeros(len(prior), levels**3).index_add_(1, colours, (shares * mask).flatten(1))
        density = (counts + 0.01) / (counts.sum(1, keepdim=True) + 0.01 * levels**3)
        # Unless it levels off, the density lets a small part of one colour claim that colour from a varied one.
        shares = _normalised(prior * (density / (density + 0.08))[:, colours].view_as(prior))
        for _ in range(6):
            shares = _normalised(
                0.2 * shares + sum(tie * _shifted(shares, s) for tie, s in zip(ties, _STEPS, strict=True))
            )
    return shares


_STEPS = ((0, 1), (0, -1), (1, 0), (-1, 0), (0, 3), (0, -3), (3, 0), (-3, 0))


def _shifted(images: Tensor, step: tuple[int, int]) -> Tensor:
    return pad(images, (step[0], -step[0], step[1], -step[1]))


def _normalised(scores: Tensor) -> Tensor:
    return scores / scores.sum(0).clamp(min=1e-20)
