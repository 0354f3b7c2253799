"""Labels that a model completed, as a COCO file that the user can correct and train on."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco

from mvdet.io.files import write_json
from mvdet.io.photos import photo_header
from mvdet.io.records import Annotation, Photo


def encode_mask(mask: NDArray[np.bool_]) -> dict[str, Any]:
    """(H, W) as a COCO RLE."""
    return {"size": list(mask.shape), "counts": coco.encode(np.asfortranarray(mask, np.uint8))["counts"].decode()}


def write_inferred(
    path: Path, given: Sequence[Photo] | None, completed: Sequence[Photo], classes: Sequence[str]
) -> None:
    """Each label's `inferred` lists the fields that its counterpart in `given` lacks; without `given`, all."""
    images, annotations = [], []
    for before, photo in zip(given or completed, completed, strict=True):
        width, height = photo_header(photo.path)[0]
        images.append({"id": photo.id, "file_name": photo.file_name, "width": width, "height": height})
        for old, label in zip(before.annotations, photo.annotations, strict=True):
            ids = {"id": label.id, "image_id": photo.id, "category_id": classes.index(label.category) + 1}
            annotations.append(ids | _row(label, old if given else None))
    categories = [{"id": number, "name": name} for number, name in enumerate(classes, 1)]
    info = {"description": "The fields that an annotation lists under `inferred` are model-labelled"}
    write_json(path, {"info": info, "categories": categories, "images": images, "annotations": annotations})


def _row(label: Annotation, given: Annotation | None) -> dict[str, Any]:
    angles = {key: value for key in ("azimuth", "elevation", "roll") if (value := getattr(label, key)) is not None}
    found = ["bbox"] if given is None else []
    if label.mask and not (given and given.mask):
        found.append("segmentation")
    return {
        "bbox": label.bbox,
        "area": label.bbox[2] * label.bbox[3],
        "iscrowd": int(label.crowd),
        "difficult": int(label.difficult),
        "segmentation": encode_mask(label.mask()) if label.mask else [],
        **({"parts": {name: encode_mask(part()) for name, part in label.parts.items()}} if label.parts else {}),
        **({"instance": label.instance} if label.instance else {}),
        **angles,
        "inferred": [*found, *(key for key, value in angles.items() if value != getattr(given, key, None))],
    }
