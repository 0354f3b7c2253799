"""A class's worst errors, as pictures."""

import math
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from mvdet.errors import MvdetError
from mvdet.evaluation.drawing import draw_detections
from mvdet.evaluation.matching import ClassResult, Target, Verdict, iou
from mvdet.evaluation.poses import PoseError
from mvdet.evaluation.viewpoints import azimuth_gap, flip_kind
from mvdet.io.photos import read_photo, to_image, to_tensor
from mvdet.io.records import Annotation, Detection, Photo

_SIDE = 320
_TRUTH_COLOUR, _ERROR_COLOUR = (0, 229, 255), (255, 140, 0)
"""Blue and orange, which colour-blind readers can tell apart."""


@dataclass(frozen=True)
class Case:
    photo: Photo
    caption: str
    label: Detection | None = None
    """The labelled object, in the form that is drawn."""
    detection: Detection | None = None


def worst_cases(result: ClassResult, pose_errors: dict[Target, PoseError], count: int) -> dict[str, list[Case]]:
    """Up to `count` cases of each kind that occurs."""
    false: dict[object, Verdict] = {}
    for verdict in result.verdicts:
        if verdict.outcome != "hit":
            false.setdefault((verdict.photo.id, verdict.target and verdict.target.label.bbox), verdict)
    misses = sorted(result.misses, key=lambda target: -math.prod(target.label.bbox[2:]))[:count]
    errors = {target: pose_errors[target] for target in result.targets if target in pose_errors}
    groups = {
        "False detections, highest score first": [_false(verdict) for verdict in list(false.values())[:count]],
        "Missed objects, largest first": [Case(t.photo, "missed", _drawn(t.label)) for t in misses],
        "Wrong poses, worst first": _wrong_poses(errors)[:count],
        "Wrong viewpoints, worst first": [] if errors else _wrong_viewpoints(result)[:count],
    }
    return {title: cases for title, cases in groups.items() if cases}


def _drawn(label: Annotation) -> Detection:
    return Detection("", 0, label.category, 0, math.nan, label.bbox)


def _false(verdict: Verdict) -> Case:
    """The fault is in the 2D box, which a 3D one would only hide."""
    found, label = replace(verdict.detection, box3d=None), _drawn(verdict.target.label) if verdict.target else None
    kind = f"confusion with {label.category}" if label and verdict.outcome == "confusion" else verdict.outcome
    overlap = f", IoU\N{NO-BREAK SPACE}{iou(label.bbox, found.bbox):.2f}" if label else ""
    return Case(verdict.photo, f"{kind}: score {found.score:.2f}{overlap}", label, found)


def _wrong_viewpoints(result: ClassResult) -> list[Case]:
    ranked = []
    for target, hit in result.hits.items():
        truth = target.label.azimuth
        if truth is not None and hit.azimuth is not None and flip_kind(truth, hit.azimuth) != "right":
            caption = f"azimuth {hit.azimuth:.0f}°, labelled {truth:.0f}°: score {hit.score:.2f}"
            ranked.append((azimuth_gap(hit.azimuth, truth), Case(target.photo, caption, _drawn(target.label), hit)))
    return [case for _, case in sorted(ranked, key=lambda entry: -entry[0])]


def _wrong_poses(errors: dict[Target, PoseError]) -> list[Case]:
    """Over 15° or a quarter of a diameter off."""
    ranked = []
    for target, error in errors.items():
        shift = error.position / (error.diameter or math.inf)
        if error.estimate and (excess := max(error.degrees / 15, shift / 0.25)) > 1:
            caption = f"{error.degrees:.0f}°" + (f" and {shift:.2f} diameters" if error.diameter else "") + " off"
            label, estimate = _drawn(target.label), error.estimate
            if error.corners is not None and (camera := target.photo.camera):
                pixels = error.corners[..., :2] / error.corners[..., 2:] * (camera.fx, camera.fy) + (
                    camera.cx,
                    camera.cy,
                )
                label, estimate = replace(label, box3d=pixels[0].tolist()), replace(estimate, box3d=pixels[1].tolist())
            ranked.append((excess, Case(target.photo, caption, label, estimate)))
    return [case for _, case in sorted(ranked, key=lambda entry: -entry[0])]


def picture(case: Case) -> Image.Image | None:
    """A square crop around the case, with its label and its detection. None if the photo is not readable."""
    try:
        image = to_image(read_photo(case.photo.path))
    except MvdetError:
        return None
    shown = [(item, colour) for item, colour in ((case.label, _TRUTH_COLOUR), (case.detection, _ERROR_COLOUR)) if item]
    boxes = np.array([item.bbox for item, _ in shown])
    low, high = boxes[:, :2].min(0).clip(0, image.size), (boxes[:, :2] + boxes[:, 2:]).max(0).clip(0, image.size)
    side = round(min(max(1.5 * (high - low).max(), 96), max(image.size)))
    room = np.subtract(image.size, side)
    corner = np.where(room < 0, room / 2, ((low + high - side) / 2).clip(0, room)).round()
    scale = _SIDE / side
    # Padding before resizing would allocate side² pixels, which is gigabytes for an elongated image.
    start = corner.clip(0)
    end = np.minimum(corner + side, image.size)
    visible = image.crop((*start, *end)).resize(((end - start) * scale).round().clip(1).astype(int).tolist())
    canvas = Image.new("RGB", (_SIDE, _SIDE))
    canvas.paste(visible, tuple(((start - corner) * scale).round().astype(int).tolist()))
    crop = to_tensor(canvas)
    for item, colour in shown:
        bbox = (*(np.subtract(item.bbox[:2], corner) * scale), *np.multiply(item.bbox[2:], scale))
        box3d = item.box3d and tuple(map(tuple, np.subtract(item.box3d, corner) * scale))
        crop = draw_detections(crop, [replace(item, bbox=bbox, box3d=box3d)], colour, named=False, stroke=3)
    return to_image(crop)
