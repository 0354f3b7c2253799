import numpy as np
import pytest
import torch
from torch.autograd import gradcheck

from mvdet.geometry.outlines import blur, convex_hull, moments, outline_points, pixel_grid, signed_distance
from mvdet.geometry.shape_context import assign, context_costs, match_outlines, shape_contexts
from mvdet.geometry.thin_plate import ThinPlate


def test_outline_points_lie_evenly_on_a_circle():
    disc = (0.5 + 16 * (0.6 - pixel_grid(64, 64, torch.zeros(())).norm(dim=-1))).clamp(0, 1)
    points = outline_points(disc[None], 16)[0]
    assert (points.norm(dim=1) - 0.6).abs().max() < 0.005
    assert torch.atan2(*points.T).sort().values.diff().max() < 2 * 2 * torch.pi / 16


def test_outlines_of_empty_masks_and_batches():
    assert outline_points(torch.zeros(1, 8, 8), 4).isfinite().all()
    assert outline_points(torch.zeros(0, 8, 8), 4).shape == (0, 4, 2)


def test_moments_of_a_rectangle():
    mask = torch.zeros(40, 40)
    mask[:20, 10:20] = 1
    centre, covariance = moments(mask)
    torch.testing.assert_close(centre, torch.tensor([-0.25, -0.5]))
    torch.testing.assert_close(covariance, torch.tensor([0.5**2 / 12, 1 / 12]).diag())


def test_hull_distance_and_blur():
    frame = np.zeros((9, 9), bool)
    frame[2:7, 2:7] = True
    square = frame.copy()
    frame[3:6, 3:7] = False
    assert (convex_hull(frame) == square).all()
    assert convex_hull(frame, (2, 0))[2:7].all()
    assert signed_distance(square, (1, 2))[[4, 0], 4].tolist() == [3, -2]
    torch.testing.assert_close(blur(torch.full((2, 5, 7), 3.0), 2), torch.full((2, 5, 7), 3.0))


def test_contexts_ignore_place_and_size():
    points = torch.rand(2, 30, 2, dtype=torch.float64)
    torch.testing.assert_close(shape_contexts(3 * points + 5), shape_contexts(points))


def test_a_shuffled_outline_is_matched_point_for_point():
    points = torch.rand(3, 30, 2)
    other = (1.2 * points + 0.1)[:, torch.randperm(30)]
    costs = context_costs(shape_contexts(points), shape_contexts(other))
    matches, sureness = match_outlines(points, other, costs, reach=3.0)
    assert (matches - (1.2 * points + 0.1)).abs().max() < 0.03
    assert sureness.min() > 0.9


def test_a_point_with_no_match_stays_unmatched():
    plan = assign(torch.tensor([[0.0, 1.0], [1.0, 1.0]]), softness=0.025, skip=0.5)
    assert plan.sum(1).tolist() == pytest.approx([1, 0], abs=0.1)


def test_a_spline_interpolates_and_an_affine_one_does_not_bend():
    sources = torch.rand(2, 12, 2, dtype=torch.float64)
    targets = sources + 0.1 * torch.randn_like(sources)
    spline = ThinPlate.fit(sources, targets, 0)
    torch.testing.assert_close(spline(sources), targets)
    assert (spline.bending() > 0).all()
    flat, others = ThinPlate.fit(sources, 2 * sources + 1, 0.1), torch.rand_like(sources)
    torch.testing.assert_close(flat(others), 2 * others + 1, atol=1e-4, rtol=0)
    assert flat.bending().abs().max() < 1e-6


def test_spline_gradients():
    sources, targets, points = (torch.rand(6, 2, dtype=torch.float64, requires_grad=True) for _ in range(3))
    assert gradcheck(lambda a, b, x: ThinPlate.fit(a, b, 0.1)(x), (sources, targets, points))
