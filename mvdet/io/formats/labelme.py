"""LabelMe: the desktop tool's JSON and the web tool's XML."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from mvdet.io.files import label_name, numbers, optional_number, read_json, read_xml, reading
from mvdet.io.formats import voc
from mvdet.io.formats.masks import Size, box_around, box_outline, decode_segmentation, embedded_mask, label_mask, union
from mvdet.io.formats.source import Source, label_size, with_labels, written_path
from mvdet.io.formats.voc import required, text
from mvdet.io.records import Annotation, Box, LazyMask, Photo, PhotoSet, class_key


@dataclass(frozen=True)
class _Shape:
    label: str
    box: Box
    region: LazyMask | None
    """None for points and lines."""
    is_outline: bool
    """A rectangle has a region, but that is not the object's mask."""
    notes: str


def find(source: Source) -> list[Path]:
    if files := source.find_per_photo(".json", r'"shapes"\s*:\s*\[|"image(Data|Path)"\s*:'):
        return files
    return voc.find(source) if _is_web_tool(source) else []


def _is_web_tool(source: Source) -> bool:
    first = source.find(".xml", r"<(pt|segm|bndbox|imagesize)>", first_only=True)
    return bool(first) and read_xml(first[0]).find("object/bndbox") is None


def read(source: Source, files: list[Path]) -> PhotoSet:
    photos = []
    for file in source.in_split(files):
        with reading(file, "LabelMe"):
            photos.append((_json_photo if file.suffix.lower() == ".json" else _xml_photo)(source, file))
    return PhotoSet(tuple(photos), format="labelme")


def _json_photo(source: Source, file: Path) -> Photo:
    content = read_json(file)
    photo = source.photo(file, content.get("imagePath") or "", file.name)
    if content.get("imageData") and not photo.path.is_file():
        named = file.with_suffix(written_path(content.get("imagePath") or "").suffix or ".jpg")
        photo = replace(source.photo_at(named), path=file)
    size = label_size(photo, content.get("imageWidth"), content.get("imageHeight"))
    groups: dict[Any, dict[str, list[_Shape]]] = defaultdict(lambda: defaultdict(list))
    for index, entry in enumerate(content["shapes"]):
        if entry["points"] and entry["label"] not in ("__ignore__", "_background_"):
            group = ("alone", index) if entry.get("group_id") is None else entry["group_id"]
            groups[group][class_key(label_name(entry["label"]))].append(_json_shape(entry, size, file))
    return with_labels(photo, [label for group in groups.values() for label in _objects(list(group.values()))], size)


def _json_shape(entry: dict[str, Any], size: Size, file: Path) -> _Shape:
    kind, points = entry.get("shape_type") or "polygon", list(numbers(np.ravel(entry["points"])))
    if kind == "circle":
        x, y, rim_x, rim_y = numbers(points, 4)
        turns = np.exp(2j * np.pi * np.arange(64) / 64) * math.hypot(rim_x - x, rim_y - y)
        points = np.stack([x + turns.real, y + turns.imag], 1).ravel().tolist()
    box = box_around(points)
    region: LazyMask | None = None
    if kind == "mask":
        region = partial(embedded_mask, entry["mask"], (int(box[0]), int(box[1])), size, file)
        box = box[0], box[1], box[2] + 1, box[3] + 1
    elif kind not in ("point", "points", "line", "linestrip"):
        region = partial(decode_segmentation, [box_outline(box) if kind == "rectangle" else points], size, file)
    notes = [entry.get("description") or "", *(flag for flag, on in (entry.get("flags") or {}).items() if on)]
    return _Shape(label_name(entry["label"]), box, region, kind != "rectangle", " ".join(notes))


def _objects(group: list[list[_Shape]]) -> list[Annotation]:
    """A group's shapes, by label. Those that lie within the largest are its parts; the rest are other objects."""
    whole, *others = sorted(group, key=lambda shapes: -math.prod(_joint_box(shapes)[2:]))
    _, _, width, height = _joint_box(whole)
    parts: list[_Shape] = []
    apart = []
    for shapes in others:
        _, _, joint_width, joint_height = _joint_box([*whole, *shapes])
        if joint_width <= 1.1 * width and joint_height <= 1.1 * height:
            parts += shapes
        else:
            apart.append(_annotation(shapes))
    return [_annotation(whole, parts), *apart]


def _joint_box(shapes: Sequence[_Shape]) -> Box:
    x, y, width, height = box_around([box_outline(shape.box) for shape in shapes])
    return x, y, max(width, 1.0), max(height, 1.0)


def _annotation(shapes: Sequence[_Shape], parts: Sequence[_Shape] = ()) -> Annotation:
    outlines = [shape.region for shape in shapes if shape.region and shape.is_outline]
    regions = defaultdict(list)
    for part in parts:
        if part.region:
            regions[part.label.strip()].append(part.region)
    notes = " ".join(shape.notes for shape in shapes)
    values = {key.lower(): value for key, value in re.findall(r"(\w+)\s*=\s*([^\s,;°]+)", notes)}
    return Annotation(
        category=shapes[0].label,
        bbox=_joint_box(shapes),
        azimuth=optional_number(values.get("azimuth")),
        elevation=optional_number(values.get("elevation")),
        roll=optional_number(values.get("roll")),
        difficult="difficult" in notes.lower().split(),
        instance=values.get("instance"),
        mask=partial(union, outlines) if outlines else None,
        parts={name: partial(union, masks) for name, masks in regions.items()},
    )


def _xml_photo(source: Source, file: Path) -> Photo:
    root = read_xml(file)
    photo = source.photo(file, f"{text(root, 'folder') or '.'}/{text(root, 'filename') or file.name}", file.name)
    size = label_size(photo, text(root, "imagesize/ncols"), text(root, "imagesize/nrows"))
    elements = [element for element in root.findall("object") if text(element, "deleted") != "1"]
    ids = {text(element, "id") for element in elements} - {""}
    parents = {text(e, "id"): parent for e in elements if (parent := text(e, "parts/ispartof")) in ids}
    wholes, parts = [], defaultdict(list)
    for element in elements:
        owner = number = text(element, "id")
        for _ in parents:  # a part of a part belongs to the whole
            owner = parents.get(owner, owner)
        shape = _xml_shape(element, size, file, source)
        if owner == number or owner in parents:
            wholes.append((number, shape))
        else:
            parts[owner].append(shape)
    return with_labels(photo, [_annotation([shape], parts[number]) for number, shape in wholes], size)


def _xml_shape(element: Element, size: Size, file: Path, source: Source) -> _Shape:
    name, notes = required(element, "name"), text(element, "attributes")
    if element.find("segm") is None:
        points = numbers(required(point, axis) for point in element.findall("polygon/pt") for axis in "xy")
        if not points:
            raise ValueError(f"'{name}' has neither a <polygon> nor a <segm>")
        region = partial(decode_segmentation, [list(points)], size, file)
        return _Shape(name, box_around(points), region, text(element, "type") != "bounding_box", notes)
    box = box_around([required(element, f"segm/box/{key}") for key in ("xmin", "ymin", "xmax", "ymax")])
    masks = [path for path in source.tree if path.name == text(element, "segm/mask")]
    mask = max(masks, key=lambda path: path.parent.name == file.parent.name, default=None)
    return _Shape(name, box, partial(label_mask, mask) if mask else None, True, notes)
