"""PASCAL Annotation Version 1.00: the text files of VOC2005 and VOC2006."""

import re
from functools import partial
from pathlib import Path

from mvdet.io.files import read_lines, reading
from mvdet.io.formats.masks import inclusive_box, label_mask
from mvdet.io.formats.source import Source, label_size, with_labels, written_path
from mvdet.io.formats.voc import POSE_AZIMUTHS
from mvdet.io.records import Annotation, Photo, PhotoSet

_NUMBER = r"-?\d+(?:\.\d+)?"
# A label is a class followed by flags, as in PAScarLeftTruncDifficult.
_LABEL = re.compile(r"(?:PAS)?(.+?)((?:Frontal|Rear|Left|Right|Side|Trunc|Difficult|Part|Walking|Standing|Sitting)*)")


def find(source: Source) -> list[Path]:
    return source.find(".txt", r"PASCAL Annotation Version 1\.00")


def read(source: Source, files: list[Path]) -> PhotoSet:
    return PhotoSet(tuple(_photo(source, file) for file in source.in_split(files)), format="pascal-v1")


def _photo(source: Source, file: Path) -> Photo:
    fields = {}
    for line in read_lines(file):
        key, _, value = line.partition(":")
        fields[" ".join(key.split())] = value.strip().strip('"')
    photo = source.photo(file, fields.get("Image filename", ""), file.name)
    width, height, *_ = *re.findall(_NUMBER, fields.get("Image size (X x Y x C)", "")), None, None
    labels = []
    with reading(file, "PASCAL 1.00"):
        for key, value in fields.items():
            if box := re.match(r'Bounding box for object (\d+) "(.+)"', key):
                name, flags = _LABEL.fullmatch(box[2]).groups()  # type: ignore[union-attr]
                mask = _mask_file(source, fields.get(f'Pixel mask for object {box[1]} "{box[2]}"', ""))
                label = Annotation(
                    category=name,
                    bbox=inclusive_box(re.findall(_NUMBER, value)),
                    azimuth=next((angle for pose, angle in POSE_AZIMUTHS.items() if pose in flags.lower()), None),
                    difficult="Difficult" in flags,
                    mask=partial(label_mask, mask, int(box[1])) if mask else None,
                )
                labels.append(label)
        stated = re.match(r"\d+", fields.get("Objects with ground truth", ""))
        if stated and int(stated[0]) > len(labels):
            raise ValueError(f"it announces {stated[0]} objects and has boxes for {len(labels)}")
    return with_labels(photo, labels, label_size(photo, width, height))


def _mask_file(source: Source, name: str) -> Path | None:
    """The written path starts at the data set's own folder, which the user may have renamed or entered."""
    parts = written_path(name).parts
    candidates = (source.root.joinpath(*parts[start:]) for start in range(len(parts) - 1))
    return next((path for path in candidates if path.is_file()), None)
