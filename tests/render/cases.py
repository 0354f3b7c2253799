"""Arguments of `render` that use every feature, and a comparison of two renderings."""

from dataclasses import replace

import torch

from mvdet.geometry.camera import intrinsics
from mvdet.geometry.viewpoint import view_to_rotation
from mvdet.io.mesh_record import Material, Mesh
from mvdet.render.bank import MeshBank
from mvdet.render.lighting import Lights, Paint

SIZE = (45, 62)


def make_triangle_soup(seed):
    """Crossing triangles of every size, with every kind of material."""
    generator = torch.Generator().manual_seed(seed)

    def rand(*shape):
        return torch.rand(shape, generator=generator)

    corners = rand(120, 1, 3) - 0.5 + (rand(120, 3, 3) - 0.5) * rand(120, 1, 1) ** 2
    holes = torch.cat([rand(3, 6, 5), (rand(1, 6, 5) * 2.99).floor() / 2])
    materials = [Material(torch.cat([rand(3), torch.tensor([alpha])]), None, 0.7) for alpha in (1, 0.5, 0)]
    materials += [Material(texture=(texture * 255).byte()) for texture in (rand(3, 37, 64), holes)]
    faces, labels = torch.arange(360).view(-1, 3), torch.arange(120)
    vertex_data = rand(360, 3) - 0.5, rand(360, 3), rand(360, 2) * 3 - 1
    return Mesh(corners.view(-1, 3), faces, *vertex_data, tuple(materials), labels % 5, ("a", "b"), labels % 2)


def make_arguments(meshes, distance=1.2):
    bank, count = MeshBank.pack(meshes), len(meshes)
    index = torch.arange(count).flip(0)
    translation = bank.bounds.diff(dim=1)[index, 0].norm(dim=1, keepdim=True) * torch.tensor([0.05, -0.03, distance])
    environment, up = torch.rand(count, 3, 4, 8), torch.randn(count, 3)
    lights = Lights(torch.randn(count, 3, 3), torch.rand(count, 3, 3), torch.rand(count, 3) / 2, environment, up)
    strength = torch.rand(count, bank.max_materials) / 2
    paint = replace(Paint.of(bank, index), pattern=torch.rand(count, 3, 3, 5), pattern_strength=strength)
    camera = intrinsics(torch.tensor(80.0), torch.tensor([31.0, 22]))
    return bank, index, view_to_rotation(torch.rand(count, 3) * 360), translation, camera, SIZE, lights, paint


def make_instance_arguments(meshes, index, distance=1.2):
    """As `make_arguments`, for the instances `index` (B, K), which intersect each other."""
    bank, *_, camera, size, lights, paint = make_arguments(meshes)
    translation = 0.2 * torch.randn(*index.shape, 3) + torch.tensor([0, 0, distance])
    rotation = view_to_rotation(torch.rand(*index.shape, 3) * 360) / bank.diagonals[index, None, None]
    lights = Lights(**{name: values[:1] for name, values in vars(lights).items()})
    paint = replace(Paint.of(bank, index), pattern=paint.pattern[:1], pattern_strength=torch.rand(*index.shape, 1) / 2)
    return bank, index, rotation, translation, camera, size, lights, paint


def assert_agree(first, second, share=0.003, colour=2e-3):
    """All but a `share` of the covered pixels agree: rounding may hand a sample on an edge to either face."""
    assert first.mask.any()
    for name, values in vars(first).items():
        other = getattr(second, name)
        if values is None and other is None:
            continue
        assert (values.dtype, values.shape) == (other.dtype, other.shape)
        gap = (values.float().cpu() - other.float().cpu()).abs().nan_to_num(1).view(len(values), -1, *SIZE).amax(1)
        assert (gap > (colour if name in ("colour", "alpha") else 2e-3)).sum() <= share * int(first.mask.sum()) + 1, (
            name
        )
