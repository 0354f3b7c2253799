"""A triangle mesh with its materials, as tensors."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Material:
    """A surface's look. Its colour is the product of `colour`, the texture and the vertex colours."""

    colour: Tensor = field(default_factory=lambda: torch.tensor([0.6, 0.6, 0.6, 1.0]))
    """(4,) linear RGB and opacity. An opacity under 1 makes glass."""
    texture: Tensor | None = None
    """(3 or 4, H, W) sRGB, as uint8 or as floats in 0..1. A fourth channel is opacity."""
    gloss: float = 0.3
    """0 is matt; 1 is polished, with tight highlights."""


@dataclass(frozen=True)
class Mesh:
    """Every face is visible from both sides."""

    vertices: Tensor
    """(V, 3)"""
    faces: Tensor
    """(F, 3) int64"""
    normals: Tensor | None = None
    """(V, 3); None shades each face flat."""
    colours: Tensor | None = None
    """(V, 3) linear RGB"""
    uv: Tensor | None = None
    """(V, 2); (0, 0) is the texture's top-left corner, and it repeats."""
    materials: tuple[Material, ...] = field(default_factory=lambda: (Material(),))
    face_materials: Tensor | None = None
    """(F,) indices into `materials`; None means the first."""
    part_names: tuple[str, ...] = ("whole",)
    face_parts: Tensor | None = None
    """(F,) indices into `part_names`; None means the first."""
    name: str = ""

    def bounds(self) -> tuple[Tensor, Tensor]:
        """The lowest and the highest corner, each (3,), of the axis-aligned box."""
        return self.vertices.amin(0), self.vertices.amax(0)

    def moved(self, rotation: Tensor, translation: Tensor, scale: float = 1.0) -> "Mesh":
        """The mesh with each vertex x at `scale * rotation @ x + translation`."""
        normals = None if self.normals is None else self.normals @ rotation.T
        return replace(self, vertices=scale * self.vertices @ rotation.T + translation, normals=normals)
