"""The Potemkin model: a skeleton, and a transform for each facade and pair of view bins."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from mvdet.geometry.homography import affine, compose, invert, map_points, turning
from mvdet.geometry.outlines import outline_points, sample
from mvdet.geometry.viewpoint import angle_gap, mirror_view
from mvdet.potemkin.bins import interpolation_weights, nearest_bin, projections, turn_between, upright_rotation
from mvdet.potemkin.examples import Objects
from mvdet.potemkin.frames import REACH, crop, frame_of, half_sizes, mask_frames, pixel_points
from mvdet.potemkin.transfer import POINTS, transfer_parts

TOLERANCE = 30.0
"""How far, in degrees, a photo's view may lie from its bin."""


@dataclass(frozen=True)
class Sources:
    """B objects, cut into facades and ready to be turned any number of times."""

    views: Tensor
    """(B, 3)"""
    bins: Tensor
    """(B,)"""
    frames: Tensor
    """(B, 3, 3) from the box frame to pixels"""
    parts: Tensor
    """(B, H, W) int8 part labels, given or transferred; -1 outside"""
    facades: Any
    """The pixels, in the form that the kind of model paints from."""


@dataclass(frozen=True)
class Motion:
    """How V views are made from their sources."""

    index: Tensor
    """(V,) the source"""
    bins: Tensor
    """(V,) its bin"""
    weights: Tensor
    """(V, K) the target view, as a mix of bins"""
    homographies: Tensor
    """(V, N, 3, 3) of each facade, from the source's box frame to the target's"""
    depths: Tensor
    """(V, N) of each facade in the target view"""
    frames: Tensor
    """(V, 3, 3) from the target's box frame to the pixels of the result"""
    size: tuple[int, int]


@dataclass(frozen=True)
class Turned:
    """V virtual views, as floats in 0..1, or as uint8 from `PotemkinModel.draw`."""

    colour: Tensor
    """(V, 3, H, W) multiplied by alpha"""
    alpha: Tensor
    """(V, 1, H, W)"""
    parts: Tensor
    """(V, H, W) int8 indices into the part names; -1 where alpha is under a half"""

    def over(self, backgrounds: Tensor | float) -> Tensor:
        """Float pictures (V, 3, H, W) of the views on backgrounds that broadcast to them."""
        scale = 1 / 255 if self.alpha.dtype == torch.uint8 else 1
        return self.colour * scale + (1 - self.alpha * scale) * backgrounds

    def quantise(self) -> "Turned":
        """These float views with uint8 colour and alpha."""
        return Turned(colour=(255 * self.colour + 0.5).byte(), alpha=(255 * self.alpha + 0.5).byte(), parts=self.parts)


