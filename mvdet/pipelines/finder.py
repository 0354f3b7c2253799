"""A loaded model: photos in, `Detection` records out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import isnan, nan
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from mvdet.detectors.storage import load_detector
from mvdet.errors import MvdetError
from mvdet.feature_maps.objects import Detector, Objects
from mvdet.features.base import Extractor
from mvdet.geometry.distortion import all_eight
from mvdet.geometry.lens import Lens
from mvdet.io.photos import exif_camera, read_photo
from mvdet.io.records import Annotation, Camera, Detection, class_key
from mvdet.pipelines.device import choose_device
from mvdet.pipelines.jobs import chunked

WORKING_SIDE = 2048
"""Larger photos are scaled down to this: no look uses finer detail."""
PHOTO_BYTES = 1 << 29
"""The GPU memory that is allowed for searching one photo."""


@dataclass(frozen=True)
class Query:
    """A photo, ready to be searched."""

    image: Tensor
    lens: Lens
    shrink: Tensor
    """(2,) from the photo's pixels to the image's"""
    name: str
    camera: str
    """Where the camera came from."""
    given: Sequence[Annotation] | None


class Finder:
    """`detector` is the model itself, which takes and gives tensors."""

    def __init__(self, detector: Detector) -> None:
        self.detector = detector
        self._labels = {class_key(name): label for label, name in enumerate(detector.classes)}

    @classmethod
    def load(
        cls,
        folder: str | Path,
        device: str = "auto",
        extractor: Extractor | None = None,
        search: Mapping[str, Any] | None = None,
    ) -> "Finder":
        """`extractor` stands in for the one that the model names, and `search` overrides its search's keys."""
        detector = load_detector(folder, extractor)
        for key, value in (search or {}).items():
            if key not in vars(detector.search):
                raise MvdetError(f"search.{key} is unknown: use {', '.join(vars(detector.search))}")
            detector.search = replace(detector.search, **{key: value})
        return cls(detector.to(choose_device(device)))

    @property
    def classes(self) -> tuple[str, ...]:
        return self.detector.classes

    def label(self, category: str) -> int | None:
        """The index of a class, whatever its letter case."""
        return self._labels.get(class_key(category))

    @property
    def batch_size(self) -> int:
        """How many photos are searched at once: one keeps a CPU busy, and a GPU takes as many as it has room for."""
        if self.detector.device.type != "cuda":
            return 1
        return min(max(torch.cuda.get_device_properties(self.detector.device).total_memory // PHOTO_BYTES, 1), 64)

    def __call__(
        self,
        photo: str | Path | Tensor,
        camera: Camera | None = None,
        threshold: float | None = None,
        given: Sequence[Annotation] | None = None,
    ) -> list[Detection]:
        """The objects in a photo file or a (3, H, W) picture, best first.

        With `given`, one detection for each of those boxes whose class the model knows, whatever its score.
        """
        return self.search([self.prepare(photo, camera, given)], threshold)[0]

    def batch(
        self, photos: Sequence[str | Path | Tensor], camera: Camera | None = None, threshold: float | None = None
    ) -> list[list[Detection]]:
        """As a call for each photo, but faster on a GPU. The photos may differ in size."""
        batches = chunked((self.prepare(photo, camera) for photo in photos), self.batch_size)
        return [found for queries in batches for found in self.search(queries, threshold)]

    def prepare(
        self, photo: str | Path | Tensor, camera: Camera | None = None, given: Sequence[Annotation] | None = None
    ) -> Query:
        """Whatever is wrong with one photo is raised here, and so need not stop its batch."""
        name, source = "", "given"
        if not isinstance(photo, Tensor):
            name = Path(photo).name
            if camera is None:
                camera, source = exif_camera(photo), "exif"
            photo = read_photo(photo)
        if photo.ndim != 3 or len(photo) != 3:
            raise MvdetError(f"a picture has the shape (3, H, W), not {tuple(photo.shape)}")
        height, width = photo.shape[1:]
        if camera is None:
            focal = self.detector.focal * max(height, width)
            camera, source = Camera(focal, focal, width / 2, height / 2), "training"
        image, shrink = _working_picture(photo.to(self.detector.device))
        matrix = image.new_tensor(_camera_matrix(camera, width, height))
        matrix[:2] *= shrink[:, None]
        distortion = all_eight(image.new_tensor(camera.distortion)) if camera.distortion else None
        return Query(image, Lens(matrix, distortion), shrink, name, source, given)

    @torch.inference_mode()
    def search(self, queries: Sequence[Query], threshold: float | None = None) -> list[list[Detection]]:
        """The detections of each of one batch of photos."""
        free = [query for query in queries if query.given is None]
        searched = iter(self.detector.batch([query.image for query in free], [query.lens for query in free]))
        lowest = self.detector.search.threshold if threshold is None else threshold
        return [self._records(next(searched), q, lowest) if q.given is None else self._explain(q) for q in queries]

    def _explain(self, query: Query) -> list[Detection]:
        labelled = ((a.bbox, self.label(a.category)) for a in query.given or () if not a.crowd)
        known = [(box, label) for box, label in labelled if label is not None]
        if not known:
            return []
        image, lens = query.image, query.lens
        boxes = image.new_tensor([(x, y, x + w, y + h) for (x, y, w, h), _ in known]) * query.shrink.repeat(2)
        labels = torch.tensor([label for _, label in known], device=image.device)
        return self._records(self.detector.explain(image, lens.camera, boxes, labels, lens.distortion), query, 0)

    def _records(self, objects: Objects, query: Query, lowest: float) -> list[Detection]:
        corners = None if objects.corners is None else objects.corners / query.shrink
        boxes, count = objects.boxes / query.shrink.repeat(2), len(objects.labels)
        tensors = objects.labels, objects.scores, boxes, objects.views, objects.rotation, objects.translation, corners
        columns = (column.tolist() if column is not None else [None] * count for column in tensors)
        found = []
        for label, exact, (left, top, right, bottom), view, rotation, translation, box3d in zip(*columns, strict=True):
            if not (score := float(f"{exact:.5g}")) >= lowest:
                continue
            azimuth, elevation, roll = (None if isnan(angle) else round(angle, 2) for angle in view or [nan] * 3)
            detection = Detection(
                file_name=query.name,
                image_id=1,
                category=self.classes[label],
                category_id=label + 1,
                score=score,
                bbox=(round(left, 2), round(top, 2), round(right - left, 2), round(bottom - top, 2)),
                azimuth=azimuth and azimuth % 360,
                elevation=elevation,
                roll=roll,
                R=rotation and tuple(round(value, 7) for row in rotation for value in row),
                t=translation and tuple(float(f"{value:.7g}") for value in translation),
                box3d=box3d and tuple((round(x, 2), round(y, 2)) for x, y in box3d),
                camera=query.camera,
            )
            found.append(detection)
        return found


def _working_picture(picture: Tensor) -> tuple[Tensor, Tensor]:
    """The picture as floats within `WORKING_SIDE`, and the factors (2,) by which x and y were scaled."""
    height, width = picture.shape[1:]
    if max(height, width) > WORKING_SIDE:
        size = [max(round(side * WORKING_SIDE / max(height, width)), 1) for side in (height, width)]
        # Only the CPU resizes bytes, which spares it a float copy of the whole photo.
        picture_batch = picture[None] if picture.is_cpu else _as_float(picture[None])
        picture = interpolate(picture_batch, size, mode="bilinear", antialias=True)[0]
    image = _as_float(picture)
    return image, image.new_tensor([image.shape[2] / width, image.shape[1] / height])


def _as_float(picture: Tensor) -> Tensor:
    return picture / 255 if picture.dtype == torch.uint8 else picture.float()


def _camera_matrix(camera: Camera, width: int, height: int) -> list[list[float]]:
    """A camera that was calibrated at another size of the same shape is scaled to the photo."""
    calibrated_width, calibrated_height = camera.size or (width, height)
    x, y = width / calibrated_width, height / calibrated_height
    if abs(x / y - 1) > 0.01:
        raise MvdetError(
            f"it is {width}×{height} and the camera {calibrated_width}×{calibrated_height}: give this photo's camera"
        )
    return [[camera.fx * x, 0, camera.cx * x], [0, camera.fy * y, camera.cy * y], [0, 0, 1]]
