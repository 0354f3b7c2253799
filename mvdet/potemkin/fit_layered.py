"""Fitting the paper's model to part-labelled examples (sections 3.2 and 4.2)."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mvdet.geometry.boxes import box_centre, box_of_points, box_size
from mvdet.geometry.homography import affine, compose, decompose
from mvdet.geometry.outlines import convex_hull, moments
from mvdet.io.mesh_record import Material
from mvdet.potemkin.bins import projections, turn_between, upright_rotation
from mvdet.potemkin.examples import Examples, render_objects
from mvdet.potemkin.frames import REACH
from mvdet.potemkin.layered import LayeredModel
from mvdet.potemkin.layers import whole_parts
from mvdet.potemkin.primitives import PRIMITIVES, generic_transforms, primitive_boxes
from mvdet.potemkin.refine import refine_layers
from mvdet.potemkin.selection import log_probabilities, posterior, select_basis
from mvdet.potemkin.settings import PotemkinSettings
from mvdet.potemkin.shapes import Shapes, observe_transforms
from mvdet.potemkin.skeleton import centroid_statistics, fit_extents, register_boxes, solve_skeleton
from mvdet.potemkin.survey import Survey
from mvdet.render.shapes.solids import box_mesh, join, painted

SHAPE_WEIGHT = 5.0
"""A part's shape is measured far more surely than the transform between two of its outlines."""
MAX_OBSERVED = 120
"""The most pairs of views that vote for the primitives."""


@dataclass(frozen=True)
class Layout:
    """Where the N parts of E examples lie, in the S bins that have examples."""

    regions: Tensor
    """(E, N, G, G) bool"""
    weights: Tensor
    """(E, N) how far each region can be trusted"""
    boxes: Tensor
    """(S, 4)"""
    means: Tensor
    """(S, N, 2) centroids; the projected skeleton point for a part that the bin does not show"""
    covariances: Tensor
    """(S, N, 2, 2) of each part's region"""
    skeleton: Tensor
    """(N, 3)"""

    @classmethod
    def of(cls, survey: Survey) -> "Layout":
        """Section 7's first extension: a first skeleton tells which parts hide which, and hidden ones count less."""
        labels = survey.examples.parts
        visible = labels[:, None] == torch.arange(len(survey.examples.part_names), device=labels.device)[:, None, None]
        areas = visible.sum((2, 3)).float()
        shown = (areas / areas.where(areas > 0, torch.nan).nanmedian(0).values.nan_to_num(1)).clamp(max=1)
        rough = cls._solve(survey, visible, shown)
        depths = (upright_rotation(survey.examples.views)[:, 2] @ rough.skeleton.T).cpu().numpy()
        wholes = torch.from_numpy(np.array(list(map(whole_parts, labels.cpu().numpy(), depths))))
        hulls = np.array([[convex_hull(one) if one.any() else one for one in parts] for parts in wholes.numpy()])
        unhidden = areas / wholes.sum((2, 3)).clamp(min=1).to(areas)
        return cls._solve(survey, torch.from_numpy(hulls).to(labels.device), shown * unhidden**2)

    @classmethod
    def _solve(cls, survey: Survey, regions: Tensor, weights: Tensor) -> "Layout":
        cameras, count = projections(survey.bins[survey.seen]), len(survey.seen)
        centroids, spreads = (
            torch.stack(both) for both in zip(*(moments(one.float()) for one in regions), strict=True)
        )
        centroids, mass = REACH * centroids, survey.mean(weights)
        in_box = centroid_statistics(centroids, weights, survey.slots, count)[0]
        boxes = register_boxes(cameras, survey.mean(survey.examples.masks), survey.halves, (in_box, mass))
        centre, half = boxes[survey.slots, None].split(2, -1)
        means, precisions = centroid_statistics(centre + half * centroids, weights, survey.slots, count)
        skeleton = solve_skeleton(cameras, means, precisions)
        spreads = REACH**2 * half[..., None] * spreads * half[..., None, :] * weights[..., None, None]
        covariances = survey.mean(spreads) / mass[..., None, None].clamp(min=1e-6)
        return cls(
            regions, weights, boxes, means.where(mass[..., None] > 0, skeleton @ cameras.mT), covariances, skeleton
        )


def fit_layered(
    survey: Survey,
    fitted: Tensor,
    settings: PotemkinSettings,
    category: str,
    symmetric: bool,
    generator: torch.Generator,
) -> LayeredModel:
    bins, seen, layout = survey.bins, survey.seen, Layout.of(survey)
    choices, extents, transforms = choose_primitives(survey, layout, fitted, settings, generator)
    cameras = projections(bins[seen])
    residuals = (layout.means - layout.skeleton @ cameras.mT) * (2 * survey.mean(layout.weights)).clamp(max=1)[
        ..., None
    ]
    anchors = bins.new_zeros(len(bins), len(choices), 2).index_copy_(0, seen, residuals)
    # A bin without examples takes its box and its exemplar from the parts' extents.
    boxes, sketches = _box_views(layout.skeleton, extents, bins)
    boxes[:, 2:] *= (layout.boxes[:, 2:] / boxes[seen, 2:]).mean(0)
    boxes[seen] = layout.boxes
    unseen = torch.ones_like(fitted[0]).index_fill_(0, seen, False).nonzero()[:, 0]
    shifts = anchors.repeat(len(bins), 1, 1, 1)
    if settings.variant == "global":
        # The strongest start for one homography takes box to box.
        stretch, grid = layout.boxes[:, 2:] / layout.boxes[:, None, 2:], (seen[:, None], seen)
        transforms[grid] = decompose(affine(stretch.diag_embed(), 0 * stretch))[:, :, None]
        lands = layout.boxes[:, :2] + stretch * (layout.means - layout.boxes[:, None, :2])
        shifts[grid] = lands[:, :, None] - layout.skeleton @ cameras.mT
    tensors = {
        "skeleton": layout.skeleton,
        "transforms": transforms,
        "shifts": shifts,
        "anchors": anchors,
        "extents": extents,
        "facade_parts": torch.arange(len(choices), device=bins.device),
        "bins": bins,
        "boxes": boxes,
        "fitted": fitted,
        "usable": fitted,
        "exemplars": torch.cat([survey.examples.parts, sketches[unseen]]),
        "exemplar_bins": torch.cat([survey.index, unseen]),
    }
    names = ["{} {}/{}".format(*PRIMITIVES[choice]) for choice in choices.tolist()]
    model = LayeredModel(tensors, category, survey.examples.part_names, symmetric, names)
    refine_layers(model, survey, settings.steps, generator)
    return model


