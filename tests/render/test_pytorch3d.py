"""These call a second Python that has PyTorch3D: that of `make pytorch3d`, or the one MVDET_PYTORCH3D_PYTHON names."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from mvdet.errors import MvdetError
from mvdet.geometry.camera import project, transform
from mvdet.geometry.viewpoint import view_to_rotation
from mvdet.io.mesh_record import Material, Mesh
from mvdet.render.bank import MeshBank
from mvdet.render.lighting import Lights
from mvdet.render.renderer import render
from mvdet.render.shapes.builtin import make_shape
from mvdet.render.shapes.solids import box_mesh, join, painted, placed

ADAPTER = "mvdet.render.pytorch3d_adapter"
SIZE = (48, 64)
CAMERA = torch.tensor([[70.0, 0, 30], [0, 75, 26], [0, 0, 1]]).repeat(2, 1, 1)
ROTATION = view_to_rotation(torch.tensor([[40.0, 20, 10], [200, -30, 0]]))
TRANSLATION = torch.tensor([[0.1, -0.05, 2], [-0.2, 0, 2.5]])
INDEX = torch.tensor([0, 0])


@pytest.fixture
def oracle(tmp_path):
    python = os.environ.get("MVDET_PYTORCH3D_PYTHON") or pytest.skip(
        "needs PyTorch3D: run `make pytorch3d` (with micromamba), then `make test`"
    )

    def call(name, *arguments):
        path = tmp_path / "call.pt"
        torch.save(arguments, path)
        command = [python, "-m", "tests.render.pytorch3d_oracle", name, path]
        subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
        return torch.load(path)

    return call


def test_masks_depth_and_projections_agree(oracle):
    mesh = make_shape("chair", 0)
    depth, pixels, cameras = oracle("draw", mesh.vertices, mesh.faces, ROTATION, TRANSLATION, CAMERA, SIZE)
    ours = render(MeshBank.pack([mesh]), INDEX, ROTATION, TRANSLATION, CAMERA, SIZE, samples=1)
    assert ours.mask.sum() > 300
    assert (ours.mask != (depth > 0)).sum() <= 2
    assert ((ours.depth - depth.clamp(min=0)).abs() > 1e-3).sum() <= 2
    expected = project(transform(mesh.vertices, ROTATION, TRANSLATION), CAMERA)
    torch.testing.assert_close(pixels, expected, atol=1e-3, rtol=0)
    torch.testing.assert_close(cameras, (ROTATION, TRANSLATION, CAMERA))


def test_a_field_of_view_camera_converts(oracle):
    rotation, _, camera = oracle("field_of_view", 90.0, SIZE)
    torch.testing.assert_close(rotation[0], torch.diag(torch.tensor([-1.0, -1, 1])))
    torch.testing.assert_close(camera[0], torch.tensor([[24.0, 0, 32], [0, 24, 24], [0, 0, 1]]))


def test_meshes_convert_both_ways(oracle):
    box, colours, texture = box_mesh((1, 1, 0.5)), torch.rand(8, 3), 0.4 + 0.2 * torch.rand(3, 4, 6)
    uv, view = 0.5 + 0.7 * box.vertices[:, :2], (ROTATION[:1], TRANSLATION[:1], CAMERA[:1], SIZE)
    coloured, textured, texels = oracle("round_trips", box.vertices, box.faces, colours, uv, texture, *view)
    torch.testing.assert_close(coloured, {"vertices": box.vertices, "faces": box.faces, "colours": colours})
    torch.testing.assert_close(textured.pop("texture"), texture)
    mesh = Mesh(**textured, materials=(Material(torch.ones(4), texture, gloss=0),))
    torch.testing.assert_close(mesh.vertices[mesh.faces], box.vertices[box.faces])
    torch.testing.assert_close(mesh.uv[mesh.faces], uv[box.faces])

    # Ambient light that is the same on every face shows the texels as they are.
    even = Lights(torch.ones(1, 1, 3), torch.zeros(1, 1, 3), torch.ones(1, 3), up=torch.zeros(1, 3))
    ours = render(MeshBank.pack([mesh]), INDEX[:1], *view, even, samples=1, backend="tensor")
    assert ours.mask.sum() > 500
    assert (ours.colour.movedim(1, -1) - texels)[ours.mask].abs().mean() < 0.005


def test_the_back_end_draws_what_ours_does(oracle, monkeypatch):
    monkeypatch.setitem(sys.modules, ADAPTER, SimpleNamespace(rasterise=partial(oracle, "rasterise")))
    pane = painted(placed(box_mesh((0.5, 0.5, 0.01)), (0, 0, 0.4)), Material(torch.tensor([0.1, 0.2, 0.9, 0.5])))
    floor = placed(box_mesh((9, 0.1, 9)), (0, -0.6, 0))
    bank = MeshBank.pack([pane, join([make_shape("chair", 0), pane, floor])])
    arguments = bank, INDEX[:1] + 1, ROTATION[0], TRANSLATION[0], CAMERA[0], SIZE
    ours, theirs = render(*arguments, backend="tensor"), render(*arguments, backend="pytorch3d")
    assert ours.mask.sum() > 1000
    assert ((ours.over(1.0) - theirs.over(1.0)).abs().amax(1) > 1e-3).sum() <= 10


def test_without_pytorch3d_the_message_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, ADAPTER, None)
    with pytest.raises(MvdetError, match="pip install"):
        render(MeshBank.pack([box_mesh((1, 1, 1))]), INDEX, ROTATION, TRANSLATION, CAMERA, SIZE, backend="pytorch3d")
