"""COCO JSON, with viewpoints, poses, instances and parts."""

import logging
import re
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mvdet.errors import MvdetError
from mvdet.io.cameras import parse_camera
from mvdet.io.files import id_key, label_name, numbers, optional_number, read_json, reading
from mvdet.io.formats.masks import Size, box_around, decode_segmentation
from mvdet.io.formats.source import Source, label_size, split_key, with_labels
from mvdet.io.records import Annotation, Box, LazyMask, PhotoSet

log = logging.getLogger(__name__)


def find(source: Source) -> list[Path]:
    files = source.find(".json", r'"(images|annotations|categories)"\s*:\s*\[\s*[{\]]')
    files = [file for file in files if not file.name.startswith(("captions_", "person_keypoints_", "scene_gt_"))]
    top = min((len(file.parts) for file in files), default=0)
    return [file for file in files if len(file.parts) == top <= len(source.folder.parts) + 2]


def read(source: Source, files: list[Path]) -> PhotoSet:
    named = [file for file in files if source.split and split_key(source.split) in _words(file, source)]
    if len(named or files) > 1:
        choices = ", ".join(str(file.relative_to(source.folder)) for file in (named or files)[:6])
        raise MvdetError(f"{source.path}: holds several COCO files ({choices}); name one of them, or its split")
    file = (named or files)[0]
    content = read_json(file)
    with reading(file, "COCO"):
        images = content["images"]
        if len({id_key(image["id"]) for image in images}) < len(images):
            raise ValueError("two images have the same id")
        rows = defaultdict(list)
        for row in content.get("annotations") or ():
            rows[id_key(row["image_id"])].append(row)
        if strays := rows.keys() - {id_key(image["id"]) for image in images}:
            log.warning("%s: labels of %d unlisted images are left out, such as id %s", file, len(strays), min(strays))
        if source.split and not named:
            images = _in_split(source, images)
        categories = content.get("categories") or ()
        names = {id_key(category["id"]): label_name(category["name"]) for category in categories}
        photos = []
        for image in images:
            camera = parse_camera(image["camera"]) if _has_intrinsics(image) else None
            photo = source.photo(file, image.get("path") or "", image["file_name"])
            photo = replace(photo, id=image["id"], camera=camera)
            size = label_size(photo, image.get("width"), image.get("height"))
            photos.append(with_labels(photo, [_annotation(r, names, size, file) for r in rows[id_key(photo.id)]], size))
        # Of two categories with one name the later counts: Roboflow lists an unused parent first.
        return PhotoSet(
            tuple(photos), {label_name(category["name"]): category["id"] for category in categories}, "coco"
        )


def _has_intrinsics(image: dict[str, Any]) -> bool:
    """Other tools use `camera` for a name or a number."""
    return isinstance(image.get("camera"), dict) and "fx" in image["camera"]


def _words(file: Path, source: Source) -> set[str]:
    """What may name a file's split: `instances_val2017.json` answers to `val2017` and to `val`."""
    name = str(file.relative_to(source.folder).with_suffix(""))
    return {split_key(word) for word in (file.stem, *re.findall(r"[^\W_]+", name), *re.findall(r"[^\W\d_]+", name))}


def _in_split(source: Source, images: list[dict[str, Any]]) -> list[dict[str, Any]]:
    listed = set(source.in_split([source.folder / image["file_name"] for image in images]))
    chosen = [i for i in images if i.get("split") == source.split or source.folder / i["file_name"] in listed]
    if not chosen:
        raise source.no_such_split(sorted({str(image["split"]) for image in images if "split" in image}))
    return chosen


def _annotation(row: dict[str, Any], names: dict[str, str], size: Size, file: Path) -> Annotation:
    if id_key(row["category_id"]) not in names:
        raise ValueError(f"annotation {row.get('id')} has category_id {row['category_id']}, which is not in categories")
    row = {**(row["attributes"] if isinstance(row.get("attributes"), dict) else {}), **row}  # CVAT's custom fields
    mask = _mask(row.get("segmentation"), size, file)
    return Annotation(
        category=names[id_key(row["category_id"])],
        bbox=_box(row, mask),
        id=row.get("id", 0),
        azimuth=optional_number(row.get("azimuth")),
        elevation=optional_number(row.get("elevation")),
        roll=optional_number(row.get("roll")),
        R=numbers(np.ravel(row["R"]), 9) if row.get("R") else None,
        t=numbers(np.ravel(row["t"]), 3) if row.get("t") else None,
        difficult=_flag(row.get("difficult")) or _flag(row.get("ignore")),
        crowd=_flag(row.get("iscrowd")),
        visible=optional_number(row.get("visible")),
        instance=None if row.get("instance") in (None, "") else str(row["instance"]),
        mask=mask,
        parts={name: part for name, shape in (row.get("parts") or {}).items() if (part := _mask(shape, size, file))},
        source_annotation_id=row.get("source_annotation_id"),
    )


def _flag(value: Any) -> bool:
    return str(value).lower() in ("1", "1.0", "true", "yes")


def _mask(segmentation: Any, size: Size, file: Path) -> LazyMask | None:
    if not segmentation or not any(segmentation):
        return None
    if isinstance(segmentation, list) and not isinstance(segmentation[0], list):
        segmentation = [segmentation]
    return partial(decode_segmentation, segmentation, size, file)


def _box(row: dict[str, Any], mask: LazyMask | None) -> Box:
    if row.get("bbox"):
        x, y, width, height = numbers(row["bbox"], 4)
        return x + min(width, 0), y + min(height, 0), abs(width), abs(height)
    if mask is None or not len(pixels := np.argwhere(mask())[:, ::-1]):
        raise ValueError(f"annotation {row.get('id')} has neither a bbox nor a segmentation")
    return box_around([pixels.min(0), pixels.max(0) + 1])
