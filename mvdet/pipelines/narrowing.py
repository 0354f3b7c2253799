"""`data.shots` and `data.azimuths`, for the commands that turn photos rather than train a detector on them."""

from dataclasses import replace

from mvdet.io.records import PhotoSet
from mvdet.pipelines.settings import DataSettings
from mvdet.pipelines.training.choice import choose


def narrowed(labelled: PhotoSet, data: DataSettings, seed: int) -> PhotoSet:
    """The photos that training would draw from `data.photos` alone, with the objects in other views made difficult."""
    if data.shots is None and data.azimuths is None:
        return labelled
    drawn = choose(replace(data, cad=None, validation=None), 0, seed).photos
    unwanted = {label.id for photo in drawn for label in photo.annotations if label.difficult}
    ids = {photo.id for photo in drawn}
    photos = (
        replace(p, annotations=tuple(replace(a, difficult=True) if a.id in unwanted else a for a in p.annotations))
        for p in labelled.photos
        if p.id in ids
    )
    return replace(labelled, photos=tuple(photos))
