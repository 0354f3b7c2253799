"""Many small facets as one surface. Their source positions are blended, not their colours, so no seam can show."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.ndimage import binary_fill_holes
from torch import Tensor
from torch.nn.functional import interpolate, pad

from mvdet.geometry.homography import map_points
from mvdet.geometry.outlines import blur, nearest_inside, pixel_grid, sample, signed_distance
from mvdet.potemkin.filling import fill_smoothly, pure_pixels
from mvdet.potemkin.frames import (
    CROP,
    REACH,
    crop,
    crop_labels,
    crop_points,
    half_sizes,
    invert_homographies,
    pixel_points,
    sample_pixels,
)
from mvdet.potemkin.kernels import supports_kernels
from mvdet.potemkin.model import Motion, PotemkinModel, Sources, Turned

FLOW = 40
"""The side of the grid on which the facets are blended."""


@dataclass(frozen=True)
class Skins:
    """B objects, each in one piece."""

    pictures: Tensor
    """(B, 4, H, W) colours that carry on past the outline, and the mask"""
    labels: Tensor
    """(B, 1, CROP, CROP) part labels that carry on likewise, as floats"""
    outlines: Tensor
    """(B, 1, CROP, CROP) as `outline_fields` gives"""


class BlendedModel(PotemkinModel):
    """Beside the tensors of any model, it has:

    - `windows` (K, N, g, g): how much each facet counts at each place of a bin's crop
    - `areas` (K, N): how much of each facet a bin shows
    - `outlines` (K, 1, CROP, CROP): the class's outline in each bin; K is 0 unless the class is solid
    - `likeness` (K, K): how much of an object's difference from that outline shows in another bin
    - `carry` (K, K, 2): how far that difference moves with the facets, across and down
    """

    kind = "blended"
    windows: Tensor
    areas: Tensor
    outlines: Tensor
    likeness: Tensor
    carry: Tensor

    def source_quality(self) -> Tensor:
        areas, growth = self.areas[:, None], (2 * self.transforms[..., 0]).exp()
        return (areas * growth.clamp(max=1)).sum(-1) / (areas * growth).sum(-1)

    def cut(self, pictures: Tensor, parts: Tensor, frames: Tensor, views: Tensor) -> Skins:
        masks, halves = parts >= 0, half_sizes(frames)
        solid = bool(len(self.outlines))
        coverage = crop(masks[:, None].to(frames.dtype), frames, "zeros")[:, 0]
        labels = crop_labels(parts, frames).cpu().numpy()
        for one in labels:
            one[:] = one[nearest_inside(one >= 0)].clip(0)
        if solid:
            # What shows through a solid's windows is kept, since the outline will have no holes.
            masks = torch.from_numpy(binary_fill_holes(masks.cpu().numpy(), axes=(1, 2))).to(masks.device)
        rim = 1 + int(halves.amax(1).amin() / 80) if len(halves) else 1
        colours = fill_smoothly(pictures, pure_pixels(masks, rim))
        skins = torch.cat([colours, masks[:, None].to(colours.dtype)], 1)
        return Skins(skins, torch.from_numpy(labels[:, None]).to(frames), outline_fields(coverage, halves))

    def paint(self, sources: Sources, motion: Motion) -> Turned:
        return self._warp(sources, motion, as_uint8=False)

    def paint_bytes(self, sources: Sources, motion: Motion) -> Turned:
        return self._warp(sources, motion, as_uint8=True)

    def _warp(self, sources: Sources, motion: Motion, as_uint8: bool) -> Turned:
        skins = sources.facades
        flow = self.flow(motion.bins, motion.homographies)
        alpha_fields = self._compute_alpha_fields(skins, motion, flow)
        if not supports_kernels(skins.pictures, skins.labels, flow, alpha_fields, motion.frames, sources.frames):
            warped = _paint_window(sources, motion, flow, alpha_fields)
            return warped.quantise() if as_uint8 else warped
        from mvdet.potemkin.kernels.blended import warp_blended

        # The kernels do not check bounds, but this lookup does.
        index = torch.arange(len(skins.pictures), device=flow.device)[motion.index]
        maps = torch.stack([invert_homographies(motion.frames)[:, :2], sources.frames[index, :2]], 1)
        dtype = torch.uint8 if as_uint8 else torch.float32
        return Turned(*warp_blended(index, skins.labels, skins.pictures, flow, alpha_fields, maps, motion.size, dtype))

    def _compute_alpha_fields(self, skins: Skins, motion: Motion, flow: Tensor) -> Tensor:
        """Alpha (V, 1, CROP, CROP) in the target crops, before its clamp to 0..1; 0 channels if not solid."""
        if not len(self.outlines):
            return flow.new_empty(len(flow), 0, CROP, CROP)
        half_width, half_height = half_sizes(motion.frames).unbind(1)
        pixels_per_unit = (half_width * half_height).sqrt()[:, None, None, None]  # The backward of `prod` synchronises.
        carry = (motion.weights[:, None] @ self.carry[motion.bins])[:, 0]
        outlines = self.turn_outlines(skins.outlines[motion.index], motion.bins, motion.weights, flow, carry)
        return outlines * pixels_per_unit + 0.5

    def flow(self, bins: Tensor, homographies: Tensor) -> Tensor:
        """(V, 2, FLOW, FLOW) the step, in box frames, from each place of the target's crop back to its source."""
        grid = crop_points(FLOW, homographies)
        origins = blend_facets(self.windows[bins], homographies, grid.expand(len(bins), -1, -1))
        return (origins - grid).mT.unflatten(-1, (FLOW, FLOW))

    def turn_outlines(self, own: Tensor, bins: Tensor, weights: Tensor, flow: Tensor, carry: Tensor) -> Tensor:
        """Outlines (V, 1, CROP, CROP) in the target views: the class's, plus some of how each object differs from it.

        The difference moves by the share `carry` (V, 2) of the flow.
        """
        likeness = (weights * self.likeness[bins]).sum(1)[:, None, None, None]
        steps = interpolate(blur(flow, 2.0) * carry[..., None, None], CROP, mode="bilinear").permute(0, 2, 3, 1)
        own, usual = sample(
            torch.cat([own, self.outlines[bins]], 1), pixel_grid(CROP, CROP, own) + steps / REACH
        ).split(1, 1)
        target = (weights @ self.outlines.flatten(1)).unflatten(1, self.outlines.shape[1:])
        # The blur leaves out details that belong to the objects that were fitted.
        return likeness * own + blur(target - likeness * usual, 5.0)


