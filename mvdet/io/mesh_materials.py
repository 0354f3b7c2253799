"""trimesh's materials and vertex colours in this project's terms."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from trimesh.visual.color import srgb_to_linear
from trimesh.visual.material import PBRMaterial, SimpleMaterial

from mvdet.errors import MvdetError
from mvdet.io.mesh_record import Material
from mvdet.io.photos import MAX_PIXELS, to_8_bits, to_tensor

log = logging.getLogger(__name__)


class MaterialTable:
    """One file's materials, each kept once."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.gltf = path.suffix.lower() in (".glb", ".gltf", ".step", ".stp")
        self.materials: list[Material] = []
        self._indices: dict[tuple[Any, ...], int] = {}
        self._decoded: dict[tuple[int, bool], Tensor | None] = {}

    def linear(self, colours: NDArray) -> NDArray:
        """Linear RGB (..., 3) of the file's integer or float colours (..., 3 or 4). Only glTF's are linear already."""
        rgb = colours[..., :3] / (np.iinfo(colours.dtype).max if colours.dtype.kind == "u" else 1)
        return rgb if self.gltf else srgb_to_linear(rgb)

    def add(self, source: PBRMaterial | SimpleMaterial | None, has_uv: bool, has_colours: bool) -> int:
        """The index of the material that stands for `source`."""
        plain = Material()
        colour, opacity, image, gloss, see_through = None, 1.0, None, plain.gloss, True
        if isinstance(source, PBRMaterial):
            factor = np.full(4, 255, np.uint8) if source.baseColorFactor is None else source.baseColorFactor
            see_through = not self.gltf or source.alphaMode in ("BLEND", "MASK")
            colour, image = self.linear(factor), source.baseColorTexture
            opacity = factor[3] / 255 if see_through else 1.0
            gloss = 1 - (1.0 if source.roughnessFactor is None else source.roughnessFactor)
        elif isinstance(source, SimpleMaterial):
            given = source.kwargs
            # trimesh makes up a 2×2 image for a mesh that has UVs and no texture.
            image = source.image if source.image is not None and source.image.format else None
            colour = self.linear(source.diffuse) if "kd" in given else None
            opacity = float(given["d"][-1]) if "d" in given else 1 - float(given.get("tr", [0])[-1])
            if "ns" in given:
                gloss = 1 - (2 / (2 + max(source.glossiness, 0))) ** 0.25
        texture = self._texture(image, see_through) if image is not None and has_uv else None
        if not self.gltf:
            # Outside glTF a texture or vertex colours replace the colour, and exporters mix up 0 and 1 for "opaque".
            colour = None if texture is not None or has_colours else colour
            opacity = opacity or 1.0
        if colour is None:
            colour = np.ones(3) if texture is not None or has_colours else plain.colour[:3].numpy()
        rgba = [*map(float, colour), float(np.clip(opacity, 0, 1))]
        index = self._indices.setdefault((*rgba, id(texture), gloss), len(self.materials))
        if index == len(self.materials):
            self.materials.append(Material(torch.tensor(rgba), texture, float(gloss)))
        return index

    def _texture(self, image: Image.Image, see_through: bool) -> Tensor | None:
        key = id(image), see_through
        if key not in self._decoded:
            if image.width * image.height > MAX_PIXELS:
                raise MvdetError(f"{self.path}: a texture is past {MAX_PIXELS // 10**6} megapixels; scale it down")
            try:
                texture = to_tensor(to_8_bits(image))
            except OSError as error:
                name = image.info.get("file_path", "a texture")
                log.warning("%s: %s is damaged (%s), so plain colour stands in", self.path, name, error)
                self._decoded[key] = None
                return None
            if not see_through or bool((texture[3:] == 255).all()):
                texture = texture[:3]
            twins = (known for known in self._decoded.values() if known is not None and torch.equal(known, texture))
            self._decoded[key] = next(twins, texture)
        return self._decoded[key]
