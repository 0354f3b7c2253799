"""What a writer takes, and what every writer does."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from mvdet.io.photos import to_image
from mvdet.io.records import Annotation, Box, Camera
from mvdet.io.writers.rle import EncodedMasks, PartNames, encode_masks, find_runs

Row = dict[str, Any]
Rows = Callable[[], Iterator[Row]]
"""Each call reads the rows again from disk, in the set's order."""


@dataclass(frozen=True)
class Geometry:
    """What only a rendering knows of its K objects."""

    depth: Tensor
    """(H, W) in the meshes' units; 0 off the objects"""
    meshes: list[int]
    silhouettes: Tensor
    """(K, H, W) each object's mask if nothing hid it"""
    boxes: list[Box]
    """Round each whole object, beyond the frame too."""
    areas: list[int]
    """The pixels of each whole object, beyond the frame too."""


@dataclass(frozen=True)
class Sample:
    """A picture and its labels, on the CPU. The masks are in `objects` and `parts`, not in the annotations."""

    picture: Tensor
    """(3, H, W) uint8"""
    annotations: tuple[Annotation, ...]
    objects: Tensor
    """(H, W) int16: k on the k-th annotation, counting from 1, else 0. One that is only a box has no pixels."""
    parts: Tensor
    """(H, W) int16 indices into the part names of the object that is there"""
    part_names: tuple[PartNames, ...]
    """For each annotation; empty where it has no parts. None names the pixels that are in no part."""
    camera: Camera | None = None
    source: str | None = None
    """The file name of the photo that it was made from."""

    @property
    def size(self) -> tuple[int, int]:
        """Width and height."""
        return self.picture.shape[2], self.picture.shape[1]


@dataclass(frozen=True)
class EncodedSample:
    """What a writer takes: a `Sample` with run-length encoded masks."""

    image: Image.Image | bytes
    """Pixels to encode, or a JPEG file's content."""
    size: tuple[int, int]
    """Width and height."""
    annotations: tuple[Annotation, ...]
    masks: Sequence[EncodedMasks]
    """One for each annotation."""
    instance_map: NDArray[np.int16]
    """(H, W), as `Sample.objects`. It may have no pixels unless the writer `requires_instance_map`."""
    camera: Camera | None = None
    geometry: Geometry | None = None
    source: str | None = None

    @classmethod
    def from_sample(cls, sample: Sample) -> Self:
        runs = find_runs(sample.objects[None] - 1, sample.parts[None])
        return cls(
            image=to_image(sample.picture),
            size=sample.size,
            annotations=sample.annotations,
            masks=encode_masks(runs, np.ones((1, len(sample.annotations)), bool), sample.part_names),
            instance_map=sample.objects.numpy(),
            camera=sample.camera,
            source=sample.source,
        )


def corner_and_size(box: Sequence[float]) -> Box:
    """From left, top, right and bottom."""
    left, top, right, bottom = box
    return left, top, right - left, bottom - top


class Writer(ABC):
    """Pictures may be written in any order, by any thread or process. One `finish` then lists them."""

    requires_instance_map = False

    def __init__(self, folder: Path, classes: Sequence[str], quality: int = 92) -> None:
        self.folder, self.quality = folder, quality
        self.labels = {name: label for label, name in enumerate(classes)}
        self._created_directories: set[str] = set()

    @abstractmethod
    def picture_name(self, name: str) -> str:
        """Where the picture goes, relative to the folder."""

    @abstractmethod
    def write_labels(self, name: str, sample: EncodedSample) -> Row:
        """Writes the picture's own label files, and returns what `finish` needs of it, as plain JSON values."""

    @abstractmethod
    def finish(self, rows: Rows) -> None:
        """Writes the files that describe the whole set."""

    def write(self, name: str, sample: EncodedSample) -> Row:
        with self.path(self.picture_name(name)).open("wb") as file:
            if isinstance(sample.image, bytes):
                file.write(sample.image)
            else:
                sample.image.save(file, "JPEG", quality=self.quality)
        return self.write_labels(name, sample)

    def path(self, name: str) -> Path:
        """The path of the file `name`, which has forward slashes. Its directory is created at the first call."""
        directory = name.rpartition("/")[0]
        if directory not in self._created_directories:
            (self.folder / directory).mkdir(parents=True, exist_ok=True)
            self._created_directories.add(directory)
        return self.folder / name
