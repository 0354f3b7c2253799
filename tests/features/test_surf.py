import pytest
import torch
from torch.nn.functional import conv2d, interpolate

from mvdet.features.hessian import WHITE, Blobs, _responses, find_blobs, integral_image
from mvdet.features.surf import Surf, describe


def texture(count, size):
    return interpolate(torch.rand(count, 3, size // 6, size // 6), size, mode="bilinear")


@pytest.mark.parametrize("step", [1, 2, 4])
def test_responses_are_the_box_filters_of_the_paper(step):
    grey = torch.randint(WHITE, (1, 1, 120, 130)) / WHITE
    rows, columns = range(52, 68, step), range(56, 80, step)
    responses = _responses(integral_image(grey.expand(-1, 3, -1, -1)), rows, columns)
    for layer in range(4):
        lobe = 2 * step * (layer + 1) + 1
        offset = torch.arange(3 * lobe) - 3 * lobe // 2
        curve, band = 1 - 3 * (offset.abs() <= lobe // 2), offset.abs() < lobe
        odd = offset.sign() * (offset.abs() <= lobe)
        kernels = torch.stack([band[:, None] * curve, curve[:, None] * band, odd[:, None] * odd]) / (3 * lobe) ** 2
        xx, yy, xy = conv2d(grey, kernels[:, None], padding="same")[0, :, 52:68:step, 56:80:step]
        torch.testing.assert_close(responses[layer, 0], xx * yy - (0.9 * xy) ** 2, atol=1e-7, rtol=1e-3)


def test_the_far_corner_of_a_large_bright_photo_loses_no_precision():
    patch = torch.ones(1, 3, 160, 160)
    patch[..., 50:110, 50:110] = texture(1, 60)
    photo = torch.ones(1, 3, 1184, 1184)
    photo[..., 1024:, 1024:] = patch
    assert integral_image(photo).min() < 0, "the sums should have wrapped round"
    small, large = Surf(octaves=2)(patch), Surf(octaves=2)(photo)
    assert small.valid.sum() > 20
    torch.testing.assert_close(large.positions - 1024, small.positions, atol=1e-3, rtol=0)
    assert (large.descriptors - small.descriptors).norm(dim=-1).quantile(0.9) < 1e-5


def test_a_mask_changes_nothing_about_the_features_on_it():
    image, mask = texture(1, 200), torch.zeros(1, 200, 200)
    mask[:, 61:140, 75:131] = 1
    everything, masked = Surf()(image), Surf()(image, mask)
    x, y = everything.positions[0].long().T
    torch.testing.assert_close(masked.descriptors[0], everything.descriptors[0, mask[0, y, x] > 0], atol=1e-4, rtol=0)


def test_a_batch_that_is_split_up_keeps_its_order():
    images = texture(20, 256)
    together, alone = Surf(max_features=30)(images), Surf(max_features=30)(images[19:])
    torch.testing.assert_close(together.descriptors[19:], alone.descriptors)


def test_a_blob_between_pixels_is_found_once():
    image = torch.zeros(1, 3, 64, 64)
    image[..., 28:36, 28:36] = 1
    blobs = find_blobs(integral_image(image), 1, 1e-3)
    assert ((blobs.position - 32).norm(dim=-1) < 1.5).sum() == 1


def test_the_descriptor_of_a_ramp_fills_the_bins_of_its_signs():
    y, x = torch.meshgrid(torch.arange(64), torch.arange(64), indexing="ij")
    ramp = (1000 + 8 * x - 4 * y).expand(1, 3, -1, -1) / WHITE
    blob = Blobs(torch.tensor([0]), torch.tensor([[32.0, 32.0]]), torch.tensor([15.0]), torch.ones(1))
    regions = describe(integral_image(ramp), blob).view(4, 4, 8)
    weight = torch.exp(-((torch.arange(20) - 9.5) ** 2) / (2 * 3.3**2)).view(4, 5).sum(1)
    expected = weight[:, None, None] * weight[:, None] * torch.tensor([2.0, 0, 2, 0, 0, -1, 0, 1])
    torch.testing.assert_close(regions, expected / expected.norm())
