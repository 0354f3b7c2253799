from dataclasses import dataclass

import pytest
import torch

from mvdet.geometry.camera import intrinsics, project, transform
from mvdet.geometry.matches import Matches
from mvdet.geometry.viewpoint import view_to_rotation


@dataclass
class Scene:
    matches: Matches
    camera: torch.Tensor
    rotation: torch.Tensor
    translation: torch.Tensor
    right: torch.Tensor


@pytest.fixture(scope="session")
def scene():
    """Makes pose problems: points in a cube of side 2, some of them matched to the wrong pixel."""

    def make(problems=8, count=100, wrong=0.0, noise=0.0, distance=6.0, dtype=torch.float32):
        points = torch.rand(problems, count, 3, dtype=dtype) * 2 - 1
        rotation = view_to_rotation(torch.rand(problems, 3, dtype=dtype) * 360)
        translation = (torch.rand(problems, 3, dtype=dtype) * 0.4 + torch.tensor([-0.2, -0.2, 0.8])) * distance
        camera = intrinsics(torch.full((problems,), 100 * distance), torch.tensor([320.0, 240.0])).to(dtype)
        pixels = project(transform(points, rotation, translation), camera)
        right = torch.rand(problems, count) >= wrong
        pixels = pixels.where(right[..., None], pixels.roll(1, 1)) + noise * torch.randn_like(pixels)
        ones = torch.ones(problems, count, dtype=dtype)
        return Scene(Matches(points, pixels, ones, 4 * ones), camera, rotation, translation, right)

    return make
