"""Camera files. They use OpenCV's pixels, where the first pixel's centre is (0, 0); `Camera` has it at (0.5, 0.5)."""

from pathlib import Path
from typing import Any

import numpy as np

from mvdet.io.files import MAX_TEXT_BYTES, numbers, read_json, reading
from mvdet.io.records import Camera

_MATRIX_KEYS = ("cam_K", "K", "camera_matrix")
_DISTORTION_KEYS = ("distortion", "dist_coeffs", "distortion_coefficients", "dist", "D")
_COEFFICIENTS = ("k1", "k2", "p1", "p2", "k3", "k4", "k5", "k6")


def read_camera(path: Path | str) -> Camera:
    """A BOP-style `camera.json`: `fx`, `fy`, `cx`, `cy` or `cam_K`; optionally `width`, `height` and `distortion`."""
    with reading(path, "a camera with fx, fy, cx and cy"):
        return parse_camera(read_json(Path(path).expanduser(), MAX_TEXT_BYTES))


def parse_camera(entry: dict[str, Any]) -> Camera:
    if matrix := _array(entry, _MATRIX_KEYS):
        fx, _, cx, _, fy, cy, *_ = numbers(matrix, 9)
    else:
        fx, fy, cx, cy = numbers(entry[key] for key in ("fx", "fy", "cx", "cy"))
    if min(fx, fy) <= 0:
        raise ValueError("focal lengths must be positive")
    distortion = _array(entry, _DISTORTION_KEYS) or numbers(entry.get(key, 0) for key in _COEFFICIENTS)
    if len(distortion) not in (4, 5, 8, 12, 14) or any(distortion[8:]):
        raise ValueError(f"distortion takes 4, 5 or 8 coefficients in OpenCV's order, not {len(distortion)}")
    distortion = distortion[:8] if any(distortion[5:]) else distortion[:5]
    width, height = (entry.get(key) or entry.get(f"image_{key}") for key in ("width", "height"))
    size = (int(width), int(height)) if width and height else None
    return Camera(fx, fy, cx + 0.5, cy + 0.5, distortion if any(distortion) else (), size)


def _array(entry: dict[str, Any], keys: tuple[str, ...]) -> tuple[float, ...]:
    """The first of `keys` that is there, flattened. OpenCV's FileStorage wraps an array in {"data": …}."""
    value: Any = next((entry[key] for key in keys if entry.get(key) is not None), [])
    return numbers(np.ravel(value["data"] if isinstance(value, dict) else value))
