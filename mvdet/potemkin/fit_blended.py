"""Fitting a blended model: carve a solid from the outlines, split its surface into facets, and refine their motion."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.ndimage import distance_transform_edt
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, interpolate, one_hot

from mvdet.geometry.clustering import kmeans, nearest
from mvdet.geometry.homography import affine, decompose, invert
from mvdet.geometry.outlines import nearest_inside
from mvdet.potemkin.bins import mirror_bins, projections, turn_between, upright_rotation
from mvdet.potemkin.blended import BlendedModel, outline_fields
from mvdet.potemkin.frames import CROP, REACH, crop_points
from mvdet.potemkin.hull import Hull
from mvdet.potemkin.refine import refine_facets
from mvdet.potemkin.settings import PotemkinSettings
from mvdet.potemkin.skeleton import register_boxes
from mvdet.potemkin.survey import Survey

SIDE = CROP // 2
"""The surface is sampled on a grid of this side in each bin."""
WINDOW = 32
OVERLAP = 0.3
"""How far a facet's window reaches past the facet, in half box lengths."""


@dataclass(frozen=True)
class Surface:
    """What each of K bins sees of the carved solid."""

    boxes: Tensor
    """(K, 4)"""
    masks: Tensor
    """(K, CROP, CROP) the examples' mean mask, or the solid's where there are none"""
    points: Tensor
    """(K, SIDE², 3)"""
    inside: Tensor
    """(K, SIDE²) bool"""
    parts: Tensor
    """(K, CROP, CROP) int8, carried on past the outline"""
    part_names: tuple[str, ...]

    @classmethod
    def of(cls, survey: Survey, part_count: int, generator: torch.Generator) -> "Surface":
        """Parts spread over the solid from the examples that have labels; without any, they are its k-means cells."""
        examples, seen, rotations = survey.examples, survey.seen, upright_rotation(survey.bins)
        means = survey.mean(examples.masks)
        known = register_boxes(rotations[seen, :2], means, survey.halves)
        hull = Hull.carve(rotations[seen, :2], known, means)
        boxes = hull.boxes(rotations[:, :2]).index_copy_(0, seen, known)
        views = (hull.surface(rotation, box, SIDE) for rotation, box in zip(rotations, boxes, strict=True))
        points, peaks = (torch.stack(both) for both in zip(*views, strict=True))
        masks = interpolate(peaks.view(-1, 1, SIDE, SIDE), CROP, mode="bilinear")[:, 0].index_copy_(0, seen, means)
        masks = masks / masks.amax((1, 2), keepdim=True)
        likely = adaptive_avg_pool2d(masks, SIDE).flatten(1) * peaks
        inside = likely >= 0.3 * likely.amax(1, keepdim=True)
        labels, names = examples.parts[:, ::2, ::2].flatten(1), examples.part_names
        drawn = (labels >= 0) & inside[survey.index]
        if drawn.any():
            step = 1 + int(drawn.sum()) // 8000
            marks, values = points[survey.index][drawn][::step], labels[drawn][::step]
        else:
            marks = kmeans(points[inside][::3], part_count, generator=generator)[0]
            values = torch.arange(len(marks), device=marks.device).char()
            names = tuple(f"part {number + 1}" for number in range(len(marks)))
        parts = torch.full_like(inside, -1, dtype=torch.int8)
        parts[inside] = values[nearest(points[inside], marks)[1][:, 0]]
        parts = parts.view(-1, SIDE, SIDE).repeat_interleave(2, 1).repeat_interleave(2, 2)
        for example in examples.labelled.nonzero()[:, 0].flip(0):
            parts[survey.index[example]] = examples.parts[example]
        spread = np.array([one[nearest_inside(one >= 0)] for one in parts.cpu().numpy()])
        return cls(boxes, masks, points, inside, torch.from_numpy(spread).to(parts.device), names)

    def facets(self, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Each sample's facet (K, SIDE²), -1 outside, and each facet's part (N,). Large parts get more facets."""
        parts = self.parts[:, ::2, ::2].flatten(1).where(self.inside, -1)
        facets = torch.full_like(parts, -1, dtype=torch.long)
        owners: list[int] = []
        for part in parts[self.inside].unique().tolist():
            own = parts == part
            share = max(1, round(count * int(own.sum()) / int(self.inside.sum())))
            centres, members = kmeans(self.points[own], share, generator=generator)
            facets[own] = members + len(owners)
            owners += [part] * len(centres)
        return facets, facets.new_tensor(owners)


def fit_blended(
    survey: Survey,
    fitted: Tensor,
    settings: PotemkinSettings,
    category: str,
    symmetric: bool,
    generator: torch.Generator,
) -> BlendedModel:
    bins, examples = survey.bins, survey.examples
    surface = Surface.of(survey, settings.parts, generator)
    facets, owners = surface.facets(settings.facets, generator)
    members = (facets[:, None] == torch.arange(len(owners), device=bins.device)[:, None]).to(bins.dtype)
    windows = _windows(members, surface.boxes)
    skeleton, spreads = _moments(members.transpose(0, 1).flatten(1), surface.points.flatten(0, 1))
    variances, axes = torch.linalg.eigh(spreads)
    outlines = outline_fields(surface.masks, surface.boxes[:, 2:])
    outlines[survey.seen] = survey.mean(outline_fields(examples.masks, examples.halves))
    # An example labels its own bin; the solid labels the others.
    bare = torch.ones_like(fitted[0]).index_fill_(0, survey.index[examples.labelled], False)
    tensors = {
        "skeleton": skeleton,
        **_plane_motions(surface, windows, skeleton, projections(bins), fitted),
        "extents": axes * (3 * variances.clamp(min=1e-6)).sqrt()[:, None],
        "facade_parts": owners,
        "bins": bins,
        "boxes": surface.boxes,
        "fitted": fitted,
        "usable": fitted,
        "exemplars": torch.cat([examples.parts[examples.labelled], surface.parts.where(surface.masks > 0.5, -1)[bare]]),
        "exemplar_bins": torch.cat([survey.index[examples.labelled], bare.nonzero()[:, 0]]),
        "windows": adaptive_avg_pool2d(windows, WINDOW),
        "areas": members.sum(-1),
        "outlines": _evened(outlines, bins, symmetric) if survey.looks_solid() else outlines[:0],
        "carry": bins.new_ones(*fitted.shape, 2),
        "likeness": _likeness(bins, surface.boxes),
    }
    model = BlendedModel(tensors, category, surface.part_names, symmetric)
    refine_facets(model, survey, outlines, settings.steps, generator)
    if len(model.outlines):
        model.carry = _choose_carry(model)
    return model


@torch.no_grad()
def _choose_carry(model: BlendedModel) -> Tensor:
    """Whether an outline's bumps follow the facets, as wheels do, or keep their place in the box, as shadows do.

    The answer is whichever better predicts the class's own outlines, over the pairs of bins at like elevations.
    """
    options, gains = model.bins.new_tensor([(0, 0.5), (1, 1)]), torch.zeros_like(model.likeness)
    for source, row in enumerate(model.fitted):
        targets = row.nonzero()[:, 0]
        bins, weights = torch.full_like(targets, source), one_hot(targets, len(row)).to(gains)
        flow = model.flow(bins, model.homographies(bins, model.bins[targets], weights)[0])
        for sign, carry in zip((1, -1), options, strict=True):
            made = model.turn_outlines(model.outlines[bins], bins, weights, flow, carry[None])
            gains[source, targets] += sign * (
                (30 * made).sigmoid() - (30 * model.outlines[targets]).sigmoid()
            ).abs().mean((1, 2, 3))
    alike = ((model.bins[:, None, 1] - model.bins[:, 1]).abs() < 10).to(gains)
    return options[(alike @ gains @ alike > 0).long()]


def _moments(weights: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """Means (..., N, D) and covariances (..., N, D, D) of points (..., P, D) under N sets of weights (..., N, P)."""
    weights = weights / weights.sum(-1, keepdim=True).clamp(min=1e-9)
    mean, products = weights @ points, (points[..., :, None] * points[..., None, :]).flatten(-2)
    return mean, (weights @ products).unflatten(-1, (points.shape[-1], -1)) - mean[..., :, None] * mean[..., None, :]


def _windows(members: Tensor, boxes: Tensor) -> Tensor:
    """(K, N, SIDE, SIDE) 1 on each facet (K, N, SIDE²) and near it, fading to 0. Outer facets reach outwards."""
    distances = np.full((*members.shape[:2], SIDE, SIDE), 99.0, np.float32)
    spacings = (boxes[:, 2:].flip(1) * 2 * REACH / SIDE).tolist()
    for view, facet in (members.sum(-1) >= members.sum((1, 2))[:, None] / 200).nonzero().tolist():
        outside = (members[view, facet] == 0).view(SIDE, SIDE).cpu().numpy()
        distances[view, facet] = distance_transform_edt(outside, spacings[view])
    beyond = torch.from_numpy(distances - distances.min(1, keepdims=True)).to(boxes)
    return (2 - 2 * beyond / OVERLAP).clamp(0, 1)


def _plane_motions(
    surface: Surface, windows: Tensor, skeleton: Tensor, cameras: Tensor, fitted: Tensor
) -> dict[str, Tensor]:
    """Each facet moves as the plane that fits its window of the solid does."""
    boxes = surface.boxes[:, None]
    pixels = boxes[..., :2] + boxes[..., 2:] * crop_points(SIDE, boxes)
    mean, spread = _moments(windows.flatten(2) * surface.inside[:, None], torch.cat([pixels, surface.points], -1))
    identity = torch.eye(2, dtype=mean.dtype, device=mean.device)
    moved = cameras[:, None] @ spread[:, None, :, 2:, :2]
    linear = (moved + 1e-4 * identity) @ invert(spread[:, None, :, :2, :2] + 1e-4 * identity)
    # A facet that turns edge-on, or away, has no transform: it is kept as a narrow strip.
    stretches, axes = torch.linalg.eigh((linear + linear.mT) / 2)
    linear = linear + axes * (0.25 - stretches).clamp(min=0)[..., None, :] @ axes.mT
    return {
        "transforms": decompose(affine(linear, torch.zeros_like(linear[..., 0]))) * fitted[..., None, None],
        "shifts": (mean[:, None, :, 2:] - skeleton) @ cameras.mT,
        "anchors": (mean[..., 2:] - skeleton) @ cameras.mT,
    }


def _evened(outlines: Tensor, bins: Tensor, symmetric: bool) -> Tensor:
    """A symmetric class's mirrored view is a second look at each outline, though under other light."""
    twins = mirror_bins(bins)
    return outlines.lerp(
        outlines[twins].flip(-1), 0.25 * ((twins >= 0) & symmetric).to(outlines.dtype).view(-1, 1, 1, 1)
    )


def _likeness(bins: Tensor, boxes: Tensor) -> Tensor:
    """Less of an outline's own character survives a longer turn, or one that changes the box's shape more."""
    aspects = (boxes[:, 2] / boxes[:, 3]).log()
    return (-((turn_between(bins[:, None], bins) / 95) ** 2) - 0.7 * (aspects[:, None] - aspects).abs()).exp()
