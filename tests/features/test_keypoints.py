"""What SURF and SIFT both promise."""

import pytest
import torch
from torch.nn.functional import affine_grid, grid_sample, interpolate

from mvdet.errors import MvdetError
from mvdet.features.base import Extractor
from mvdet.features.sift import Sift
from mvdet.features.surf import Surf


@pytest.fixture(params=[Surf, Sift])
def kind(request):
    return request.param


def clouds(count=1, size=192):
    layers = [interpolate(torch.randn(count, 3, size // n, size // n), size, mode="bicubic") for n in (5, 10, 20)]
    return (sum(layers) * 0.12 + 0.5).clamp(0, 1)


def features_of(features, picture=0):
    valid = features.valid[picture]
    return features.positions[picture, valid], features.scales[picture, valid], features.descriptors[picture, valid]


def test_is_registered(kind):
    assert Extractor.registry[kind.__name__.lower()] is kind


@pytest.mark.parametrize("contrast", [-0.4, 0.4])
def test_a_blob_is_found_at_its_centre_with_a_scale_that_follows_its_size(kind, contrast):
    y, x = torch.meshgrid(torch.arange(128) + 0.5, torch.arange(160) + 0.5, indexing="ij")
    sigma = torch.tensor([3.2, 6.4])[:, None, None, None]
    images = 0.5 + contrast * torch.exp(-((x - 80.8) ** 2 + (y - 60.2) ** 2) / (2 * sigma**2)).expand(-1, 3, -1, -1)
    found = kind()(images)
    torch.testing.assert_close(found.positions[:, 0], torch.tensor([[80.8, 60.2]] * 2), atol=0.15, rtol=0)
    assert found.scales[1, 0] / found.scales[0, 0] == pytest.approx(2, rel=0.12)


@pytest.mark.parametrize(
    ("warp", "zoom"),
    [
        ([[1, 0, 0.077], [0, 1, -0.035]], 1),
        ([[1 / 1.5, 0, 0], [0, 1 / 1.5, 0]], 1.5),
        ([[0.85, 0.1, 0.05], [-0.06, 0.95, 0]], 1.11),
    ],
    ids=["shift", "scale", "slant"],
)
def test_features_repeat_and_match_in_a_warped_dimmer_noisier_picture(kind, warp, zoom):
    first, warp = clouds(), torch.tensor(warp)
    second = grid_sample(first, affine_grid(warp[None], first.shape, False), "bicubic", align_corners=False)
    found = kind()(torch.cat([first, second * 0.7 + 0.1 + 0.01 * torch.randn_like(second)]))
    (points, scales, descriptors), (seen, seen_scales, seen_descriptors) = features_of(found), features_of(found, 1)
    expected = ((points / 96 - 1 - warp[:, 2]) @ warp[:, :2].inverse().T + 1) * 96
    shared = ((expected - 96).abs() < 70).all(-1)
    gaps = torch.cdist(expected[shared], seen)
    repeated = gaps.amin(1) < 2
    match = torch.cdist(descriptors[shared], seen_descriptors).argmin(1)
    right = gaps.gather(1, match[:, None])[:, 0] < 2
    assert shared.sum() > 50
    assert repeated.float().mean() > 0.6
    assert right.sum() > 0.8 * repeated.sum()
    assert (seen_scales[match] / scales[shared])[right].median() == pytest.approx(zoom, rel=0.08)


def test_the_batch_does_not_change_a_picture_s_features(kind):
    images = clouds(3, 96)
    images[0] = 0.5
    together = kind()(images)
    assert not together.valid[0].any()
    assert not together.descriptors[~together.valid].any()
    torch.testing.assert_close(features_of(together, 2), features_of(kind()(images[2:])), atol=1e-3, rtol=0)
    lengths = together.descriptors[together.valid].norm(dim=-1)
    torch.testing.assert_close(lengths, torch.ones_like(lengths))


def test_a_mask_keeps_only_features_on_it(kind):
    mask = torch.zeros(2, 128, 128, dtype=torch.bool)
    mask[0, 30:90, 50:110] = True
    found = kind().extract_on(clouds(2, 128), mask)
    x, y = features_of(found)[0].long().T
    assert len(x) > 10
    assert mask[0, y, x].all()
    assert not found.valid[1].any()


def test_the_limit_keeps_the_strongest(kind):
    image = clouds(1, 96)
    torch.testing.assert_close(kind(max_features=10)(image).positions, kind()(image).positions[:, :10])


@pytest.mark.parametrize("shape", [(0, 3, 64, 64), (2, 3, 1, 1), (1, 3, 8, 200)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_empty_batches_and_tiny_pictures_have_no_features(kind, shape, dtype):
    found = kind()(torch.full(shape, 0.3, dtype=dtype))
    assert found.descriptors.shape == (shape[0], 0, 128)
    assert found.positions.dtype == dtype


def test_bad_settings_are_named(kind):
    with pytest.raises(MvdetError, match="max_features=0"):
        kind(max_features=0)
