"""The classes to train on: their meshes in the object frame, centred and scaled into the unit sphere."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from mvdet.errors import MvdetError
from mvdet.geometry.sphere import extreme_points, spread_directions
from mvdet.io.mesh_record import Mesh
from mvdet.io.meshes import declared_up, find_meshes, load_mesh
from mvdet.io.records import class_key
from mvdet.render.alignment import misfits
from mvdet.render.axes import axis_names, given_axes, object_axes

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ClassShapes:
    """What detection needs to know of C classes and their M meshes."""

    sizes: Tensor
    """(C, 3) each class's mean box, in normalised units"""
    radii: Tensor
    """(C,) the length of one normalised unit, in the meshes' units"""
    axes: Tensor
    """(C, 3, 3) rotations from the frame that poses are reported in to the object frame"""
    centres: Tensor
    """(C, 3) the box's centre in the frame that poses are reported in"""
    symmetric: Tensor
    """(C,) whether the class looks the same in a mirror"""
    hulls: Tensor
    """(M, P, 3) the outermost points of each normalised mesh"""
    labels: Tensor
    """(M,) each mesh's class"""

    def reported_pose(self, labels: Tensor, rotation: Tensor, translation: Tensor) -> tuple[Tensor, Tensor]:
        """Poses (N, 3, 3) and (N, 3) of normalised shapes, in the frame and units that users know."""
        reported = rotation @ self.axes[labels]
        return reported, translation * self.radii[labels, None] - (reported @ self.centres[labels, :, None])[..., 0]


@dataclass(frozen=True)
class Catalogue:
    names: tuple[str, ...]
    meshes: tuple[Mesh, ...]
    """Class by class; +Y up, front +Z, the box centred and its corners on the unit sphere."""
    shapes: ClassShapes
    remarks: Mapping[int, str] = field(default_factory=dict)
    """On the meshes that alignment turned or doubts, by index."""

    @property
    def counts(self) -> list[int]:
        """How many meshes each class has."""
        return self.shapes.labels.bincount().tolist()

    @property
    def exact_parts(self) -> list[int]:
        """The meshes that are a class by themselves."""
        counts = self.counts
        return [index for index, label in enumerate(self.shapes.labels.tolist()) if counts[label] == 1]

    @classmethod
    def of(
        cls, classes: Mapping[str, Sequence[Mesh]], axes: Mapping[str, Sequence[Tensor]] | None = None
    ) -> "Catalogue":
        """`axes` gives each mesh's rotation (3, 3) into the object frame, where it is not there already."""
        meshes, labels, rows = list[Mesh](), list[int](), []
        for label, (name, members) in enumerate(classes.items()):
            turns = axes[name] if axes else [torch.eye(3)] * len(members)
            normalised, centres, radii = zip(*map(normalise, members, turns), strict=True)
            size = torch.stack([2 * mesh.bounds()[1] for mesh in normalised]).mean(0)
            own_frame = (turns[0], centres[0]) if len(members) == 1 else (torch.eye(3), torch.zeros(3))
            # One mesh is an exact part, whose markings and small features may tell its sides apart.
            symmetric = (torch.stack([_lopsidedness(mesh) for mesh in normalised]).median() < 0.02) & (len(members) > 1)
            rows.append((size, torch.tensor(radii).quantile(0.5), *own_frame, symmetric))
            meshes += normalised
            labels += [label] * len(members)
        hulls = torch.stack([extreme_points(mesh.vertices) for mesh in meshes])
        sizes, units, frames, origins, symmetric = (torch.stack(column) for column in zip(*rows, strict=True))
        shapes = ClassShapes(sizes, units, frames, origins, symmetric, hulls, torch.tensor(labels))
        return cls(tuple(classes), tuple(meshes), shapes)


def _lopsidedness(mesh: Mesh) -> Tensor:
    """The mean distance between a normalised mesh's convex hull and its mirror image."""
    directions = spread_directions(64).T
    mirrored = directions * torch.tensor([[-1], [1], [1]])
    hull = extreme_points(mesh.vertices)
    return ((hull @ directions).amax(0) - (hull @ mirrored).amax(0)).abs().mean()


def normalise(mesh: Mesh, turn: Tensor | None = None) -> tuple[Mesh, Tensor, float]:
    """The mesh turned, centred and scaled into the unit sphere; and the centre (3,) and radius that it had."""
    turn = torch.eye(3) if turn is None else turn
    low, high = mesh.moved(turn, torch.zeros(3)).bounds()
    centre, radius = (low + high) / 2, float((high - low).norm() / 2)
    return mesh.moved(turn, -centre / radius, 1 / radius), turn.T @ centre, radius


def load_catalogue(
    path: str | Path,
    name: str | None = None,
    up: str | None = None,
    front: str | None = None,
    classes: Sequence[str] | None = None,
    axes: Sequence[str] = (),
    align: bool = True,
) -> Catalogue:
    """Read the meshes under `path`; the arguments are the `data.*` keys of the same names."""
    files = find_meshes(path, name)
    given = given_axes(axes, [file for paths in files.values() for file in paths])
    if classes:
        known, wanted = ({class_key(key): key for key in keys} for keys in (files, map(str, classes)))
        if missing := [spelling for key, spelling in wanted.items() if key not in known]:
            raise MvdetError(f"{path} has no class {missing[0]!r}: choose data.classes from {', '.join(files)}")
        files = {spelling.strip(): files[known[key]] for key, spelling in wanted.items()}
    counts = (f"{key} ({len(paths)} mesh{'es' * (len(paths) > 1)})" for key, paths in files.items())
    log.info("Classes: %s", ", ".join(counts))
    meshes, turns, remarks = {}, {}, list[str]()
    for key, paths in files.items():
        turns[key] = [given[p] if p in given else object_axes(up or declared_up(p) or "y", front) for p in paths]
        meshes[key] = [load_mesh(p) for p in paths]
        names = [p.relative_to(Path(path).expanduser()).as_posix() for p in paths]
        fixed = [p in given or not align for p in paths]
        turns[key], said = _aligned(meshes[key], turns[key], fixed, names)
        remarks += said
    return replace(Catalogue.of(meshes, turns), remarks={index: text for index, text in enumerate(remarks) if text})


def _aligned(
    meshes: Sequence[Mesh], turns: list[Tensor], fixed: list[bool], names: list[str]
) -> tuple[list[Tensor], list[str]]:
    """One class's rotations into the object frame once it is aligned, and a remark or nothing for each mesh."""
    remarks = [""] * len(meshes)
    if len(meshes) == 1 or all(fixed):
        return turns, remarks
    turns = list(turns)
    shapes = [normalise(mesh, turn)[0] for mesh, turn in zip(meshes, turns, strict=True)]
    for index, turn, is_clear in misfits(shapes, fixed):
        name, was, better = names[index], axis_names(turns[index]), axis_names(turn @ turns[index])
        if is_clear:
            log.warning("Turned %s to match its class, by axes %s. To undo: data.axes=[%s:%s]", name, better, name, was)
            turns[index], remarks[index] = turn @ turns[index], f"turned to {better}"
        else:
            log.warning(
                "%s may be turned against its class, and is left so. If it is: data.axes=[%s:%s]", name, name, better
            )
            remarks[index] = f"should it be {better}?"
    return turns, remarks
