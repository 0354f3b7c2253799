"""Parts as layers: each with what nearer parts hide of it, so that turning the object opens no gap."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor
from torch.nn.functional import pad

from mvdet.geometry.outlines import Mask, convex_hull, nearest_inside

MAX_OPACITY = 0.9999
"""The fraction of a layer's alpha that occludes the layers behind it. Below 1, log transmittance stays finite."""

_AROUND = np.ones((3, 3), bool)


@dataclass(frozen=True)
class Layers:
    """The N parts of B objects."""

    tiles: tuple[Tensor, ...]
    """N of (B, 4, h, w): colour, not multiplied by alpha, and alpha. Each has a clear border."""
    origins: Tensor
    """(B, N, 2) each tile's top-left corner in the photo"""

    @cached_property
    def texels(self) -> NDArray[np.int32]:
        """(texels, 4) for the fused kernel, tile after tile: each RGBA pixel and its right and lower neighbours."""
        rows = []
        for tile in self.tiles:
            packed = (255 * pad(tile.detach(), (0, 1, 0, 1)) + 0.5).byte().permute(0, 2, 3, 1)
            words = packed.clone(memory_format=torch.contiguous_format).view(torch.int32)
            square = words[:, :-1, :-1], words[:, :-1, 1:], words[:, 1:, :-1], words[:, 1:, 1:]
            rows.append(torch.cat(square, -1).view(-1, 4))
        return torch.cat(rows).numpy()

    @cached_property
    def clearances(self) -> NDArray[np.uint8]:
        """(texels,) how many rows or columns each pixel lies from any that is not clear."""
        clear = (alpha for tile in self.tiles for alpha in (tile[:, 3] == 0).numpy())
        distances = [ndimage.distance_transform_cdt(one).ravel() for one in clear]
        return np.concatenate([np.zeros(0), *distances]).clip(0, 255).astype(np.uint8)


