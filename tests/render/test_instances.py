"""Several instances in one z-buffer, and per-vertex attributes."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mvdet.geometry.camera import intrinsics
from mvdet.geometry.viewpoint import view_to_rotation
from mvdet.render.bank import MeshBank
from mvdet.render.renderer import render
from mvdet.render.shapes.builtin import make_shape
from mvdet.render.shapes.solids import box_mesh, join
from tests.render.cases import assert_agree, make_instance_arguments, make_triangle_soup

CAMERA = intrinsics(torch.tensor(32.0), torch.tensor([16.0, 16.0]))
SIZE = (32, 32)


@pytest.mark.parametrize("backend", ["auto", "tensor"])
def test_crossing_instances_each_occlude_the_other(device, backend):
    bank = MeshBank.pack([box_mesh((1, 0.5, 0.01))]).to(device)
    rotation = view_to_rotation(torch.tensor([[30.0, 0, 0], [0, 0, 0], [-30, 0, 0]]))
    out = render(bank, torch.tensor([[0, -1, 0]]), rotation, torch.tensor([0, 0, 2.0]), CAMERA, SIZE, backend=backend)
    assert sorted(out.instances[0, 16, [12, 20]].tolist()) == [0, 2]
    assert out.depth[0, 16, [12, 20]].max() < 2
    assert out.silhouettes[0, :, 16, 12].tolist() == out.silhouettes[0, :, 16, 20].tolist() == [True, False, True]
    assert torch.equal(out.instances >= 0, out.mask)
    assert torch.equal(out.silhouettes.any(1), out.mask)


@given(seed=st.integers(0, 1000), distance=st.sampled_from([0.1, 1.0]))
def test_the_kernels_match_the_tensor_code_on_instances(device, seed, distance):
    torch.manual_seed(seed)
    index = torch.tensor([[0, 1, -1, 0], [-1, -1, 1, 1]])
    bank, *arguments = make_instance_arguments([make_triangle_soup(seed), box_mesh((1, 2, 1))], index, distance)
    expected = render(bank, *arguments, samples=1, backend="tensor")
    assert_agree(expected, render(bank.to(device), *arguments, samples=1))


def test_instances_have_the_image_and_pose_gradient_of_one_joined_mesh(device):
    meshes = [make_shape("chair", 0), box_mesh((0.9, 0.2, 0.3))]
    rotation = view_to_rotation(torch.tensor([40.0, 20, 5]))
    weights = torch.randn(3, 1, 32).to(device)
    results = []
    for bank, index in ((MeshBank.pack(meshes), [[0, 1]]), (MeshBank.pack([join(meshes)]), [0])):
        translation = torch.tensor([0, 0, 1.6], requires_grad=True)
        image = render(bank.to(device), torch.tensor(index), rotation, translation, CAMERA, SIZE).over(0.5)
        results.append((image, *torch.autograd.grad((image * weights).sum(), translation)))
    assert results[0][1].abs().min() > 0
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


def test_skipped_instance_maps_have_no_pixels(device):
    arguments = MeshBank.pack([box_mesh((1, 1, 1))]).to(device), torch.tensor([[0, 0]]), torch.eye(3)
    out = render(*arguments, torch.tensor([0, 0, 3.0]), CAMERA, SIZE, skip=["instances", "silhouettes"])
    assert (out.instances.shape, out.silhouettes.shape) == ((1, 0, 0), (1, 2, 0, 0))


def test_attributes_are_interpolated_in_perspective_and_differentiable(device):
    meshes = [box_mesh((1, 1, 1)), make_shape("chair", 0)]
    vertices = torch.cat([mesh.vertices for mesh in meshes])
    attributes = torch.cat([2 * vertices, torch.ones(len(vertices), 2)], 1).requires_grad_()
    bank, *arguments = make_instance_arguments(meshes, torch.tensor([[1, 0], [1, -1]]))
    out = render(bank.to(device), *arguments, attributes=attributes)
    torch.testing.assert_close(out.attributes[:, :3], 2 * out.xyz)
    torch.testing.assert_close(out.attributes[:, 4], out.mask.float())
    out.attributes[:, 3].sum().backward()
    assert attributes.grad.sum(0).tolist() == pytest.approx([0, 0, 0, int(out.mask.sum()), 0], rel=1e-4)
