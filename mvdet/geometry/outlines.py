"""Masks as shapes. Points are (x, y), from -1 at a mask's top-left corner to 1 at the opposite one."""

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from scipy.ndimage import binary_erosion, distance_transform_edt
from scipy.spatial import ConvexHull
from torch import Tensor
from torch.nn.functional import grid_sample, pad

Mask = NDArray[np.bool_]


def pixel_grid(height: int, width: int, like: Tensor) -> Tensor:
    """The centres (height, width, 2) of a picture's pixels, in the dtype and on the device of `like`."""
    x, y = ((2 * torch.arange(n, dtype=like.dtype, device=like.device) + 1) / n - 1 for n in (width, height))
    return torch.stack(torch.meshgrid(x, y, indexing="xy"), -1)


def sample(images: Tensor, points: Tensor, padding: str = "border", mode: str = "bilinear") -> Tensor:
    """Images (B, C, H, W) at points (B, ..., 2): (B, C, ...)."""
    values = grid_sample(images, points.flatten(1, -2)[:, None], mode, padding, align_corners=False)
    return values.reshape(*images.shape[:2], *points.shape[1:-1])


def blur(images: Tensor, sigma: float) -> Tensor:
    """A Gaussian blur of small images (..., H, W), as two matrix products; `sigma` is in pixels."""

    def weights(length: int) -> Tensor:
        steps = torch.arange(length, dtype=images.dtype, device=images.device)
        # The floor keeps denormal numbers, which are slow, out of the products.
        return (-0.5 * ((steps[:, None] - steps) / sigma).square()).clamp(min=-30).softmax(-1)

    return weights(images.shape[-2]) @ images @ weights(images.shape[-1]).T


def moments(masks: Tensor) -> tuple[Tensor, Tensor]:
    """The centroids (..., 2) and covariances (..., 2, 2) of soft masks (..., H, W). Each pixel has its own extent."""
    height, width = masks.shape[-2:]
    points = pixel_grid(height, width, masks).flatten(0, 1)
    weights = masks.flatten(-2) / masks.sum((-2, -1))[..., None].clamp(min=1e-9)
    centre = weights @ points
    second = (weights @ (points[:, :, None] * points[:, None]).flatten(1)).unflatten(-1, (2, 2))
    pixel = torch.eye(2, dtype=masks.dtype, device=masks.device) / (3 * height * width)
    return centre, second - centre[..., :, None] * centre[..., None, :] + pixel


def outline_points(masks: Tensor, count: int) -> Tensor:
    """Points (B, count, 2) spread evenly along the outlines, holes included, of soft masks (B, H, W)."""
    height, width = masks.shape[-2:]
    level = pad(masks, (1, 1, 1, 1)) - 0.5
    here = level[:, :-1, :-1].flatten(1).repeat(1, 2)
    there = torch.cat([level[:, :-1, 1:].flatten(1), level[:, 1:, :-1].flatten(1)], 1)
    running = ((here > 0) != (there > 0)).cumsum(1, dtype=torch.int32)
    # Crossings come in reading order, which is uneven along the outline: take many, then the farthest apart.
    shares = (torch.arange(4 * count, device=masks.device) + 0.5) / (4 * count)
    chosen = torch.searchsorted(running, (shares * running[:, -1:]).int(), right=True).clamp(max=here.shape[1] - 1)
    near, far = here.gather(1, chosen), there.gather(1, chosen)
    part, cells = (near / (near - far)).nan_to_num(0, 0, 0), (height + 1) * (width + 1)
    downward, cell = chosen >= cells, chosen % cells
    x, y = cell % (width + 1) + part * ~downward, cell // (width + 1) + part * downward
    return _farthest((2 * x - 1) / width - 1, (2 * y - 1) / height - 1, count)


def _farthest(x: Tensor, y: Tensor, count: int) -> Tensor:
    gaps, picks = torch.full_like(x, torch.inf), []
    for _ in range(count):
        pick = gaps.argmax(1, keepdim=True)
        gaps = gaps.minimum((x - x.gather(1, pick)).square() + (y - y.gather(1, pick)).square())
        picks.append(pick)
    order = torch.cat(picks, 1)
    return torch.stack([x.gather(1, order), y.gather(1, order)], -1)


def signed_distance(mask: Mask, spacing: tuple[float, float]) -> NDArray[np.float64]:
    """Each pixel's distance (H, W) into the mask, negative outside; `spacing` is a pixel's height and width."""
    return distance_transform_edt(mask, spacing) - distance_transform_edt(~mask, spacing)


def nearest_inside(mask: Mask) -> tuple[NDArray[np.int32], ...]:
    """The row and the column (H, W) of the mask's pixel nearest to each pixel."""
    return tuple(distance_transform_edt(~mask, return_distances=False, return_indices=True))


def convex_hull(mask: Mask, sweep: tuple[float, float] = (0, 0)) -> Mask:
    """The convex hull (H, W) of a mask that is not empty, swept both ways along an (x, y) vector."""
    edge = np.argwhere(mask & ~binary_erosion(mask))[:, ::-1]
    points = np.concatenate([edge + sweep, edge - sweep]).round()
    # The small triangle round each point gives a one-pixel line an area.
    points = (points[:, None] + [(-0.1, -0.1), (0.1, -0.1), (0, 0.1)]).reshape(-1, 2)
    canvas = Image.new("1", (mask.shape[1], mask.shape[0]))
    ImageDraw.Draw(canvas).polygon(points[ConvexHull(points).vertices].round().ravel().tolist(), fill=1)
    return np.asarray(canvas) | mask
