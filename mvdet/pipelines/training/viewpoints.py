"""Viewpoints for objects that have none, from a model that knows their class."""

from collections.abc import Sequence
from dataclasses import replace

from tqdm import tqdm

from mvdet.io.records import Annotation, Photo
from mvdet.pipelines.finder import Finder

LEAST_SCORE = 0.1
"""An object that the model hardly recognises keeps its unknown viewpoint."""
MOST_PHOTOS = 1000


def lacks_viewpoint(label: Annotation) -> bool:
    return label.azimuth is None and not (label.crowd or label.difficult)


def with_viewpoints(photos: Sequence[Photo], finder: Finder) -> tuple[Photo, ...]:
    def wanted(photo: Photo) -> list[Annotation]:
        return [a for a in photo.annotations if lacks_viewpoint(a) and finder.label(a.category) is not None]

    def complete(photo: Photo) -> Photo:
        found = zip(wanted(photo), finder(photo.path, photo.camera, given=wanted(photo)), strict=True)
        views = {
            label.id: replace(label, azimuth=guess.azimuth, elevation=guess.elevation, roll=guess.roll)
            for label, guess in found
            if guess.score >= LEAST_SCORE
        }
        return replace(photo, annotations=tuple(views.get(label.id, label) for label in photo.annotations))

    lacking = [photo for photo in photos if wanted(photo)][:MOST_PHOTOS]
    done = {photo.id: complete(photo) for photo in tqdm(lacking, "Finding viewpoints", unit="photo", disable=None)}
    return tuple(done.get(photo.id, photo) for photo in photos)
