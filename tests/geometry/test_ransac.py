from dataclasses import astuple, replace

import pytest
import torch
from torch.nn.functional import pad

from mvdet.geometry.matches import Matches
from mvdet.geometry.ransac import _sample_triples, ransac_pose
from mvdet.geometry.refine import refine_pose
from mvdet.geometry.viewpoint import rotation_angle


@pytest.mark.parametrize("seed", [None, 1])
def test_finds_the_pose_when_most_matches_are_wrong(scene, seed):
    s = scene(32, 300, wrong=0.65, noise=0.5)
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    fit = ransac_pose(s.matches, s.camera, generator=generator)
    assert rotation_angle(fit.rotation, s.rotation).max() < 4
    assert (fit.inliers == s.right).float().mean() > 0.98
    torch.testing.assert_close(fit.support, fit.inliers.sum(-1).float())


def test_weights_steer_the_sampling(scene):
    s = scene(16, 600, wrong=0.95)
    fit = ransac_pose(replace(s.matches, weights=s.right + 0.02), s.camera, samples=32)
    assert rotation_angle(fit.rotation, s.rotation).max() < 1


def test_triples_are_distinct_and_follow_the_weights():
    triples = _sample_triples(torch.tensor([[0, 6.0, 1, 0, 2, 1, 0]]), torch.rand(1, 5000, 3).double())[0]
    assert (triples.sort().values.diff() > 0).all()
    assert triples.unique().tolist() == [1, 2, 4, 5]
    assert (triples[:, 0] == 1).float().mean() == pytest.approx(0.6, abs=0.03)


def test_the_prior_picks_the_weaker_of_two_objects(scene):
    strong, weak = scene(8, 90), scene(8, 60)
    both = Matches(*(torch.cat(pair, 1) for pair in zip(astuple(strong.matches), astuple(weak.matches), strict=True)))
    assert rotation_angle(ransac_pose(both, weak.camera).rotation, strong.rotation).max() < 1
    fit = ransac_pose(both, weak.camera, prior=weak.rotation, max_turn=15)
    assert rotation_angle(fit.rotation, weak.rotation).max() < 1


def test_neither_the_batch_nor_the_padding_changes_a_result(scene):
    s = scene(150, 50, wrong=0.5, noise=1)
    whole = ransac_pose(s.matches, s.camera)
    one = s.matches[140:141]
    points, pixels = (pad(values, (0, 0, 0, 30), value=torch.nan) for values in (one.points, one.pixels))
    alone = ransac_pose(Matches(points, pixels, pad(one.weights, (0, 30)), pad(one.tolerance, (0, 30))), s.camera[:1])
    torch.testing.assert_close(alone.rotation[0], whole.rotation[140])
    assert torch.equal(alone.inliers[0], pad(whole.inliers[140], (0, 30)))


def test_the_object_lies_in_front_even_for_random_matches(scene):
    s = scene(32, 30)
    fit = ransac_pose(replace(s.matches, pixels=torch.randn(32, 30, 2) * 900), s.camera)
    assert (fit.translation[:, 2] > 0).all()


@pytest.mark.parametrize(("problems", "count", "real"), [(0, 9, 9), (2, 0, 0), (2, 2, 2), (2, 9, 0), (2, 9, 3)])
def test_too_few_matches_give_a_finite_pose_and_no_inliers(scene, problems, count, real):
    s = scene(problems, count)
    s.matches.weights[:, real:] = 0
    first = ransac_pose(s.matches, s.camera)
    for fit in first, refine_pose(s.matches, s.camera, first.rotation, first.translation):
        assert fit.inliers.shape == (problems, count)
        assert not fit.inliers.any()
        assert (fit.support == 0).all()
        assert fit.rotation.isfinite().all()
        assert fit.translation.isfinite().all()


def test_one_point_matched_many_times_has_no_pose(scene):
    s = scene(2, 20)
    assert not ransac_pose(replace(s.matches, points=torch.ones(2, 20, 3)), s.camera).inliers.any()


def test_stays_on_the_device_and_never_reads_a_value(scene):
    s = scene(3, 20)
    matches, camera = Matches(*(values.to("meta") for values in astuple(s.matches))), s.camera.to("meta")
    fit = ransac_pose(matches, camera, prior=s.rotation.to("meta"), max_turn=30)
    assert refine_pose(matches, camera, fit.rotation, fit.translation, 2, fit.rotation, 1.0).support.is_meta


def test_a_flat_object_seen_head_on(scene):
    s = scene(8, 100, wrong=0.3, distance=3.0)
    points = s.matches.points * torch.tensor([1, 1, 0])
    pixels = (points[..., :2] * 100 + torch.tensor([320, 240])).where(s.right[..., None], s.matches.pixels)
    fit = ransac_pose(replace(s.matches, points=points, pixels=pixels), s.camera)
    assert rotation_angle(fit.rotation, torch.eye(3)).max() < 0.5
