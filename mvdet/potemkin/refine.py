"""Gradient descent on the real views: each example, turned to another view of its instance, should look like it."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, normalize

from mvdet.geometry.homography import affine, compose, invert, map_points, translation
from mvdet.geometry.outlines import blur, sample
from mvdet.potemkin.bins import upright_rotation
from mvdet.potemkin.blended import BlendedModel, blend_facets, outline_fields
from mvdet.potemkin.filling import fill_smoothly, pure_pixels
from mvdet.potemkin.frames import CROP, REACH
from mvdet.potemkin.layered import LayeredModel, paint_layers
from mvdet.potemkin.model import PotemkinModel
from mvdet.potemkin.survey import Survey

SIDE = CROP // 2
"""Views are compared at this size."""
CHUNK = 48
"""Pairs of bins are independent, and so are refined this many at a time."""

Loss = Callable[[Tensor, Tensor, float], Tensor]
"""From the pairs' homographies (P, N, 3, 3), their transforms (P, N, 6) and the share of the steps that is left."""


class _Pairs:
    """P ordered pairs of bins, each with the pairs of examples that show one instance in both."""

    def __init__(self, options: dict[tuple[int, int], list[tuple[int, int]]], device: torch.device) -> None:
        self.source, self.target = torch.tensor(list(options), device=device).T
        self._options = list(options.values())

    def spanned(self, spare: int) -> list[bool]:
        """Which pairs have examples, and not the stand-ins that count from `spare`."""
        return [options[0][0] < spare for options in self._options]

    def draw(self, generator: torch.Generator) -> tuple[list[int], list[int]]:
        """The source examples and the target examples of one instance for each pair."""
        picks = torch.randint(1 << 30, (len(self._options),), generator=generator).tolist()
        drawn = [options[pick % len(options)] for options, pick in zip(self._options, picks, strict=True)]
        return [first for first, _ in drawn], [second for _, second in drawn]


def _chunks(model: PotemkinModel, survey: Survey, spare: int | None = None) -> Iterator[_Pairs]:
    """With `spare`, a pair of bins (a, b) that no instance spans gets the stand-ins `spare + a` and `spare + b`."""
    options: dict[tuple[int, int], list[tuple[int, int]]] = {}
    index = survey.index.tolist()
    for first, second in survey.pairs(model.fitted):
        options.setdefault((index[first], index[second]), []).append((first, second))
    for a, b in model.fitted.nonzero().tolist():
        if spare is not None and a != b:
            options.setdefault((a, b), [(spare + a, spare + b)])
    rows, size = sorted(options.items()), CHUNK if model.bins.is_cpu else 20 * CHUNK
    return (_Pairs(dict(rows[start : start + size]), model.bins.device) for start in range(0, len(rows), size))


def _descend(model: PotemkinModel, pairs: _Pairs, loss: Loss, steps: int, rate: float) -> None:
    """Moves the pairs' rows of the model's transforms and shifts."""
    rows = pairs.source, pairs.target
    transforms, shifts = (table.detach()[rows].requires_grad_() for table in (model.transforms, model.shifts))
    optimiser = torch.optim.Adam([{"params": [transforms]}, {"params": [shifts]}], betas=(0.9, 0.99))
    cameras, boxes = upright_rotation(model.bins[pairs.target])[:, :2], model.boxes[pairs.target]
    for step in range(steps):
        left = 1 - step / steps
        for group, scale in zip(optimiser.param_groups, (3, 0.7), strict=True):
            group["lr"] = scale * rate * (left + 0.02)
        optimiser.zero_grad()
        homographies = model.place(pairs.source, cameras, boxes, transforms, shifts)
        loss(homographies, transforms, left).backward(inputs=[transforms, shifts])
        optimiser.step()
    with torch.no_grad():
        model.transforms[rows], model.shifts[rows] = transforms, shifts