def whole_parts(labels: NDArray[np.int8], depths: NDArray[np.floating]) -> list[Mask]:
    """Each part's region (H, W) in a label picture, with what the parts of less depth (N,) seem to hide of it."""
    regions = []
    for part, depth in enumerate(depths):
        own = labels == part
        nearer = np.append(depths < depth, False)[labels]
        touching = labels[ndimage.binary_dilation(own, _AROUND) & nearer]
        if len(touching):
            hidden, cover = convex_hull(own) & nearer, labels == np.bincount(touching).argmax()
            if cover.sum() > 2 * own.sum() and (length := _stick_length(own, 2)):
                # A stick goes on behind the part that it runs into, as a leg does behind a seat, but not to its edge.
                inner = ndimage.binary_erosion(labels >= 0, _AROUND, 1 + max(labels.shape) // 48)
                hidden |= convex_hull(own, length) & cover & (inner | ndimage.binary_dilation(own, _AROUND, 4))
            own = ndimage.binary_propagation(own, mask=own | hidden)
        regions.append(own)
    return regions


def _stick_length(region: Mask, thinness: float) -> tuple[float, float] | None:
    """One and a half times a region's length, as an (x, y) vector; None unless it is `thinness` times its width."""
    if region.sum() < 4:
        return None
    spreads, axes = np.linalg.eigh(np.cov(np.argwhere(region)[:, ::-1].T))
    return tuple(axes[:, 1] * 5 * spreads[1] ** 0.5) if spreads[1] > thinness**2 * spreads[0] else None


def cut_layers(pictures: Tensor, parts: Tensor, depths: Tensor, places: Tensor, twins: Tensor) -> Layers:
    """From pictures (B, 3, H, W), their labels (B, H, W) and the parts' depths (B, N).

    A part that is all but hidden is drawn as one of its `twins` (N, N), moved between their `places` (B, N, 2).
    Which pixel goes where is worked out on the CPU; gradients reach the pictures.
    """
    cuts = map(_plan, parts.cpu().numpy(), depths.detach().cpu().numpy())
    alike = twins.cpu().numpy()
    plans = [_with_stand_ins(*both, alike) for both in zip(cuts, places.detach().cpu().numpy(), strict=True)]
    tiles = []
    for part in range(depths.shape[1]):
        pieces = [plan[part] for plan in plans]
        height, width = (max((piece.alpha.shape[axis] for piece in pieces), default=1) + 2 for axis in (0, 1))
        sources, alpha = (np.zeros((len(pieces), height, width), dtype) for dtype in (np.int64, np.float32))
        for number, piece in enumerate(pieces):
            border = (1, height - 1 - piece.alpha.shape[0]), (1, width - 1 - piece.alpha.shape[1])
            sources[number], alpha[number] = np.pad(piece.pixels, border, "edge"), np.pad(piece.alpha, border)
        index = torch.from_numpy(sources).to(pictures.device).flatten(1)[:, None].expand(-1, 3, -1)
        colour = pictures.flatten(2).gather(2, index).unflatten(2, (height, width))
        tiles.append(torch.cat([colour, torch.from_numpy(alpha[:, None]).to(pictures)], 1))
    corners = pictures.new_tensor([[piece.corner for piece in plan] for plan in plans])
    return Layers(tuple(tiles), corners.view(*depths.shape, 2) - 1)


class _Piece(NamedTuple):
    corner: tuple[int, int]
    alpha: NDArray[np.floating]
    pixels: NDArray[np.integer]
    """The flat index of the photo's pixel that colours each place."""
    seen: Mask
    """The places that the photo shows."""


def _with_stand_ins(pieces: list[_Piece], places: NDArray, twins: Mask) -> list[_Piece]:
    areas, chosen = np.array([piece.seen.sum() for piece in pieces]), []
    for part, piece in enumerate(pieces):
        twin = int((areas * twins[part]).argmax())
        if areas[part] < 0.3 * areas[twin]:
            corner, alpha, pixels, seen = pieces[twin]
            left, top = (corner + places[part] - places[twin]).round().tolist()
            piece = _Piece((left, top), alpha * ndimage.binary_dilation(seen, _AROUND, 2), pixels, seen)
        chosen.append(piece)
    return chosen


def _without_slivers(labels: NDArray[np.int8]) -> NDArray[np.int8]:
    """Small, thin pieces apart from the rest of their part are slips in labelling, and join the nearest part."""
    sound = labels >= 0
    for part in np.unique(labels[sound]):
        pieces, _ = ndimage.label(labels == part, _AROUND)
        sizes = np.bincount(pieces.ravel())
        cores = pieces[ndimage.binary_erosion(pieces, _AROUND, 1 + max(labels.shape) // 200)]
        sound &= (pieces == 0) | (sizes >= 0.2 * sizes[1:].max())[pieces] | np.isin(pieces, cores)
    return np.where(labels >= 0, labels[nearest_inside(sound)], labels)


def _plan(labels: NDArray[np.int8], depths: NDArray) -> list[_Piece]:
    ((rows, columns),) = ndimage.find_objects((labels >= 0).view(np.int8))
    stride, labels = labels.shape[1], np.pad(_without_slivers(labels[rows, columns]), 1, constant_values=-1)
    inside, overlap, pieces = labels >= 0, 2 + max(labels.shape) // 80, []
    inner, broad = (ndimage.binary_erosion(inside, _AROUND, depth) for depth in (2, 2 * overlap))
    for part, region in enumerate(whole_parts(labels, depths)):
        if not region.any():
            pieces.append(_Piece((columns.start, rows.start), np.zeros((1, 1)), np.zeros((1, 1), int), region[:1, :1]))
            continue
        # Neighbours overlap, so that their joint stays shut; but a stick only lengthens, and nothing grows into one.
        length = _stick_length(region, 5)
        room = convex_hull(region, length) & inner if length else broad
        grown = ndimage.binary_dilation(region, _AROUND, 2 * overlap if length else overlap, room)
        grown |= ndimage.binary_dilation(region, mask=inside)
        (box,) = ndimage.find_objects(ndimage.binary_dilation(grown).view(np.int8))
        alpha = (2 * ndimage.gaussian_filter(grown[box].astype(np.float32), 0.8, mode="constant") - 0.5).clip(0, 1)
        own = labels[box] == part
        core = ndimage.binary_erosion(own, _AROUND)
        # The rim's colours hold some of what lies beside it, so only a stretch that has no core keeps its own.
        thin = own & ~ndimage.binary_dilation(core, _AROUND, 2)
        # The overlap keeps the neighbour's colours, and so does not show while it lies on that neighbour.
        kept = thin | (grown & ~region & inner)[box]
        row, column = np.where(kept, np.indices(own.shape), nearest_inside(core if core.any() else own))
        left, top = columns.start + box[1].start - 1, rows.start + box[0].start - 1
        pieces.append(_Piece((left, top), alpha, (row + top) * stride + column + left, own))
    return pieces
