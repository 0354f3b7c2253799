from collections import Counter
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mvdet.detectors.data.framing import frame_shots
from mvdet.detectors.data.mixture import Mixture
from mvdet.detectors.data.photos import PhotoShots, make_shot
from mvdet.detectors.dense.losses import vote_losses
from mvdet.detectors.dense.targets import Targets, patch_targets
from mvdet.errors import MvdetError
from mvdet.feature_maps.learned.network import VoteNetwork
from mvdet.geometry.boxes import box_of_mask, overlap
from mvdet.io.photos import write_picture
from mvdet.io.records import Annotation, Photo
from mvdet.render.draws import Draws
from mvdet.render.layout import SceneSettings

PLAIN = SceneSettings(width=96, height=64, close_ups=0.5, occluders=0, repaint=0, blur=0.3)


def white_box(width=200, height=120, box=(40, 30, 70, 50), **label):
    picture = torch.zeros(3, height, width, dtype=torch.uint8)
    picture[:, box[1] : box[1] + box[3], box[0] : box[0] + box[2]] = 255
    return make_shot(picture, [Annotation("Thing", box, **label)], [None], ["thing"])


@given(st.integers(0, 1000), st.integers(115, 600), st.integers(85, 600), st.booleans())
def test_boxes_and_slots_follow_the_pixels(seed, width, height, mirrored):
    batch = frame_shots([white_box(width, height)], [0], PLAIN, Draws(seed), torch.device("cpu"), float(mirrored))
    bright = batch.images[0].mean(0) > 0.55
    assert (bright != (batch.slots[0] == 0)).float().mean() < 0.04
    assert (box_of_mask(batch.slots[0] == 0) - batch.boxes[0, 0]).abs().max() < 1.5


@given(st.integers(0, 1000), st.integers(1, 900), st.integers(1, 900))
def test_a_photo_of_any_size_with_no_object_is_background(seed, width, height):
    shot = make_shot(torch.zeros(3, height, width, dtype=torch.uint8), [], [], [])
    batch = frame_shots([shot], [None], PLAIN, Draws(seed), torch.device("cpu"))
    targets = Targets.unpack(patch_targets(batch, 8))
    assert batch.images.shape == (1, 3, 64, 96)
    assert targets.counted.all()
    assert not targets.presence.any()


def test_a_mirrored_shot_has_the_mirrored_view():
    shot = white_box(azimuth=70, roll=5).mirrored()
    assert shot.boxes.tolist() == [[90, 30, 160, 80]]
    torch.testing.assert_close(shot.views, torch.tensor([[290, torch.nan, -5]]), equal_nan=True)


def test_mirroring_a_batch_flips_images_and_views():
    shots = [white_box(azimuth=70, elevation=10, roll=5), white_box(300, 90, azimuth=20, elevation=0, roll=0)]
    plain, mirrored = (frame_shots(shots, [0, None], PLAIN, Draws(0), torch.device("cpu"), p) for p in (0, 1))
    assert mirrored.images.equal(plain.images.flip(-1))
    assert mirrored.views[:, 0].tolist() == [[290, 10, -5], [340, 0, 0]]


def test_a_large_photo_is_scaled_with_its_labels(tmp_path):
    write_picture(tmp_path / "a.png", torch.zeros(3, 1000, 2048))
    mask = torch.zeros(1000, 2048, dtype=torch.bool)
    mask[200:600, 400:1000] = True
    labels = Annotation("other", (0, 0, 50, 50)), Annotation("thing", (400, 200, 600, 400), mask=mask.numpy)
    shot = PhotoShots([Photo(tmp_path / "a.png", "a.png", 1, labels)], ["thing"])[0]
    assert shot.picture.shape == (3, 500, 1024)
    assert overlap(shot.boxes, box_of_mask(shot.slots == 0)).tolist() == [1]


def test_batches_keep_the_shares_and_follow_from_their_number():
    sources = {"real": [white_box()], "virtual": [white_box()], "cad": []}
    mixture = Mixture(["thing"], sources, {"real": 3, "virtual": 1, "cad": 9})
    assert Counter(map(mixture.source_of, range(40))) == pytest.approx({"real": 30, "virtual": 10}, abs=1)
    first, again, other = (mixture.batch(number, 2, PLAIN).images for number in (5, 5, 6))
    assert first.equal(again)
    assert not first.equal(other)
    with pytest.raises(MvdetError, match="nothing to train on"):
        Mixture(["thing"], sources, {"real": 0, "virtual": 0})


@pytest.mark.parametrize(("label", "taught"), [({}, 0), ({"azimuth": 90}, 36), ({"difficult": True}, 0)])
def test_an_unknown_angle_teaches_nothing_and_the_box_still_does(label, taught):
    batch = frame_shots([white_box(**label)], [0], replace(PLAIN, close_ups=1), Draws(0), torch.device("cpu"))
    network = VoteNetwork(4, 1, 8, [1])
    sum(vote_losses(network(torch.randn(1, 8, 12, 4)), Targets.unpack(patch_targets(batch, 8))).values()).backward()
    _, reach, _, _, points, _, views = network.head.bias.grad.split(network.outputs)
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())
    assert (views.count_nonzero(), points.count_nonzero()) == (taught, 0)
    assert reach.any() == ("difficult" not in label)


def test_an_ignored_box_does_not_cut_into_an_outline():
    outline = torch.zeros(40, 60, dtype=torch.bool)
    outline[:20] = True
    labels = [Annotation("thing", (0, 0, 60, 40)), Annotation("thing", (10, 10, 20, 20), difficult=True)]
    shot = make_shot(torch.zeros(3, 40, 60, dtype=torch.uint8), labels, [outline, None], ["thing"])
    assert shot.slots[5::10, 15].tolist() == [0, 0, 1, -1]
