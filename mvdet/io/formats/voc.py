"""PASCAL VOC XML, with poses, parts and instance masks."""

from collections import defaultdict
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element

from mvdet.io.files import optional_number, read_xml, reading
from mvdet.io.formats.masks import Size, box_outline, decode_segmentation, inclusive_box, label_mask
from mvdet.io.formats.source import Source, label_size, with_labels
from mvdet.io.records import Annotation, Box, LazyMask, Photo, PhotoSet

POSE_AZIMUTHS = {"frontal": 0.0, "left": 90.0, "rear": 180.0, "right": 270.0}


def find(source: Source) -> list[Path]:
    return source.find_per_photo(".xml", r"<annotation[\s>]")


def read(source: Source, files: list[Path]) -> PhotoSet:
    return PhotoSet(tuple(_photo(source, file) for file in source.in_split(files)), format="voc")


def text(element: Element, path: str) -> str:
    return (element.findtext(path) or "").strip()


def required(element: Element, path: str) -> str:
    if not (value := text(element, path)):
        raise ValueError(f"an <{element.tag}> has no <{path}>")
    return value


def _photo(source: Source, file: Path) -> Photo:
    root = read_xml(file)
    # The file's own name comes first, because <filename> goes stale when a pair is renamed.
    photo = source.photo(file, file.name, text(root, "filename"))
    size = label_size(photo, text(root, "size/width"), text(root, "size/height"))
    instances = file.parent.parent / "SegmentationObject" / f"{file.stem}.png"
    masked = instances.is_file()
    with reading(file, "VOC"):
        labels = [
            _annotation(element, partial(label_mask, instances, number) if masked else None, size, file)
            for number, element in enumerate(root.findall("object"), 1)
        ]
    return with_labels(photo, labels, size)


def _annotation(element: Element, mask: LazyMask | None, size: Size, file: Path) -> Annotation:
    parts = defaultdict(list)
    for part in element.findall("part"):
        parts[required(part, "name")].append(box_outline(_box(part)))
    azimuth = optional_number(text(element, "azimuth"))
    return Annotation(
        category=required(element, "name"),
        bbox=_box(element),
        azimuth=POSE_AZIMUTHS.get(text(element, "pose").lower()) if azimuth is None else azimuth,
        elevation=optional_number(text(element, "elevation")),
        roll=optional_number(text(element, "roll")),
        difficult=text(element, "difficult").lower() in ("1", "true"),
        instance=text(element, "instance") or None,
        mask=mask,
        parts={name: partial(decode_segmentation, outlines, size, file) for name, outlines in parts.items()},
    )


def _box(element: Element) -> Box:
    return inclusive_box([required(element, f"bndbox/{key}") for key in ("xmin", "ymin", "xmax", "ymax")])
