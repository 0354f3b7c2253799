from dataclasses import replace

import pytest
import torch

from mvdet.errors import MvdetError
from mvdet.io.mesh_record import Material
from mvdet.render.bank import MeshBank
from mvdet.render.lighting import Paint
from mvdet.render.shapes.solids import box_mesh

BOX = box_mesh((1, 2, 3))


def test_materials_are_padded_to_the_longest_list():
    red = Material(torch.tensor([1.0, 0, 0, 1]), gloss=0.75)
    bank = MeshBank.pack([BOX, replace(BOX, materials=(Material(), red))])
    paint = Paint.of(bank, torch.tensor([1, 0, 1]))
    assert (len(bank), bank.max_materials, paint.colours.shape) == (2, 2, (3, 2, 4))
    assert torch.equal(paint.colours[2, 1], red.colour)
    assert paint.gloss[0, 1] == 0.75


def test_a_shared_texture_is_stored_once_with_its_mipmaps():
    mesh = replace(BOX, materials=(Material(texture=torch.zeros(3, 4, 6, dtype=torch.uint8)),))
    bank = MeshBank.pack([mesh, mesh])
    assert bank.levels[:, 1:3].tolist() == [[1, 1], [6, 4], [3, 2], [2, 1], [1, 1]]
    moved = bank.to("meta")
    assert all(table.is_meta for table in vars(moved).values() if isinstance(table, torch.Tensor))
    assert moved.texels is moved.exact_texels


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"faces": BOX.faces[:0]}, "no faces"),
        ({"faces": BOX.faces + 1}, "8 vertices"),
        ({"vertices": BOX.vertices / 0}, "not finite"),
        ({"face_materials": torch.ones(12, dtype=torch.long)}, "1 materials"),
        ({"face_parts": torch.zeros(5, dtype=torch.long)}, "1 parts"),
        ({"uv": torch.zeros(3, 2)}, r"must be \(8, 2\)"),
        ({"materials": (Material(texture=torch.zeros(8, 8, 3)),)}, "3 or 4"),
    ],
)
def test_a_broken_mesh_is_refused(change, message):
    with pytest.raises(MvdetError, match=message):
        MeshBank.pack([replace(BOX, **change)])


def test_no_meshes_are_refused():
    with pytest.raises(MvdetError, match="no meshes"):
        MeshBank.pack([])
