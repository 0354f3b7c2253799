"""What a model is fitted on: objects with a known outline and view, each cropped in its box frame."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn.functional import interpolate

from mvdet.errors import MvdetError
from mvdet.geometry.boxes import box_of_mask
from mvdet.geometry.camera import intrinsics
from mvdet.geometry.outlines import nearest_inside
from mvdet.geometry.viewpoint import view_to_rotation
from mvdet.io.mesh_record import Mesh
from mvdet.io.photos import read_photo
from mvdet.io.records import Annotation, Photo
from mvdet.potemkin.frames import CROP, crop, crop_labels, half_sizes, mask_frames
from mvdet.potemkin.settings import MAX_PARTS
from mvdet.render.bank import MeshBank
from mvdet.render.catalogue import normalise
from mvdet.render.renderer import render

_UNUSED = ("depth", "xyz", "normals")
MIN_SIDE = 12
"""The least length of an object's longer side, in pixels."""


@dataclass(frozen=True)
class Objects:
    """B pictures of one size, each with one object."""

    pictures: Tensor
    """(B, 3, H, W) in 0..1"""
    masks: Tensor
    """(B, H, W) bool"""
    views: Tensor
    """(B, 3) azimuth, elevation and roll"""
    parts: Tensor | None = None
    """(B, H, W) int8 indices into the part names; -1 outside, and throughout an object that has no labels"""

    def to(self, device: torch.device | str) -> "Objects":
        parts = None if self.parts is None else self.parts.to(device)
        return Objects(self.pictures.to(device), self.masks.to(device), self.views.to(device), parts)

    def __getitem__(self, index: Tensor | slice) -> "Objects":
        parts = None if self.parts is None else self.parts[index]
        return Objects(self.pictures[index], self.masks[index], self.views[index], parts)


@dataclass(frozen=True)
class Examples:
    """E crops. The crops' `views` have no roll left in the pixels."""

    pictures: Tensor
    """(E, 3, CROP, CROP)"""
    masks: Tensor
    """(E, CROP, CROP) coverage in 0..1"""
    parts: Tensor
    """(E, CROP, CROP) int8, as in `Objects`"""
    views: Tensor
    """(E, 3)"""
    halves: Tensor
    """(E, 2) half the width and height of each box, in its photo's pixels"""
    files: tuple[str, ...]
    instances: tuple[str | None, ...]
    part_names: tuple[str, ...] = ()

    @classmethod
    def of(
        cls, objects: Objects, files: Sequence[str], instances: Sequence[str | None], part_names: Sequence[str] = ()
    ) -> "Examples":
        frames = mask_frames(objects.masks, objects.views[:, 2])
        pictures, masks = crop(objects.pictures, frames), crop(objects.masks[:, None].float(), frames, "zeros")[:, 0]
        parts = torch.full_like(masks, -1).char() if objects.parts is None else crop_labels(objects.parts, frames)
        names = tuple(part_names)
        return cls(pictures, masks, parts, objects.views, half_sizes(frames), tuple(files), tuple(instances), names)

    @classmethod
    def join(cls, groups: Sequence["Examples"]) -> "Examples":
        """The part names are those of the first group that has any."""
        pictures, masks, parts, views, halves = (
            torch.cat([getattr(group, name) for group in groups]) for name in _TENSORS
        )
        files = tuple(file for group in groups for file in group.files)
        instances = tuple(instance for group in groups for instance in group.instances)
        names = next((group.part_names for group in groups if group.part_names), ())
        return cls(pictures, masks, parts, views, halves, files, instances, names)

    @property
    def labelled(self) -> Tensor:
        """(E,) which have part labels"""
        return self.parts.amax((1, 2)) >= 0

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: list[int]) -> "Examples":
        files, instances = tuple(self.files[i] for i in index), tuple(self.instances[i] for i in index)
        tensors = {name: getattr(self, name)[index] for name in _TENSORS}
        return replace(self, files=files, instances=instances, **tensors)

    def to(self, device: torch.device | str) -> "Examples":
        return replace(self, **{name: getattr(self, name).to(device) for name in _TENSORS})


_TENSORS = ("pictures", "masks", "parts", "views", "halves")


def view_of(photo: Photo, annotation: Annotation) -> tuple[float, float, float]:
    """The object's viewpoint, level and upright where the label does not say. Raises if it cannot be turned."""
    where = f"{photo.path}: {annotation.category} {annotation.id}"
    if annotation.mask is None and not annotation.parts:
        raise MvdetError(f"{where} has no outline; give it a polygon or a mask")
    if annotation.azimuth is None:
        raise MvdetError(f"{where} has no viewpoint; give it an azimuth")
    view = annotation.azimuth, annotation.elevation or 0.0, annotation.roll or 0.0
    if not all(map(math.isfinite, view)) or abs(view[1]) > 90:
        raise MvdetError(f"{where} has the impossible viewpoint {view}; give degrees, with the elevation within ±90")
    return view


