"""YOLO in the Ultralytics layout. Its rows cannot hold parts or viewpoints, so a COCO file beside them does."""

import numpy as np
import yaml
from contourpy import contour_generator
from numpy.typing import NDArray

from mvdet.io.formats.masks import box_outline
from mvdet.io.writers.base import EncodedSample, Row, Rows
from mvdet.io.writers.coco import CocoWriter


class YoloWriter(CocoWriter):
    """Rows of class, centre and size."""

    def write_labels(self, name: str, sample: EncodedSample) -> Row:
        lines = [
            f"{self.labels[label.category]} {' '.join(map('{:.6f}'.format, self._shares(sample, index)))}\n"
            for index, label in enumerate(sample.annotations)
            if not label.crowd
        ]
        self.path(f"labels/{name}.txt").write_text("".join(lines), encoding="utf-8")
        return super().write_labels(name, sample)

    def finish(self, rows: Rows) -> None:
        super().finish(rows)
        content = {"train": "images", "val": "images", "nc": len(self.labels), "names": dict(enumerate(self.labels))}
        text = yaml.safe_dump(content, allow_unicode=True, sort_keys=False)
        self.path("data.yaml").write_text(f"# Point val at real photos before you trust a score.\n{text}", "utf-8")

    def _shares(self, sample: EncodedSample, index: int) -> list[float]:
        return (self._points(sample, index) / sample.size).ravel().tolist()

    def _points(self, sample: EncodedSample, index: int) -> NDArray:
        x, y, width, height = sample.annotations[index].bbox
        return np.array([[x + width / 2, y + height / 2], [width, height]])


class YoloSegmentWriter(YoloWriter):
    """Rows of class and polygon."""

    requires_instance_map = True

    def _points(self, sample: EncodedSample, index: int) -> NDArray:
        x, y, width, height = box = sample.annotations[index].bbox
        left, top = max(int(x), 0), max(int(y), 0)
        mask = sample.instance_map[top : int(y + height) + 1, left : int(x + width) + 1] == index + 1
        return _outline(mask) + np.array([left, top]) if mask.any() else np.reshape(box_outline(box), (4, 2))


def _outline(mask: NDArray) -> NDArray:
    """One polygon (N, 2) for a mask: its pieces and holes are joined by seams of no width, each between near points."""
    rings = [np.asarray(ring) - 0.5 for ring in contour_generator(z=np.pad(mask, 1).astype(float)).lines(0.5)]
    polygon, *others = sorted(map(_corners, rings), key=len, reverse=True)
    for ring in others:
        here = np.abs(polygon - ring.mean(0)).sum(1).argmin()
        there = np.abs(ring - polygon[here]).sum(1).argmin()
        polygon = np.concatenate([polygon[: here + 1], ring[there:], ring[: there + 1], polygon[here:]])
    return polygon


def _corners(ring: NDArray) -> NDArray:
    """A closed line, whose last point repeats its first, without the points on its straight stretches."""
    steps = np.diff(ring, axis=0)
    return ring[:-1][(steps != np.roll(steps, 1, 0)).any(1)]
