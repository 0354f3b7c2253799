"""COCO: `annotations.json` and `images/`."""

import json
from collections.abc import Iterable, Iterator
from tempfile import TemporaryFile
from typing import TextIO

from mvdet.io.records import Annotation, Camera
from mvdet.io.writers.base import EncodedSample, Row, Rows, Writer
from mvdet.io.writers.rle import EncodedMasks

_OPTIONAL = ("azimuth", "elevation", "roll", "R", "t", "visible", "instance", "source_annotation_id")
_to_json = json.JSONEncoder(allow_nan=False).encode


class CocoWriter(Writer):
    """A row holds its records as JSON text, so that `finish` only adds their ids."""

    def picture_name(self, name: str) -> str:
        return f"images/{name}.jpg"

    def write_labels(self, name: str, sample: EncodedSample) -> Row:
        image: Row = {"file_name": self.picture_name(name), "width": sample.size[0], "height": sample.size[1]}
        if sample.camera:
            image["camera"] = opencv_camera(sample.camera)
        if sample.source:
            image["source_file_name"] = sample.source
        annotations = map(self._annotation, sample.annotations, sample.masks)
        return {"image": _serialize_members(image), "annotations": list(map(_serialize_members, annotations))}

    def finish(self, rows: Rows) -> None:
        with (
            self.path("annotations.json").open("w", encoding="utf-8") as file,
            TemporaryFile("w+", encoding="utf-8", dir=self.folder) as annotations,
        ):

            def read_images() -> Iterator[str]:
                """Spools the annotations meanwhile, so that the rows are read once."""
                for image_id, row in enumerate(rows(), 1):
                    annotations.writelines(f'"image_id": {image_id}, {members}\n' for members in row["annotations"])
                    yield row["image"]

            file.write('{"info": {"description": "Made by mvdet synth"}, "licenses": []')
            _write_records(file, "categories", (_serialize_members({"name": name}) for name in self.labels))
            _write_records(file, "images", read_images())
            annotations.seek(0)
            _write_records(file, "annotations", map(str.rstrip, annotations))
            file.write("}\n")

    def _annotation(self, label: Annotation, masks: EncodedMasks) -> Row:
        return {
            "category_id": self.labels[label.category] + 1,
            "bbox": label.bbox,
            "area": float(masks.area) if masks.instance else label.bbox[2] * label.bbox[3],
            # COCO's scoring and its trainers know no other way to ignore an object.
            "iscrowd": int(label.crowd or label.difficult),
            "difficult": int(label.difficult),
            **{key: value for key in _OPTIONAL if (value := getattr(label, key)) is not None},
            "segmentation": masks.instance or [],
            **({"parts": masks.parts} if masks.parts else {}),
        }


def opencv_camera(camera: Camera) -> dict[str, float]:
    """As camera files have it, with the first pixel's centre at (0, 0)."""
    return {"fx": camera.fx, "fy": camera.fy, "cx": camera.cx - 0.5, "cy": camera.cy - 0.5}


def _serialize_members(record: Row) -> str:
    """`record` as one line of JSON, without its braces."""
    return _to_json(record)[1:-1]


def _write_records(file: TextIO, key: str, records: Iterable[str]) -> None:
    """Write the array `key` of `records` from `_serialize_members`, with ids from 1."""
    file.write(f',\n"{key}": [')
    for record_id, members in enumerate(records, 1):
        separator = "," if record_id > 1 else ""
        file.write(f'{separator}\n{{"id": {record_id}, {members}}}')
    file.write("\n]")
