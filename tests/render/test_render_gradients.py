import runpy
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from mvdet.geometry.camera import intrinsics
from mvdet.geometry.viewpoint import view_to_rotation
from mvdet.io.mesh_record import Material, Mesh
from mvdet.render.bank import MeshBank
from mvdet.render.lighting import Lights, Paint
from mvdet.render.renderer import render
from mvdet.render.shapes.builtin import make_shape
from mvdet.render.shapes.solids import box_mesh, ellipsoid, join, painted, placed
from mvdet.render.srgb import to_linear

ONE = torch.tensor([0])


def camera(side):
    return intrinsics(torch.tensor(2.0 * side), torch.full((2,), side / 2))


def doubles(*tensors):
    return [tensor.double().requires_grad_() for tensor in tensors]


def test_gradients_inside_a_face_are_exact():
    def maps(vertices, normals, uv, view, translation, matrix):
        mesh = Mesh(vertices, torch.tensor([[0, 1, 2]]), normals, uv=uv, materials=(material,))
        out = render(MeshBank.pack([mesh]), ONE, view_to_rotation(view), translation, matrix, (4, 4))
        return torch.cat([out.colour, out.depth[:, None], out.xyz, out.normals], 1)

    material = Material(texture=torch.rand(3, 4, 4), gloss=0.6)
    vertices, normals = torch.tensor([[-4.0, -3, 0], [4, -3, 0], [0, 5, 0]]), torch.rand(3, 3) + torch.tensor([0, 0, 2])
    inputs = vertices, normals, torch.rand(3, 2), torch.tensor([10.0, 5, 3]), torch.tensor([0.0, 0, 3]), camera(4)
    assert torch.autograd.gradcheck(maps, doubles(*inputs), fast_mode=True)


def test_gradients_in_texture_paint_and_light_are_exact():
    ball = ellipsoid((1.0, 1, 1))
    ball = replace(ball, vertices=ball.vertices.double(), uv=ball.vertices[:, :2])
    pane = placed(box_mesh((0.5, 2, 0.01)), (0.3, 0, -0.6))

    def picture(texture, tints, colours, gloss, pattern, strength, *light):
        bank = MeshBank.pack([join([replace(ball, colours=tints, materials=(Material(texture=texture),)), pane])])
        paint = Paint(colours.index_put((ONE, ONE, ONE + 3), colours.new_ones(1)), gloss, pattern, strength)
        pose = torch.eye(3), torch.tensor([0.0, 0, 2.5])
        return render(bank, ONE, *pose, camera(8), (8, 8), Lights(*light), paint).over(0.5)

    shapes = (3, 16, 16), ball.vertices.shape, (1, 2, 4), (1, 2), (1, 3, 3, 3), (1, 2)
    light = torch.randn(1, 2, 3), torch.rand(1, 2, 3), torch.rand(1, 3), torch.rand(1, 3, 4, 8), torch.randn(1, 3)
    inputs = doubles(*(torch.rand(shape) * 0.6 + 0.2 for shape in shapes), *light)
    assert torch.autograd.gradcheck(picture, inputs, fast_mode=True)
    assert all(grad.abs().max() > 0 for grad in torch.autograd.grad(picture(*inputs).sum(), inputs))


def test_a_silhouette_s_area_has_the_known_gradient():
    """A face of side s at depth z covers (f s / z)² pixels."""
    size, translation = torch.tensor([1.0, 1, 1e-3], requires_grad=True), torch.tensor([0.0, 0, 4], requires_grad=True)
    out = render(MeshBank.pack([box_mesh(size)]), ONE, torch.eye(3), translation, camera(32), (32, 32))
    out.alpha.sum().backward()
    torch.testing.assert_close(translation.grad, torch.tensor([0, 0, -2 * 256 / 4]), atol=0.5, rtol=0.01)
    torch.testing.assert_close(size.grad[:2], torch.tensor([256.0, 256]), atol=0, rtol=0.01)


def behind_glass():
    pane = painted(placed(box_mesh((0.5, 0.9, 0.02)), (0.3, 0, 0.5)), Material(torch.tensor([0.1, 0.2, 0.9, 0.5])))
    return join([box_mesh((0.7, 0.5, 0.6)), pane])


def rounded():
    """Samples miss the edge-on faces of a smooth outline, which biases the small terms: judge all nine together."""
    ball = ellipsoid((1.2, 0.7, 0.9))
    return replace(ball, colours=(ball.vertices + 0.5).clamp(0, 1))


@pytest.mark.parametrize(
    ("make", "groups", "tolerance"),
    [(lambda: make_shape("chair", 2), 3, 0.15), (behind_glass, 3, 0.15), (rounded, 1, 0.1)],
)
def test_pose_and_shape_gradients_match_finite_differences_across_edges(make, groups, tolerance):
    """The reference takes steps of about a pixel, in pictures with 64 samples to a pixel.

    The nine parameters are three turns, three shifts and three stretches.
    """
    mesh, side = make(), 96
    grid = torch.linspace(-1, 1, side)
    weights = torch.sin(
        torch.randn(3, 1, 1) * 3 * grid + torch.randn(3, 1, 1) * 3 * grid[:, None] + torch.randn(3, 1, 1)
    )

    def loss(x, samples):
        bank = MeshBank.pack([replace(mesh, vertices=mesh.vertices * (1 + x[6:]))])
        rotation = view_to_rotation(torch.tensor([35.0, 20, 10]) + torch.rad2deg(x[:3]))
        out = render(
            bank, ONE, rotation, torch.tensor([0, 0, 3.2]) + x[3:6], camera(side), (side, side), samples=samples
        )
        return (to_linear(out.over(0.9)) * weights).sum()

    start = torch.zeros(9, requires_grad=True)
    (gradient,) = torch.autograd.grad(loss(start, 2), start)
    differences = torch.stack([loss(step, 8) - loss(-step, 8) for step in 0.02 * torch.eye(9)]) / 0.04
    errors = (gradient - differences).view(groups, -1).norm(dim=1) / differences.view(groups, -1).norm(dim=1)
    assert errors.max() < tolerance


def test_gradients_are_finite_with_clipped_unseen_and_no_views():
    bank = MeshBank.pack([make_shape("car", 0)])
    for places in ([[0.0, 0, 0.5], [0, 0, -9]], [[0.0, 0, -9]], []):
        translation = torch.tensor(places).view(-1, 3).requires_grad_()
        out = render(bank, ONE.expand(len(places)), torch.eye(3), translation, camera(16), (16, 16))
        (out.over(0.5).sum() + out.depth.sum() + out.normals.sum()).backward()
        assert translation.grad.isfinite().all()


def test_the_example_recovers_a_pose():
    degrees, metres = runpy.run_path(Path(__file__).parents[2] / "examples" / "recover_pose.py")["main"]()
    assert degrees < 1
    assert metres < 0.05
