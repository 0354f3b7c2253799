"""Every score of a list of detections against a labelled set."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mvdet.errors import MvdetError
from mvdet.evaluation import precision, viewpoints
from mvdet.evaluation.matching import ClassResult, Target, judge, on_photos
from mvdet.evaluation.poses import PoseError, load_object_model, pose_errors, pose_scores
from mvdet.evaluation.precision import Row
from mvdet.io.records import Detection, PhotoSet, class_key


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, Any]
    """The content of `metrics.json`."""
    results: dict[str, ClassResult]
    """Of the classes that have objects in the set."""
    pose_errors: dict[Target, PoseError]


def is_count(key: str) -> bool:
    return key in ("n", "views") or key.startswith("n_")


def score(detections: Sequence[Detection], truth: PhotoSet, classes: Sequence[str] | None = None) -> Evaluation:
    """Scores `classes`: by default those that the detections name, or the set's if there are no detections."""
    placed = on_photos(detections, truth)
    if detections and not placed:
        theirs, ours = detections[0].file_name or f"image {detections[0].image_id}", truth.photos[0].file_name
        raise MvdetError(
            f"no detection (such as in {theirs}) is in a photo of the set (such as {ours}); check the split"
        )
    named = classes or sorted({d.category for d in (*detections, *placed) if d.category}) or list(truth.categories)
    judged = {name: judge(placed, truth, name) for name in {class_key(n): n for n in map(str, named)}.values()}
    results = {name: result for name, result in judged.items() if result.targets}
    if not results:
        raise MvdetError(
            f"the set has no object of class {', '.join(list(judged)[:12])}; "
            f"its classes are {', '.join(list(truth.categories)[:30]) or 'none'}: use the same names in both"
        )
    everything = list(judged.values())
    pose, errors = _poses(results, truth)
    metrics = {
        "photos": len(truth.photos),
        "detections": len(placed),
        "detections_elsewhere": len(detections) - len(placed),
        "classes_without_objects": [name for name in judged if name not in results],
        **{key: value for key, value in _plain(precision.pooled(everything)).items() if key != "n"},
        "detection": _table({name: _detection(result, truth, name) for name, result in results.items()}),
        **_viewpoints(results, truth),
        **pose,
        "ap_lost": _table({name: precision.ap_lost(result) for name, result in results.items()}),
        "by_size": _table({name: precision.ap_by_size(result) for name, result in results.items()}),
        "by_threshold": {f"{n / 10:g}": _plain(precision.pooled(everything, n / 10)) for n in range(1, 10)},
    }
    return Evaluation(metrics, results, errors)


def _detection(result: ClassResult, truth: PhotoSet, name: str) -> Row:
    hits, total = precision.hit_flags(result), len(result.targets)
    return {
        "n": total,
        "ap": precision.eleven_point_ap(hits, total),
        "ap_area": precision.area_ap(hits, total),
        **precision.coco_ap(result, truth, name),
        "recall": sum(hits) / total,
    }


def _viewpoints(results: dict[str, ClassResult], truth: PhotoSet) -> dict[str, Any]:
    results = {name: r for name, r in results.items() if any(t.label.azimuth is not None for t in r.targets)}
    if not results:
        return {}
    labels = [target.label for result in results.values() for target in result.targets]
    coarse = truth.format in ("voc", "pascal-v1") and not any((a.azimuth or 0) % 90 or a.elevation for a in labels)
    return {
        "viewpoint": _table({name: viewpoints.viewpoint_scores(result, coarse) for name, result in results.items()}),
        "flips": _table({name: viewpoints.flips(result) for name, result in results.items()}),
        "by_viewpoint": {name: _plain(row) for name, row in viewpoints.by_sector(list(results.values())).items()},
    }


def _poses(results: dict[str, ClassResult], truth: PhotoSet) -> tuple[dict[str, Any], dict[Target, PoseError]]:
    rows, asymmetric, all_errors = {}, [], {}
    for name, result in results.items():
        model = load_object_model(truth.models, name) if truth.models else None
        if errors := pose_errors(result, model):
            rows[name] = pose_scores(errors)
            all_errors.update(errors)
            if model is None or len(model.symmetries) == 1:
                asymmetric.append(rows[name])
    if not rows:
        return {}, {}
    table = _table(rows)
    if 0 < len(asymmetric) < len(rows):
        table["mean_asymmetric"] = _mean(asymmetric)
    table["pooled"] = _plain(pose_scores(all_errors))
    return {"pose": table}, all_errors


def _table(rows: dict[str, Row]) -> dict[str, Any]:
    return {"classes": {name: _plain(row) for name, row in rows.items()}, "mean": _mean(list(rows.values()))}


def _mean(rows: Sequence[Row]) -> Row:
    """Over the rows that have each score. Counts are left out."""
    keys = dict.fromkeys(key for row in rows for key in row if not is_count(key))
    columns = {key: [float(value) for row in rows if (value := row.get(key)) is not None] for key in keys}
    return _plain({key: float(np.mean(values)) if values else None for key, values in columns.items()})


def _plain(row: Row) -> Row:
    return {key: value if value is None or is_count(key) else round(float(value), 6) for key, value in row.items()}
