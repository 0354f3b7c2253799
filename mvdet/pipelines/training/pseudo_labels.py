"""Labels for the user's unlabelled photos: the detections that geometry confirms."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count

import torch
from tqdm import tqdm

from mvdet.errors import MvdetError
from mvdet.feature_maps.learned.outlines import VotedOutline, vote_maps
from mvdet.feature_maps.learned.voter import LearnedVoter
from mvdet.feature_maps.objects import Detector, Objects
from mvdet.feature_maps.voting import VotingDetector
from mvdet.io.records import Annotation, Photo
from mvdet.io.sets import open_photos
from mvdet.io.skipping import skip
from mvdet.io.writers.base import corner_and_size
from mvdet.pipelines.finder import Finder, Query
from mvdet.render.draws import Draws

log = logging.getLogger(__name__)

MOST_PHOTOS = 1000
SURE, AGREED = 0.6, 0.6
"""The least score of an example, and the least agreement of its posed shape with what was seen."""
DOUBT = 1e-5
"""What scores above this and is no example may still be an object, and so is not taught as background."""
NEEDS_SHAPES = "data.unlabelled is checked against each class's shape: give data.cad, or an infer.model trained on it"


def unlabelled_photos(source: str, labelled: Sequence[Photo], seed: int) -> list[Photo]:
    """Those that are not `labelled` too; of more than `MOST_PHOTOS`, a draw."""
    taken = {photo.path.resolve() for photo in labelled}
    photos = [photo for photo in open_photos(source).photos if photo.path.resolve() not in taken]
    chosen = torch.randperm(len(photos), generator=Draws(seed).generator)[:MOST_PHOTOS].sort().values
    return [replace(photos[index], annotations=()) for index in chosen.tolist()]


def knows_shapes(finder: Finder, classes: Sequence[str]) -> bool:
    return finder.detector.method == "feature_maps" and all(finder.label(name) is not None for name in classes)


def pseudo_labelled(photos: Sequence[Photo], finder: Finder, classes: Sequence[str]) -> tuple[Photo, ...]:
    """The photos with an example, and as many others at most. Unconfirmed detections are marked difficult."""
    names, ids = {finder.label(name): name for name in classes}, count(1)
    showing, others = list[Photo](), list[Photo]()
    for photo in tqdm(photos, "Labelling", unit="photo", disable=None):
        try:
            labels = tuple(replace(label, id=next(ids)) for label in _labels(photo, finder, names))
        except MvdetError as fault:
            skip(fault)
            continue
        (others if all(label.difficult for label in labels) else showing).append(replace(photo, annotations=labels))
    examples = [label.category for photo in showing for label in photo.annotations if not label.difficult]
    found = ", ".join(f"{name} ({examples.count(name)})" for name in classes)
    (log.info if showing else log.warning)("Confirmed in %d of %d photos: %s", len(showing), len(photos), found)
    return (*showing, *others[: len(showing)])


@torch.inference_mode()
def _labels(photo: Photo, finder: Finder, names: dict[int | None, str]) -> list[Annotation]:
    query, detector = finder.prepare(photo.path, photo.camera), finder.detector
    (objects,) = detector.batch([query.image], [query.lens])
    if objects.agreement is None or objects.views is None:
        return []
    confirmed = (objects.scores > SURE) & (objects.agreement > AGREED)
    boxes, outlines = objects.boxes / query.shrink.repeat(2), _outlines(objects[confirmed], query, detector)
    columns = objects.labels, objects.scores, boxes, objects.views, confirmed
    labels = []
    for label, score, box, (azimuth, elevation, roll), sure in zip(*(x.tolist() for x in columns), strict=True):
        outline = next(outlines, None) if sure else None
        if score > DOUBT and label in names:
            found = Annotation(names[label], corner_and_size(box), difficult=not sure, mask=outline)
            labels.append(replace(found, azimuth=azimuth, elevation=elevation, roll=roll) if sure else found)
    return labels


def _outlines(objects: Objects, query: Query, detector: Detector) -> Iterator[VotedOutline]:
    """A box alone would teach the background in its corners as the object. A codebook gives no outlines."""
    if len(objects.labels) and isinstance(detector, VotingDetector) and isinstance(detector.voter, LearnedVoter):
        side = detector.search.zoom
        maps = vote_maps(detector.extractor, detector.voter, query.image, objects.boxes, objects.labels, side)
        height, width = (query.shrink.new_tensor(query.image.shape[1:]) / query.shrink.flip(0)).round().int().tolist()
        for votes, box in zip(maps.cpu(), (objects.boxes / query.shrink.repeat(2)).cpu(), strict=True):
            yield VotedOutline(votes, box, (height, width))
