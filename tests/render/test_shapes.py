import math

import pytest
import torch

from mvdet.errors import MvdetError
from mvdet.io.mesh_record import Material
from mvdet.render.bank import MeshBank
from mvdet.render.shapes.builtin import MAKERS, make_shape
from mvdet.render.shapes.solids import box_mesh, cylinder, ellipsoid, join, painted, torus


def middle(mesh, part):
    return mesh.vertices[mesh.faces[mesh.face_parts == mesh.part_names.index(part)]].mean((0, 1))


@pytest.mark.parametrize("kind", MAKERS)
def test_shapes_are_centred_varied_and_repeatable(kind):
    meshes = [make_shape(kind, seed) for seed in range(8)]
    bounds = MeshBank.pack(meshes).bounds
    assert bounds.sum(1).abs().max() < 1e-5
    assert len(bounds.unique(dim=0)) == 8
    assert torch.equal(make_shape(kind, 3).vertices, meshes[3].vertices)


@pytest.mark.parametrize("seed", range(5))
def test_chairs_and_cars_stand_upright_and_face_forward(seed):
    chair, car = make_shape("chair", seed), make_shape("car", seed)
    assert len(chair.part_names) == 6
    assert middle(chair, "back")[1] > middle(chair, "seat")[1] > middle(chair, "front left leg")[1]
    assert middle(chair, "back")[2] < 0 < middle(chair, "front left leg")[2]
    assert 0.7 < 2 * chair.bounds()[1][1] < 1.2
    assert middle(car, "tail lamps")[2] < -1.5 < 1.5 < middle(car, "headlamps")[2]
    assert middle(car, "wheels")[1] < 0 < middle(car, "windows")[1]


@pytest.mark.parametrize(
    ("mesh", "volume"),
    [
        (box_mesh((1, 2, 3)), 6),
        (cylinder((0, 0, 0), (0, 3, 4), 1, sides=32), 5 * math.pi),
        (cylinder((0, 0, 0), (0, 0, -5), 1, taper=0.5, sides=32), 5 * math.pi * 1.75 / 3),
        (ellipsoid((2, 4, 6)), 8 * math.pi),
        (torus(2, 0.5), math.pi**2),
    ],
)
def test_solids_are_closed_and_wound_outward(mesh, volume):
    assert torch.linalg.det(mesh.vertices[mesh.faces] + 1).sum() / 6 == pytest.approx(volume, rel=0.12)


def test_join_merges_parts_and_materials():
    box, first, second = box_mesh((1, 1, 1)), Material(), Material()
    mesh = join([painted(box, first, "leg"), painted(box, second, "top"), painted(box, second, "leg")])
    assert (mesh.part_names, len(mesh.materials)) == (("leg", "top"), 2)
    assert mesh.face_parts[::12].tolist() == [0, 1, 0]
    assert mesh.face_materials[::12].tolist() == [0, 1, 1]
    assert torch.equal(mesh.faces[24:], box.faces + 16)


def test_an_unknown_kind_lists_the_known():
    with pytest.raises(MvdetError, match="car, chair, clutter"):
        make_shape("boat", 0)
