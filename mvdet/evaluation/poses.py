"""6-DoF errors, with BOP's definitions of ADD(-S), MSSD and MSPD."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

from mvdet.evaluation.matching import ClassResult, Target
from mvdet.evaluation.precision import Row
from mvdet.io.files import read_json, reading
from mvdet.io.formats.bop import class_name
from mvdet.io.meshes import load_mesh
from mvdet.io.photos import photo_header
from mvdet.io.records import Annotation, Detection, class_key

_CONTINUOUS_STEPS = 315
"""No point within half a diameter of the axis moves more than 1% of the diameter between two steps."""
_PROBES = 64
_MISSED_DIAMETERS = 10.0
_THRESHOLDS = np.arange(1, 11)


@dataclass(frozen=True)
class ObjectModel:
    points: NDArray
    """(N, 3)"""
    diameter: float
    symmetries: NDArray
    """(S, 4, 4), the identity first."""

    @cached_property
    def tree(self) -> KDTree:
        return KDTree(self.points)

    @cached_property
    def corners(self) -> NDArray:
        """(8, 3) of its box."""
        return np.array(list(product(*zip(self.points.min(0), self.points.max(0), strict=True))))


@dataclass(frozen=True)
class PoseError:
    """The defaults are those of an object with no estimate."""

    degrees: float = 180.0
    position: float = np.inf
    add: float = np.inf
    mssd: float = np.inf
    mspd: float = np.inf
    """In pixels of a picture 640 wide."""
    diameter: float | None = None
    """The object's, where the set has its mesh."""
    estimate: Detection | None = None
    corners: NDArray | None = None
    """(2, 8, 3) of the mesh's box in the camera's frame: as labelled, and as estimated."""


def load_object_model(folder: Path, name: str) -> ObjectModel | None:
    """A class's entry in a BOP models folder, or None if it has none."""
    file = folder / "models_info.json"
    with reading(file, "BOP's models_info.json"):
        info = {class_name(number): entry for number, entry in read_json(file).items()}.get(class_key(name))
        if info is None:
            return None
        points = np.unique(load_mesh(folder / f"{class_key(name)}.ply").vertices.double().numpy(), axis=0)
        return ObjectModel(points, float(info["diameter"]), symmetries(info))


def symmetries(info: dict[str, Any]) -> NDArray:
    """(S, 4, 4): every continuous turn, in steps, after every discrete symmetry."""
    discrete = np.array([np.eye(4), *(np.reshape(matrix, (4, 4)) for matrix in info.get("symmetries_discrete", ()))])
    turns = [np.eye(4)]
    for entry in info.get("symmetries_continuous", ()):
        axis, offset = np.divide(entry["axis"], np.linalg.norm(entry["axis"])), np.array(entry["offset"])
        for step in range(1, _CONTINUOUS_STEPS):
            rotation = Rotation.from_rotvec(axis * 2 * np.pi * step / _CONTINUOUS_STEPS).as_matrix()
            turns.append(_matrix(rotation, offset - rotation @ offset))
    return (np.array(turns)[:, None] @ discrete).reshape(-1, 4, 4)


def _matrix(rotation: Any, translation: Any) -> NDArray:
    return np.block([[np.reshape(rotation, (3, 3)), np.reshape(translation, (3, 1))], [np.zeros(3), 1]])


def _pose(item: Annotation | Detection) -> NDArray:
    return _matrix(item.R, item.t)


def _moved(points: NDArray, poses: NDArray) -> NDArray:
    """Points (N, 3) under poses (..., 4, 4), as (..., N, 3)."""
    return points @ poses[..., :3, :3].swapaxes(-1, -2) + poses[..., None, :3, 3]


def pose_error(target: Target, estimate: Detection, model: ObjectModel | None) -> PoseError:
    """Rotation and position are measured from the symmetric twin of the true pose that is nearest in rotation."""
    guess, truth = _pose(estimate), _pose(target.label)
    twins = truth @ model.symmetries if model else truth[None]
    # Labelled rotations are often not quite orthonormal.
    left, _, right = np.linalg.svd(twins[:, :3, :3])
    cosines = (((left @ right) * guess[:3, :3]).sum((1, 2)) - 1) / 2
    degrees = float(np.degrees(np.arccos(cosines.max().clip(-1, 1))))
    position = float(np.linalg.norm(twins[cosines.argmax(), :3, 3] - guess[:3, 3]))
    if model is None:
        return PoseError(degrees, position, estimate=estimate)
    guessed, true = _moved(model.points, guess), _moved(model.points, truth)
    # Searched in the mesh's own frame, so that one tree serves every estimate.
    nearest = model.tree.query(_moved(true, np.linalg.pinv(guess)))[1] if len(twins) > 1 else slice(None)
    add = np.linalg.norm(guessed[nearest] - true, axis=1)
    mssd, mspd = _least_largest_gap(model.points, guessed, twins, np.asarray), np.inf
    if (focal := _focal_at_640(target)) is not None and (guessed[:, 2] > 0).all():
        mspd = _least_largest_gap(model.points, guessed, twins, lambda xyz: xyz[..., :2] / xyz[..., 2:] * focal)
    corners = _moved(model.corners, np.stack([twins[cosines.argmax()], guess]))
    return PoseError(degrees, position, float(add.mean()), mssd, mspd, model.diameter, estimate, corners)


