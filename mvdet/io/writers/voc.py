"""PASCAL VOC: one year's folder, with instance and class masks."""

import re
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np
from PIL import Image
from pycocotools import mask as coco

from mvdet.geometry.viewpoint import angle_gap
from mvdet.io.formats.voc import POSE_AZIMUTHS
from mvdet.io.records import Annotation, Box
from mvdet.io.writers.base import EncodedSample, Row, Rows, Writer

VOID = 255
POSE_REACH = 22.5
"""A `<pose>` names the azimuths this near to its own."""
_PALETTE = [
    sum((index >> 3 * place + channel & 1) << 7 - place for place in range(3))
    for index in range(256)
    for channel in range(3)
]
_OPTIONAL = ("azimuth", "elevation", "roll", "visible", "instance", "source_annotation_id")


class VocWriter(Writer):
    requires_instance_map = True

    def picture_name(self, name: str) -> str:
        return f"JPEGImages/{name}.jpg"

    def write_labels(self, name: str, sample: EncodedSample) -> Row:
        root = _element("annotation", folder="JPEGImages", filename=f"{name}.jpg", segmented=1)
        root.append(_element("size", width=sample.size[0], height=sample.size[1], depth=3))
        for label, masks in zip(sample.annotations, sample.masks, strict=True):
            root.append(_object(label, sample.size))
            for part, mask in masks.parts.items():
                root[-1].append(_element("part", name=part))
                root[-1][-1].append(_bndbox(coco.toBbox(mask).tolist()))
        ElementTree.indent(root)
        ElementTree.ElementTree(root).write(self.path(f"Annotations/{name}.xml"), encoding="utf-8")
        classes = [0, *(self.labels[label.category] + 1 for label in sample.annotations)]
        for kind, values in (("Object", np.arange(len(classes))), ("Class", np.array(classes))):
            image = Image.fromarray(values.clip(max=VOID).astype(np.uint8).take(sample.instance_map))
            image.putpalette(_PALETTE)
            image.save(self.path(f"Segmentation{kind}/{name}.png"), compress_level=1)
        return {"name": name}

    def finish(self, rows: Rows) -> None:
        for listing in ("Main/train", "Main/trainval", "Segmentation/train", "Segmentation/trainval"):
            with self.path(f"ImageSets/{listing}.txt").open("w", encoding="utf-8") as file:
                file.writelines(f"{row['name']}\n" for row in rows())
        self.path("labels.txt").write_text("".join(f"{name}\n" for name in self.labels), encoding="utf-8")


def _object(label: Annotation, size: tuple[int, int]) -> Element:
    x, y, width, height = label.bbox
    element = _element(
        "object",
        name=label.category,
        pose=_pose(label.azimuth),
        truncated=int(min(x, y, size[0] - x - width, size[1] - y - height) < 1),
        occluded=int(label.visible is not None and label.visible < 0.95),
        difficult=int(label.difficult or label.crowd),
        **{key: getattr(label, key) for key in _OPTIONAL},
    )
    element.append(_bndbox(label.bbox))
    return element


def _pose(azimuth: float | None) -> str:
    for name, centre in POSE_AZIMUTHS.items():
        if azimuth is not None and abs(angle_gap(azimuth, centre)) <= POSE_REACH:
            return name.title()
    return "Unspecified"


def _bndbox(box: Box) -> Element:
    x, y, width, height = box
    return _element("bndbox", xmin=round(x) + 1, ymin=round(y) + 1, xmax=round(x + width), ymax=round(y + height))


def _element(tag: str, **children: object) -> Element:
    element = Element(tag)
    for key, value in children.items():
        if value is not None:
            # XML has no way to write a control character, and ElementTree would write one regardless.
            ElementTree.SubElement(element, key).text = re.sub(r"[\x00-\x1f]", " ", str(value))
    return element
