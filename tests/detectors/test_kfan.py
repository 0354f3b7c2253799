"""The k-fan's own parts. `test_windows.py` trains it."""

import itertools
import math

import pytest
import torch

from mvdet.detectors.kfan.detector import KfanDetector
from mvdet.detectors.kfan.edges import edge_labels, one_hot_labels
from mvdet.detectors.kfan.estimate import estimate_background, estimate_fan
from mvdet.detectors.kfan.inference import best_placing, distance_transform
from mvdet.detectors.kfan.settings import KfanSettings
from mvdet.detectors.windows.view_bins import ViewBins


@pytest.mark.parametrize(("across", "down", "label"), [(1, 0, 1), (1, 1, 2), (0, 1, 4), (1, -1, 8)])
def test_a_step_is_labelled_with_its_direction_and_flat_parts_with_none(across, down, label):
    steps = torch.arange(40) - 17.7
    labels = edge_labels(200.0 * (across * steps + down * steps[:, None] > 0).expand(1, 3, 40, 40))[0, 0]
    assert labels[4, 4] == label
    assert labels[1:-1, 1:-1].unique().tolist() == [0, label]


def test_the_distance_transform_equals_a_search_of_all_moves():
    scores, variances = 4 * torch.randn(3, 5, 7), torch.rand(3, 2) + 0.3
    cells = torch.cartesian_prod(torch.arange(5), torch.arange(7))
    moves = cells[:, None] - cells
    costs = (moves.square() / (2 * variances[:, None, None])).sum(-1).where(moves.abs().amax(-1) <= 2, math.inf)
    wanted = (scores.flatten(1)[:, None] - costs).amax(-1).view_as(scores)
    torch.testing.assert_close(distance_transform(scores, variances, 2), wanted)


@pytest.mark.parametrize("k", [1, 2])
def test_the_best_placing_equals_a_search_of_all_placings(k):
    scores, anchors = 3 * torch.randn(2, 1, 3, 11, 13), torch.tensor([[[0, -2], [1, 2], [-2, 0]]])
    variances, leans = torch.rand(1, 3, 2) + 0.5, torch.tensor([[[0.0, 0], [1, 1], [1, 0.2]]]) * (k - 1)
    centre, moves = torch.tensor([5, 6]), torch.cartesian_prod(*[torch.arange(-1, 2)] * 2)

    def total(second, third):
        places = centre + anchors[0] + torch.stack([0 * second, second, third + (leans[0, 2] * second).round().long()])
        spatial = torch.distributions.Normal(0, variances[0, 1:].sqrt()).log_prob(torch.stack([second, third]))
        return scores[:, 0, torch.arange(3), places[:, 0], places[:, 1]].sum(1) + spatial.sum()

    wanted = torch.stack([total(*pair) for pair in itertools.product(moves, moves)]).amax(0)
    torch.testing.assert_close(best_placing(scores, anchors, variances, leans, k, 1, (2, 2))[:, 0, 5, 6], wanted)


@pytest.mark.parametrize("k", [1, 2])
def test_estimation_finds_the_parts_and_which_way_they_move(k):
    bins = ViewBins(torch.zeros(1, dtype=torch.long), torch.zeros(1), torch.tensor([[20.0, 10]]))
    detector = KfanDetector(["thing"], bins, KfanSettings(k=k, parts=2, radius=1, play=2))
    (rows, columns), labels = detector.reach, torch.zeros(60, 1, *(2 * n + 1 for n in detector.reach), dtype=torch.long)
    for number, example in enumerate(labels[:, 0]):
        slid = columns + 6 + (-2, 0, 0, 2)[number % 4]
        example[rows - 1 : rows + 2, columns - 7 : columns - 4] = 3
        example[rows + 1 : rows + 4, slid - 1 : slid + 2] = 5
    windows, detector.background = one_hot_labels(labels), torch.tensor([0.85] + [0.01] * 15)
    estimate_fan(detector, 0, windows, torch.ones(60))
    assert detector.anchors[0].tolist() == [[0, -6], [2, 6]]
    assert detector.appearances[0, :, :, 1, 1].argmax(1).tolist() == [3, 5]
    assert detector.variances[0, 1, 1] > 1.5 > 0.2 > detector.variances[0, 1, 0]
    assert (detector.respond(windows).flatten(1).argmax(1) == rows * (2 * columns + 1) + columns).all()


def test_each_kind_of_background_gets_a_texture():
    bins = ViewBins(torch.zeros(1, dtype=torch.long), torch.zeros(1), torch.ones(1, 2))
    detector = KfanDetector(["thing"], bins, KfanSettings(textures=2, radius=1))
    windows = one_hot_labels(torch.tensor([0, 7]).view(2, 1, 1, 1).expand(2, 1, 60, 60))
    estimate_background(detector, windows)
    assert sorted(detector.textures.argmax(1).tolist()) == [0, 7]
    assert detector.clutter(windows)[:, 0, 9, 9].tolist() == pytest.approx([9 * math.log(2)] * 2, abs=0.05)
