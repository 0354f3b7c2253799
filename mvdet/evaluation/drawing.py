"""Detections drawn on photos, and contact sheets."""

import importlib.util
import math
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from mvdet.io.photos import to_image, to_tensor
from mvdet.io.records import Detection

Colour = tuple[int, int, int]

PALETTE: tuple[Colour, ...] = (
    (255, 196, 0),
    (0, 208, 255),
    (255, 105, 180),
    (110, 230, 80),
    (255, 130, 50),
    (185, 150, 255),
    (0, 230, 190),
    (255, 110, 110),
)
_INK = (20, 20, 24)
_EDGES = [(corner, corner | bit) for corner in range(8) for bit in (1, 2, 4) if not corner & bit]
_FRONT = (1, 3, 7, 5)


def draw_detections(
    picture: Tensor,
    detections: Iterable[Detection],
    colour: Colour | None = None,
    named: bool = True,
    stroke: float | None = None,
) -> Tensor:
    """A (3, H, W) picture as uint8, with each detection's 2D box, 3D box (its front face tinted), class and score.

    Each class has its own colour unless `colour` is given. A score of NaN is left out, and all text unless `named`.
    Lines are `stroke` pixels wide, by default in proportion to the picture.
    """
    image = to_image(picture).convert("RGB")
    ordered = sorted(detections, key=lambda detection: detection.score)
    colours = [colour or PALETTE[(detection.category_id - 1) % len(PALETTE)] for detection in ordered]
    stroke = stroke or max(1.6, math.sqrt(image.width * image.height) / 260)
    # Pillow's lines are jagged, so thin ones are drawn larger and scaled down.
    zoom = 1 if stroke > 6 or not ordered else 2 if stroke > 2.5 else 3
    overlay = Image.new("RGBA", (image.width * zoom, image.height * zoom))
    for detection, shade in zip(ordered, colours, strict=True):
        _draw_boxes(overlay, detection, shade, zoom, round(stroke * zoom))
    overlay = overlay.reduce(zoom)
    image.paste(overlay, mask=overlay)
    for detection, shade in zip(ordered, colours, strict=True) if named else ():
        _draw_label(image, detection, shade, round(8 * stroke))
    return to_tensor(image)


def _draw_boxes(overlay: Image.Image, detection: Detection, colour: Colour, zoom: int, width: int) -> None:
    draw = ImageDraw.Draw(overlay)
    x, y, w, h = (zoom * value for value in detection.bbox)
    corners = [(zoom * u, zoom * v) for u, v in detection.box3d or ()]
    # A corner behind the camera projects far away, and its box would be a scribble.
    if not all(abs(value) < 10 * max(overlay.size) for corner in corners for value in corner):
        corners = []
    if corners:
        draw.polygon([corners[index] for index in _FRONT], fill=(*colour, 80))
    outline = (x, y, x + max(w, 0), y + max(h, 0))
    draw.rectangle(outline, outline=(*colour, 150 if corners else 255), width=max(1, width // 2) if corners else width)
    if corners:
        for first, second in _EDGES:
            draw.line([corners[first], corners[second]], fill=colour, width=width)
        front = [corners[index] for index in (*_FRONT, *_FRONT[:2])]
        draw.line(front, fill=colour, width=round(1.7 * width), joint="curve")


def _draw_label(image: Image.Image, detection: Detection, colour: Colour, size: int) -> None:
    draw, font, pad = ImageDraw.Draw(image), _font(size), size // 4
    text = " ".join(detection.category.split()) + ("" if math.isnan(detection.score) else f" {detection.score:.2f}")
    width, height = font.getlength(text) + 2 * pad, size + 2 * pad
    x = max(0, min(detection.bbox[0], image.width - width))
    y = max(0, min(detection.bbox[1], image.height) - height)
    draw.rounded_rectangle((x, y, x + width, y + height), pad, fill=colour)
    draw.text((x + pad, y + height / 2), text, fill=_INK, font=font, anchor="lm")


def contact_sheet(pictures: Tensor, captions: Sequence[str] | None = None, columns: int = 8) -> Tensor:
    """Pictures (N, 3, h, w), uint8 or float, in a grid with a caption under each, as (3, H, W) uint8."""
    count, _, height, width = pictures.shape
    columns = max(1, min(columns, count))
    font, gap = _font(max(10, min(width // 12, 18))), 4
    lines = max((caption.count("\n") + 1 for caption in captions or ()), default=0)
    step_x, step_y = width + gap, height + gap + lines * (int(font.size) + gap)
    sheet = Image.new("RGB", (columns * step_x + gap, math.ceil(count / columns) * step_y + gap), "white")
    draw = ImageDraw.Draw(sheet)
    for index, picture in enumerate(pictures):
        x, y = gap + index % columns * step_x, gap + index // columns * step_y
        sheet.paste(to_image(picture), (x, y))
        for row, line in enumerate(captions[index].split("\n") if captions and index < len(captions) else ()):
            while len(line) > 1 and font.getlength(line) > width:
                line = line[:-2] + "…"
            draw.text((x + width / 2, y + height + 2 + row * (font.size + gap)), line, _INK, font, anchor="ma")
    return to_tensor(sheet)


@cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    """matplotlib's DejaVu Sans, which has far more scripts than Pillow's own font, without importing matplotlib."""
    package = importlib.util.find_spec("matplotlib")
    return ImageFont.truetype(Path(str(package and package.origin)).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf", size)
