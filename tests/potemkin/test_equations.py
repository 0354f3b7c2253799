import math

import pytest
import torch

from mvdet.geometry.homography import compose
from mvdet.potemkin import primitives
from mvdet.potemkin.bins import bridge_gaps, interpolation_weights, merge_views, nearest_bin, projections
from mvdet.potemkin.primitives import PRIMITIVES, generic_transforms, primitive_boxes
from mvdet.potemkin.selection import log_probabilities, overlap_score, posterior, select_basis
from mvdet.potemkin.settings import MAX_BINS
from mvdet.potemkin.skeleton import centroid_statistics, fit_extents, solve_skeleton


def views(*pairs):
    return torch.tensor([(azimuth, elevation, 0.0) for azimuth, elevation in pairs])


def test_close_views_merge_across_north():
    assert merge_views(views((0, 0), (0, 0), (357, 2), (45, 0)), 10).tolist() == views((0, 0), (45, 0)).tolist()


def test_many_views_merge_into_few_enough_bins():
    scattered = torch.rand(600, 3) * torch.tensor([360, 80, 0])
    bins = merge_views(scattered, 5)
    assert len(bins) <= MAX_BINS
    assert nearest_bin(scattered, bins)[0].max() < 30


def test_wide_gaps_are_bridged():
    assert bridge_gaps(views((0, 0), (90, 0), (270, 0)), 50)[3:, 0].tolist() == [45, 315]


def test_interpolation_is_exact_at_bins_and_follows_a_turn(ring):
    known, rows = torch.ones(12, 12, dtype=torch.bool), torch.zeros(12, dtype=torch.long)
    torch.testing.assert_close(interpolation_weights(ring, ring, known, rows), torch.eye(12), atol=1e-3, rtol=0)
    between = ring + torch.tensor([11.0, 0, 0])
    mixed = interpolation_weights(between, ring, known, rows) @ projections(ring).flatten(1)
    torch.testing.assert_close(mixed, projections(between).flatten(1), atol=0.01, rtol=0)


def test_the_generic_phase_learns_foreshortening_and_is_cached(tmp_path, monkeypatch):
    bins, pairs = views((0, 0), (45, 0)), torch.ones(2, 2, dtype=torch.bool)
    learnt = generic_transforms(bins, pairs, str(tmp_path))
    assert learnt.mean.shape == (2, 2, 18, 6)
    flat, stick = (compose(learnt.mean[0, 1, PRIMITIVES.index((kind, 0, 0))]) for kind in ("flat", "stick"))
    assert flat.diagonal().tolist() == pytest.approx([1.1 * math.cos(math.pi / 4), 1, 1], abs=0.04)
    assert stick.diagonal().tolist() == pytest.approx([1, 1, 1], abs=0.15)
    torch.testing.assert_close(compose(learnt.mean[1, 0, 0]) @ flat, torch.eye(3), atol=0.02, rtol=0)
    assert (learnt.deviation[0, 1, :, 0] > 0).all()

    (file,) = tmp_path.iterdir()
    with monkeypatch.context() as patch:
        patch.delattr(primitives, "_learn")
        torch.testing.assert_close(generic_transforms(bins, pairs, str(tmp_path)).mean, learnt.mean)
    file.write_bytes(b"cut short")
    torch.testing.assert_close(generic_transforms(bins, pairs, str(tmp_path)).mean, learnt.mean)


def test_eq_2_weighs_the_prior_by_its_count():
    mixed = posterior(torch.zeros(6), torch.full((3, 6), 0.8), torch.ones(3), prior_count=9)
    torch.testing.assert_close(mixed, torch.full((6,), 3 * 0.8 / 12))


def test_eq_3_recovers_points_and_ignores_a_hidden_part():
    cameras, truth = projections(views((0, 10), (60, 10), (130, 30))), torch.randn(4, 3)
    centroids, weights = truth @ cameras.mT, torch.ones(3, 4)
    centroids[2, 0] += 1
    weights[2, 0] = 0
    solved = solve_skeleton(cameras, *centroid_statistics(centroids, weights, torch.arange(3), 3))
    torch.testing.assert_close(solved, truth, atol=0.005, rtol=0)


def test_eq_3_trusts_the_steadier_bin():
    cameras = projections(views((0, 0), (90, 0)))
    centroids = torch.tensor([[0, 0.0], [0, 0.0], [0, 0.5], [0, 1.5]])[:, None]
    solved = solve_skeleton(cameras, *centroid_statistics(centroids, torch.ones(4, 1), torch.tensor([0, 0, 1, 1]), 2))
    assert solved[0, 1].abs() < 0.01


def test_eq_7_prefers_the_nearest_primitive():
    means = torch.tensor([0.0, 0.5, 1.0])[:, None].expand(3, 6)
    terms = log_probabilities(torch.full((3, 6), 0.6), means, torch.full((3, 6), 0.1), 9)
    assert sum(terms).argmax() == 1


def test_eq_8_adds_what_the_basis_lacks_and_then_stops():
    likelihoods = torch.tensor([[-1.0, 0, -9, -2], [-1, -9, -9, -2], [-5, -9, 0, -6]])
    assert select_basis(likelihoods, 2) == [0, 2]
    assert select_basis(likelihoods, 4) == [0, 2, 1]


def test_eq_9_is_the_mean_overlap_of_the_parts_shown():
    assert overlap_score(torch.tensor([[[0, 0, 1, -1]]]), torch.tensor([[[0, -1, 1, -1]]]), 3) == 0.75


def test_extents_find_a_slab():
    cameras, slab = projections(views((30, 20), (100, 20), (200, 40))), torch.tensor([0.5, 0.04, 0.4]).diag()
    covariances = (cameras @ slab @ slab @ cameras.mT / 3)[:, None]
    boxes, evidence = fit_extents(cameras, covariances, torch.ones(3, 1), primitive_boxes())
    best = evidence[0].argmax()
    assert PRIMITIVES[best][::2] == ("flat", 90)
    torch.testing.assert_close(boxes[0, best].abs().sum(1), slab.diagonal(), atol=0.03, rtol=0)
