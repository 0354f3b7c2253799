"""`detections.json`, and the same poses as a BOP results CSV."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from mvdet.errors import MvdetError
from mvdet.io.files import atomic_file, numbers, optional_number, read_json, reading
from mvdet.io.records import Detection, Photo


def write_detections(path: Path | str, detections: Iterable[Detection]) -> None:
    """Writes a COCO results list atomically, one detection to a line."""
    with atomic_file(path) as partial, partial.open("w", encoding="utf-8") as file:
        file.write("[")
        for index, detection in enumerate(detections):
            file.write(("," if index else "") + "\n" + json.dumps(to_row(detection), allow_nan=False))
        file.write("\n]\n")


def read_detections(path: Path | str) -> list[Detection]:
    """Reads what `write_detections` wrote. A plain COCO results list has empty file and class names."""
    rows = read_json(Path(path))
    if not isinstance(rows, list):
        raise MvdetError(f"{path}: not a list of detections; give the detections.json that `mvdet detect` wrote")
    with reading(path, "detections"):
        return [from_row(row) for row in rows]


def to_row(detection: Detection) -> dict[str, Any]:
    """A detection as its JSON object."""
    return {key: value for key, value in vars(detection).items() if key != "frame" or value is not None}


def from_row(row: dict[str, Any]) -> Detection:
    """The inverse of `to_row`."""
    x, y, width, height = numbers(row["bbox"], 4)
    corners = row.get("box3d") and numbers(np.ravel(row["box3d"]), 16)
    return Detection(
        file_name=row.get("file_name") or "",
        image_id=row.get("image_id", 0) if row.get("file_name") else row["image_id"],
        category=str(row.get("category") or ""),
        category_id=row.get("category_id", 0) if row.get("category") else row["category_id"],
        score=numbers([row["score"]])[0],
        bbox=(x, y, width, height),
        azimuth=optional_number(row.get("azimuth")),
        elevation=optional_number(row.get("elevation")),
        roll=optional_number(row.get("roll")),
        R=numbers(np.ravel(row["R"]), 9) if row.get("R") else None,
        t=numbers(np.ravel(row["t"]), 3) if row.get("t") else None,
        box3d=tuple(zip(corners[::2], corners[1::2], strict=True)) if corners else None,
        camera=row.get("camera"),
        frame=row.get("frame"),
    )


def write_bop_results(path: Path | str, detections: Iterable[Detection], photos: Iterable[Photo] = ()) -> None:
    """Writes the detections that have a pose as a BOP results CSV, with the time left unknown (-1).

    The ids come from the names: `…/000002/rgb/000017.png` and `obj_000005`. Other names fall back on scene 0,
    `image_id` and `category_id`. The paths of the `photos` name the scene where the file names begin below it.
    """
    places = {photo.file_name: Path(os.path.abspath(photo.path)) for photo in photos}
    with atomic_file(path) as partial, partial.open("w", encoding="utf-8") as file:
        file.write("scene_id,im_id,obj_id,score,R,t,time\n")
        for detection in detections:
            if detection.R is None or detection.t is None:
                continue
            photo = places.get(detection.file_name) or PurePosixPath(detection.file_name)
            scene = _number(photo.parent.parent.name, 0)
            frame = _number(photo.stem, detection.image_id)
            model = _number(detection.category.removeprefix("obj_"), detection.category_id)
            rotation, translation = (" ".join(map(str, values)) for values in (detection.R, detection.t))
            file.write(f"{scene},{frame},{model},{detection.score},{rotation},{translation},-1\n")


def _number(name: str, default: int) -> int:
    return int(name) if re.fullmatch("[0-9]+", name) else default
