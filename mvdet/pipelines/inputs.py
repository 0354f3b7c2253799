"""The files that a run reads, for the check that replacing `out` deletes none of them."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from mvdet.io.meshes import find_meshes
from mvdet.io.photos import find_photos
from mvdet.io.records import PhotoSet
from mvdet.io.sets import open_photos, open_set
from mvdet.pipelines.settings import DataSettings


def list_paths(*values: Path | str | None) -> list[Path]:
    """Return the values of path keys as paths, without those that are unset."""
    return [Path(value).expanduser() for value in values if value]


def iterate_dataset_files(dataset: PhotoSet) -> Iterator[Path]:
    """Yield the annotation files, images, mask files and mesh directory of `dataset`."""
    yield from dataset.annotation_files
    yield from list_paths(dataset.models)
    for image in dataset.photos:
        yield image.path
        for annotation in image.annotations:
            yield from _iterate_mask_files([annotation.mask, *annotation.parts.values()])


def iterate_data_files(data: DataSettings) -> Iterator[Path]:
    """Yield the paths that the `data.*` keys name, then the files that they resolve to. Datasets open on demand."""
    yield from list_paths(data.cad, data.photos, data.images)
    if data.cad:
        for mesh_files in find_meshes(data.cad).values():
            yield from mesh_files
    if data.backgrounds:
        yield from find_photos(data.backgrounds)
    if data.unlabelled:
        yield from iterate_dataset_files(open_photos(data.unlabelled))
    if data.photos:
        yield from iterate_dataset_files(open_set(data.photos, data.split, data.images))
    if data.photos and data.validation:
        yield from iterate_dataset_files(open_set(data.photos, data.validation, data.images))


def _iterate_mask_files(value: object) -> Iterator[Path]:
    """Yield the paths among the arguments of a lazy mask, or of a list of lazy masks."""
    if isinstance(value, Path):
        yield value
    elif isinstance(value, partial):
        for argument in value.args:
            yield from _iterate_mask_files(argument)
    elif isinstance(value, list):
        for item in filter(callable, value):
            yield from _iterate_mask_files(item)