class PotemkinModel(nn.Module, ABC):
    """Turns pictures of a class's objects to other views. It has K view bins, and N facades that make up its parts.

    Lengths are in units of half the object's widest box. The tensors are:

    - `skeleton` (N, 3): each facade's place
    - `transforms` (K, K, N, 6): eq. 1's parameters, from one bin to another
    - `shifts` (K, K, N, 2): how far the facade lands from its projected skeleton point
    - `anchors` (K, N, 2): how far its centroid lies from that point in the source bin
    - `extents` (N, 3, 3): its box's half axes, as columns
    - `facade_parts` (N,): the part that it belongs to
    - `bins` (K, 3), and `boxes` (K, 4): each bin's view, and its box's centre and half size
    - `fitted` (K, K): which pairs have transforms, and `usable` (K, K): which of them transform well
    - `exemplars` (E, G, G) and `exemplar_bins` (E,): part labels, at least one crop for each bin
    """

    kind: ClassVar[str]
    skeleton: nn.Parameter
    transforms: nn.Parameter
    shifts: nn.Parameter
    anchors: Tensor
    extents: Tensor
    facade_parts: Tensor
    bins: Tensor
    boxes: Tensor
    fitted: Tensor
    usable: Tensor
    exemplars: Tensor
    exemplar_bins: Tensor
    exemplar_points: Tensor
    mirrored_parts: Tensor

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        category: str,
        part_names: Sequence[str],
        symmetric: bool,
        primitives: Sequence[str] = (),
    ) -> None:
        super().__init__()
        self.category, self.part_names, self.symmetric = category, tuple(part_names), symmetric
        self.primitives = tuple(primitives)
        for name, tensor in tensors.items():
            if name in ("skeleton", "transforms", "shifts"):
                self.register_parameter(name, nn.Parameter(tensor))
            else:
                self.register_buffer(name, tensor)
        points = outline_points((self.exemplars >= 0).to(self.bins.dtype), POINTS)
        self.register_buffer("exemplar_points", points, persistent=False)
        swapped = torch.tensor([*_mirrored_parts(self.part_names), -1], dtype=torch.int8, device=points.device)
        self.register_buffer("mirrored_parts", swapped, persistent=False)

    def prepare(self, objects: Objects) -> Sources:
        """Labels the parts of objects that have no labels, and cuts all into facades. No mask may be empty."""
        bins = nearest_bin(objects.views, self.bins)[1]
        frames = mask_frames(objects.masks, objects.views[:, 2])
        given = objects.parts
        parts = torch.full_like(objects.masks, -1, dtype=torch.int8) if given is None else given.clone()
        for number in (parts.flatten(1).amax(1) < 0).nonzero()[:, 0].tolist():
            parts[number] = self._label(objects[number : number + 1], frames[number : number + 1])
        return Sources(objects.views, bins, frames, parts, self.cut(objects.pictures, parts, frames, objects.views))

    @torch.no_grad()
    def _label(self, one: Objects, frame: Tensor) -> Tensor:
        if len(self.part_names) == 1:
            return one.masks[0].char() - 1
        picture, mask = crop(one.pictures, frame)[0], crop(one.masks[:, None].to(frame.dtype), frame, "zeros")[0, 0]
        shares = transfer_parts(picture, mask, *self.exemplars_for(one.views), len(self.part_names))
        inside = one.masks.flatten()
        points = map_points(invert(frame), pixel_points(one.masks.shape[1], one.masks.shape[2], frame)[inside]) / REACH
        labels = torch.full_like(inside, -1, dtype=torch.int8)
        labels[inside] = sample(shares[None], points)[0].T.argmax(1).char()
        return labels.view(one.masks.shape[1:])

    def exemplars_for(self, view: Tensor) -> tuple[Tensor, Tensor]:
        """The label crops (E, G, G) to bend onto an object seen from `view` (1, 3), and their outline points."""
        own = self.exemplar_bins == nearest_bin(view, self.bins)[1]
        return self.exemplars[own], self.exemplar_points[own]

    def route(self, source_views: Tensor, views: Tensor, mirror: bool = False) -> tuple[Tensor, Tensor]:
        """Whether each of the views (V, 3) is best made as a mirror image (V,), and whether it can be made (V,).

        A symmetric class is mirrored where that takes a smaller turn. With `mirror`, any class is mirrored for views
        that it cannot reach otherwise.
        """
        offsets, bins = nearest_bin(source_views, self.bins)

        def turn_to(wanted: Tensor) -> Tensor:
            carried = self._carried(source_views, bins, wanted)
            gaps = turn_between(carried[:, None], self.bins)
            near = gaps.where(self.usable[bins], 360).amin(1) <= (gaps.amin(1) + 1).clamp(max=TOLERANCE)
            # Views between the bins can be made, but level bins say nothing of a view from above.
            mixed = interpolation_weights(carried, self.bins, self.fitted, bins) @ upright_rotation(self.bins).flatten(
                1
            )
            spanned = (mixed - upright_rotation(carried).flatten(1)).norm(dim=1) < 0.25
            return turn_between(source_views, wanted).where(near & spanned & (offsets <= TOLERANCE), torch.inf)

        direct, mirrored = turn_to(views), turn_to(mirror_view(views))
        flipped = (mirrored + 5 < direct) & ((direct.isinf() & mirror) | (direct.isfinite() & self.symmetric))
        return flipped, flipped | direct.isfinite()

    def _carried(self, source_views: Tensor, bins: Tensor, views: Tensor) -> Tensor:
        """A photo that lies off its bin's centre is turned as far as the centre would be."""
        return self.bins[bins] + angle_gap(views, source_views)

    def homographies(self, bins: Tensor, views: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Each facade's map (V, N, 3, 3) between box frames, from bins (V,) to views (V, 3) that mix bins (V, K).

        Also the target's box (V, 4).
        """
        table = torch.cat([self.transforms, self.shifts], -1)
        mixed = (weights[:, None] @ table[bins].flatten(2)).view(len(bins), *table.shape[2:])
        boxes = weights @ self.boxes
        return self.place(bins, projections(views), boxes, mixed[..., :6], mixed[..., 6:]), boxes

    def place(self, bins: Tensor, projected: Tensor, boxes: Tensor, transforms: Tensor, shifts: Tensor) -> Tensor:
        """Section 3.3: transform each facade about its centroid, and move it to its projected skeleton point."""
        before = (self.skeleton @ projections(self.bins).mT + self.anchors)[bins]
        after = self.skeleton @ projected.mT + shifts
        source, target = self.boxes[bins, None], boxes[:, None]
        into = affine(source[..., 2:].diag_embed(), source[..., :2] - before)
        out = affine((1 / target[..., 2:]).diag_embed(), (after - target[..., :2]) / target[..., 2:])
        return out @ compose(transforms) @ into

    def motion(
        self,
        sources: Sources,
        views: Tensor,
        index: Tensor | None = None,
        flipped: Tensor | None = None,
        size: tuple[int, int] | None = None,
        fill: float | None = None,
    ) -> Motion:
        """The geometry of `forward`, with the same arguments."""
        index = torch.arange(len(views), device=views.device) if index is None else index
        bins, source_views, frames = sources.bins[index], sources.views[index], sources.frames[index]
        flipped = torch.zeros_like(index, dtype=torch.bool) if flipped is None else flipped
        wanted = torch.where(flipped[:, None], mirror_view(views), views)
        carried = self._carried(source_views, bins, wanted)
        weights = interpolation_weights(carried, self.bins, self.fitted, bins)
        homographies, boxes = self.homographies(bins, carried, weights)
        size = size or (sources.parts.shape[1], sources.parts.shape[2])
        half = half_sizes(frames) * boxes[:, 2:] / self.boxes[bins, 2:]
        centre, half = _fitted_in(frames[:, :2, 2], half, views[:, 2], size, fill)
        half = torch.stack([half[:, 0].where(~flipped, -half[:, 0]), half[:, 1]], 1)
        depths = upright_rotation(wanted)[:, 2] @ self.skeleton.T
        return Motion(index, bins, weights, homographies, depths, frame_of(centre, half, views[:, 2]), size)

    def forward(
        self,
        sources: Sources,
        views: Tensor,
        index: Tensor | None = None,
        flipped: Tensor | None = None,
        size: tuple[int, int] | None = None,
        fill: float | None = None,
    ) -> Turned:
        """The sources `index` (V,), one for each view by default, seen from `views` (V, 3).

        `flipped` (V,) says which to make as mirror images; see `route`. Each object keeps its place and scale as far
        as a picture of `size` (height, width) can hold it. With `fill`, it is centred and spans that share instead.
        """
        motion = self.motion(sources, views, index, flipped, size, fill)
        return self._renamed(self.paint(sources, motion), flipped)

    @torch.no_grad()
    def draw(
        self,
        sources: Sources,
        views: Tensor,
        index: Tensor | None = None,
        flipped: Tensor | None = None,
        size: tuple[int, int] | None = None,
        fill: float | None = None,
    ) -> Turned:
        """`forward` as uint8 and without gradients, by the fastest means."""
        motion = self.motion(sources, views, index, flipped, size, fill)
        return self._renamed(self.paint_bytes(sources, motion), flipped)

    def _renamed(self, turned: Turned, flipped: Tensor | None) -> Turned:
        """A left leg is a right leg in the mirror."""
        if flipped is None:
            return turned
        parts = self.mirrored_parts[turned.parts.int()].where(flipped[:, None, None], turned.parts)
        return Turned(turned.colour, turned.alpha, parts)

    @abstractmethod
    def source_quality(self) -> Tensor:
        """(K, K) the share of a target view that a source has pixels for; the rest comes from stretching them."""

    @abstractmethod
    def cut(self, pictures: Tensor, parts: Tensor, frames: Tensor, views: Tensor) -> Any:
        """`Sources.facades`."""

    @abstractmethod
    def paint(self, sources: Sources, motion: Motion) -> Turned:
        """The views, differentiably."""

    @abstractmethod
    def paint_bytes(self, sources: Sources, motion: Motion) -> Turned:
        """The views as uint8."""


def _fitted_in(
    centre: Tensor, half: Tensor, roll: Tensor, size: tuple[int, int], fill: float | None
) -> tuple[Tensor, Tensor]:
    """Boxes' centres and half sizes (V, 2), moved and scaled to lie within a picture."""
    middle = torch.stack([torch.full_like(roll, size[1] / 2), torch.full_like(roll, size[0] / 2)], 1)
    reach = (turning(roll.deg2rad()).abs() @ half[..., None])[..., 0]
    room = (middle / reach).amin(1, keepdim=True)
    if fill is not None:
        return middle, half * room * fill
    # Parts may land a little outside the predicted box.
    scale = (room / 1.05).clamp(max=1)
    reach = 1.05 * scale * reach
    return centre.maximum(reach).minimum(2 * middle - reach), half * scale


def _mirrored_parts(names: Sequence[str]) -> list[int]:
    lower = [name.lower() for name in names]
    swapped = ["right".join(piece.replace("right", "left") for piece in name.split("left")) for name in lower]
    return [lower.index(name) if name in lower else number for number, name in enumerate(swapped)]
