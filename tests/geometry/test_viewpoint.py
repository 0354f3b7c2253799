import runpy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import normalize

from mvdet.geometry.viewpoint import (
    angle_gap,
    mirror_view,
    pose_to_view,
    ray_rotation,
    rotation_angle,
    rotation_to_view,
    view_to_pose,
    view_to_rotation,
)

UP, FRONT = [0.0, 1, 0], [0.0, 0, 1]


def random_views(*batch):
    return torch.rand(*batch, 3, dtype=torch.float64) * torch.tensor([360, 178, 360]) - torch.tensor([0, 89, 180])


@pytest.mark.parametrize(
    ("view", "axis", "seen"),
    [
        ([0, 0, 0], FRONT, [0, 0, -1]),
        ([0, 0, 0], UP, [0, -1, 0]),
        ([90, 0, 0], FRONT, [-1, 0, 0]),
        ([0, 90, 0], UP, [0, 0, -1]),
        ([0, 0, 90], UP, [-1, 0, 0]),
    ],
)
def test_known_views(view, axis, seen):
    assert (view_to_rotation(torch.tensor(view).float()) @ torch.tensor(axis)).tolist() == pytest.approx(seen, abs=1e-6)


def test_agrees_with_the_benchmark_s_scorer(benchmark_data):
    scorer = benchmark_data.parent / "tools" / "score.py"
    if not scorer.is_file():
        pytest.skip("needs tools/score.py beside the benchmark data")
    rotation, views = runpy.run_path(str(scorer))["rotation"], random_views(50)
    for view, ours in zip(views.tolist(), view_to_rotation(views).numpy(), strict=True):
        assert ours == pytest.approx(rotation(dict(zip(["azimuth", "elevation", "roll"], view, strict=True))))


@pytest.mark.parametrize("batch", [(), (0,), (4, 5)])
def test_views_survive_the_trip_through_a_pose(batch):
    views, centres = random_views(*batch), torch.rand(*batch, 3).double() - torch.tensor([0.5, 0.5, -0.2])
    torch.testing.assert_close(pose_to_view(view_to_pose(views, centres), centres), views)


@given(st.floats(-720, 720), st.sampled_from([-90, -89.99, 0, 45, 89.9999, 90, 120]), st.floats(-180, 180))
def test_every_rotation_has_a_view_in_range_even_at_the_poles(azimuth, elevation, roll):
    rotation = view_to_rotation(torch.tensor([azimuth, elevation, roll]))
    view = rotation_to_view(rotation)
    assert 0 <= view[0] < 360
    assert view[1].abs() <= 90
    assert rotation_angle(view_to_rotation(view), rotation) < 0.1


def test_ray_rotation_is_the_shortest_turn_onto_the_ray():
    rays = normalize(torch.rand(20, 3) - torch.tensor([0.5, 0.5, 0]), dim=-1)
    rotations = ray_rotation(rays * 7)
    torch.testing.assert_close(rotations[..., 2], rays)
    torch.testing.assert_close(rotations @ rotations.mT, torch.eye(3).expand(20, 3, 3))
    torch.testing.assert_close(rotation_angle(rotations, torch.eye(3)), rays[:, 2].acos().rad2deg(), atol=1e-3, rtol=0)


def test_the_mirrored_view_flips_both_the_picture_and_the_object():
    views, flip = random_views(20), torch.diag(torch.tensor([-1.0, 1, 1])).double()
    torch.testing.assert_close(view_to_rotation(mirror_view(views)), flip @ view_to_rotation(views) @ flip)


@pytest.mark.parametrize("degrees", [0, 0.01, 30, 179.99, 180])
def test_rotation_angle_is_accurate_at_both_ends(degrees):
    first, second = view_to_rotation(torch.tensor([[20.0, 10, 5], [20 + degrees, 10, 5]]))
    assert rotation_angle(first, second).item() == pytest.approx(degrees, abs=1e-4)


def test_angle_gap_goes_the_short_way():
    assert angle_gap(torch.tensor([10.0, 350, 725]), torch.tensor([350.0, 10, 0])).tolist() == [20, -20, 5]


def test_gradcheck():
    views, centre = random_views(2).requires_grad_(), torch.tensor([0.3, -0.2, 2]).double().requires_grad_()
    assert torch.autograd.gradcheck(view_to_pose, (views, centre))
    assert torch.autograd.gradcheck(rotation_to_view, view_to_rotation(views))
    assert torch.autograd.gradcheck(rotation_angle, tuple(view_to_rotation(views)))