def blend_facets(windows: Tensor, homographies: Tensor, points: Tensor) -> Tensor:
    """Where points (V, P, 2) of the target's box frame come from, given windows (V, N, g, g) and maps (V, N, 3, 3)."""
    origins = map_points(invert_homographies(homographies), points[:, None])
    weights = sample(windows.flatten(0, 1)[:, None], origins.flatten(0, 1) / REACH).view(*origins.shape[:-1], 1)
    # A point that no facet reaches stays where it is.
    return ((weights * origins).sum(1) + 0.01 * points) / (weights.sum(1) + 0.01)


def outline_fields(masks: Tensor, halves: Tensor) -> Tensor:
    """Signed distances (B, 1, CROP, CROP) into crops' masks (B, CROP, CROP), whose boxes have half sizes (B, 2).

    The unit is the root of a quarter of the box's area. Holes are filled, and distances stop at ±0.2.
    """
    spacings = (halves.flip(1) / halves.prod(1, keepdim=True).sqrt() * (2 * REACH / CROP)).tolist()
    fields = np.zeros((len(masks), 1, CROP, CROP))
    for field, mask, spacing in zip(fields, (masks > 0.5).cpu().numpy(), spacings, strict=True):
        field[0] = signed_distance(binary_fill_holes(mask), spacing)
    return blur(torch.from_numpy(fields).to(halves).clamp(-0.2, 0.2), 1.6)


def _paint_window(sources: Sources, motion: Motion, flow: Tensor, alpha_fields: Tensor) -> Turned:
    """The warp as tensor code, from the results of `BlendedModel.flow` and `_compute_alpha_fields`."""
    skins = sources.facades
    is_solid = alpha_fields.shape[1] > 0
    left, top, right, bottom = _window(motion)
    pixels = pixel_points(bottom - top, right - left, flow)
    pixels = torch.stack([pixels[:, 0] + left, pixels[:, 1] + top], 1)
    target_points = map_points(invert_homographies(motion.frames), pixels)
    source_points = (target_points + sample(flow, target_points / REACH).mT).clamp(-REACH, REACH)
    source_pixels = map_points(sources.frames[motion.index], source_points)
    # Border padding extends a truncated object's colours. It would extend its mask too, if that gave the alpha.
    padding = "border" if is_solid else "zeros"
    colour, alpha = sample_pixels(skins.pictures[motion.index], source_pixels, padding).split(3, 1)
    if is_solid:
        alpha = sample(alpha_fields, target_points / REACH).clamp(0, 1)
    labels = sample(skins.labels[motion.index], source_points.detach() / REACH, mode="nearest")
    labels = labels.where(alpha >= 0.5, -1).char()

    def pad_window(values: Tensor, fill_value: int) -> Tensor:
        margins = left, motion.size[1] - right, top, motion.size[0] - bottom
        return pad(values.unflatten(-1, (bottom - top, right - left)), margins, value=fill_value)

    return Turned(colour=pad_window(colour * alpha, 0), alpha=pad_window(alpha, 0), parts=pad_window(labels[:, 0], -1))


def _window(motion: Motion) -> tuple[int, int, int, int]:
    """The part of the picture that any view covers; all of it on a GPU, which would have to stop to tell."""
    height, width = motion.size
    if not motion.frames.is_cpu or not len(motion.frames):
        return 0, 0, width, height
    centre, reach = motion.frames[:, :2, 2].detach(), REACH * motion.frames[:, :2, :2].detach().abs().sum(-1)
    (left, top), (right, bottom) = (centre - reach).amin(0).tolist(), (centre + reach).amax(0).ceil().tolist()
    return max(int(left), 0), max(int(top), 0), min(int(right), width), min(int(bottom), height)