def choose_primitives(
    survey: Survey, layout: Layout, fitted: Tensor, settings: PotemkinSettings, generator: torch.Generator
) -> tuple[Tensor, Tensor, Tensor]:
    """Eq. 4 to 8: each part's most probable primitive (N,), its extent (N, 3, 3) and its transforms (K, K, N, 6)."""
    bins, parts = survey.bins, layout.weights.shape[1]
    pairs = survey.pairs(fitted) or survey.pairs(turn_between(bins[:, None], bins) <= 135.5)
    # Different objects in two views say less than one object does, but more than nothing.
    pairs = pairs or _bin_pairs(survey)
    kept = torch.randperm(len(pairs), generator=generator)[:MAX_OBSERVED]
    first, second = torch.tensor(pairs)[kept].to(bins.device).T
    source, target = survey.index[first], survey.index[second]
    needed = fitted.clone()
    needed[source, target] = needed[target, source] = True
    generic = generic_transforms(bins, needed, settings.cache)
    options = 1 if settings.variant == "basic" else len(PRIMITIVES)
    mean, deviation = (values[source, target, None, :options] for values in (generic.mean, generic.deviation))

    # An outline can be matched in more ways than one, so each primitive proposes the match nearest its own.
    halves = REACH * layout.boxes[survey.slots, 2:].repeat_interleave(parts, 0)
    shapes = Shapes.of(layout.regions.flatten(0, 1).float(), halves)
    numbers = torch.arange(parts, device=bins.device).repeat_interleave(options)
    starts = compose(mean.expand(-1, parts, -1, -1))[..., :2, :2].flatten(1, 2)
    observed = torch.stack([
        observe_transforms(shapes[a * parts + numbers], shapes[b * parts + numbers], start).view(parts, options, 6)
        for a, b, start in zip(first, second, starts, strict=True)
    ]).nan_to_num(0, 0, 0)  # fmt: skip
    weights = layout.weights[first] * layout.weights[second]
    terms = log_probabilities(observed, mean, deviation, settings.prior_count)
    # The floor keeps one failed match from ruling a primitive out.
    likelihood, prior = ((term.clamp(min=-10) * _capped(weights)[..., None]).sum(0) for term in terms)
    # The transforms between two views leave many primitives open, which the parts' own shapes tell apart.
    showings = torch.zeros_like(layout.means[..., 0]).index_add_(0, survey.slots, layout.weights)
    boxes = primitive_boxes()[:options].to(bins)
    extents, evidence = fit_extents(projections(bins[survey.seen]), layout.covariances, _capped(showings), boxes)
    basis = select_basis(likelihood, settings.basis) if settings.basis else list(range(options))
    choices = source.new_tensor(basis)[(likelihood + prior + SHAPE_WEIGHT * evidence)[:, basis].argmax(1)]

    own = torch.arange(parts, device=bins.device), choices
    transforms, observed, extents = generic.mean[:, :, choices], observed[:, *own], extents[own]
    # A part that no example shows takes up no room.
    extents = extents.where(showings.any(0)[:, None, None], 1e-3 * extents)
    for a, b in set(zip(source.tolist(), target.tolist(), strict=True)):
        same = (source == a) & (target == b)
        transforms[a, b] = posterior(
            transforms[a, b], observed[same].transpose(0, 1), weights[same].T, settings.prior_count
        )
    return choices, extents, transforms


def _capped(weights: Tensor) -> Tensor:
    """Weights (S, N) that sum to 2 at most: all views of a part share the ways in which it is no box."""
    return weights * (2 / weights.sum(0).clamp(min=2))


def _bin_pairs(survey: Survey) -> list[tuple[int, int]]:
    """Each example with one from the nearest other bin."""
    views = survey.bins[survey.index]
    turns = turn_between(views[:, None], views)
    return list(enumerate(turns.where(survey.index[:, None] != survey.index, 360).argmin(1).tolist()))


def _box_views(skeleton: Tensor, extents: Tensor, bins: Tensor) -> tuple[Tensor, Tensor]:
    """What bins (K, 3) see of the parts' boxes: the whole's box (K, 4), and the labels (K, CROP, CROP) in it."""
    cubes = [painted(box_mesh((2, 2, 2)), Material(), str(part)) for part in range(len(skeleton))]
    mesh = join([cube.moved(*place) for cube, *place in zip(cubes, extents.cpu(), skeleton.cpu(), strict=True)])
    corners, views = box_of_points(mesh.vertices @ projections(bins.cpu()).mT), render_objects(mesh, bins.cpu())
    boxes = torch.cat([box_centre(corners), box_size(corners) / 2], 1)
    return boxes.to(bins), Examples.of(views, (), ()).parts.to(bins.device)
