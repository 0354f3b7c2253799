"""Viewpoint accuracy."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch

from mvdet.evaluation.matching import MATCH_IOU, ClassResult, Target, iou
from mvdet.evaluation.precision import Row, area_ap
from mvdet.geometry.viewpoint import angle_gap, rotation_angle, view_to_rotation
from mvdet.io.records import Annotation, Detection

SECTORS = ("front", "left", "rear", "right")
AVP_BINS = (4, 8, 16, 24)
_RIGHT_DEGREES = 45


def azimuth_gap(first: float, second: float) -> float:
    return abs(angle_gap(first, second))


def _bin(azimuth: float, bins: int) -> int:
    """Of equal bins, the first centred on the front."""
    return int((azimuth * bins / 360 + 0.5) % bins)


def viewpoint_scores(result: ClassResult, coarse: bool) -> Row:
    """`coarse` labels are VOC's four poses, which support only `view4` and `avp4`."""
    labelled = [target for target in result.targets if target.label.azimuth is not None]
    kinds = _flip_kinds(result)
    row: Row = {"n": len(labelled), "views": len(kinds), "view4": kinds.count("right") / max(len(kinds), 1)}
    if not coarse:
        errors = view_errors(labelled, [_on_target(target, result) for target in labelled])
        row |= {"acc30": np.mean(errors < 30), "median": np.median(errors)}
    for bins in AVP_BINS[:1] if coarse else AVP_BINS:
        hits = []
        for verdict in result.verdicts:
            guess = verdict.detection.azimuth
            if verdict.outcome != "hit":
                hits.append(False)
            elif verdict.target and (azimuth := verdict.target.label.azimuth) is not None:
                hits.append(guess is not None and _bin(guess, bins) == _bin(azimuth, bins))
        row[f"avp{bins}"] = area_ap(hits, len(labelled))
    return row


def _on_target(target: Target, result: ClassResult) -> Detection | None:
    """The detection that was given this object's box, or else the best that overlaps it."""
    near = [(iou(d.bbox, target.label.bbox), d) for d in result.detections.get(target.photo.id, ())]
    near = [(overlap, detection) for overlap, detection in near if overlap > MATCH_IOU]
    return max(near, key=lambda pair: (round(pair[0], 2) >= 0.99, pair[1].score))[1] if near else None


def view_errors(targets: Sequence[Target], guesses: Sequence[Detection | None]) -> np.ndarray:
    """Degrees between each object's rotation and its guess's; 180 where there is no guess."""

    def rotations(items: Sequence[Annotation | Detection | None]) -> torch.Tensor:
        views = [[item.azimuth or 0, item.elevation or 0, item.roll or 0] if item else [0] * 3 for item in items]
        return view_to_rotation(torch.tensor(views, dtype=torch.float64).reshape(-1, 3))

    errors = rotation_angle(rotations(guesses), rotations([target.label for target in targets])).numpy()
    return np.where([guess is not None and guess.azimuth is not None for guess in guesses], errors, 180)


def flip_kind(truth: float, guess: float | None) -> str:
    """`right` within 45°; else the flip that comes nearest, if within 45°; else `other`."""
    if guess is None:
        return "other"
    if azimuth_gap(truth, guess) <= _RIGHT_DEGREES:
        return "right"
    # From the side both flips give the same azimuth. That counts as mirror, since left is taken for right.
    flips = [("mirror", -truth), ("front_back", truth + 180), ("front_back", 180 - truth)]
    kind, flipped = min(flips, key=lambda flip: round(azimuth_gap(flip[1], guess), 6))
    return kind if azimuth_gap(flipped, guess) <= _RIGHT_DEGREES else "other"


def _flip_kinds(result: ClassResult) -> list[str]:
    return [flip_kind(t.label.azimuth, d.azimuth) for t, d in result.hits.items() if t.label.azimuth is not None]


def flips(result: ClassResult) -> Row:
    """Shares of the hits whose azimuth is labelled."""
    counts = Counter(_flip_kinds(result))
    total = counts.total()
    return {"n": total} | {k: counts[k] / total if total else None for k in ("right", "front_back", "mirror", "other")}


def by_sector(results: Sequence[ClassResult]) -> dict[str, Row]:
    """How the objects seen from each side fared."""
    hits = {target: detection for result in results for target, detection in result.hits.items()}
    labelled = [(t, t.label.azimuth) for result in results for t in result.targets if t.label.azimuth is not None]
    table: dict[str, Row] = {}
    for index, sector in enumerate(SECTORS):
        if seen := [(target, azimuth) for target, azimuth in labelled if _bin(azimuth, 4) == index]:
            found = [(hits[target], azimuth) for target, azimuth in seen if target in hits]
            table[sector] = {
                "n": len(seen),
                "recall": len(found) / len(seen),
                "median_score": np.median([detection.score for detection, _ in found]) if found else None,
                "view4": np.mean([flip_kind(truth, d.azimuth) == "right" for d, truth in found]) if found else None,
            }
    return table