def _least_largest_gap(points: NDArray, guessed: NDArray, twins: NDArray, seen: Callable[[NDArray], NDArray]) -> float:
    """The least over the twins (S, 4, 4) of the largest distance, as `seen`, from their points to the guessed ones.

    A few points bound each twin's from below, and each full look adds its worst point, so most twins need none.
    """
    guessed = seen(guessed)

    def gaps(some: slice | list[int], poses: NDArray) -> NDArray:
        return np.linalg.norm(seen(_moved(points[some], poses)) - guessed[some], axis=-1)

    bounds, least = gaps(slice(None, None, len(points) // _PROBES + 1), twins).max(1), np.inf
    while bounds.min() < least:
        twin = bounds.argmin()
        full = gaps(slice(None), twins[twin])
        least, bounds[twin] = min(least, float(full.max())), np.inf
        bounds = np.maximum(bounds, gaps([int(full.argmax())], twins)[:, 0])
    return least


def _focal_at_640(target: Target) -> NDArray | None:
    if (camera := target.photo.camera) is None:
        return None
    width = photo_header(target.photo.path)[0][0] if target.photo.path.is_file() else 2 * camera.cx
    return np.array([camera.fx, camera.fy]) * 640 / width


def pose_errors(result: ClassResult, model: ObjectModel | None) -> dict[Target, PoseError]:
    """Of each object with a pose. A photo with k of them has its k best detections judged, the nearest pairs first."""
    by_photo = defaultdict(list)
    for target in result.targets:
        if target.label.R and target.label.t:
            by_photo[target.photo.id].append(target)
    missed = PoseError(diameter=model.diameter if model else None)
    errors = {target: missed for targets in by_photo.values() for target in targets}
    for number, targets in by_photo.items():
        estimates = [one for one in result.detections.get(number, [])[: len(targets)] if one.R and one.t]
        places = (np.reshape([item.t for item in items], (-1, 3)) for items in ([t.label for t in targets], estimates))
        distances = cdist(*places)
        for _ in estimates:
            row, column = np.unravel_index(distances.argmin(), distances.shape)
            errors[targets[row]] = pose_error(targets[row], estimates[column], model)
            distances[row] = distances[:, column] = np.inf
    return errors


def pose_scores(errors: dict[Target, PoseError]) -> Row:
    """Medians are over the objects at least 90% visible; the recalls `add`, `mssd` and `mspd` are over all."""
    visible = {target: 1.0 if target.label.visible is None else target.label.visible for target in errors}
    clear = {target: error for target, error in errors.items() if visible[target] >= 0.9}
    occluded = [error for target, error in errors.items() if 0.5 <= visible[target] < 0.9]
    row: Row = {}
    if clear:
        row["median_degrees"] = np.median([error.degrees for error in clear.values()])
        if shifts := [error.position / error.diameter for error in clear.values() if error.diameter]:
            row["median_diameters"] = np.median(np.nan_to_num(shifts, posinf=_MISSED_DIAMETERS))
        shares = [error.position / np.linalg.norm(target.label.t or 1) for target, error in clear.items()]
        row["median_of_distance"] = np.median(np.nan_to_num(shares, posinf=1))
        row["within_15_degrees"] = np.mean([error.degrees < 15 for error in clear.values()])
    if occluded:
        row["occluded_within_15"] = np.mean([error.degrees < 15 for error in occluded])
    if meshed := [(error, error.diameter) for error in errors.values() if error.diameter]:
        row["add"] = np.mean([error.add < 0.1 * diameter for error, diameter in meshed])
        row["mssd"] = np.mean([error.mssd < 0.05 * _THRESHOLDS * diameter for error, diameter in meshed])
        row["mspd"] = np.mean([error.mspd < 5 * _THRESHOLDS for error, _ in meshed])
    return row | {"n": len(clear), "n_occluded": len(occluded), "n_all": len(errors)}
