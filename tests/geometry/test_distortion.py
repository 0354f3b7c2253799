import cv2
import numpy as np
import pytest
import torch

from mvdet.errors import MvdetError
from mvdet.geometry.camera import unproject
from mvdet.geometry.distortion import distort, undistort

CAMERA = torch.tensor([[520, 0, 315], [0, 510, 245], [0, 0, 1]], dtype=torch.float64)
LENSES = [
    [-0.28, 0.07, 0.001, -0.002],
    [0.26, -0.95, -0.005, 0.003, 1.16],
    [0.5, -2.6, 0.0007, -0.0003, 1.5, 0.38, -2.4, 1.43],
]


@pytest.mark.parametrize("lens", LENSES)
def test_distort_agrees_with_opencv_and_undistort_undoes_it(lens):
    pixels = torch.rand(300, 2, dtype=torch.float64) * torch.tensor([640, 480])
    coefficients = torch.tensor(lens, dtype=torch.float64)
    rays = unproject(pixels, CAMERA).numpy()
    expected = cv2.projectPoints(rays, np.zeros(3), np.zeros(3), CAMERA.numpy(), np.array(lens))[0].reshape(-1, 2)
    assert distort(pixels, CAMERA, coefficients).numpy() == pytest.approx(expected, abs=1e-8)
    assert undistort(torch.from_numpy(expected), CAMERA, coefficients).numpy() == pytest.approx(pixels, abs=1e-3)


def test_each_picture_of_a_batch_has_its_own_lens():
    pixels = torch.rand(2, 5, 2, dtype=torch.float64) * 400
    lenses = torch.tensor([LENSES[0], [0] * 4], dtype=torch.float64)
    expected = torch.stack([undistort(pixels[0], CAMERA, lenses[0]), pixels[1]])
    torch.testing.assert_close(undistort(pixels, CAMERA.expand(2, 3, 3), lenses), expected)


def test_points_far_outside_the_picture_stay_finite():
    assert undistort(torch.randn(500, 2) * 3000, CAMERA.float(), torch.tensor([-0.4, 0, 0.01, 0])).isfinite().all()


@pytest.mark.parametrize("function", [distort, undistort])
def test_gradcheck(function):
    inputs = torch.rand(3, 2).double() * 400, CAMERA, torch.tensor(LENSES[0]).double().requires_grad_()
    assert torch.autograd.gradcheck(function, (inputs[0].requires_grad_(), *inputs[1:]), fast_mode=True)


def test_other_models_are_refused():
    with pytest.raises(MvdetError, match="12 distortion coefficients"):
        distort(torch.zeros(1, 2), torch.eye(3), torch.zeros(12))
