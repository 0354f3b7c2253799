from dataclasses import replace

import cv2
import pytest
import torch

from mvdet.geometry.matches import Matches
from mvdet.geometry.refine import refine_pose
from mvdet.geometry.viewpoint import rotation_angle, view_to_rotation


def turned(rotation, degrees):
    """Rotations turned about the object's up axis."""
    start, end = view_to_rotation(torch.tensor([[0, 0, 0], [degrees, 0, 0]], dtype=rotation.dtype))
    return rotation @ start.T @ end


@pytest.mark.parametrize("unit", [1e-2, 1, 1e3])
def test_converges_despite_wrong_matches_in_any_unit(scene, unit):
    s = scene(16, 200, wrong=0.5)
    matches = replace(s.matches, points=s.matches.points * unit)
    fit = refine_pose(matches, s.camera, turned(s.rotation, 8), s.translation * 1.03 * unit)
    assert rotation_angle(fit.rotation, s.rotation).max() < 0.1
    torch.testing.assert_close(fit.translation / unit, s.translation, atol=0.01, rtol=0)
    assert fit.inliers[s.right].all()


def test_with_a_wide_tolerance_it_agrees_with_opencv(scene):
    s = scene(1, 50, noise=2, dtype=torch.float64)
    fit = refine_pose(replace(s.matches, tolerance=s.matches.tolerance * 1e3), s.camera, s.rotation, s.translation)
    _, vector, shift = cv2.solvePnP(s.matches.points[0].numpy(), s.matches.pixels[0].numpy(), s.camera[0].numpy(), None)
    assert fit.rotation[0].numpy() == pytest.approx(cv2.Rodrigues(vector)[0], abs=1e-5)
    assert fit.translation[0].numpy() == pytest.approx(shift.ravel(), abs=1e-4)


def test_the_prior_weight_sets_how_far_each_rotation_is_held(scene):
    s = scene(1, 100)
    same = torch.zeros(4, dtype=torch.long)
    prior = turned(s.rotation, 1)[same]
    weight = torch.tensor([0, 4e4, 1e9, torch.inf])
    fit = refine_pose(s.matches[same], s.camera[same], s.rotation[same], s.translation[same] * 1.02, 12, prior, weight)
    free, pulled, held, fixed = rotation_angle(fit.rotation, prior).tolist()
    assert free == pytest.approx(1, abs=0.01)
    assert 0.2 < pulled < 0.8
    assert max(held, fixed) < 0.001
    torch.testing.assert_close(fit.translation, s.translation[same], atol=0.03, rtol=0)


def test_a_prior_exactly_half_a_turn_away_is_reached(scene):
    s = scene(1, 20)
    prior = torch.diag(torch.tensor([-1.0, 1, -1]))[None]
    fit = refine_pose(s.matches, s.camera, torch.eye(3)[None], s.translation, prior=prior, prior_weight=1e9)
    assert rotation_angle(fit.rotation, prior) < 0.01


def test_gradcheck(scene):
    s = scene(1, 5, noise=0.5, dtype=torch.float64)

    def solve(points, pixels, weights):
        matches = Matches(points, pixels, weights, s.matches.tolerance)
        fit = refine_pose(matches, s.camera, s.rotation, s.translation, 2, s.rotation, 50.0)
        return fit.rotation, fit.translation

    inputs = [values.requires_grad_() for values in (s.matches.points, s.matches.pixels, s.matches.weights)]
    assert torch.autograd.gradcheck(solve, inputs, fast_mode=True)
