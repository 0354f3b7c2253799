"""Labelled photos and detections, whatever file format they came from."""

import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Box = tuple[float, float, float, float]
"""x, y, width, height, in pixels of the upright picture."""
LazyMask = Callable[[], NDArray[np.bool_]]
"""Decodes an (H, W) mask when called, so that a large set stays small in memory."""


def class_key(name: str) -> str:
    """What two spellings of one class share: letter case, outer spaces and Unicode composition do not count."""
    return unicodedata.normalize("NFC", name).strip().casefold()


@dataclass(frozen=True)
class Camera:
    """Intrinsics in this project's pixels: the centre of the first pixel is (0.5, 0.5)."""

    fx: float
    fy: float
    cx: float
    cy: float
    distortion: tuple[float, ...] = ()
    """OpenCV's k1, k2, p1, p2, k3, …"""
    size: tuple[int, int] | None = None
    """The width and height that it was calibrated at, where known."""


@dataclass(frozen=True)
class Annotation:
    """One labelled object. Angles are in degrees, and None where unknown."""

    category: str
    bbox: Box
    id: int = 0
    azimuth: float | None = None
    elevation: float | None = None
    roll: float | None = None
    R: tuple[float, ...] | None = None
    t: tuple[float, ...] | None = None
    difficult: bool = False
    crowd: bool = False
    visible: float | None = None
    """The share of the object that is not hidden."""
    instance: str | None = None
    """Names the physical object, across photos."""
    mask: LazyMask | None = None
    parts: dict[str, LazyMask] = field(default_factory=dict)
    source_annotation_id: int | None = None


@dataclass(frozen=True)
class Photo:
    """A picture on disk, and what is known about it."""

    path: Path
    file_name: str
    """Relative to the input folder, with forward slashes."""
    id: int
    annotations: tuple[Annotation, ...] = ()
    camera: Camera | None = None


@dataclass(frozen=True)
class PhotoSet:
    """Photos, with the id of each class that their labels may name."""

    photos: tuple[Photo, ...]
    categories: dict[str, int] = field(default_factory=dict)
    format: str = "photos"
    """`coco`, `voc`, `pascal-v1`, `labelme`, `yolo`, `bop`, or `photos` where there are no labels."""
    models: Path | None = None
    """A BOP set's folder of meshes, with their `models_info.json`."""
    annotation_files: tuple[Path, ...] = field(default=(), compare=False)
    """The label files that were found, for all splits."""


@dataclass(frozen=True)
class Detection:
    """One row of `detections.json`."""

    file_name: str
    image_id: int
    category: str
    category_id: int
    score: float
    bbox: Box
    azimuth: float | None = None
    elevation: float | None = None
    roll: float | None = None
    R: tuple[float, ...] | None = None
    t: tuple[float, ...] | None = None
    box3d: tuple[tuple[float, float], ...] | None = None
    """The eight corners, in the order of `mvdet.geometry.camera.box_corners`."""
    camera: str | None = None
    """Where the intrinsics came from: `given`, `set`, `exif` or `training`."""
    frame: int | None = None
    """The frame's number, in a video."""
