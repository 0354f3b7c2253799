"""Part labels painted as pictures: `parts/<photo's stem>.png` and `parts/names.txt`, beside a set of any format."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

from mvdet.errors import MvdetError
from mvdet.io.files import read_lines
from mvdet.io.formats.masks import Mask, box_outline, decode_segmentation, label_mask
from mvdet.io.photos import photo_header
from mvdet.io.records import Annotation, Photo

Value = int | tuple[int, ...]


def add_parts(photos: tuple[Photo, ...], folder: Path) -> tuple[Photo, ...]:
    """Gives each object the painted parts that lie in its mask, or else in its box."""
    if not (folder / "names.txt").is_file():
        return photos
    values: dict[str, Value] = {}
    for number, line in enumerate(read_lines(folder / "names.txt"), 1):
        if colour := re.fullmatch(r"(.+?)\s*:\s*(\d+),\s*(\d+),\s*(\d+):*", line):
            values[colour[1]] = tuple(map(int, colour.groups()[1:]))
        else:
            values[line] = number
    return tuple(_painted(photo, folder / f"{Path(photo.file_name).stem}.png", values) for photo in photos)


def _painted(photo: Photo, file: Path, values: dict[str, Value]) -> Photo:
    if not file.is_file():
        return photo
    if photo.path.is_file() and photo_header(file)[0] != photo_header(photo.path)[0]:
        raise MvdetError(f"{file}: is not the size of {photo.path}; paint the parts on the whole upright photo")
    labels = []
    for label in photo.annotations:
        parts = {name: partial(_part, file, value, label) for name, value in values.items()}
        labels.append(replace(label, parts=label.parts | {name: part for name, part in parts.items() if part().any()}))
    return replace(photo, annotations=tuple(labels))


def _part(file: Path, value: Value, owner: Annotation) -> Mask:
    painted = label_mask(file, value)
    size = painted.shape[1], painted.shape[0]
    return painted & (owner.mask() if owner.mask else decode_segmentation([box_outline(owner.bbox)], size, file))
