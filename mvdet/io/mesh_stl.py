"""STL as text. trimesh's reader needs ten times the file's size in memory, and these files are large."""

import re

import numpy as np
import trimesh
from numpy.typing import NDArray

_SOLID = re.compile(rb"solid([^\n]*)", re.IGNORECASE)
_END = re.compile(rb"endsolid[^\n]*")
_VERTEX = re.compile(rb"vertex([^\n]*)")
_BYTES_AT_ONCE = 1 << 22


def load_text_stl(data: bytes) -> trimesh.Scene:
    """A geometry for each solid, under its name. Lines end in a line feed."""
    lower, position, scene = data.lower(), 0, trimesh.Scene()
    while (start := _SOLID.search(data, position)) and (end := _END.search(lower, start.end())):
        corners, position = _corners(lower, start.end(), end.start()), end.end()
        if len(corners):
            solid = trimesh.Trimesh(corners, np.arange(len(corners)).reshape(-1, 3))
            scene.add_geometry(solid, geom_name=start[1].strip().decode(errors="replace"))
    return scene


def _corners(text: bytes, start: int, end: int) -> NDArray:
    """(3F, 3) the vertices between two places."""
    pieces = [np.zeros(0)]
    while start < end:
        stop = text.find(b"\n", start + _BYTES_AT_ONCE, end) + 1 or end
        pieces.append(np.array(b" ".join(_VERTEX.findall(text, start, stop)).split(), float))
        start = stop
    values = np.concatenate(pieces)
    if len(values) % 9:
        raise ValueError("a facet does not have three vertices of three numbers")
    return values.reshape(-1, 3)
