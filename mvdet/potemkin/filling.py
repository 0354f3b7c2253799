"""Filling in pixels: behind an object that was lifted out, and beyond its rim."""

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate, max_pool2d

from mvdet.geometry.boxes import box_of_mask


def grow(masks: Tensor, radius: int) -> Tensor:
    """Masks (B, H, W) dilated by a square that reaches `radius` pixels."""
    wide = max_pool2d(masks[:, None].float(), (1, 2 * radius + 1), 1, (0, radius))
    return max_pool2d(wide, (2 * radius + 1, 1), 1, (radius, 0))[:, 0] > 0


def pure_pixels(masks: Tensor, rim: int) -> Tensor:
    """The masks (B, H, W) less their rim, whose colours hold some background. Parts too thin to lose it keep it."""
    core = ~grow(~masks, rim)
    return core | (masks & ~grow(core, rim + 1))


def fill_smoothly(pictures: Tensor, known: Tensor) -> Tensor:
    """Pictures (B, C, H, W) whose pixels outside `known` (B, H, W) continue those in it, by push and pull."""
    weights = known[:, None].to(pictures.dtype)
    if max(pictures.shape[-2:]) == 1:
        return pictures
    share = avg_pool2d(weights, 2, ceil_mode=True)
    coarse = avg_pool2d(pictures * weights, 2, ceil_mode=True) / share.clamp(min=1e-6)
    guess = interpolate(fill_smoothly(coarse, share[:, 0] > 0), pictures.shape[-2:], mode="bilinear")
    return torch.lerp(guess, pictures, weights)


def remove_objects(pictures: Tensor, masks: Tensor) -> Tensor:
    """Pictures (B, 3, H, W) with the objects of masks (B, H, W) filled in.

    The scene to each side is reflected into the hole, which continues horizons and grain, and its tone is then
    matched along the hole's edge.
    """
    width = pictures.shape[-1]
    holes = grow(masks, 2 + max(pictures.shape[-2:]) // 128)
    smooth = fill_smoothly(pictures, ~holes)
    left, _, right, _ = box_of_mask(holes).long()[:, None, None, None].unbind(-1)
    x = torch.arange(width, device=pictures.device)

    def reflected(edge: Tensor) -> Tensor:
        column = (2 * edge - 1 - x) % (2 * width)
        return smooth.gather(-1, column.minimum(2 * width - 1 - column).expand_as(smooth))

    along = ((x - left) / (right - left).clamp(min=1)).clamp(0, 1).to(pictures.dtype)
    guide = torch.lerp(reflected(left), reflected(right), along).where((left <= x) & (x < right), smooth)
    filled = (guide + fill_smoothly(pictures - guide, ~holes)).clamp(0, 1)
    return filled.where(holes[:, None], pictures)