def read_object(
    photo: Photo, annotation: Annotation, part_names: Sequence[str], max_side: int, close: bool = False
) -> Objects:
    """One object of a photo, scaled down to `max_side` pixels if larger: in the whole photo, or `close` cropped.

    Its part labels count only if `part_names` has them all.
    """
    view, where = view_of(photo, annotation), f"{photo.path}: {annotation.category} {annotation.id}"
    picture = read_photo(photo.path)
    regions = {name: part() for name, part in annotation.parts.items()}
    outline = annotation.mask() if annotation.mask else np.any(list(regions.values()), 0)
    if any(mask.shape != picture.shape[1:] for mask in (outline, *regions.values())):
        raise MvdetError(f"{where} has an outline for a picture of another size; label the photo as it is now")
    labels = np.where(outline, 0, -1).astype(np.int8)
    known = bool(regions) and set(regions) <= set(part_names)
    if known:
        # Small parts go on top, since a body is often outlined straight over its windows.
        for name in sorted(regions, key=lambda name: -regions[name].sum()):
            labels[regions[name] & outline] = 1 + part_names.index(name)
    picture, small = _shrunk(picture, torch.from_numpy(labels), max_side, close)
    mask = _without_specks(small.numpy() >= 0)
    left, top, right, bottom = box_of_mask(torch.from_numpy(mask)).tolist()
    if max(right - left, bottom - top) < MIN_SIDE or min(right - left, bottom - top) < 3:
        raise MvdetError(f"{where} has an outline that is empty or under {MIN_SIDE} pixels across; use a closer photo")
    parts = None
    if (drawn := mask & (small.numpy() > 0)).any():
        parts = torch.from_numpy(np.where(mask, small.numpy()[nearest_inside(drawn)] - 1, -1))[None].char()
    return Objects(picture[None] / 255, torch.from_numpy(mask)[None], torch.tensor([view], dtype=torch.float32), parts)


def _shrunk(picture: Tensor, labels: Tensor, max_side: int, close: bool) -> tuple[Tensor, Tensor]:
    if close:
        left, top, right, bottom = box_of_mask(labels >= 0).int().tolist()
        margin = 2 + max(right - left, bottom - top) // 8
        window = ..., slice(max(top - margin, 0), bottom + margin), slice(max(left - margin, 0), right + margin)
        picture, labels = picture[window], labels[window]
    if (scale := max_side / max(labels.shape)) >= 1:
        return picture, labels
    size = [max(1, round(scale * length)) for length in labels.shape]
    picture = interpolate(picture[None], size, mode="bilinear", antialias=True)[0]
    return picture, interpolate((labels + 1).byte()[None, None], size, mode="nearest-exact")[0, 0].char() - 1


def _without_specks(mask: np.ndarray) -> np.ndarray:
    """A few stray pixels would stretch the box, and the whole object with it."""
    pieces, _ = ndimage.label(mask, np.ones((3, 3)))
    return mask & (np.bincount(pieces.ravel()) >= 0.005 * mask.sum())[pieces]


def part_names_of(annotations: Sequence[Annotation]) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(name for annotation in annotations for name in annotation.parts))
    if len(names) > MAX_PARTS:
        raise MvdetError(f"the labels name {len(names)} parts, past the limit of {MAX_PARTS}; use one set of names")
    return names


def photo_example(photo: Photo, annotation: Annotation, part_names: Sequence[str]) -> Examples:
    objects = read_object(photo, annotation, part_names, 2 * CROP, close=True)
    return Examples.of(objects, [str(photo.path)], [annotation.instance], part_names)


def render_objects(mesh: Mesh, views: Tensor, side: int = 256) -> Objects:
    """A mesh on white from views (B, 3), with its own part labels, through a long lens."""
    distance = 8.0
    camera = intrinsics(torch.tensor([0.49 * side * distance]), torch.tensor([[side / 2, side / 2]]))
    bank, index = MeshBank.pack([normalise(mesh)[0]]), torch.zeros(len(views), dtype=torch.long)
    shot = render(
        bank, index, view_to_rotation(views), torch.tensor([[0, 0, distance]]), camera, (side, side), skip=_UNUSED
    )
    # Glass belongs to the outline, but pixels that an edge barely touches do not.
    inner = torch.from_numpy(ndimage.binary_erosion(shot.mask.numpy(), np.ones((1, 3, 3))))
    masks = inner | (shot.alpha[:, 0] >= 0.5)
    return Objects(shot.over(1.0), masks, views, shot.parts.where(masks, -1).char())


def mesh_examples(meshes: Sequence[Mesh], views: Tensor, labelled: bool = True) -> Examples:
    """Each mesh from each of the views (K, 3). Its parts count if all the meshes have the same few."""
    names = meshes[0].part_names
    labelled = labelled and 1 < len(names) <= MAX_PARTS and all(mesh.part_names == names for mesh in meshes)
    groups = []
    for number, mesh in enumerate(meshes):
        objects = render_objects(mesh, views)
        objects = objects[objects.masks.sum((1, 2)) >= MIN_SIDE]
        objects, count = objects if labelled else replace(objects, parts=None), len(objects.views)
        files, instances = [mesh.name or "the mesh"] * count, [f"mesh {number}"] * count
        groups.append(Examples.of(objects, files, instances, names if labelled else ()))
    return Examples.join(groups)
