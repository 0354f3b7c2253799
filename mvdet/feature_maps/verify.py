"""Geometry has the last word: the pose fit scores and boxes the hypotheses, and one is kept for each object."""

from dataclasses import replace

from torch import Tensor

from mvdet.feature_maps.album import Album
from mvdet.feature_maps.hypotheses import Hypotheses
from mvdet.feature_maps.merge import discount_parts, kinds, merge_parts, suppress
from mvdet.feature_maps.pose import fit_poses, shape_boxes
from mvdet.feature_maps.settings import SearchSettings
from mvdet.geometry.boxes import box_area, contains, intersection, overlap
from mvdet.geometry.matches import PoseFit
from mvdet.render.catalogue import ClassShapes

EVEN_ODDS = 0.34
STEEPNESS = 6.0
"""The evidence at which a detection on a real photo is as often right as wrong, and how fast the odds grow with it."""


def calibrate(evidence: Tensor) -> Tensor:
    """Roughly the chance that a detection is right."""
    odds = (evidence / EVEN_ODDS) ** STEEPNESS
    return odds / (1 + odds)


def distinct(found: Hypotheses, album: Album) -> Hypotheses:
    """Within their photos, and without near copies."""
    found = replace(found, boxes=intersection(found.boxes, album.frames[found.photos]))
    scores = found.scores * (box_area(found.boxes) >= 1)
    return found[suppress(found.boxes, scores, kinds(found.photos, found.labels), 0.7)]


def rank_objects(found: Hypotheses) -> tuple[Tensor, Tensor]:
    """The index of one hypothesis for each object, and its calibrated score."""
    kept = suppress(found.boxes, found.scores, kinds(found.photos, found.labels), 0.45)
    return kept, calibrate(discount_parts(*(x[kept] for x in (found.boxes, found.scores, found.labels, found.photos))))


def verify(
    found: Hypotheses, album: Album, shapes: ClassShapes, settings: SearchSettings
) -> tuple[Hypotheses, PoseFit]:
    """For votes with position: a true object's shape, in its fitted pose, projects to the box that was voted for."""
    found = distinct(found, album)
    lens = album.lenses[found.photos]
    fit = fit_poses(found, lens, shapes, settings)
    projected = intersection(shape_boxes(found.labels, fit, lens, shapes), album.frames[found.photos])
    agreement = overlap(found.boxes, projected)
    boxes = found.boxes.lerp(projected, 0.6 * agreement[:, None])
    found = replace(found, boxes=boxes, scores=found.scores * agreement.sqrt())
    kept, scores = rank_objects(found)
    return replace(found[kept], scores=scores), fit[kept]


def separate(
    found: Hypotheses, album: Album, shapes: ClassShapes, settings: SearchSettings
) -> tuple[Hypotheses, PoseFit]:
    """For votes without position, where objects in like poses share a maximum: fit, remove what is explained, repeat.

    Boxes are the projected shape's, and scores come from the inliers.
    """
    rounds, fits, lens, frame = [], [], album.lenses[found.photos], album.frames[found.photos]
    for _ in range(settings.instances):
        fit = fit_poses(found, lens, shapes, settings)
        boxes = intersection(shape_boxes(found.labels, fit, lens, shapes), frame)
        # A feature is matched with several points of the shape, but supports a pose once.
        twins = (found.pixels[:, :, None] == found.pixels[:, None]).all(-1) & fit.inliers[:, None]
        support = (found.weights * fit.inliers / twins.sum(-1).clamp(min=1)).sum(1) * (box_area(boxes) >= 1)
        rounds.append(replace(found, boxes=boxes, scores=support / (support + 1)))
        fits.append(fit)
        found = replace(found, weights=found.weights * ~(contains(boxes, found.pixels) & (support[:, None] > 0)))
    found, fit = Hypotheses.join(rounds), PoseFit.join(fits)
    kept, boxes = merge_parts(found.boxes, found.scores, kinds(found.photos, found.labels), fit.rotation)
    return replace(found[kept], boxes=boxes), fit[kept]
