"""Detections paired with photos, and judged against their objects by the VOC rule."""

import operator
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Literal

from mvdet.errors import MvdetError
from mvdet.io.files import id_key
from mvdet.io.formats.source import stem_key, written_path
from mvdet.io.records import Annotation, Box, Detection, Photo, PhotoSet, class_key

MATCH_IOU = 0.5
NEAR_IOU = 0.1
Outcome = Literal["hit", "localisation", "duplicate", "confusion", "background"]


@dataclass(frozen=True, eq=False)
class Target:
    """A labelled object in its photo."""

    photo: Photo
    label: Annotation

    @property
    def counts(self) -> bool:
        return not (self.label.difficult or self.label.crowd)


@dataclass(frozen=True)
class Verdict:
    detection: Detection
    photo: Photo
    outcome: Outcome
    target: Target | None = None
    """The object that it hit, repeated, just missed or mistook."""


@dataclass(frozen=True)
class ClassResult:
    """One class's objects and detections."""

    targets: list[Target]
    """The objects that count."""
    verdicts: list[Verdict]
    """Best score first, without the detections of difficult objects and crowds."""
    detections: dict[int, list[Detection]]
    """All of them, by photo id, best score first."""

    @property
    def hits(self) -> dict[Target, Detection]:
        return {v.target: v.detection for v in self.verdicts if v.outcome == "hit" and v.target}

    @property
    def misses(self) -> list[Target]:
        """The objects with no detection on or near them."""
        touched = {verdict.target for verdict in self.verdicts if verdict.outcome in ("hit", "localisation")}
        return [target for target in self.targets if target not in touched]


def shared_area(a: Box, b: Box) -> float:
    width = min(a[0] + a[2], b[0] + b[2]) - max(a[0], b[0])
    height = min(a[1] + a[3], b[1] + b[3]) - max(a[1], b[1])
    return max(width, 0) * max(height, 0)


def iou(a: Box, b: Box) -> float:
    both = shared_area(a, b)
    return both and both / (a[2] * a[3] + b[2] * b[3] - both)


def on_photos(detections: Sequence[Detection], truth: PhotoSet) -> list[Detection]:
    """The detections in the set's photos, each with that photo's id and a class name.

    File names are matched by stem, and by their last folders where stems repeat. Ids serve where there are no names.
    """
    by_stem = defaultdict(list)
    for photo in truth.photos:
        by_stem[stem_key(photo.file_name)].append(photo)
    claims = defaultdict(list)
    for name in {detection.file_name for detection in detections if detection.file_name}:
        ranked = sorted(((_likeness(name, p), p) for p in by_stem.get(stem_key(name), ())), key=lambda pair: pair[0])
        if len(ranked) > 1 and ranked[-1][0] == ranked[-2][0]:
            twins = f"{ranked[-1][1].file_name} or {ranked[-2][1].file_name}"
            raise MvdetError(f"the detections in {name} could belong to {twins}; detect on the set itself")
        if ranked:
            claims[ranked[-1][1].id].append((ranked[-1][0], name))
    ids = {name: number for number, rivals in claims.items() for likeness, name in rivals if likeness == max(rivals)[0]}
    known = {id_key(photo.id): photo.id for photo in truth.photos}
    names = {id_key(number): name for name, number in truth.categories.items()}
    return [
        replace(d, image_id=number, category=d.category or names.get(id_key(d.category_id), str(d.category_id)))
        for d in detections
        if (number := ids.get(d.file_name) if d.file_name else known.get(id_key(d.image_id))) is not None
    ]


def _likeness(name: str, photo: Photo) -> tuple[int, bool]:
    """How many last folders the two paths share, and whether they share their suffix."""
    ours, theirs = written_path(name), written_path(photo.file_name)
    same = map(operator.eq, ours.parts[-2::-1], theirs.parts[-2::-1])
    return sum(takewhile(bool, same)), ours.suffix == theirs.suffix


def judge(detections: Sequence[Detection], truth: PhotoSet, name: str) -> ClassResult:
    """Judges one class's share of what `on_photos` returns."""
    key = class_key(name)
    photos = {photo.id: photo for photo in truth.photos}
    objects = {
        photo.id: [Target(photo, label) for label in photo.annotations if class_key(label.category) == key]
        for photo in truth.photos
    }
    verdicts, by_photo = [], defaultdict(list)
    taken: set[Target] = set()
    for detection in sorted((d for d in detections if class_key(d.category) == key), key=lambda d: -d.score):
        by_photo[detection.image_id].append(detection)
        if verdict := _verdict(detection, photos[detection.image_id], objects[detection.image_id], taken):
            verdicts.append(verdict)
    targets = [target for group in objects.values() for target in group if target.counts]
    return ClassResult(targets, verdicts, dict(by_photo))


def _verdict(detection: Detection, photo: Photo, objects: list[Target], taken: set[Target]) -> Verdict | None:
    box = detection.bbox
    best = max((t for t in objects if not t.label.crowd), key=lambda t: iou(t.label.bbox, box), default=None)
    overlap = iou(best.label.bbox, box) if best else 0
    if best and overlap > MATCH_IOU:
        outcome: Outcome = "duplicate" if best in taken else "hit"
        taken.add(best)
        return Verdict(detection, photo, outcome, best) if best.counts else None
    if any(t.label.crowd and shared_area(t.label.bbox, box) > MATCH_IOU * box[2] * box[3] for t in objects):
        return None
    if overlap >= NEAR_IOU:
        return Verdict(detection, photo, "localisation", best)
    other = max(photo.annotations, key=lambda label: iou(label.bbox, box), default=None)
    if other and iou(other.bbox, box) >= NEAR_IOU:
        return Verdict(detection, photo, "confusion", Target(photo, other))
    return Verdict(detection, photo, "background")