def refine_layers(model: LayeredModel, survey: Survey, steps: int, generator: torch.Generator) -> None:
    """The loss is on the silhouette and the colours, with each part tinted so that it seeks its own place."""
    examples, like = survey.examples, model.bins
    tints = torch.rand(len(model.part_names), 3, generator=generator).to(like)
    pictures = examples.pictures.lerp(tints[examples.parts.long()].permute(0, 3, 1, 2), 0.5)
    depths = upright_rotation(model.bins)[:, 2] @ model.skeleton.detach().T
    to_pixels = affine(torch.eye(2).to(like) * SIDE / (2 * REACH), like.new_full((2,), SIDE / 2))
    frame = like.new_tensor([CROP / SIDE, CROP / SIDE, 1]).diag() @ to_pixels
    layers = model.cut(pictures, examples.parts, frame, model.bins[survey.index])
    from_tiles = invert(frame) @ translation(layers.origins)
    real = avg_pool2d(torch.cat([pictures * examples.masks[:, None], examples.masks[:, None]], 1), CROP // SIDE)

    def loss_of(pairs: _Pairs) -> Loss:
        start = model.transforms.detach()[pairs.source, pairs.target]

        def loss(homographies: Tensor, transforms: Tensor, left: float) -> Tensor:
            first, second = pairs.draw(generator)
            maps = to_pixels @ homographies @ from_tiles[first]
            made = paint_layers(layers, pairs.source.new_tensor(first), maps, depths[pairs.target], (SIDE, SIDE))
            errors = blur(torch.cat([made.colour, made.alpha], 1) - real[second], 0.6 + 1.5 * left)
            drift = (transforms - start).square()
            return errors.square().mean() + 0.002 * drift.mean() + 0.01 * drift[..., 4:].mean()

        return loss

    for pairs in _chunks(model, survey):
        _descend(model, pairs, loss_of(pairs), steps // 2, 0.006)


def refine_facets(
    model: BlendedModel, survey: Survey, outlines: Tensor, steps: int, generator: torch.Generator
) -> None:
    """The loss is on the colours and the outlines; bins that no instance spans have only their mean `outlines`."""
    examples = survey.examples
    colours = fill_smoothly(examples.pictures, pure_pixels(examples.masks > 0.5, 1))
    real = torch.cat([colours, outline_fields(examples.masks, examples.halves)], 1)
    stand_ins = torch.cat([torch.zeros_like(outlines).expand(-1, 3, -1, -1), outlines], 1)
    pictures = avg_pool2d(torch.cat([real, stand_ins]), 2)
    pictures = torch.cat([blur(pictures[:, :3], 1.0), pictures[:, 3:]], 1)
    for pairs in _chunks(model, survey, len(examples)):
        _descend(model, pairs, _facet_loss(model, pairs, pictures, generator), steps, 0.01)


def _facet_loss(model: BlendedModel, pairs: _Pairs, pictures: Tensor, generator: torch.Generator) -> Loss:
    rows, windows = (pairs.source, pairs.target), model.windows[pairs.source]
    # A solid's outline comes from the class, which leaves its facets free to follow the colours. Without colours
    # to follow, the facets fill the outline and are kept stiff.
    spanned = pictures.new_tensor(pairs.spanned(len(pictures) - len(model.bins)))
    outline_weight, stiffness = 1 - (0.82 if len(model.outlines) else 0) * spanned, 10 - 9 * spanned
    first, second = (upright_rotation(model.bins[bins]) for bins in rows)
    with torch.no_grad():
        start = model.place(rows[0], second[:, :2], model.boxes[rows[1]], model.transforms[rows], model.shifts[rows])
    # Whatever the shape, a turn moves no point along its own axis.
    axis = normalize(torch.linalg.cross(first[:, 2], second[:, 2]), dim=1)[:, :, None]
    before, after = ((rotation[:, :2] @ axis).mT[:, None] for rotation in (first, second))
    across = torch.stack([-before[..., 1], before[..., 0]], -1)

    def loss(homographies: Tensor, transforms: Tensor, left: float) -> Tensor:
        sources, targets = pairs.draw(generator)
        points = (2 * torch.rand(len(sources), 192, 2, generator=generator) - 1).to(pictures)
        made = sample(pictures[sources], blend_facets(windows, homographies, 1.1 * points) / REACH)
        real = sample(pictures[targets], 1.1 * points / REACH)
        colour = ((made - real)[:, :3].abs().mean(1) * (real[:, 3] > 0)).mean()
        outline = (outline_weight * ((10 * made[:, 3]).sigmoid() - (10 * real[:, 3]).sigmoid()).abs().mean(1)).mean()

        points = points[:, :48]
        shares, moved = (
            normalize(sample(windows, points / REACH), p=1, dim=1),
            map_points(homographies, points[:, None]),
        )
        apart = moved - (moved * shares[..., None]).sum(1, keepdim=True)
        seams = (shares * (apart.square().sum(-1) + 1e-5).sqrt()).sum(1).mean()
        drift = (shares * (moved - map_points(start, points[:, None])).square().sum(-1)).sum(1).mean()
        back = invert(compose(transforms)[..., :2, :2])
        slid, sheared = (before @ back - after).square().sum((-2, -1)), (across @ back @ after.mT)[..., 0, 0].square()
        bent = stiffness[:, None] * (0.7 * slid + 0.02 * (sheared + transforms[..., 4:].square().mean(-1)))
        return colour + outline + 0.15 * seams + 0.05 * drift + bent.mean()

    return loss
