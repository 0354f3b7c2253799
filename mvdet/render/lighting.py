"""What may change from view to view besides the pose: the lights, and the paint on each material."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mvdet.render.bank import MeshBank
from mvdet.utils.device import copy_to_device


@dataclass(frozen=True)
class Lights:
    """L distant lights for each of B views, in the camera's frame. A batch of 1 serves every view."""

    directions: Tensor
    """(B, L, 3) towards the light"""
    colours: Tensor
    """(B, L, 3) linear. Under a light of 1, a matt surface that faces it shows its own colour."""
    ambient: Tensor
    """(B, 3) linear; brighter on surfaces that face `up`, darker on those that face down"""
    environment: Tensor | None = None
    """(B, 3, h, w) sRGB, a latitude-longitude map around `up` that glossy surfaces and glass reflect"""
    up: Tensor | None = None
    """(B, 3); None is -y, the top of the picture"""

    @classmethod
    def studio(cls, batch: int, device: torch.device | str = "cpu") -> "Lights":
        """A white key light from the upper left, and a weak fill from the right."""
        lights = torch.tensor([[-0.4, -0.7, -0.6, 0.7], [0.7, -0.1, -0.7, 0.25]], device="cpu")
        directions, colours = copy_to_device(lights, torch.device(device)).split(3, 1)
        ambient = torch.full((batch, 3), 0.3, device=device)
        return cls(directions.repeat(batch, 1, 1), colours.repeat(batch, 1, 3), ambient)


@dataclass(frozen=True)
class Paint:
    """The look of each of a bank's M materials in each of B views. A batch of 1 serves every view.

    For K instances in a view, each (B, M) below is (B, K, M). They share the view's pattern.
    """

    colours: Tensor
    """(B, M, 4) linear RGBA, in place of each material's colour"""
    gloss: Tensor
    """(B, M)"""
    pattern: Tensor | None = None
    """(B, 3, h, w) sRGB. It spans object coordinates -1..1 and repeats, along the axis nearest to the normal."""
    pattern_strength: Tensor | None = None
    """(B, M) from 0, the material alone, to 1, the pattern alone; None is 1"""

    @classmethod
    def of(cls, bank: MeshBank, index: Tensor) -> "Paint":
        """The own materials of the meshes `index` (B,) or (B, K)."""
        return cls(bank.colours[index], bank.gloss[index])
