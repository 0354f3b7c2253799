"""YOLO text labels, boxes or polygons, in the Darknet and the Ultralytics layout."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import yaml

from mvdet.errors import MvdetError
from mvdet.io.files import MAX_TEXT_BYTES, check_size, numbers, read_lines, reading
from mvdet.io.formats.masks import Size, box_around, decode_segmentation
from mvdet.io.formats.source import Source, stem_key
from mvdet.io.photos import photo_header
from mvdet.io.records import Annotation, PhotoSet

log = logging.getLogger(__name__)

_NAME_FILES = ("classes.txt", "labels.txt", "_classes.txt", "_darknet.labels")


def find(source: Source) -> list[Path]:
    numeric = source.find(".txt", r"(?m)^\W*\d+(\.0*)?([ \t,;]+-?[\d.]+(e[-+]\d+)?){4,}\s*$")
    if not numeric:
        return []
    stems = {stem_key(file.name) for file in source.photo_files}
    if not stems:
        raise MvdetError(f"{source.path}: YOLO labels need their photos' sizes; name the photos' folder with images=")
    if not any(stem_key(file.name) in stems for file in numeric):
        return []
    return [file for file in source.files if file.suffix.lower() == ".txt" and stem_key(file.name) in stems]


def read(source: Source, files: list[Path]) -> PhotoSet:
    names, has_keypoints = _class_names(source)
    labelled = {path: file for file in source.in_split(files) if (path := source.locate(file, file.name))}
    # In YOLO, a photo without a label file has no objects.
    backgrounds = source.in_split(source.photo_files) if source.path.is_dir() else []
    photos = []
    for photo in map(source.photo_at, sorted({*labelled, *backgrounds})):
        if file := labelled.get(photo.path):
            try:
                size = photo_header(photo.path)[0]
            except MvdetError as error:
                log.warning("%s", error)
            else:
                labels = [_annotation(line, names, has_keypoints, size, file) for line in read_lines(file)]
                photo = replace(photo, annotations=tuple(labels))
        photos.append(photo)
    return PhotoSet(tuple(photos), {name: index for index, name in names.items()}, "yolo")


def _class_names(source: Source) -> tuple[dict[int, str], bool]:
    """Names by class number, and whether rows end in keypoints. The file may lie a folder or two above the labels."""
    above = [file for folder in source.folder.resolve().parents[:2] for file in sorted(folder.glob("*.*"))]
    for file in [*sorted(source.tree, key=lambda file: len(file.parts)), *above]:
        if file.suffix == ".names" or file.name in _NAME_FILES:
            return dict(enumerate(read_lines(file))), False
        if file.suffix in (".yaml", ".yml"):
            with reading(file, "YAML"):
                check_size(file, MAX_TEXT_BYTES)
                if b"names" not in (data := file.read_bytes()):
                    continue
                content = yaml.load(data, yaml.BaseLoader)  # builds only strings, lists and dicts
                if isinstance(content, dict) and isinstance(names := content.get("names"), list | dict):
                    pairs = names.items() if isinstance(names, dict) else enumerate(names)
                    return {int(index): str.strip(name) for index, name in pairs}, "kpt_shape" in content
    log.warning("%s: has no data.yaml, classes.txt or .names file, so classes go by number", source.path)
    return {}, False


def _annotation(line: str, names: dict[int, str], has_keypoints: bool, size: Size, file: Path) -> Annotation:
    with reading(file, f"YOLO at '{line[:60]}'"):
        number, *values = numbers(line.split())
        if number % 1 or (names and number not in names):
            raise ValueError(f"class {number:g} is not among the {len(names)} names")
        name = names.get(int(number), str(int(number)))
        is_box = has_keypoints or len(values) < 6  # a fifth value is a confidence
        values = list(numbers(values[:4], 4)) if is_box else values[: len(values) // 2 * 2]
        if max(map(abs, values)) > 2:
            raise ValueError("coordinates must be shares of the photo's size, from 0 to 1")
        points = np.reshape(values, (-1, 2)) * size
        if is_box:
            return Annotation(name, box_around([points[0] - points[1] / 2, points[0] + points[1] / 2]))
        outline = [points.ravel().tolist()]
        return Annotation(name, box_around(points), mask=partial(decode_segmentation, outline, size, file))
