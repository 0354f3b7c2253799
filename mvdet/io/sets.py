"""Opening photos and labelled sets, whatever their format."""

import itertools
import logging
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from mvdet.errors import MvdetError
from mvdet.io.files import read_json
from mvdet.io.formats import bop, coco, labelme, pascal_v1, voc, yolo
from mvdet.io.formats.part_images import add_parts
from mvdet.io.formats.source import Source
from mvdet.io.photos import find_photos, glob_root, is_photo
from mvdet.io.records import Photo, PhotoSet, class_key

log = logging.getLogger(__name__)

_FORMATS = (bop, coco, labelme, voc, pascal_v1, yolo)
"""Each has `find(source)`, its label files or none, and `read(source, files)`. The first that finds any is used."""


def open_photos(input: Path | str, split: str | None = None, images: Path | str | None = None) -> PhotoSet:
    """A photo, a folder (searched recursively), a glob or a labelled set. No pixels are read."""
    source = _source(input, split, images)
    labelled = _read_labels(source) if source.path.exists() and not _is_one_photo(source) else None
    if labelled is None:
        if source.path.is_file() and source.path.suffix.lower() in (".json", ".xml", ".txt"):
            raise _no_labels(source)
        files = source.in_split(find_photos(source.path))
        if not files:
            raise source.no_such_split()
        root = source.folder if source.path.exists() else glob_root(source.path)
        return PhotoSet(tuple(Photo(f, f.relative_to(root).as_posix(), n) for n, f in enumerate(files, 1)))
    if not any(photo.path.is_file() for photo in labelled.photos):
        example = labelled.photos[0].path
        raise MvdetError(f"{input}: its photos, such as {example}, are not there; name their folder with images=")
    if labelled.format in ("voc", "labelme", "pascal-v1") and source.path.is_dir():
        # Labelling a few photos of a folder must not hide the rest from detection.
        known = {photo.path.resolve() for photo in labelled.photos}
        rest = [source.photo_at(file) for file in source.in_split(source.photo_files) if file.resolve() not in known]
        numbered = (replace(photo, id=number) for number, photo in enumerate(rest, len(labelled.photos) + 1))
        return replace(labelled, photos=(*labelled.photos, *numbered))
    return labelled


def open_set(input: Path | str, split: str | None = None, images: Path | str | None = None) -> PhotoSet:
    """A labelled set. Photos that are missing are named in a warning and stay in the set, as scoring needs none."""
    source = _source(input, split, images)
    if not source.path.exists():
        raise MvdetError(f"{input}: no such file or folder; check the path")
    labelled = _read_labels(source)
    if labelled is None:
        raise _no_labels(source)
    if missing := [photo.path for photo in labelled.photos if not photo.path.is_file()]:
        message = "%s: %d of %d photos are missing, such as %s; name their folder with images="
        log.warning(message, input, len(missing), len(labelled.photos), missing[0])
    return labelled


def select(
    photo_set: PhotoSet, classes: Iterable[str] | None = None, instances: Iterable[str] | None = None
) -> PhotoSet:
    """Only the labels of these classes, spelled as given, and only the photos and labels of these physical objects.

    A photo that loses all its labels to `classes` stays, as a background.
    """
    photos, categories = photo_set.photos, photo_set.categories
    if classes is not None:
        spellings = {class_key(str(name)): str(name).strip() for name in classes}
        ids = {class_key(name): number for name, number in categories.items()}
        _check_known("class", [name for key, name in spellings.items() if key not in ids], categories)
        categories = {name: ids[key] for key, name in spellings.items()}
        photos = tuple(_respelled(photo, spellings) for photo in photos)
    if instances is not None:
        wanted = set(map(str, instances))
        known = {label.instance for photo in photos for label in photo.annotations if label.instance}
        _check_known("instance", sorted(wanted - known), sorted(known))
        kept = (replace(p, annotations=tuple(a for a in p.annotations if a.instance in wanted)) for p in photos)
        photos = tuple(photo for photo in kept if photo.annotations)
    return replace(photo_set, photos=photos, categories=categories)


def _check_known(kind: str, unknown: list[str], known: Iterable[str]) -> None:
    if unknown:
        choices = ", ".join(itertools.islice(known, 30))
        remedy = f"choose from {choices}" if choices else f"label each object's {kind} first"
        raise MvdetError(f"the photos have no {kind} '{unknown[0]}'; {remedy}")


def _source(input: Path | str, split: str | None, images: Path | str | None) -> Source:
    path = Path(input).expanduser()
    if path.suffix.lower() in (".yaml", ".yml") and path.is_file():  # YOLO users name a set by its data.yaml
        path = path.parent
    if images is not None and not Path(images).expanduser().is_dir():
        raise MvdetError(f"{images}: no such folder of photos; check the path")
    return Source(path, None if split is None else str(split), None if images is None else Path(images).expanduser())


def _is_one_photo(source: Source) -> bool:
    return is_photo(source.path) and source.path.is_file()


def _no_labels(source: Source) -> MvdetError:
    if source.path.is_file() and source.path.suffix.lower() == ".json":
        read_json(source.path)  # a syntax error says more than the line below
    return MvdetError(f"{source.path}: holds no labels; give a COCO, VOC, PASCAL 1.00, LabelMe, YOLO or BOP set")


def _read_labels(source: Source) -> PhotoSet | None:
    for reader in _FORMATS:
        if files := reader.find(source):
            labelled = reader.read(source, files)
            if not labelled.photos:
                raise (
                    source.no_such_split() if source.split else MvdetError(f"{source.path}: lists no photos; add some")
                )
            labelled = _with_ids(_one_spelling(labelled))
            photos = add_parts(labelled.photos, source.root / "parts")
            return replace(labelled, photos=photos, annotation_files=tuple(files))
    return None


def _respelled(photo: Photo, spellings: dict[str, str]) -> Photo:
    named = ((label, spellings.get(class_key(label.category))) for label in photo.annotations)
    labels = (label if name == label.category else replace(label, category=name) for label, name in named if name)
    return replace(photo, annotations=tuple(labels))


def _one_spelling(photo_set: PhotoSet) -> PhotoSet:
    """Each class under its first spelling. Classes that the format does not number count from 1, alphabetically."""
    spellings: dict[str, str] = {}
    for name in dict.fromkeys([*photo_set.categories, *(a.category for p in photo_set.photos for a in p.annotations)]):
        spellings.setdefault(class_key(name), name.strip() or "unnamed")
    categories: dict[str, int] = {}
    for name, number in photo_set.categories.items():
        categories.setdefault(spellings[class_key(name)], number)
    categories = categories or {spellings[key]: number for number, key in enumerate(sorted(spellings), 1)}
    return replace(photo_set, photos=tuple(_respelled(p, spellings) for p in photo_set.photos), categories=categories)


def _with_ids(photo_set: PhotoSet) -> PhotoSet:
    """Photos and labels count from 1, unless the format gave each its own id."""
    photos = photo_set.photos
    has_ids = photo_set.format in ("coco", "bop")
    if not has_ids or len({photo.id for photo in photos}) < len(photos):
        photos = tuple(replace(photo, id=number) for number, photo in enumerate(photos, 1))
    ids = [label.id for photo in photos for label in photo.annotations]
    if photo_set.format != "coco" or len(set(ids)) < len(ids):
        count = itertools.count(1)
        photos = tuple(replace(p, annotations=tuple(replace(a, id=next(count)) for a in p.annotations)) for p in photos)
    return replace(photo_set, photos=photos)
