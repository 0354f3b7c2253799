import torch
from hypothesis import given
from hypothesis import strategies as st

from mvdet.feature_maps.compare.atlas import SIDE, STEPS, Atlas, patch_keys
from mvdet.feature_maps.compare.ground import TILT, common_ground, leaning
from mvdet.features.base import Features
from mvdet.geometry.viewpoint import view_to_rotation

APART = 3.0 * torch.arange(8)[:, None] * torch.ones(3)


def ground_of(views, matched=None, photos=None, centres=APART):
    rotation = view_to_rotation(torch.tensor(views, dtype=torch.float32))
    matched, photos = torch.tensor(matched or [True] * len(views)), torch.tensor(photos or [0] * len(views))
    return common_ground(rotation, centres[: len(views)], matched, photos), rotation[..., 1]


@given(st.floats(0, 90), st.floats(-180, 180), st.lists(st.floats(0, 360), min_size=2, max_size=6))
def test_parts_that_stand_alike_give_the_ground_to_one_that_does_not(elevation, roll, azimuths):
    ground, up = ground_of([*((azimuth, elevation, roll) for azimuth in azimuths), (0, elevation - 70, roll)])
    torch.testing.assert_close(ground, up[:1].expand_as(ground))


def test_there_is_no_ground_without_two_witnesses_who_are_half_of_all():
    pair, heap = [(0, 30, 0), (90, 30, 0)], [(0, 30, 90), (0, 30, 180), (0, 30, 270)]
    assert ground_of(pair)[0].any()
    assert not ground_of(pair, matched=[True, False])[0].any()
    assert not ground_of(pair, centres=APART / 100)[0].any()
    assert not ground_of(heap)[0].any()
    assert not ground_of(pair + heap)[0].any()
    assert common_ground(torch.zeros(0, 3, 3), APART[:0], torch.zeros(0).bool(), torch.zeros(0)).shape == (0, 3)


def test_each_photo_has_its_own_ground():
    ground, up = ground_of([(0, 30, 0), (0, 60, 90), (50, 30, 0), (70, 60, 90), (0, 30, 0)], photos=[0, 1, 0, 1, 2])
    torch.testing.assert_close(ground[:4], up[:4])
    assert not ground[4].any()


def test_leaning_grows_with_the_tilt_and_needs_a_ground():
    poses = view_to_rotation(torch.tensor([[0, 20, 0], [130, 20, 0], [0, 20 + TILT, 0], [0, 20, 180]]))
    torch.testing.assert_close(leaning(poses, poses[0, :, 1]), torch.tensor([0, 0, 0.5, 1]), atol=1e-4, rtol=0)
    assert not leaning(poses, torch.zeros(3)).any()


def test_half_of_the_atlas_views_are_likely_ones():
    torch.manual_seed(0)
    photo = Features.from_map(torch.randn(1, 16, 4, 4), (SIDE, SIDE))
    blurred = photo.descriptors + torch.linspace(0, 1.4, 8)[:, None, None] * torch.randn(16, 16)
    keys = patch_keys(blurred, photo.positions.expand(8, -1, -1), torch.zeros(16), torch.eye(16))
    views, points = torch.arange(8.0)[:, None].expand(-1, 3), torch.zeros(1, 8, 16, 3)
    atlas = Atlas(views, torch.zeros(1, 16), torch.eye(16)[None], (keys[None] * STEPS).char(), points)
    for likely, expected in ((torch.arange(8) >= 0, [0, 1, 2, 3]), (torch.arange(8) >= 5, [0, 1, 5, 6])):
        seen = atlas.look_up(torch.tensor([0]), photo, torch.ones(1, 16), likely[None], 4)
        assert sorted(seen.views[0, :, 0].tolist()) == expected
