"""The contact sheet that each run leaves."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from PIL import ImageOps

from mvdet.evaluation.drawing import contact_sheet, draw_detections
from mvdet.io.photos import read_photo, to_image, to_tensor, write_picture
from mvdet.io.records import Detection
from mvdet.io.writers.base import EncodedSample, Row

NAME = "contact_sheet.jpg"
TILES, COLUMNS, TILE_WIDTH = 24, 6, 320
_DIFFICULT = (170, 170, 170)


def sheet_labels(sample: EncodedSample) -> list:
    """What the sheet shows of a picture's objects, as plain JSON values."""
    return [(label.category, label.bbox, label.azimuth, label.difficult) for label in sample.annotations]


def write_sheet(folder: Path, pictures: Iterable[Row], classes: Mapping[str, int]) -> None:
    """Draws pictures as they were written, with each object's box, class and azimuth. Difficult ones are grey."""
    tiles: list[torch.Tensor] = []
    captions = []
    for row in pictures:
        image = to_image(read_photo(folder / row["file"]))
        if not tiles:
            size = TILE_WIDTH, min(max(round(TILE_WIDTH * image.height / image.width), 120), TILE_WIDTH)
        small = ImageOps.contain(image, size)
        tile, zoom = to_tensor(small), small.width / image.width
        for name, (x, y, width, height), azimuth, difficult in row["labels"]:
            text = name if azimuth is None else f"{name} {azimuth:.0f}°"
            box = zoom * x, zoom * y, zoom * width, zoom * height
            drawn = Detection("", 0, text, classes[name] + 1, math.nan, box)
            tile = draw_detections(tile, [drawn], _DIFFICULT if difficult else None)
        tiles.append(to_tensor(ImageOps.pad(to_image(tile), size, color="white")))
        captions.append(row["file"])
    write_picture(folder / NAME, contact_sheet(torch.stack(tiles), captions, COLUMNS))
