"""HOG's own parts. `test_windows.py` trains it."""

from functools import partial

import pytest
import torch
from torch.nn.functional import conv2d, pad

from mvdet.detectors.hog.descriptors import CLIP, DESCRIPTORS, block_descriptors
from mvdet.detectors.hog.detector import HogDetector
from mvdet.detectors.hog.histograms import cell_histograms, gradient_votes
from mvdet.detectors.hog.settings import HogSettings
from mvdet.detectors.hog.svm import fit_svms
from mvdet.detectors.windows.view_bins import ViewBins

histograms = partial(cell_histograms, votes=gradient_votes())


def test_histograms_equal_the_sum_of_every_pixel_s_votes():
    """The picture is large enough to be cut into bands."""
    picture = torch.randint(256, (3, 296, 512), dtype=torch.uint8)
    padded = pad(picture.double(), (1, 1, 1, 1), mode="replicate")
    gradients = torch.complex(padded[:, 1:-1, 2:] - padded[:, 1:-1, :-2], padded[:, 2:, 1:-1] - padded[:, :-2, 1:-1])
    strongest = gradients.gather(0, (gradients.real**2 + gradients.imag**2).argmax(0, keepdim=True))
    gaps = (strongest.angle().rad2deg() - torch.arange(10, 360, 20)[:, None, None] + 180) % 360 - 180
    votes = strongest.abs() * (1 - gaps.abs() / 20).clamp(min=0)
    tent = (8 - (torch.arange(16) - 7.5).abs().double()) / 8
    wanted = conv2d(votes[:, None], tent.outer(tent)[None, None], stride=8, padding=4)[:, 0]
    torch.testing.assert_close(histograms(picture[None])[0], wanted.float(), atol=0.01, rtol=1e-5)


@pytest.mark.parametrize("rows", [1, 6, 7])
def test_the_response_is_each_template_s_correlation_with_the_features(rows):
    bins = ViewBins(torch.zeros(3, dtype=torch.long), torch.zeros(3), torch.tensor([[5.0, 3]] * 3))
    detector, features = HogDetector(["thing"], bins, HogSettings()), torch.randn(2, 32, rows, 9)
    wanted = conv2d(features, detector.templates.normal_(), detector.biases.normal_(), padding=detector.reach)
    torch.testing.assert_close(detector.respond(features), wanted, atol=1e-3, rtol=0)


@pytest.mark.parametrize("size", [(8, 8), (24, 136), (64, 16)])
def test_half_a_turn_of_the_picture_turns_its_cells_and_orientations(size):
    pictures = torch.randint(256, (2, 3, *size), dtype=torch.uint8)
    turned = histograms(pictures).flip(2, 3).roll(9, 1)
    torch.testing.assert_close(histograms(pictures.flip(2, 3)), turned, atol=0.01, rtol=0)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_a_ramp_votes_for_its_own_direction_in_its_strongest_channel(dtype):
    rising = torch.arange(40)[:, None].expand(40, 40)
    picture = torch.stack([rising.T, 3 * rising, 0 * rising])[None]
    wanted = torch.zeros(18)
    wanted[4] = 6 * 64  # 90°, from 64 pixels whose neighbours differ by 6
    torch.testing.assert_close(histograms(picture.to(dtype))[0, :, 2, 2], wanted, atol=0.1, rtol=0)
    torch.testing.assert_close(histograms((255 - picture).to(dtype))[0, :, 2, 2], wanted.roll(9), atol=0.1, rtol=0)


@pytest.mark.parametrize("name", DESCRIPTORS)
def test_descriptors_ignore_contrast_and_are_zero_beyond_the_picture(name):
    (describe, channels), inside = DESCRIPTORS[name], (torch.arange(8) < 5).expand(1, 6, 8)
    cells = histograms(255 * torch.rand(2, 3, 48, 64)) * inside
    descriptors = describe(cells, inside)
    assert descriptors.shape == (2, channels, 6, 8)
    assert not descriptors[..., 5:].any()
    torch.testing.assert_close(describe(cells / 3, inside), descriptors, atol=2e-3, rtol=0)


def test_a_block_is_clipped_and_normalised_again():
    cells = torch.zeros(1, 18, 2, 2)
    cells[0, 2, 0, 0], cells[0, 9 + 5, 1, 0] = 9950, 1000
    block = block_descriptors(cells, torch.ones(1, 2, 2, dtype=torch.bool))[0, :, 0, 0]
    wanted = torch.zeros(36)
    wanted[2], wanted[9 + 5] = CLIP, 0.1
    torch.testing.assert_close(block, wanted / wanted.norm(), atol=2e-3, rtol=0)


def test_the_machine_finds_the_known_optimum():
    """For samples at 4 ± 1, w = 4C / (1 + 4C), and the boundary lies at 4."""
    costs = torch.tensor([[0.25], [2]]).expand(2, 2)
    weights, biases = fit_svms(torch.tensor([[5.0], [3]]), torch.tensor([True, False]), costs)
    torch.testing.assert_close(weights[:, 0], torch.tensor([1 / 2, 8 / 9]), atol=1e-3, rtol=0)
    torch.testing.assert_close(biases, -4 * weights[:, 0], atol=1e-3, rtol=0)


def test_a_sample_of_no_cost_is_left_out():
    samples, hits, costs = torch.randn(60, 10) + 2, torch.arange(60) % 3 == 0, torch.ones(2, 60)
    costs[0, 40:] = 0
    both, alone = fit_svms(samples, hits, costs), fit_svms(samples[:40], hits[:40], costs[:1, :40])
    torch.testing.assert_close(both[0][0], alone[0][0], atol=5e-3, rtol=0)
    assert not torch.allclose(both[0][1], alone[0][0], atol=5e-2)
