"""Boxes, and the decoders behind lazy masks. They are module-level functions, so that a set can be pickled."""

import base64
import io
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from mvdet.io.files import numbers, reading
from mvdet.io.photos import MAX_PIXELS, open_image
from mvdet.io.records import Box, LazyMask

Size = tuple[int, int]
"""Width and height."""
Mask = NDArray[np.bool_]


def box_around(points: ArrayLike) -> Box:
    """The box of points given as (N, 2) or flat, in any order."""
    values = numbers(np.ravel(points))
    xs, ys = values[::2], values[1::2]
    return min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)


def box_outline(box: Box) -> list[float]:
    x, y, width, height = box
    return [x, y, x + width, y, x + width, y + height, x, y + height]


def inclusive_box(corners: Sequence[Any]) -> Box:
    """From PASCAL's xmin, ymin, xmax, ymax, which count from 1 and include both ends."""
    x, y, width, height = box_around(numbers(corners, 4))
    return x - 1, y - 1, width + 1, height + 1


def decode_segmentation(segmentation: Any, size: Size, file: Path) -> Mask:
    """Any of COCO's three forms: a list of polygons, or an RLE with its counts as a list or as a string."""
    from pycocotools import mask as coco

    with reading(file, "a mask"):
        height, width = map(int, segmentation["size"] if isinstance(segmentation, dict) else size[::-1])
        _check_size(width, height)
        if not isinstance(segmentation, dict):
            reach = 4 * max(size)  # pycocotools walks every edge, however far outside it runs
            outlines = [np.clip(numbers(np.ravel(polygon)), -reach, reach).tolist() for polygon in segmentation]
            if not (outlines := [outline for outline in outlines if len(outline) >= 6]):
                return np.zeros((height, width), bool)
            rle = coco.merge(coco.frPyObjects(outlines, height, width))
        elif isinstance(segmentation["counts"], list):
            if sum(segmentation["counts"]) != height * width:  # pycocotools would leave the rest unwritten
                raise ValueError(f"its runs do not add up to {width}×{height} pixels")
            rle = coco.frPyObjects(segmentation, height, width)
        else:
            rle = segmentation
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return np.ascontiguousarray(coco.decode(rle), dtype=bool)


def _check_size(width: int, height: int) -> None:
    if not 0 < height * width <= MAX_PIXELS:
        raise ValueError(f"its size is {width}×{height}; the limit is {MAX_PIXELS // 10**6} megapixels")


def read_label_image(path: Path) -> NDArray:
    """(H, W) grey values or palette indices, or (H, W, 3) colours."""
    with open_image(path) as image:
        return np.array(image.convert("RGB") if len(image.getbands()) > 1 else image)


def label_mask(path: Path, value: int | tuple[int, ...] | None = None) -> Mask:
    """Where a label image has this index or colour; with None, where it is not 0."""
    if isinstance(value, tuple):
        with open_image(path) as image:
            return (np.asarray(image.convert("RGB")) == value).all(-1)
    labels = np.atleast_3d(read_label_image(path))
    return np.asarray(labels.any(-1) if value is None else (labels == value).all(-1))


def embedded_mask(data: str, corner: tuple[int, int], size: Size, file: Path) -> Mask:
    """A small mask, as a PNG in base64, placed with its first pixel at `corner` (x, y)."""
    with reading(file, "a mask"):
        _check_size(*size)
        whole = Image.new("L", size)
        whole.paste(Image.open(io.BytesIO(base64.b64decode(data)), formats=["PNG"]).convert("L"), corner)
        return np.asarray(whole) > 0


def union(masks: Sequence[LazyMask]) -> Mask:
    return np.logical_or.reduce([mask() for mask in masks])
