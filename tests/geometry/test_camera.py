import cv2
import numpy as np
import pytest
import torch

from mvdet.geometry.camera import box_corners, intrinsics, project, transform, unproject

SKEWED = torch.tensor([[500, 3, 320], [0, 480, 240], [0, 0, 1]], dtype=torch.float64)


def test_intrinsics_broadcast():
    cameras = intrinsics(torch.tensor([100.0, 200]), torch.tensor([32.0, 24]))
    assert cameras.tolist() == [[[focal, 0, 32], [0, focal, 24], [0, 0, 1]] for focal in (100, 200)]


def test_projection_agrees_with_opencv():
    points, vector, shift = torch.randn(20, 3).double(), np.array([0.3, -1.0, 0.5]), np.array([0.2, -0.1, 8])
    camera = intrinsics(torch.tensor(500.0), torch.tensor([320.0, 240])).double()
    seen = transform(points, torch.from_numpy(cv2.Rodrigues(vector)[0]), torch.from_numpy(shift))
    expected = cv2.projectPoints(points.numpy(), vector, shift, camera.numpy(), None)[0].reshape(-1, 2)
    assert project(seen, camera).numpy() == pytest.approx(expected)


@pytest.mark.parametrize("batch", [(), (0,), (2, 3)])
def test_unproject_undoes_project(batch):
    points, camera = torch.rand(*batch, 5, 3).double() + 0.5, SKEWED.expand(*batch, 3, 3)
    torch.testing.assert_close(unproject(project(points, camera), camera) * points[..., 2:], points)


def test_points_behind_the_camera_land_far_outside():
    pixels = project(torch.tensor([[0.1, 0.1, -1], [-0.1, 0.1, 0]]), SKEWED.float())
    assert pixels.isfinite().all()
    assert (pixels.abs() > 1e5).all()


def test_box_corners_follow_the_bits_of_their_index():
    corners = box_corners(torch.tensor([[2.0, 4, 6]]))[0]
    assert corners[[0, 1, 2, 4, 7]].tolist() == [[-1, -2, -3], [-1, -2, 3], [-1, 2, -3], [1, -2, -3], [1, 2, 3]]


def test_gradcheck():
    points, camera = (torch.rand(3, 3).double() + 1).requires_grad_(), SKEWED.clone().requires_grad_()
    assert torch.autograd.gradcheck(project, (points, camera))
    assert torch.autograd.gradcheck(unproject, (points[:, :2], camera))
