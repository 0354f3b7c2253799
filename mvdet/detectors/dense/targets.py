"""The vote that each patch of a picture ought to cast."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mvdet.detectors.data.batch import Batch
from mvdet.features.base import cell_centres
from mvdet.geometry.camera import unproject
from mvdet.render.layout import Layout

FULL_COVER = 0.25
"""A patch that an object covers this far is wholly the object's, so that thin shapes count."""
COLUMNS = (1, 1, 1, 1, 4, 3, 3)


@dataclass(frozen=True)
class Targets:
    """A view of packed targets (B, N, 14), which is how they are stored."""

    label: Tensor
    """(B, N)"""
    presence: Tensor
    """(B, N) how far the patch is the object's, not the background's"""
    counted: Tensor
    """(B, N) 0 on objects too hidden to be called either"""
    weight: Tensor
    """(B, N) keeps large objects from drowning small ones"""
    reach: Tensor
    points: Tensor
    """NaN in a photo"""
    views: Tensor
    """NaN where an angle is unknown"""

    @classmethod
    def unpack(cls, packed: Tensor) -> "Targets":
        label, presence, counted, weight, *vectors = packed.float().split(COLUMNS, -1)
        return cls(label[..., 0].long(), presence[..., 0], counted[..., 0], weight[..., 0], *vectors)


def patch_targets(batch: Batch, stride: int) -> Tensor:
    """Packed `Targets` (B, N, 14) for pictures whose sides are multiples of `stride`."""
    slots, device = _by_patch(batch.slots, stride), batch.slots.device
    counts = torch.zeros(*slots.shape[:2], batch.labels.shape[1] + 1, device=device)
    counts = counts.scatter_add_(2, slots + 1, counts.new_ones(()).expand(slots.shape))
    pixels, owner = (counts[..., 1:] * (batch.labels >= 0)[:, None]).max(-1)
    scene = torch.arange(len(slots), device=device)[:, None]
    centres = cell_centres(batch.slots.shape[1] // stride, batch.slots.shape[2] // stride, device)
    if batch.scenes is None:
        points = torch.full((*owner.shape, 3), torch.nan, device=device)
    else:
        total = (_by_patch(batch.scenes.xyz, stride) * (slots == owner[..., None])[:, None]).sum(-1).mT
        points = _on_rays(total / pixels.clamp(min=1)[..., None], centres * stride, batch.scenes.layout, owner)

    boxes = batch.boxes[scene, owner] / stride
    reach = torch.cat([centres - boxes[..., :2], boxes[..., 2:] - centres], -1)
    presence = (pixels / (FULL_COVER * stride**2)).clamp(max=1)
    counted = (presence == 0) | ~batch.ignored[scene, owner]
    area = counts.new_zeros(batch.labels.shape).scatter_add_(1, owner, presence)[scene, owner]
    weight = presence * counted * (40 / area.clamp(min=4)).sqrt()
    scalars = torch.stack([batch.labels[scene, owner].clamp(min=0), presence, counted, weight], -1)
    vectors = torch.cat([reach, points, batch.views[scene, owner]], -1).where(presence[..., None] > 0, 0)
    return torch.cat([scalars, vectors], -1)


def _by_patch(maps: Tensor, stride: int) -> Tensor:
    """(..., H, W) as (..., N, stride²)."""
    return maps.unflatten(-1, (-1, stride)).unflatten(-3, (-1, stride)).transpose(-3, -2).flatten(-2).flatten(-3, -2)


def _on_rays(points: Tensor, pixels: Tensor, layout: Layout, owner: Tensor) -> Tensor:
    """Slides points (B, N, 3) of the slots `owner` sideways, onto the rays of the pixels (N, 2) that they match."""
    scene = torch.arange(len(owner), device=owner.device)[:, None]
    rotation, translation = layout.rotation[scene, owner], layout.translation[scene, owner]
    depth = (rotation[..., 2, :] * points).sum(-1, keepdim=True) + translation[..., 2:]
    return ((unproject(pixels, layout.camera) * depth - translation)[..., None, :] @ rotation)[..., 0, :]
