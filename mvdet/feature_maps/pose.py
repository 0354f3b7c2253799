"""From hypotheses to 3D poses: P3P RANSAC near the voted view, then refinement (section 5).

Each hypothesis comes with its own lens and frame.
"""

from dataclasses import replace

from torch import Tensor

from mvdet.feature_maps.hypotheses import Hypotheses
from mvdet.feature_maps.settings import SearchSettings
from mvdet.geometry.boxes import box_centre, box_of_points, box_size, intersection, overlap
from mvdet.geometry.camera import transform, unproject
from mvdet.geometry.lens import Lens
from mvdet.geometry.matches import Matches, PoseFit
from mvdet.geometry.ransac import ransac_pose
from mvdet.geometry.refine import refine_pose
from mvdet.geometry.viewpoint import view_to_pose, view_to_rotation
from mvdet.render.catalogue import ClassShapes


def fit_poses(hypotheses: Hypotheses, lens: Lens, shapes: ClassShapes, settings: SearchSettings) -> PoseFit:
    """A pose for each hypothesis. Where RANSAC confirms none, the voted view fills the box."""
    cameras = lens.camera
    matches = Matches(hypotheses.points, lens.straighten(hypotheses.pixels), hypotheses.weights, hypotheses.tolerances)
    turned = shapes.hulls @ view_to_rotation(hypotheses.views)[:, None].mT
    outline = _class_mean(box_of_points(turned[..., :2]), hypotheses.labels, shapes)
    depth = cameras[:, 0, 0] * box_size(outline).norm(dim=-1) / box_size(hypotheses.boxes).norm(dim=-1).clamp(min=1)
    ray = unproject(lens.straighten(box_centre(hypotheses.boxes)[:, None]), cameras)[:, 0]
    centre = ray * depth.clamp(min=1.2)[:, None]
    voted = view_to_pose(hypotheses.views, centre)
    fit = ransac_pose(matches, cameras, settings.samples, voted, settings.max_turn)
    fit = replace(fit, translation=fit.translation.where(fit.support[:, None] > 0, centre))
    if settings.refinements == 0:
        return fit
    # A viewpoint is relative to the ray through the object's centre, which is now better known.
    voted = view_to_pose(hypotheses.views, fit.translation)
    trust = settings.trust * hypotheses.weights.sum(1)
    return refine_pose(matches, cameras, fit.rotation, fit.translation, settings.refinements, voted, trust)


def heed_boxes(hypotheses: Hypotheses, fit: PoseFit, lens: Lens, frame: Tensor, shapes: ClassShapes) -> PoseFit:
    """Move halfway to the distance at which the shape fills its box, unless the two differ as for a hidden object."""
    projected = intersection(shape_boxes(hypotheses.labels, fit, lens, shapes), frame)
    ratio = box_size(projected).norm(dim=-1) / box_size(hypotheses.boxes).norm(dim=-1).clamp(min=1)
    ratio = ratio.where(overlap(projected, hypotheses.boxes) > 0.75, 1)
    return replace(fit, translation=fit.translation * (1 + ratio[:, None]) / 2)


def shape_boxes(labels: Tensor, fit: PoseFit, lens: Lens, shapes: ClassShapes) -> Tensor:
    """(H, 4) the mean box of each class's projected meshes, which is far tighter than that of its 3D box."""
    seen = lens.project(transform(shapes.hulls.flatten(0, 1), fit.rotation, fit.translation))
    return _class_mean(box_of_points(seen.unflatten(1, shapes.hulls.shape[:2])), labels, shapes)


def _class_mean(boxes: Tensor, labels: Tensor, shapes: ClassShapes) -> Tensor:
    """(H, 4) from each hypothesis's box of every mesh (H, M, 4)."""
    members = (labels[:, None] == shapes.labels)[..., None]
    return boxes.where(members, 0).sum(1) / members.sum(1)
