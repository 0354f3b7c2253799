"""The view-specific phase: labelled photos in, virtual views out (section 3.3)."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from mvdet.errors import MvdetError
from mvdet.geometry.boxes import box_of_mask
from mvdet.geometry.viewpoint import mirror_view
from mvdet.io.records import Annotation, Photo
from mvdet.potemkin.bins import nearest_bin, turn_between
from mvdet.potemkin.examples import Objects, read_object, view_of
from mvdet.potemkin.filling import remove_objects
from mvdet.potemkin.frames import half_sizes, pixel_points, sample_pixels
from mvdet.potemkin.model import TOLERANCE, PotemkinModel, Sources

Backgrounds = Callable[[int, tuple[int, int]], Tensor]
"""From a count and a (height, width) to that many pictures (count, 3, height, width), in 0..1."""


@dataclass(frozen=True)
class VirtualViews:
    """V pictures of one size, each with one turned object."""

    pictures: Tensor
    """(V, 3, H, W) in 0..1"""
    alpha: Tensor
    """(V, 1, H, W) the object's coverage"""
    parts: Tensor
    """(V, H, W) int8 indices into the model's `part_names`; -1 outside"""
    views: Tensor
    """(V, 3) azimuth, elevation and roll"""
    mirrored: Tensor
    """(V,) which were made as mirror images"""
    index: Tensor
    """(V,) which of the objects each was made from"""

    @property
    def masks(self) -> Tensor:
        """(V, H, W) bool"""
        return self.parts >= 0

    @property
    def boxes(self) -> Tensor:
        """(V, 4) left, top, right, bottom"""
        return box_of_mask(self.masks)


def plan_views(
    model: PotemkinModel, source_view: Tensor, views: Tensor | None = None, mirror: bool = True
) -> tuple[Tensor, Tensor]:
    """The views (V, 3) that an object seen from `source_view` (3,) turns to well, and which are mirror images (V,).

    They are chosen from `views` (T, 3); by default from the bins and their mirror images, less the source's own.
    """
    source_view = source_view.to(model.bins)
    if views is None:
        own = nearest_bin(source_view, model.bins)[1]
        mirrored = mirror_view(model.bins)
        views = torch.cat([model.bins, mirrored[nearest_bin(mirrored, model.bins)[0] > 5]])
        views = views[torch.arange(len(views), device=views.device) != own]
        # The photo keeps its roll, and how far it lies above its bin.
        elevations = (views[:, 1] + source_view[1] - model.bins[own, 1]).clamp(-90, 90)
        views = torch.stack([views[:, 0], elevations, source_view[2].expand(len(views))], 1)
    views = views.to(model.bins)
    flipped, possible = model.route(source_view.expand(len(views), 3), views, mirror)
    order = turn_between(source_view, views).where(possible, 999).argsort(stable=True)[: int(possible.sum())]
    return views[order], flipped[order]


def check_source(model: PotemkinModel, photo: Photo, annotation: Annotation) -> Tensor:
    """The object's view (3,), from its label alone. Raises if it has no outline, or no view that the model knows."""
    view = model.bins.new_tensor(view_of(photo, annotation))
    if (turn := float(nearest_bin(view, model.bins)[0])) > TOLERANCE:
        raise MvdetError(
            f"{photo.path}: {annotation.category} {annotation.id} is seen from azimuth {view[0]:g}, elevation "
            f"{view[1]:g}, {turn:.0f}° from the model's nearest view; fit the model with views near it"
        )
    return view


def read_source(model: PotemkinModel, photo: Photo, annotation: Annotation, max_side: int = 640) -> Objects:
    """One object, in its photo scaled down to `max_side` if larger, on the model's device."""
    check_source(model, photo, annotation)
    return read_object(photo, annotation, model.part_names, max_side).to(model.bins.device)


class Synthesiser:
    """Makes any number of virtual views of a batch of objects, which it labels and cuts only once."""

    def __init__(self, model: PotemkinModel, objects: Objects) -> None:
        self.model, self.objects = model, objects
        with torch.no_grad():
            self.sources: Sources = model.prepare(objects)
        self._emptied: Tensor | None = None

    @torch.no_grad()
    def make(
        self,
        views: Tensor,
        flipped: Tensor,
        index: Tensor | None = None,
        backgrounds: Tensor | None = None,
        size: tuple[int, int] | None = None,
        fill: float = 0.85,
    ) -> VirtualViews:
        """The objects `index` (V,), by default the first, from the `views` and `flipped` that `plan_views` gives.

        Each is put where it was in its photo; with a `size` (height, width), it is centred instead and spans the
        share `fill`. Behind it are `backgrounds` (V or 1, 3, H, W), or else its own photo with the object filled in.
        """
        index = torch.zeros_like(flipped, dtype=torch.long) if index is None else index
        turned = self.model.draw(self.sources, views, index, flipped, size, fill if size else None)
        if backgrounds is None:
            backgrounds = self._own_backgrounds(size, fill)[index]
        elif backgrounds.shape[-2:] != turned.parts.shape[-2:]:
            backgrounds = interpolate(backgrounds, turned.parts.shape[-2:], mode="bilinear", antialias=True)
        pictures = turned.over(backgrounds.to(self.objects.pictures)).contiguous()
        return VirtualViews(pictures, turned.alpha / 255, turned.parts, views, flipped, index)

    def _own_backgrounds(self, size: tuple[int, int] | None, fill: float) -> Tensor:
        if self._emptied is None:
            self._emptied = remove_objects(self.objects.pictures, self.objects.masks)
        if size is None:
            return self._emptied
        frames = self.sources.frames
        middle = frames.new_tensor(size[::-1]) / 2
        scale = (half_sizes(frames) / middle).amax(1)[:, None, None] / fill
        points = frames[:, None, :2, 2] + scale * (pixel_points(*size, frames) - middle)
        return sample_pixels(self._emptied, points, "reflection").unflatten(-1, size)


def virtual_views(
    model: PotemkinModel,
    photo: Photo,
    annotation: Annotation,
    views: Tensor | None = None,
    mirror: bool = True,
    backgrounds: Backgrounds | None = None,
    max_side: int = 640,
    batch: int = 16,
) -> Iterator[VirtualViews]:
    """All the virtual views of one labelled object, `batch` at a time, the nearest views first."""
    objects = read_source(model, photo, annotation, max_side)
    planned, flipped = plan_views(model, objects.views[0], views, mirror)
    maker, (height, width) = Synthesiser(model, objects), objects.masks.shape[1:]
    for start in range(0, len(planned), batch):
        rows = slice(start, start + batch)
        behind = backgrounds(len(planned[rows]), (height, width)) if backgrounds else None
        yield maker.make(planned[rows], flipped[rows], backgrounds=behind)
