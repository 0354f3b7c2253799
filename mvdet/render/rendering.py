"""What the renderer returns."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mvdet.render.srgb import to_linear, to_srgb
from mvdet.utils.device import copy_to_device


@dataclass(frozen=True)
class Rendering:
    """B views. The maps from `mask` on describe the nearest surface in each pixel, glass included, unblended."""

    colour: Tensor
    """(B, 3, H, W) sRGB in 0..1, not premultiplied. 0 outside, except beside an outline that has gradients"""
    alpha: Tensor
    """(B, 1, H, W) coverage, with anti-aliasing and glass"""
    mask: Tensor
    """(B, H, W) bool: whether any of the pixel's samples meets the mesh"""
    depth: Tensor
    """(B, H, W) the camera's z; 0 outside"""
    xyz: Tensor
    """(B, 3, H, W) object coordinates; 0 outside"""
    normals: Tensor
    """(B, 3, H, W) in the camera's frame, facing the camera; 0 outside"""
    parts: Tensor
    """(B, H, W) int64 indices into the mesh's `part_names`; -1 outside"""
    instances: Tensor | None = None
    """(B, H, W) int16 slots of an `index` (B, K); -1 outside. None for an `index` (B,)"""
    silhouettes: Tensor | None = None
    """(B, K, H, W) bool: each instance's mask without occlusion. None for an `index` (B,)"""
    attributes: Tensor | None = None
    """(B, C, H, W) the interpolated per-vertex `attributes`, if any were given; 0 outside"""

    def over(self, background: Tensor | float) -> Tensor:
        """The views (B, 3, H, W) blended, in linear light, over an sRGB background that broadcasts to them."""
        behind = copy_to_device(torch.as_tensor(background, dtype=self.colour.dtype), self.colour.device)
        behind, colour, alpha = torch.broadcast_tensors(behind, self.colour, self.alpha)
        if alpha.requires_grad or not alpha.is_cpu:
            return _blend(behind, colour, alpha)
        # The curves are slow on a CPU, and matter only in the few pixels that are partly covered.
        view, y, x = (alpha[:, 0].frac() > 0).nonzero().T
        picture = torch.lerp(behind, colour, alpha)
        picture[view, :, y, x] = _blend(*(values[view, :, y, x] for values in (behind, colour, alpha)))
        return picture


def _blend(behind: Tensor, colour: Tensor, alpha: Tensor) -> Tensor:
    return to_srgb(torch.lerp(to_linear(behind), to_linear(colour), alpha))
