import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import gradcheck

from mvdet.geometry.homography import (
    affine,
    compose,
    decompose,
    fit_homography,
    map_points,
    mean_and_deviation,
    nearest_turn,
    turning,
)


def test_compose_is_the_product_of_eq_1():
    s, angle, a, b, v1, v2 = 1.5, 0.4, 0.8, 0.3, 0.1, -0.2
    perspective = torch.tensor([[1, 0, 0], [0, 1, 0], [v1, v2, 1]])
    skew = torch.tensor([[a, b, 0], [0, 1 / a, 0], [0, 0, 1]])
    similarity = affine(s * turning(torch.tensor(angle)), torch.zeros(2))
    made = compose(torch.tensor([math.log(s), angle, math.log(a), b, v1, v2]))
    torch.testing.assert_close(made, perspective @ skew @ similarity)


@given(st.lists(st.floats(-2, 2), min_size=6, max_size=6), st.floats(0.1, 10))
def test_decompose_undoes_compose_at_any_scale(values, scale):
    parameters = torch.tensor(values, dtype=torch.float64)
    torch.testing.assert_close(decompose(scale * compose(parameters)), parameters)


def test_a_mirror_has_no_parameters():
    assert decompose(torch.tensor([-1.0, 1, 1]).diag()).isnan().any()


@pytest.mark.parametrize("shape", [(0,), (2, 3)])
def test_batches(shape):
    assert decompose(compose(torch.rand(*shape, 6))).shape == (*shape, 6)
    assert fit_homography(torch.rand(*shape, 9, 2), torch.rand(*shape, 9, 2)).shape == (*shape, 3, 3)


@pytest.mark.parametrize("spread", [0, 0.3])
def test_gradients_at_and_off_the_identity(spread):
    parameters = (spread * torch.randn(2, 6, dtype=torch.float64)).requires_grad_()
    points = (torch.rand(2, 8, 2, dtype=torch.float64) - 0.5).requires_grad_()
    assert gradcheck(lambda p, x: decompose(fit_homography(x, map_points(compose(p), x))), (parameters, points))


def test_fit_recovers_a_homography():
    truth, points = compose(0.2 * torch.randn(4, 6, dtype=torch.float64)), torch.rand(4, 20, 2).double() - 0.5
    torch.testing.assert_close(fit_homography(points, map_points(truth, points), 0), truth, atol=1e-5, rtol=0)


def test_angles_are_averaged_on_the_circle():
    samples = torch.tensor([[1.0, math.pi - 0.1, 0, 0, 0, 0], [7.0, 0.1 - math.pi, 0, 0, 0, 0]])
    mean, deviation = mean_and_deviation(samples)
    assert mean[:2].abs().tolist() == pytest.approx([4, math.pi])
    assert deviation[:2].tolist() == pytest.approx([3, 0.1], abs=1e-5)


def test_nearest_turn_drops_the_stretch():
    turn = turning(torch.tensor(2.0))
    torch.testing.assert_close(nearest_turn(turn @ torch.tensor([[2, 0.3], [0.3, 1]])), turn)
