"""Average precision, and where it is lost."""

import contextlib
import io
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from mvdet.evaluation.matching import ClassResult, Target
from mvdet.io.records import Box, PhotoSet, class_key

Row = dict[str, float | np.floating | None]

SIZES = {"small": 32**2, "medium": 96**2, "large": np.inf}
"""COCO's upper bounds, of the box's area in pixels."""


def precision_recall(hits: Sequence[bool], total: int) -> tuple[NDArray, NDArray]:
    """After each detection, best score first."""
    found = np.cumsum(hits)
    return found / np.arange(1, len(hits) + 1), found / max(total, 1)


def eleven_point_ap(hits: Sequence[bool], total: int) -> float:
    """VOC2007's AP."""
    precision, recall = precision_recall(hits, total)
    return float(np.mean([precision[recall >= level / 10].max(initial=0) for level in range(11)]))


def area_ap(hits: Sequence[bool], total: int) -> float:
    """The AP of VOC2010 and later: the area under the curve's envelope."""
    precision, recall = precision_recall(hits, total)
    return float(np.diff(recall, prepend=0) @ np.maximum.accumulate(precision[::-1])[::-1])


def hit_flags(result: ClassResult) -> list[bool]:
    return [verdict.outcome == "hit" for verdict in result.verdicts]


def coco_ap(result: ClassResult, truth: PhotoSet, name: str) -> Row:
    """By pycocotools, with difficult objects ignored."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    def collection(rows: list[dict[str, object]]) -> COCO:
        coco = COCO()
        rows = [{**row, "id": number, "category_id": 1} for number, row in enumerate(rows, 1)]
        coco.dataset = {"images": images, "categories": [{"id": 1}], "annotations": rows}
        coco.createIndex()
        return coco

    key = class_key(name)
    images = [{"id": number} for number in range(len(truth.photos))]
    objects: list[dict[str, object]] = [
        # An area outside every range is the one way to make pycocotools ignore an object that is no crowd.
        {"image_id": number, "bbox": list(label.bbox), "iscrowd": int(label.crowd), "area": -label.difficult}
        for number, photo in enumerate(truth.photos)
        for label in photo.annotations
        if class_key(label.category) == key
    ]
    found: list[dict[str, object]] = [
        {"image_id": number, "bbox": list(detection.bbox), "score": detection.score, "area": 0}
        for number, photo in enumerate(truth.photos)
        for detection in result.detections.get(photo.id, ())
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        scorer = COCOeval(collection(objects), collection(found), "bbox")
        scorer.params.areaRng, scorer.params.areaRngLbl, scorer.params.maxDets = [[0, 1]], ["all"], [100]
        scorer.evaluate()
        scorer.accumulate()
    by_iou = scorer.eval["precision"].reshape(10, -1).mean(1)
    return {"coco_ap": by_iou.mean(), "coco_ap50": by_iou[0], "coco_ap75": by_iou[5]}


def ap_lost(result: ClassResult) -> Row:
    """The 11-point AP that mending each kind of error, alone, would gain."""
    total, hits = len(result.targets), hit_flags(result)
    found: set[Target | None] = set(result.hits)
    relocated = []
    for verdict, hit in zip(result.verdicts, hits, strict=True):
        if verdict.outcome != "localisation":
            relocated.append(hit)
        elif verdict.target and verdict.target.counts and verdict.target not in found:
            found.add(verdict.target)
            relocated.append(True)
    mended = {"localisation": eleven_point_ap(relocated, total)}
    for kind in ("duplicate", "confusion", "background"):
        mended[kind] = eleven_point_ap([v.outcome == "hit" for v in result.verdicts if v.outcome != kind], total)
    mended["missed"] = eleven_point_ap(hits, total - len(result.misses))
    return {kind: value - eleven_point_ap(hits, total) for kind, value in mended.items()}


def ap_by_size(result: ClassResult) -> Row:
    """The 11-point AP of each size. A hit has its object's size, and any other detection its own."""
    row: Row = {}
    boxes = [v.target.label.bbox if v.target and v.outcome == "hit" else v.detection.bbox for v in result.verdicts]
    for size in SIZES:
        total = sum(_size(target.label.bbox) == size for target in result.targets)
        hits = [hit for hit, box in zip(hit_flags(result), boxes, strict=True) if _size(box) == size]
        row |= {f"n_{size}": total, size: eleven_point_ap(hits, total) if total else None}
    return row


def _size(box: Box) -> str:
    return next(name for name, top in SIZES.items() if box[2] * box[3] < top)


def pooled(results: Sequence[ClassResult], threshold: float = -np.inf) -> Row:
    """Precision and recall of the detections that score at least `threshold`, classes together."""
    hits = [v.outcome == "hit" for result in results for v in result.verdicts if v.detection.score >= threshold]
    total = sum(len(result.targets) for result in results)
    return {"n": len(hits), "precision": sum(hits) / max(len(hits), 1), "recall": sum(hits) / total}
